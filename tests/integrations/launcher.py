"""Starts jobs as a cluster would. It runs in one process that imports each framework once."""

import gc
import importlib
import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import torch

# What each rank would import for itself otherwise, at a second or more a time.
_PRELOAD = ("torch._dynamo", "s3fs", "ckptmgr.pipeline.load.resume", "ckptmgr.pipeline.save.saver")
KILLED = -signal.SIGKILL


def launch(job, disks, settings):
    """Fork a rank of `job(disk, **settings)` for each of `disks`, and give their exit codes."""
    for module in _PRELOAD:
        importlib.import_module(module)
    gc.freeze()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_rank, args=(job, disks, rank, port, settings))
        for rank in range(len(disks))
    ]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def _rank(job, disks, rank, port, settings):
    disk = disks[rank]
    (disk / "tmp").mkdir(parents=True, exist_ok=True)
    os.chdir(disk)
    os.environ.update(
        CKPTMGR_CACHE_DIR=str(disk / "cache"),
        TMPDIR=str(disk / "tmp"),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        OMP_NUM_THREADS="1",
    )
    if len(disks) > 1:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE=str(len(disks)), RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    job(disk, **settings)


def note(disk, name, value):
    """Add to this rank's record, in a way that outlasts a kill."""
    with open(disk / f"{name}.{os.environ.get('RANK', 0)}.txt", "a") as file:
        file.write(f"{value!r}\n")


def notes(disks, name):
    """Each rank's record."""
    files = [Path(disk, f"{name}.{rank}.txt") for rank, disk in enumerate(disks)]
    return [file.read_text().splitlines() if file.exists() else [] for file in files]


def die(manager):
    """SIGKILL on every rank, once the last save is stored, so that the test knows which that is."""
    if manager is not None:
        manager.wait()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
