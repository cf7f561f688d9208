"""A save into a long run looks at few of its folders, and still sees what others do there."""

import os
import shutil

import pytest

from ckptmgr import CheckpointManager
from ckptmgr.storage.backends import disk
from ckptmgr.storage.catalog import relisting


@pytest.fixture(autouse=True)
def three_are_a_long_run(monkeypatch):
    monkeypatch.setattr(relisting, "_LONG", 2)


def filled(folder, **options):
    manager = CheckpointManager(folder, **options)
    for step in range(6):
        manager.save({"step": step})
    return manager


@pytest.mark.parametrize("keep", [None, 5])
def test_a_save_does_not_look_at_every_folder(tmp_path, monkeypatch, keep):
    manager, scan, scanned = filled(tmp_path, keep=keep), disk._scan, []
    monkeypatch.setattr(disk, "_scan", lambda *args: (scanned.append(args[0]), scan(*args))[1])
    assert manager.save({"step": 6}).number == 6
    assert scanned
    assert str(tmp_path) not in scanned
    assert [c.number for c in manager.list()] == list(range(7))[-(keep or 7) :]


def test_it_sees_what_a_full_listing_sees(tmp_path):
    catalog = filled(tmp_path)._replicated.primary.catalog
    for change in (
        lambda: shutil.rmtree(tmp_path / "checkpoint.5"),
        lambda: (tmp_path / "checkpoint.9").mkdir(),
        lambda: (tmp_path / "checkpoint.10.tmp").mkdir(),
        lambda: (tmp_path / "checkpoint.11").touch(),
        lambda: (tmp_path / "checkpoint.clock.tmp").mkdir(),
        lambda: os.rename(tmp_path / "checkpoint.9", tmp_path / "notes"),
        lambda: (tmp_path / "checkpoint.12").symlink_to("notes"),
        lambda: (tmp_path / "checkpoint.13").symlink_to("nowhere"),
    ):
        before = catalog.names()
        change()
        assert catalog.relisting.after(before) == catalog.names() != before


def test_a_number_is_never_taken_twice_after_a_wrong_guess(tmp_path):
    manager, other = filled(tmp_path), CheckpointManager(tmp_path)
    assert [other.save({"step": 0}).number for _ in range(2)] == [6, 7]
    other.delete(6)
    assert manager.save({"step": 1}).number == 8
    assert [c.number for c in manager.list()] == [*range(6), 7, 8]
    assert not list(tmp_path.glob("*.tmp"))
    shutil.rmtree(tmp_path)
    assert manager.save({"step": 2}).number == 0
