"""Checkpoints that format 2 wrote, which every later version must load."""

import pytest
import torch

from ckptmgr import CheckpointManager, PerRank
from tests.samples.format2 import CODES, FOLDER, RECIPE, SCALE
from tests.support.subclasses import Recipe, Rows
from tests.support.threads import run_threads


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


@pytest.mark.parametrize("name", ["types", "keys", "adapter"])
def test_the_release_refuses_them_and_sees_no_damage(on_release, name):
    snippet = """
        import sys
        try:
            ckptmgr.load(sys.argv[1])
        except ckptmgr.UnsupportedFormatError:
            print("refused")
    """
    assert on_release(snippet, FOLDER / name).strip() == "refused"
