import numpy as np
import pytest
import torch

from ckptmgr import CheckpointManager, PerRank


class Notes:
    def serialize(self, folder):
        (folder / "notes.txt").write_text("twelve bytes")

    def deserialize(self, folder):
        pass


@pytest.fixture
def saved(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(10, 10), torch.nn.Linear(10, 10, bias=False))
    model[1].weight = model[0].weight
    extra = {"betas": (0.9, 0.99), "array": np.zeros((100, 50), "<f4"), "worst": float("inf")}
    with CheckpointManager(tmp_path) as manager:
        manager.save({"model": model, "extra": extra, "own": PerRank(7), "notes": Notes()}, step=3)
    return tmp_path


def test_it_shows_the_tree_and_reads_no_tensor_bytes(cli, saved):
    for shard in saved.glob("*/*.safetensors"):
        shard.unlink()
    lines = [" ".join(line.split()) for line in cli("show", saved).out.splitlines()]
    assert lines[lines.index("") + 1 :] == [
        "model 3 tensors 440 B",
        "0.weight float32 [10, 10] 400 B",
        "0.bias float32 [10] 40 B",
        "1.weight tied to 0.weight",
        "extra 4 values 20 kB",
        "betas [0.9, 0.99]",
        "array ndarray <f4 [100, 50] 20 kB",
        "worst inf",
        "own 1 value",
        "rank 0 7",
        "notes 1 file 12 B",
        "notes.txt file 12 B",
    ]


def test_key_and_depth_narrow_it(cli, saved):
    items = cli("show", saved, "--key", "model", "--json").json["items"]
    assert items[1] == {
        "path": ["model", "0.bias"],
        "kind": "tensor",
        "dtype": "float32",
        "shape": [10],
        "nbytes": 40,
    }
    assert items[2]["tied_to"] == ["model", "0.weight"]
    assert cli("show", saved, "--key", "extra/worst", "--json").json["items"][0]["value"] is None
    tops = cli("show", saved, "--depth", 1, "--json").json["items"]
    assert [(top["path"], top["nbytes"]) for top in tops[:2]] == [
        (["model"], 440),
        (["extra"], 20000),
    ]
    assert "0.bias" not in cli("show", saved, "--depth", 1).out
    assert cli("show", saved, "--key", "modle").is_error(1, "'model'")
    assert cli("show", saved, "--key", "model/none").is_error(1, "model/none")
