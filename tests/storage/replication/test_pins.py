"""A pin reaches the mirror whatever is damaged, since one copy may make up for the other."""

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
