"""Once another rank has failed, a save writes no further file, of any kind."""

from pathlib import Path

import pytest

from ckptmgr import CheckpointManager, CoordinationError
from ckptmgr.distributed.collective import Collective


class Notes:
    def serialize(self, folder):
        for name in ("a.txt", "b.txt"):
            (Path(folder) / name).write_text(name)

    def deserialize(self, folder):
        pass


@pytest.mark.parametrize("written", [1, 2], ids=["before a user's file", "before the index"])
def test_a_save_stops_at_the_next_file(tmp_path, monkeypatch, written):
    seen = []

    def check(self):
        seen.append(sum(bool(p.stat().st_size) for p in tmp_path.glob("**/files/notes/*.txt")))
        if seen[-1] >= written:
            raise CoordinationError("rank 1 has failed")

    monkeypatch.setattr(Collective, "check", check)
    with CheckpointManager(tmp_path, config={"writer": {"io_multiplier": 1}}) as manager:
        with pytest.raises(CoordinationError, match="rank 1 has failed"):
            manager.save({"notes": Notes()})
        assert (max(seen), manager.list()) == (written, [])
