"""A checkpoint that names a device which this machine lacks is not damaged."""

import pytest
import torch

from ckptmgr import CheckpointManager, UnsupportedFormatError, UnsupportedTypeError
from ckptmgr.state.handlers import generators, scalars

ABSENT = "xpu" if torch.cuda.is_available() else "cuda"


def test_a_generator_of_an_absent_device_stops_the_resume(tmp_path, monkeypatch):
    manager, generator = CheckpointManager(tmp_path), torch.Generator()
    manager.save({"state": {"noise": None}, "step": 1})
    with monkeypatch.context() as patch:
        patch.setattr(generators, "generator_kind", lambda _: f"torch:{ABSENT}")
        manager.save({"state": {"noise": generator}, "step": 2})
    objs = {"state": {"noise": None}, "step": 0}
    with pytest.raises(UnsupportedTypeError, match=f"generator of the device '{ABSENT}'"):
        manager.resume(objs)
    assert objs["step"] == 0
    assert torch.equal(manager.load()["state"]["noise"], generator.get_state())
    del objs["state"]
    assert manager.resume(objs).number == 1 and objs["step"] == 2


def test_a_device_of_an_absent_plugin_stops_the_resume(tmp_path, monkeypatch):
    manager = CheckpointManager(tmp_path)
    manager.save({"device": None})
    monkeypatch.setitem(scalars.TO_TEXT, "torch_device", lambda _: "npu:1")
    manager.save({"device": torch.device("cpu")})
    with pytest.raises(UnsupportedFormatError, match="npu"):
        manager.resume({"device": None})
