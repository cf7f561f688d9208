"""What the runs in additions/ hold: format 1, with fields and files that the first release lacks.

Neither they nor these values may ever change. `python -m tests.samples.additions` wrote them.
"""

import shutil
from pathlib import Path
from unittest import mock

import torch

from ckptmgr import CheckpointManager, Sharded
from tests.support.processes import run_ranks
from tests.support.threads import run_threads

FOLDER = Path(__file__).with_suffix("")
TABLE = torch.arange(12.0).view(4, 3)
# Each of two writers gets more than one block of the default size.
LONG = (torch.arange(140_000) % 251).to(torch.uint8)


def model_of(value):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return {"model": model}


def write_rolled_back():
    """Steps 10 and 20, of which the second went NaN, and a rollback to the first."""
    with CheckpointManager(FOLDER / "rolled_back") as manager:
        first = manager.save(model_of(1), step=10, metrics={"loss": 1.0, "wer": 0.9})
        manager.save(model_of(float("nan")), step=20)
        manager.set_metrics(first, {"wer": 0.5, "top": float("inf")})
        manager.set_metrics(first, {"wer": 0.25})
        manager.rollback(first)


def write_branches():
    """An old disk with the steps 10, 20 and 30, and a mirror that went on from 10 to 15."""
    disk, mirror = FOLDER / "old_disk", FOLDER / "mirror"
    with CheckpointManager(disk) as manager:
        manager.save(model_of(10), step=10)
        shutil.copytree(disk, mirror)
        with CheckpointManager(mirror) as other:
            other.resume(model_of(0))
            other.save(model_of(15), step=15)
        # Later by the clock and higher by the number: only the history says that they lose.
        for step in (20, 30):
            manager.save(model_of(step), step=step)


def write_large():
    """The layout of a state of gigabytes: checksums in the ranks' sections.

    The stored sample also has blocks of 512 KiB, which the format allows and no save chooses.
    """
    with mock.patch("ckptmgr.pipeline.save.plan.MAX_INDEXED", 0):
        run_threads(2, lambda rank: CheckpointManager(FOLDER / "large").save({"long": LONG}))


def write_parts(rank):
    """Two nodes with no copies, so that neither part has every file."""
    rows = Sharded(TABLE[2 * rank : 2 * rank + 2], shape=TABLE.shape, offset=(2 * rank, 0))
    options = {"node_local": True, "config": {"peer_copies": 0}}
    with CheckpointManager(FOLDER / f"node{rank}", **options) as manager:
        manager.save({"table": rows}, step=7)


if __name__ == "__main__":
    FOLDER.mkdir()  # It raises for samples that exist.
    write_rolled_back()
    write_branches()
    write_large()
    run_ranks(2, write_parts)
