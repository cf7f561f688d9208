"""Checkpoints that format 2 wrote, which every later version must load."""

import base64
import json

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, RNGState
from ckptmgr.format.features import FEATURES
from tests.samples.format2 import (
    CODES,
    FOLDER,
    LATER_BATCHES,
    RECIPE,
    SCALE,
    compressible,
    prepared_loader,
)
from tests.state.compare import assert_same
from tests.support.subclasses import Recipe, Rows
from tests.support.threads import run_threads
from tests.support.training import ROOT
from tests.test_docs import examples_of


@pytest.mark.filterwarnings("ignore:.*quantized")
def test_each_type_resumes():
    pytest.importorskip("omegaconf")
    objs = {"rows": Rows.random(4, 2), "recipe": Recipe()}
    objs["rows"].recipe = RECIPE
    objs |= dict.fromkeys(["quantized", "config", "stream", "version"])
    CheckpointManager(FOLDER / "types").resume(objs)
    assert torch.equal(objs["rows"].plain(), CODES * SCALE + 0.5)
    assert torch.equal(objs["quantized"].dequantize(), SCALE)
    assert (objs["recipe"], objs["config"].peak, objs["stream"].read()) == (RECIPE, 0.1, b"abc")
    assert objs["version"] > "2.9"


def test_each_rank_gets_its_own_keys():
    def resumes(rank):
        model, keyed = torch.nn.Linear(1, 1, bias=False), PerRank(None, key=rank)
        objs = {"model": model, "stages": {f"stage{rank}": None}, "keyed": keyed}
        CheckpointManager(FOLDER / "keys").resume(objs)
        return model.weight.item(), objs["stages"], keyed.value

    assert run_threads(2, resumes) == [(0, {"stage0": 0}, 1), (1, {"stage1": 1}, 0)]


def test_an_adapter_resumes_onto_its_base():
    model = torch.nn.Linear(2, 4)
    model.weight = torch.nn.Parameter(CODES * SCALE, requires_grad=False)
    CheckpointManager(FOLDER / "adapter").resume({"model": model})
    assert model.bias.tolist() == [3] * 4


def test_compressed_shards_give_every_bit():
    pytest.importorskip("zstandard")
    assert_same(ckptmgr.load(FOLDER / "compressed"), compressible())
    files = json.loads((FOLDER / "compressed/checkpoint.0/index.json").read_text())["shared"][
        "files"
    ]
    widths = b"".join(base64.b64decode(record["frames"]["widths"]) for record in files)
    assert set(widths) == {0, 1, 2, 4, 8}


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_prepared_loader_goes_on_within_its_epoch():
    pytest.importorskip("accelerate")
    torch.manual_seed(1)
    objs = {"loader": prepared_loader(), "rng": RNGState()}
    CheckpointManager(FOLDER / "loader").resume(objs)
    assert [batch.tolist() for _ in range(2) for batch in objs["loader"]] == LATER_BATCHES


def test_every_feature_has_a_sample_and_a_row_in_the_docs():
    manifests = [json.loads(path.read_text()) for path in FOLDER.glob("*/*/manifest.json")]
    assert {name for manifest in manifests for name in manifest["requires"]} == FEATURES.keys()
    page = (ROOT / "docs/format.md").read_text()
    assert [name for name in FEATURES if f"| `{name}` | " not in page] == []


def test_the_reader_of_the_docs_reads_compressed_shards():
    pytest.importorskip("zstandard")
    exec(examples_of(ROOT / "docs/format.md")[0], reader := {})
    for name in ("torch.uint8", "torch.float32", "torch.float64", "noise"):
        found = reader["read_tensor"](FOLDER / "compressed/checkpoint.0", f"{name}/")
        assert found.tolist() == compressible()[name].tolist()
