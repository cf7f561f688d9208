"""Which checkpoint a path and a number mean, and what a fallback records."""

import pytest

from ckptmgr import CheckpointNotFoundError, ConfigError, CorruptCheckpointError
from ckptmgr.storage.backends import open_backend
from tests.support.runs import SERIAL, open_run, save


@pytest.fixture
def run(disk_store):
    run = open_run(disk_store.open())
    for step in range(2):
        save(run, step)
    return run


def test_a_choice_stays_when_a_newer_checkpoint_arrives(run):
    selection = run.select()
    assert selection.falls_back
    assert selection.choose().best.number == 1
    save(run, 2)
    assert not selection.falls_back
    assert [checkpoint.number for checkpoint, _ in selection.readable()] == [1]


def test_a_load_records_the_damage_that_it_passes_and_latest_does_not(run):
    run.backend.remove("checkpoint.1/manifest.json")
    damage = run.catalog.damage
    assert run.select().latest().number == 0
    assert (damage.numbers, damage.forbids_reuse) == (set(), False)
    assert next(run.select().readable())[0].number == 0
    assert (damage.numbers, damage.forbids_reuse) == ({1}, True)
    with pytest.raises(CorruptCheckpointError, match=r"manifest\.json is missing"):
        run.select(1).latest()


def test_a_checkpoints_own_folder_means_only_that_checkpoint(run):
    first, second = run.list()
    folder = open_run(open_backend(first.path, config=SERIAL))
    for number in (None, 0, first):
        selection = folder.select(number, or_folder=True)
        assert (selection.latest(), selection.falls_back) == (first, False)
    with pytest.raises(ConfigError, match="Leave the number out"):
        folder.select(second, or_folder=True).choose()


def test_an_empty_run_has_no_latest_and_nothing_to_choose(disk_store):
    run = open_run(disk_store.open())
    assert run.select().latest() is None
    with pytest.raises(CheckpointNotFoundError, match="Check the path and the prefix"):
        run.select().choose()
