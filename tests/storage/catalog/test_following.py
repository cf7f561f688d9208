"""`follow`, on a clock that the test moves: each sleep is the next turn of the other processes."""

import shutil
from types import SimpleNamespace

import pytest

from ckptmgr import CheckpointManager, ConfigError, StorageError
from ckptmgr.storage.catalog import following
from ckptmgr.storage.catalog.fan_out import FanOut
from tests.support.runs import Watched, fake, leave_unfinished, open_run, replicated_of, save


@pytest.fixture
def turns(monkeypatch):
    """What happens during each sleep of the follower."""
    actions, clock = [], SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds
        if actions:
            actions.pop(0)()

    monkeypatch.setattr(
        following, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    )
    return actions


def followed(*backends, after=None, unscored=None, timeout=20):
    fan_out = FanOut([open_run(backend).catalog for backend in backends])
    return following.Follower(fan_out, after, unscored).follow(timeout, 5)


def test_it_gives_the_old_in_order_and_each_new_one_once_and_only_reads(store, turns):
    run = open_run(store.open())
    saved = [save(run, step) for step in range(3)]
    turns += [lambda: None, lambda: saved.append(save(run, 3))]
    watched = Watched(run.backend)
    assert list(followed(watched, after=saved[0])) == saved[1:]
    assert len(saved) == 4
    assert {verb for verb, _ in watched.calls} == {"list", "read"}
    run.close()


def test_it_passes_what_is_scored_or_gone_by_the_time_that_its_turn_comes(memory_store, turns):
    run = open_run(memory_store.open())
    for step in range(5):
        save(run, step, metrics={"wer": 1.0} if step == 0 else None)
    todo = followed(run.backend, unscored="wer")
    assert next(todo).number == 1
    replicated_of(run).set_metrics(2, {"wer": 0.5})
    run.delete(3)
    assert [checkpoint.number for checkpoint in todo] == [4]


def test_an_older_one_that_arrives_later_is_given_and_a_copy_is_not(memory_store, turns):
    primary, mirror = memory_store.open(), memory_store.sibling().open()
    old, new = fake(0), fake(1)
    new.put(mirror, "checkpoint.1")
    turns += [lambda: old.put(mirror, "checkpoint.0"), lambda: new.put(primary, "checkpoint.1")]
    assert [checkpoint.id for checkpoint in followed(primary, mirror)] == [new.id, old.id]


def test_a_losing_branch_is_not_given(memory_store, turns):
    primary, mirror = memory_store.open(), memory_store.sibling().open()
    for step in range(3):
        save(open_run(primary), step)
    winner = save(open_run(mirror), 9)
    assert [checkpoint.id for checkpoint in followed(primary, mirror)] == [winner.id]


def test_it_sees_a_publish_whose_claim_stays_and_a_run_that_was_made_anew(tmp_path, turns, caplog):
    backend = CheckpointManager(tmp_path / "run", backend="object")._replicated.primary.backend
    first, late, anew = fake(0), fake(1), fake(2)
    first.put(backend, "checkpoint.0")
    leave_unfinished(open_run(backend))

    def start_again():
        shutil.rmtree(tmp_path / "run")
        anew.put(backend, "checkpoint.0")
        backend.write("checkpoint.1/manifest.json", b"{")

    turns += [lambda: late.put(backend, "checkpoint.1"), dict, dict, start_again]
    assert [checkpoint.id for checkpoint in followed(backend)] == [first.id, late.id, anew.id]
    assert caplog.text.count("Passing over checkpoint 1") == 1


def test_an_idle_round_makes_two_requests_however_long_the_run(memory_store, turns):
    watched = Watched(memory_store.open())
    for number in range(100):
        fake(number, metrics={"wer": 1.0}).put(watched.inner, f"checkpoint.{number}")
    watched.inner.remove("checkpoint.5/index.json")
    for _ in range(2):
        leave_unfinished(open_run(watched.inner))
    counts = []
    turns += [lambda: counts.append(len(watched.calls)) or watched.calls.clear()] * 9
    assert list(followed(watched, unscored="wer", timeout=45)) == []
    assert counts[1:] == [2] * 8


def test_an_outage_raises_and_so_does_a_wrong_argument_at_once(tmp_path):
    def down(verb, path):
        raise StorageError("down")

    manager = CheckpointManager(tmp_path / "absent")
    assert list(manager.follow(timeout=0)) == []
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(StorageError, match="down"):
        next(followed(Watched(manager._replicated.primary.backend, before=down)))
    for wrong in (
        {"interval": 0},
        {"timeout": -1},
        {"timeout": "1"},
        {"unscored": 1},
        {"after": "x"},
    ):
        with pytest.raises(ConfigError):
            manager.follow(**wrong)
