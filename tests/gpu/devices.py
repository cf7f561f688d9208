"""The devices of these tests: simulated ones, or the machine's under `make test-gpu`."""

import os

import pytest
import torch

from tests.support import cuda_simulator

REAL = os.environ.get("CKPTMGR_TEST_GPU") == "1"
needs_devices = pytest.mark.skipif(
    not (REAL or cuda_simulator.CAN_RUN),
    reason="the CUDA simulator needs Linux and a CPU build of torch; see docs/gpu.md",
)


def prepare():
    """Call it first, in a process of its own."""
    if not REAL:
        cuda_simulator.install()


def gpu():
    """The last device. The current one stays the first, so that a missing guard shows."""
    return torch.device("cuda", torch.cuda.device_count() - 1)


def stall(device):
    """What is queued next on the current stream runs late. On the simulator all work does."""
    if REAL:
        with torch.cuda.device(device):
            torch.cuda._sleep(500_000_000)


def queued(value, *shape):
    """A tensor on the device, which has yet to be filled with `value`."""
    tensor = torch.zeros(shape).to(gpu())
    stall(gpu())
    return tensor.fill_(value)


def arriving(value, count):
    """A pinned tensor, which a copy on another stream has yet to fill with `value`."""
    source = torch.full((count,), float(value)).to(gpu())
    host = torch.empty(count, pin_memory=True).zero_()
    stream = torch.cuda.Stream(gpu())
    with torch.cuda.device(gpu()), torch.cuda.stream(stream):
        stall(gpu())
        host.copy_(source, non_blocking=True)
    source.record_stream(stream)
    return host


def holds(tensor, value):
    return bool((tensor.detach().cpu() == value).all())
