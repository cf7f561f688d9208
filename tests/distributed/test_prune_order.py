"""Rank 0 prunes after the other ranks have left the save."""

import time

from ckptmgr import CheckpointManager
from ckptmgr.storage.run.run import Run
from tests.support.processes import run_ranks


def _save_with_a_slow_prune(rank, folder):
    went_on, tidy, seen = folder / "rank 1 went on", Run.tidy, []

    def tidy_after_rank_1(*args, **kwargs):
        deadline = time.monotonic() + 20
        while not went_on.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(went_on.exists())
        tidy(*args, **kwargs)

    with CheckpointManager(folder / "run", keep=1) as manager:
        manager.save({"step": 0})
        Run.tidy = tidy_after_rank_1
        manager.save({"step": 1})
        if rank == 1:
            went_on.touch()
            return seen
        return seen, [checkpoint.number for checkpoint in manager.list()]


def test_the_other_ranks_do_not_wait_for_the_prune(tmp_path):
    assert run_ranks(2, _save_with_a_slow_prune, tmp_path) == [([True], [1]), []]
