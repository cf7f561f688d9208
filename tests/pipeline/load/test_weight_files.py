"""The tensors within the safetensors files of an object that serializes itself."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckptmgr
from ckptmgr import CheckpointManager, CorruptCheckpointError, StateMismatchError
from ckptmgr.cli.app import run as command


class Folder:
    def __init__(self, files):
        self.files = files

    def serialize(self, target):
        for name, content in self.files.items():
            if isinstance(content, bytes):
                (target / name).write_bytes(content)
            else:
                save_file(content, target / name)

    def deserialize(self, source):
        raise AssertionError


def net():
    model = torch.nn.Sequential(torch.nn.Embedding(300, 100), torch.nn.Linear(100, 300))
    model[1].weight = model[0].weight
    return model


def save(run, model):
    files = {
        "config.json": b"{}",
        "model-00001-of-00002.safetensors": {"0.weight": model[0].weight.data},
        "model-00002-of-00002.safetensors": {"1.bias": model[1].bias.data},
    }
    with CheckpointManager(run) as manager:
        return manager.save({"model": Folder(files)})


def test_open_load_restore_and_export_see_the_weights(tmp_path):
    save(run := tmp_path / "run", model := net())
    with ckptmgr.open_checkpoint(run) as reader:
        assert list(reader) == ["model/0.weight", "model/1.bias", "model/config.json"]
        assert torch.equal(reader.slice("model/0.weight")[200:, 3], model[0].weight[200:, 3])
    assert torch.equal(ckptmgr.load(run, keys=["model/1"])["model"]["1.bias"], model[1].bias)
    assert len(ckptmgr.load(run)["model"]) == 3  # The whole object is its files.
    ckptmgr.restore(run, {"model": (fresh := net())})
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    ckptmgr.export_checkpoint(run, tmp_path / "w.pt", key="model", dtype="float16")
    halves = {"0.weight": model[0].weight.half(), "1.bias": model[1].bias.half()}
    torch.testing.assert_close(torch.load(tmp_path / "w.pt"), halves, rtol=0, atol=0)


def test_diff_names_the_weight_that_changed(tmp_path, capsys):
    first = save(tmp_path, model := net())
    model[1].bias.data[7] += 1
    second = save(tmp_path, model)
    assert command(["diff", str(tmp_path), str(first.number), str(second.number), "--stats"]) == 0
    shown = capsys.readouterr().out
    assert "model/1.bias" in shown
    assert "1 changed, 0 added, 0 removed, 2 the same" in shown


@pytest.mark.parametrize("at", [10, -1], ids=["header", "tensor"])
def test_damage_is_found_and_a_restore_falls_back(tmp_path, at):
    older, newer = save(tmp_path, net()), save(tmp_path, net())
    file = Path(newer.path, "files/model/model-00001-of-00002.safetensors")
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptCheckpointError), ckptmgr.open_checkpoint(newer.path) as reader:
        reader["model/0.weight"]
    assert ckptmgr.restore(tmp_path, {"model": net()}).number == older.number


def test_a_file_that_only_has_the_name_stays_a_file(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save({"model": Folder({"model.safetensors": b"mine"})})
        with manager.open() as reader:
            assert dict(reader.items()) == {"model/model.safetensors": b"mine"}
        with pytest.raises(StateMismatchError):
            manager.resume({"model": net()})
