"""A pin reaches the mirror whatever is damaged, since one copy may make up for the other."""

import shutil
import time

import pytest

from ckptmgr import CheckpointManager, CorruptCheckpointError


@pytest.mark.parametrize("damaged", ["path", "mirror"])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_pin_reaches_the_mirror_of_a_damaged_checkpoint(tmp_path, damaged, is_known):
    with CheckpointManager(tmp_path / "path", mirrors=[tmp_path / "mirror"]) as manager:
        for step in range(2):
            manager.save({"step": step})
        manager.wait()
        index = tmp_path / damaged / "checkpoint.0/index.json"
        index.write_bytes(index.read_bytes()[::-1])
        if is_known:
            with pytest.raises(CorruptCheckpointError):
                manager.verify(0)
        manager.pin(0)
    assert [c.pinned for c in CheckpointManager(tmp_path / "mirror").list()] == [True, False]


def test_a_pin_reaches_the_mirror_of_a_run_that_took_the_place_of_a_wiped_one(tmp_path):
    path, mirror = tmp_path / "path", tmp_path / "mirror"
    with CheckpointManager(path, mirrors=[mirror]) as manager:
        manager.save({"step": 0})
        manager.resume({"step": 0})
        manager.save({"step": 1})
        manager.wait()
        shutil.rmtree(path)
        shutil.rmtree(mirror)
        with CheckpointManager(path, mirrors=[mirror]) as other:
            other.save({"step": 100})
        manager.pin(0)
        # No wait, whose second pass would make up for a first that missed the pin.
        deadline = time.monotonic() + 30
        while not CheckpointManager(mirror).latest().pinned:
            assert time.monotonic() < deadline
            time.sleep(0.02)
