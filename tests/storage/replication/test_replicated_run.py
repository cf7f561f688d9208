"""A run without mirrors, as the manager sees it."""

import shutil

import pytest

from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.retention import Rule
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from tests.support.runs import SERIAL, SHARD, flip_bit, save_to


@pytest.fixture
def replicated(disk_store):
    return ReplicatedRun(disk_store.url, config=SERIAL)


def test_opening_and_reading_make_no_folder(replicated):
    assert (list(replicated.select().candidates()), replicated.list(), replicated.previous()) == (
        [],
        [],
        None,
    )
    assert (replicated.prune(1), replicated.gc()) == ([], [])
    replicated.close()
    assert not replicated.primary.backend.local_path.exists()


def test_candidates_come_newest_first_and_a_damaged_one_raises_when_opened(replicated):
    saved = [save_to(replicated, step) for step in range(3)]
    replicated.primary.backend.remove("checkpoint.2/manifest.json")
    damaged, *others = replicated.select().candidates()
    with pytest.raises(CorruptCheckpointError, match=r"checkpoint.2/manifest.json is missing"):
        damaged.open()
    assert [found.open()[0] for found in others] == [saved[1], saved[0]]


def test_after_a_vanish_the_next_candidate_is_the_one_that_replaced_it(disk_store, replicated):
    writer = ReplicatedRun(disk_store.url, keep=1, config=SERIAL)
    save_to(writer)
    candidates = replicated.select().candidates()
    assert next(candidates).best.number == 0
    save_to(writer)
    assert [found.best.number for found in candidates] == [1]


def test_a_number_gives_that_one_or_raises(replicated):
    first, _ = save_to(replicated), save_to(replicated)
    assert [found.open()[0] for found in replicated.select(first).candidates()] == [first]
    assert replicated.select().find(0).open()[0] == first
    for call in (lambda: list(replicated.select(2).candidates()), replicated.select().find(2).open):
        with pytest.raises(CheckpointNotFoundError, match=r"checkpoint\.2"):
            call()


def test_a_record_of_another_run_is_not_taken_for_its_number(replicated, disk_store):
    own, foreign = (
        save_to(replicated),
        save_to(ReplicatedRun(disk_store.sibling().url, config=SERIAL)),
    )
    verbs = (
        replicated.delete,
        replicated.pin,
        replicated.unpin,
        lambda record: replicated.verify(record, Progress()),
    )
    for call in (*verbs, lambda record: list(replicated.select(record).candidates())):
        with pytest.raises(CheckpointNotFoundError, match="another checkpoint"):
            call(foreign)
    assert replicated.list() == [own]


def test_a_checkpoints_own_folder_is_refused_as_a_run(replicated):
    inside = ReplicatedRun(save_to(replicated).path, config=SERIAL)
    for call in (inside.latest, inside.list, lambda: list(inside.select(0).candidates())):
        with pytest.raises(ConfigError, match=r"ckptmgr\.load"):
            call()
    with pytest.raises(ConfigError):
        save_to(inside)


def test_a_users_own_manifest_does_not_make_a_folder_a_checkpoint(replicated):
    replicated.primary.backend.write("manifest.json", b"{}")
    assert save_to(replicated) == replicated.latest()


def test_a_load_takes_a_run_or_a_checkpoints_folder_under_any_name(replicated, tmp_path):
    first, second = save_to(replicated), save_to(replicated)
    shutil.copytree(second.path, tmp_path / "best model")

    def found(path):
        candidates = ReplicatedRun(path, config=SERIAL).select(or_folder=True).candidates()
        return [(c.number, c.id) for c in (f.open()[0] for f in candidates)]

    assert found(replicated.primary.backend.url) == [(1, second.id), (0, first.id)]
    assert found(second.path) == [(1, second.id)]
    assert found(tmp_path / "best model") == [(0, second.id)]
    assert found(tmp_path / "nothing") == []
    (tmp_path / "best model" / "manifest.json").unlink()
    with pytest.raises(CorruptCheckpointError):
        found(tmp_path / "best model")


def test_verify_checks_the_newest_and_does_not_step_back(replicated):
    with pytest.raises(CheckpointNotFoundError):
        replicated.verify(None, Progress())
    first, _ = save_to(replicated), save_to(replicated)
    flip_bit(replicated.primary.backend, f"checkpoint.1/{SHARD}")
    with pytest.raises(CorruptCheckpointError, match=SHARD):
        replicated.verify(None, Progress())
    assert replicated.verify(0, Progress()) == first
    assert replicated.previous().manifest.id == first.id


def test_a_failed_prune_warns_and_never_fails_the_save(disk_store, monkeypatch, caplog):
    def deny(*args, **kwargs):
        raise StorageError("denied")

    replicated = ReplicatedRun(disk_store.url, keep=1, config=SERIAL)
    monkeypatch.setattr("ckptmgr.storage.run.pruning.remove_checkpoint", deny)
    assert [save_to(replicated), save_to(replicated)] == replicated.list()
    assert "pruning failed: denied" in caplog.text


def test_prune_defaults_to_the_managers_rule(disk_store, replicated):
    saved = [save_to(replicated) for _ in range(3)]
    assert replicated.prune() == []
    assert ReplicatedRun(disk_store.url, keep=2, config=SERIAL).prune() == saved[:1]


class Selects(Rule):
    def __init__(self, pick):
        self.pick = pick

    def select(self, checkpoints, now):
        return self.pick(checkpoints[0])


def test_a_users_rule_may_return_records_for_numbers(replicated):
    saved = [save_to(replicated) for _ in range(3)]
    assert replicated.prune(Selects(lambda first: [first]) | 1) == [saved[1]]


@pytest.mark.parametrize("pick", [lambda c: {c.id}, lambda c: [True], lambda c: None, lambda c: 0])
def test_a_users_rule_that_returns_no_numbers_removes_nothing(replicated, pick):
    saved = [save_to(replicated) for _ in range(3)]
    for rule in (Selects(pick), Selects(pick) | 1):
        with pytest.raises(ConfigError, match=r"Selects\.select"):
            replicated.prune(rule)
    assert replicated.list() == saved
