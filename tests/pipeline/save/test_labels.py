"""What `metadata` turns into JSON."""

import dataclasses
import enum
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from ckptmgr import CheckpointManager, ConfigError


def stored(folder, metadata):
    CheckpointManager(folder).save({}, metadata=metadata)
    return CheckpointManager(folder).latest().metadata


def test_namespaces_dataclasses_and_paths_become_json(tmp_path):
    Model = dataclasses.make_dataclass("Model", ["dtype", "labels", "layers", "mode"])
    model = Model(torch.bfloat16, {0: "cat"}, {"v", "q"}, enum.Enum("Mode", "FAST").FAST)
    assert stored(tmp_path, Namespace(data=Path("a/b"), model=model)) == {
        "data": "a/b",
        "model": {
            "dtype": "torch.bfloat16",
            "labels": {"0": "cat"},
            "layers": ["q", "v"],
            "mode": "FAST",
        },
    }


def test_configs_are_resolved(tmp_path):
    create = pytest.importorskip("omegaconf").OmegaConf.create
    config = create({"lr": 0.1, "steps": ["${lr}"], "later": "???"})
    assert stored(tmp_path, config) == {"lr": 0.1, "steps": [0.1], "later": "???"}
    with pytest.raises(ConfigError, match="to_container"):
        stored(tmp_path, {"config": create({"lr": "${nowhere}"})})
