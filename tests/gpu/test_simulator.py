"""The simulator shows the faults that CUDA would, or the tests on it would prove nothing."""

import pytest
import torch

from tests.gpu.devices import REAL, gpu, holds, needs_devices, queued
from tests.support import cuda_simulator
from tests.support.processes import run_process


def copy_on_side_stream(follows=True, waits=True, frees=False, records=False):
    source, side = queued(1, 8), torch.cuda.Stream(gpu())
    host = torch.empty(8, pin_memory=True)
    if follows:
        side.wait_stream(torch.cuda.current_stream(gpu()))
    with torch.cuda.stream(side):
        host.copy_(source, non_blocking=True)
    if records:
        source.record_stream(side)
    if frees:
        torch.cuda.current_stream(gpu()).synchronize()
        del source
    if waits:
        side.synchronize()
    return holds(host, 1)


def misuse():
    cuda_simulator.install()
    assert copy_on_side_stream()
    assert not copy_on_side_stream(follows=False)
    assert not copy_on_side_stream(waits=False)
    assert not copy_on_side_stream(frees=True)
    assert copy_on_side_stream(frees=True, records=True)
    assert 0 in cuda_simulator.contexts, "the streams above were entered with no device guard"
    with pytest.raises(RuntimeError, match="same device"):
        torch.equal(queued(1, 8), torch.ones(8))
    return True


@needs_devices
@pytest.mark.skipif(REAL, reason="tests the simulator")
def test_a_misuse_of_cuda_gives_wrong_values_or_an_error():
    assert run_process(misuse) is True
