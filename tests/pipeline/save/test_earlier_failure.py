"""A failed background save does not cancel the next one, which may be the job's last."""

import concurrent.futures

import pytest
import torch

from ckptmgr import CheckpointError, CheckpointManager, StorageError, UnsupportedTypeError
from ckptmgr.integrations._common import Saves
from ckptmgr.storage.io.transfer import Transfer
from tests.support.processes import run_ranks

OBJS = {"x": torch.ones(2)}


def fail_once(manager, start=None, here=True):
    """A background save that fails, and whose failure nobody takes."""
    write = Transfer.write

    def failing(*args, **options):
        raise StorageError("the disk is on fire")

    Transfer.write = failing if here else write
    try:
        concurrent.futures.wait([start() if start else manager.save_async(OBJS, step=1)])
    finally:
        Transfer.write = write


@pytest.mark.parametrize("verb", ["save", "save_async"])
def test_the_next_save_is_durable_before_the_old_failure_is_raised(tmp_path, verb, caplog):
    with CheckpointManager(tmp_path) as manager:
        fail_once(manager)
        with pytest.raises(StorageError, match="on fire"):
            getattr(manager, verb)(OBJS, step=2)
        assert CheckpointManager(tmp_path).verify().step == 2
        assert "is saved" in caplog.text
        assert manager.save(OBJS, step=3).step == 3


@pytest.mark.parametrize("verb", ["save", "save_async"])
def test_a_save_that_fails_too_raises_its_own_error_with_the_old_one_behind_it(tmp_path, verb):
    with CheckpointManager(tmp_path) as manager:
        fail_once(manager)
        with pytest.raises(UnsupportedTypeError) as caught:
            getattr(manager, verb)({"x": object()})
    error = caught.value
    while error.__context__ is not None:
        error = error.__context__
    assert "on fire" in str(error)


def test_the_frameworks_adapters_make_the_next_save_too(tmp_path):
    saves = Saves(CheckpointManager(tmp_path))

    def start(step=1):
        saves.start(OBJS, step=step, metrics={}, metadata={})
        return saves._pending

    fail_once(saves.manager, start)
    with pytest.raises(StorageError, match="on fire"):
        start(2)
    saves.finish()
    assert [c.step for c in saves.manager.list()] == [2]


def _on_ranks(rank, folder):
    from ckptmgr import PerRank

    objs, raised = {"x": PerRank(torch.ones(2))}, []
    with CheckpointManager(folder) as manager:
        for step, verb in ((2, manager.save), (4, manager.save_async)):
            fail_once(manager, lambda: manager.save_async(objs, step=1), here=rank == 1)
            with pytest.raises(CheckpointError, match="on fire") as caught:
                verb(objs, step=step)
            raised.append(type(caught.value).__name__)
        return raised, [c.step for c in manager.list()]


def test_all_ranks_make_the_next_save_after_one_of_them_failed(tmp_path):
    assert run_ranks(2, _on_ranks, tmp_path) == [
        (["CoordinationError"] * 2, [2, 4]),
        (["StorageError"] * 2, [2, 4]),
    ]
