"""A rollback: by the manager, on several ranks, killed at each operation, and in races."""

import itertools
from contextlib import suppress

import pytest
import torch

from ckptmgr import (
    CheckpointError,
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    PerRank,
    keep_best,
    keep_last,
)
from ckptmgr.pipeline.save.rollback import Rollback
from tests.support.processes import run_ranks
from tests.support.runs import (
    PLAIN,
    Actor,
    Killed,
    Watched,
    backend_maker,
    dying_at,
    fake,
    flip_bit,
    leftovers,
    open_run,
    replicated_of,
    save,
    whole_checkpoints,
)


def state(value):
    return {"model": {"w": torch.full((300,), float(value))}}


def saved_thrice(path, **options):
    manager = CheckpointManager(path, **options)
    for step in range(3):
        manager.save(state(step), step=step, metrics={"loss": step}, metadata={"at": step})
    return manager


def listed(manager):
    return [(checkpoint.number, checkpoint.step) for checkpoint in manager.list()]


def test_it_commits_the_older_one_again_removes_nothing_and_demands_a_resume(store):
    with saved_thrice(store.url, **store.kwargs, keep=4) as manager:
        old = manager.set_metrics(0, {"wer": 0.5})
        manager.save_async(state(3), step=3)
        again = manager.rollback(old)
        assert (again.number, again.step, again.rollback_of) == (4, 0, old.id)
        assert (again.metrics, again.metadata) == ({"loss": 0, "wer": 0.5}, {"at": 0})
        assert again.id != old.id and again.created > old.created and again.nbytes == old.nbytes
        assert listed(manager) == [(0, 0), (1, 1), (2, 2), (3, 3), (4, 0)]
        manager.load()
        for save_with in (manager.save, manager.save_async):
            with pytest.raises(ConfigError, match=r"rolled back.*resume"):
                save_with(state(9))
        manager.delete(0)
        assert manager.resume(live := state(9)) == manager.verify() == again
        assert live["model"]["w"].eq(0).all()
        assert manager.save(live, step=1).number == 5


def test_a_checkpoint_and_its_rollbacks_count_as_one_in_keep_best(tmp_path):
    manager = saved_thrice(tmp_path)
    manager.rollback(manager.rollback(0))
    manager.prune(keep_best("loss", 2))
    assert listed(manager) == [(1, 1), (4, 0)]


def test_one_that_is_absent_or_damaged_is_refused_and_the_training_may_go_on(tmp_path):
    manager = saved_thrice(tmp_path)
    with pytest.raises(CheckpointNotFoundError):
        manager.rollback(7)
    with pytest.raises(ConfigError, match="number"):
        manager.rollback(None)
    flip_bit(manager._replicated.primary.backend, "checkpoint.0/model.00000.safetensors")
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        manager.rollback(0)
    assert manager.save(state(3)).number == 3


def test_it_takes_a_mirrors_copy_and_outranks_a_disk_that_comes_back(tmp_path):
    old_disk, new_disk, mirror = (tmp_path / name for name in ("old", "new", "mirror"))
    with CheckpointManager(old_disk, mirrors=[mirror]) as manager:
        for step in range(2):
            manager.save(state(step), step=step)
    with CheckpointManager(new_disk, mirrors=[mirror], keep=1) as manager:
        again = manager.rollback(0)
    assert listed(CheckpointManager(mirror)) == [(0, 0), (1, 1), (2, 0)]
    alone = CheckpointManager(old_disk)
    for step in (2, 3):
        alone.save(state(step), step=step)
    assert CheckpointManager(old_disk, mirrors=[mirror]).latest().id == again.id


def _on_rank(rank, path):
    with CheckpointManager(path) as manager:
        own = torch.zeros(2)
        for step in range(2):
            manager.save({"own": PerRank(own.fill_(10 * step + rank))}, step=step)
        with pytest.raises(ConfigError, match="different checkpoints"):
            manager.rollback(rank)
        again = manager.rollback(0)
        with pytest.raises(CheckpointError, match="rolled back"):
            manager.save({"own": PerRank(own)}, step=2)
        assert manager.resume({"own": PerRank(own)}) == again
        return again.number, own.tolist(), manager.save({"own": PerRank(own)}, step=1).number


def test_all_ranks_roll_back_together_and_each_gets_its_own_state(tmp_path):
    assert run_ranks(2, _on_rank, tmp_path) == [(2, [0, 0], 3), (2, [1, 1], 3)]


@pytest.fixture(params=["disk", "object", "rename"])
def fresh(request, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    make = backend_maker(request.param, request)

    def with_two():
        backend = make()
        for number in range(2):
            fake(number).put(backend, f"checkpoint.{number}")
        return backend

    return with_two


def roll_back(run):
    return Rollback(PLAIN, replicated_of(run, keep_last(1)), 0).run()


def test_a_killed_rollback_is_whole_or_absent_and_has_removed_nothing(fresh):
    outcomes = []
    for count in itertools.count():
        backend, hook = fresh(), dying_at(count)
        with suppress(Killed):
            roll_back(open_run(Watched(backend, before=hook)))
        open_run(backend).gc(0)
        outcomes.append(tuple(checkpoint.step for checkpoint in whole_checkpoints(backend)))
        assert leftovers(backend) == []
        if not hook.fired:
            break
    assert (set(outcomes), outcomes) == ({(0, 1), (0, 1, 0)}, sorted(outcomes))


@pytest.mark.parametrize(
    "other",
    [lambda run: run.gc(0), lambda run: run.delete(0), lambda run: save(run, 5)],
    ids=["gc", "delete", "save"],
)
def test_a_rollback_that_is_held_while_another_job_acts_commits_whole_or_raises(fresh, other):
    for held in itertools.count():
        backend = fresh()
        actor = Actor(backend, roll_back).step(held)
        if actor.is_done:
            assert actor.error is None
            break
        other(open_run(backend))
        actor.finish()
        after = whole_checkpoints(backend)
        assert actor.result in after or isinstance(actor.error, CheckpointError), actor.error
        assert 1 in [checkpoint.number for checkpoint in after]
        open_run(backend).gc(0)
        assert leftovers(backend) == []
