"""A run that is wiped under a manager uses its numbers again, for other checkpoints."""

import shutil

import pytest

from ckptmgr import CheckpointManager, StorageError


def test_a_number_that_was_deleted_once_is_mirrored_again(tmp_path):
    path, mirror = tmp_path / "path", tmp_path / "mirror"
    with CheckpointManager(path, mirrors=[mirror]) as manager:
        manager.delete(manager.save({"x": 0}))
        manager.wait()
        shutil.rmtree(path)
        shutil.rmtree(mirror, ignore_errors=True)
        assert manager.latest() is None
        saved = manager.save({"x": 1})
    assert (saved.number, CheckpointManager(mirror).verify().id) == (0, saved.id)


def test_wait_raises_if_the_mirror_has_only_the_earlier_holder_of_the_number(tmp_path):
    path, mirror = tmp_path / "path", tmp_path / "mirror"
    manager = CheckpointManager(path, mirrors=[mirror])
    first = manager.save({"x": 0})
    manager.wait()
    shutil.rmtree(path)
    CheckpointManager(path).save({"x": 1})
    with pytest.raises(StorageError, match="lacks checkpoint 0"):
        manager.close()
    assert CheckpointManager(mirror).verify().id == first.id
