import re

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


def test_key_takes_dotted_prefixes_and_stars(cli, tmp_path):
    names = ["h.1.weight", "h.1.bias", "h.10.bias"]
    with CheckpointManager(tmp_path) as manager:
        manager.save({"model": dict.fromkeys(names, 1), "ema": {"h.1.bias": 2}})

    def shown(key):
        items = cli("show", tmp_path, "--key", key, "--json").json["items"]
        return ["/".join(item["path"]) for item in items]

    assert shown("model/h.1") == ["model/h.1.weight", "model/h.1.bias"]
    assert shown("*.bias") == ["model/h.1.bias", "model/h.10.bias", "ema/h.1.bias"]
    assert cli("show", tmp_path, "--key", "ema/h").out.split()[-5:] == [
        "ema",
        "1",
        "value",
        "h.1.bias",
        "2",
    ]
    assert cli("show", tmp_path, "--key", "model/h.1.bi").is_error(1, "nothing under")


def test_at_80_columns_no_name_is_broken_in_mid_word(cli, tmp_path, monkeypatch):
    long = "base_model.model.model.layers.31.self_attn.q_proj.lora_A.default.weight"
    longer, weight = f"vision_tower.{long}", torch.ones(30, 20)
    with CheckpointManager(tmp_path) as manager:
        manager.save({"model": {long: weight, longer: weight + 1, "head": weight, "s": "a b " * 9}})
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    text = re.sub(r"\x1b\[[\d;]*m", "", cli("show", tmp_path).out)
    assert max(map(len, text.splitlines())) <= 80
    words = text.split()
    assert words.count(long) == 2 and text.count("float32 [30, 20]") == 2
    at = next(at for at, word in enumerate(words) if word.startswith("vision_tower"))
    assert words[at].endswith(".") and words[at] + words[at + 1] == longer
