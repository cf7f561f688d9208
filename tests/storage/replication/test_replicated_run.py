"""A run without mirrors, as the manager sees it."""

import shutil

import pytest

from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.pipeline.load.choices import choices_at
from ckptmgr.retention import Rule
from ckptmgr.storage.io.progress import Meter
from ckptmgr.storage.replication.replicated_run import Places
from tests.support.runs import SERIAL, SHARD, flip_bit, save_to


@pytest.fixture
def places(disk_store):
    return Places(disk_store.url, config=SERIAL)


def test_opening_and_reading_make_no_folder(places):
    assert (list(places.candidates()), places.list(), places.previous()) == ([], [], None)
    assert (places.prune(1), places.gc()) == ([], [])
    places.close()
    assert not places.primary.backend.local_path.exists()


def test_candidates_come_newest_first_and_a_damaged_one_raises_when_opened(places):
    saved = [save_to(places, step) for step in range(3)]
    places.primary.backend.remove("checkpoint.2/manifest.json")
    damaged, *others = places.candidates()
    with pytest.raises(CorruptCheckpointError, match=r"checkpoint.2/manifest.json is missing"):
        damaged.open()
    assert [found.open()[0] for found in others] == [saved[1], saved[0]]


def test_after_a_vanish_the_next_candidate_is_the_one_that_replaced_it(disk_store, places):
    writer = Places(disk_store.url, keep=1, config=SERIAL)
    save_to(writer)
    candidates = places.candidates()
    assert next(candidates).number == 0
    save_to(writer)
    assert [found.number for found in candidates] == [1]


def test_a_number_gives_that_one_or_raises(places):
    first, _ = save_to(places), save_to(places)
    assert [found.open()[0] for found in places.candidates(first)] == [first]
    assert places.find(0).open()[0] == first
    for call in (lambda: list(places.candidates(2)), places.find(2).open):
        with pytest.raises(CheckpointNotFoundError, match=r"checkpoint\.2"):
            call()


def test_a_record_of_another_run_is_not_taken_for_its_number(places, disk_store):
    own, foreign = save_to(places), save_to(Places(disk_store.sibling().url, config=SERIAL))
    verbs = (places.delete, places.pin, places.unpin, lambda record: places.verify(record, Meter()))
    for call in (*verbs, lambda record: list(places.candidates(record))):
        with pytest.raises(CheckpointNotFoundError, match="another checkpoint"):
            call(foreign)
    assert places.list() == [own]


def test_a_checkpoints_own_folder_is_refused_as_a_run(places):
    inside = Places(save_to(places).path, config=SERIAL)
    for call in (inside.latest, inside.list, lambda: list(inside.candidates(0))):
        with pytest.raises(ConfigError, match=r"ckptmgr\.load"):
            call()
    with pytest.raises(ConfigError):
        save_to(inside)


def test_a_users_own_manifest_does_not_make_a_folder_a_checkpoint(places):
    places.primary.backend.write("manifest.json", b"{}")
    assert save_to(places) == places.latest()


def test_a_load_takes_a_run_or_a_checkpoints_folder_under_any_name(places, tmp_path):
    first, second = save_to(places), save_to(places)
    shutil.copytree(second.path, tmp_path / "best model")

    def found(path):
        candidates = choices_at(Places(path, config=SERIAL)).candidates()
        return [(c.number, c.id) for c in (f.open()[0] for f in candidates)]

    assert found(places.primary.backend.url) == [(1, second.id), (0, first.id)]
    assert found(second.path) == [(1, second.id)]
    assert found(tmp_path / "best model") == [(0, second.id)]
    assert found(tmp_path / "nothing") == []
    (tmp_path / "best model" / "manifest.json").unlink()
    with pytest.raises(CorruptCheckpointError):
        found(tmp_path / "best model")


def test_verify_checks_the_newest_and_does_not_step_back(places):
    with pytest.raises(CheckpointNotFoundError):
        places.verify(None, Meter())
    first, _ = save_to(places), save_to(places)
    flip_bit(places.primary.backend, f"checkpoint.1/{SHARD}")
    with pytest.raises(CorruptCheckpointError, match=SHARD):
        places.verify(None, Meter())
    assert places.verify(0, Meter()) == first
    assert places.previous().manifest.id == first.id


def test_a_failed_prune_warns_and_never_fails_the_save(disk_store, monkeypatch, caplog):
    def deny(*args):
        raise StorageError("denied")

    places = Places(disk_store.url, keep=1, config=SERIAL)
    monkeypatch.setattr("ckptmgr.storage.run.pruning.remove_checkpoint", deny)
    assert [save_to(places), save_to(places)] == places.list()
    assert "pruning failed: denied" in caplog.text


def test_prune_defaults_to_the_managers_rule(disk_store, places):
    saved = [save_to(places) for _ in range(3)]
    assert places.prune() == []
    assert Places(disk_store.url, keep=2, config=SERIAL).prune() == saved[:1]


class Selects(Rule):
    def __init__(self, pick):
        self.pick = pick

    def select(self, checkpoints, now):
        return self.pick(checkpoints[0])


def test_a_users_rule_may_return_records_for_numbers(places):
    saved = [save_to(places) for _ in range(3)]
    assert places.prune(Selects(lambda first: [first]) | 1) == [saved[1]]


@pytest.mark.parametrize("pick", [lambda c: {c.id}, lambda c: [True], lambda c: None, lambda c: 0])
def test_a_users_rule_that_returns_no_numbers_removes_nothing(places, pick):
    saved = [save_to(places) for _ in range(3)]
    for rule in (Selects(pick), Selects(pick) | 1):
        with pytest.raises(ConfigError, match=r"Selects\.select"):
            places.prune(rule)
    assert places.list() == saved
