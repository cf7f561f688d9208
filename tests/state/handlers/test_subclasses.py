"""Tensor subclasses with `__tensor_flatten__`. tests/ecosystem has those of torchao."""

import json

import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, StateMismatchError, UnsupportedTypeError
from ckptmgr.cli.app import run as command
from tests.state.memory import Memory
from tests.support.processes import run_ranks
from tests.support.subclasses import Recipe, Rows


def layer(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


def test_a_module_is_filled_in_place_and_takes_the_saved_context(manager):
    saved, fresh = layer(Rows.random(4, 3, offset=2.0)), layer(Rows.random(4, 3))
    codes = fresh.weight.codes
    manager.save_async({"model": saved}).result()
    manager.resume({"model": fresh})
    assert fresh.weight.codes is codes
    assert torch.equal(fresh.weight.plain(), saved.weight.plain())


def test_load_builds_the_imported_class_with_its_context_and_role():
    weight = nn.Parameter(Rows.random(4, 3, offset=2.0), requires_grad=False)
    loaded = Memory({"w": weight}).load()["w"]
    assert (type(loaded), loaded.recipe) == (Rows, Recipe(offset=2.0))
    assert isinstance(loaded, nn.Parameter) and torch.equal(loaded.plain(), weight.plain())


def test_optimizer_state_that_does_not_exist_yet_is_made():
    def build():
        model = nn.Linear(3, 4)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    saved, fresh, moment = build(), build(), Rows.random(4, 3)
    saved["optimizer"].state[saved["model"].weight]["moment"] = moment
    Memory(saved).resume(fresh)
    made = fresh["optimizer"].state[fresh["model"].weight]["moment"]
    assert torch.equal(made.plain(), moment.plain())


@pytest.mark.parametrize(
    ("at", "name", "advice"), [(1, "antigravity.Rows", "Import"), (4, "this.Recipe", "register")]
)
def test_a_class_that_a_checkpoint_names_is_never_imported(at, name, advice, caplog):
    saved = Memory({"w": (weight := Rows.random(2, 2))})
    node = saved.trees[None]["w"]
    (node if at == 1 else node[4]["context"])[1 if at == 1 else 2] = name
    with pytest.raises(UnsupportedTypeError, match=f"{name}.*{advice}"):
        saved.resume({"w": None})
    assert torch.equal(saved.load()["w"]["codes"], weight.codes)
    assert "dicts of their parts" in caplog.text
    assert name.partition(".")[0] not in __import__("sys").modules


@pytest.mark.parametrize(
    ("saved", "target", "error"),
    [
        (Rows.random(4, 3), torch.zeros(4, 3), "quantize it as it was"),
        (torch.zeros(4, 3), Rows.random(4, 3), "quantize that afterwards"),
        (Rows.random(4, 3), Rows.random(2, 3), "shape"),
        (Rows.random(4, 3), Rows(torch.zeros(4, 3), torch.ones(1), Recipe()), "inner tensor"),
    ],
    ids=range(4),
)
def test_a_target_of_another_kind_raises_before_anything_changes(saved, target, error):
    fresh = {"first": torch.zeros(1), "w": target}
    with pytest.raises(ckptmgr.CheckpointError, match=error):
        Memory({"first": torch.ones(1), "w": saved}).resume(fresh)
    assert fresh["first"] == 0


def test_the_command_shows_and_compares_inner_tensors_and_says_why_it_cannot_export(
    tmp_path, capsys
):
    weight, run = Rows.random(4, 3), str(tmp_path / "run")
    for recipe in (Recipe(), Recipe(offset=1.0)):
        CheckpointManager(run).save({"model": layer(Rows(weight.codes, weight.scale, recipe))})
    assert command(["show", run, "--json"]) == 0
    items = json.loads(capsys.readouterr().out)["items"]
    assert [item["path"][2:] for item in items] == [["codes"], ["scale"]]
    command(["diff", run, "0", "1"])
    assert "model/weight/codes" in capsys.readouterr().out
    with pytest.raises(UnsupportedTypeError, match=r"subclass tensor.*\.pt"):
        ckptmgr.export_checkpoint(run, tmp_path / "model.safetensors")
    ckptmgr.export_checkpoint(run, tmp_path / "model.pt")
    exported = torch.load(tmp_path / "model.pt", weights_only=False)["model"]["weight"]
    assert torch.equal(exported.plain(), weight.plain() + 1)


def whole():
    torch.manual_seed(1)
    return Rows.random(6, 4)


def on_two_ranks(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh, full = init_device_mesh("cpu", (2,)), whole()
    torch.manual_seed(10 + rank)

    def sharded(dim):
        local = Rows.random(*((3, 4), (6, 2))[dim])
        return DTensor.from_local(local, mesh, [Shard(dim)], shape=full.shape, stride=(4, 1))

    by_rows, by_columns = sharded(0), sharded(1)
    for dim, target in enumerate((by_rows, by_columns)):
        CheckpointManager(folder / "whole").resume({"w": target})
        assert torch.equal(target._local_tensor.plain(), full.plain().chunk(2, dim)[rank])
    own = sharded(1)  # each rank has other scales for the same rows
    manager = CheckpointManager(folder / "sharded")
    manager.save({"rows": by_rows, "columns": by_columns, "own": own, "kept": PerRank(own)})
    manager.resume(fresh := {"rows": sharded(1), "own": sharded(1), "kept": PerRank(sharded(1))})
    assert torch.equal(fresh["rows"]._local_tensor.plain(), by_columns._local_tensor.plain())
    for found in (fresh["own"], fresh["kept"].value):
        assert torch.equal(found._local_tensor.plain(), own._local_tensor.plain())
    with pytest.raises(StateMismatchError, match="all ranks"):
        CheckpointManager(folder / f"alone{rank}", process_group=False).save({"w": own})


def test_within_a_dtensor_it_reshards_where_the_inner_tensors_allow(tmp_path):
    CheckpointManager(tmp_path / "whole").save({"w": whole()})
    run_ranks(2, on_two_ranks, tmp_path)
    manager = CheckpointManager(tmp_path / "sharded")
    manager.resume(fresh := {"rows": Rows.random(6, 4), "columns": Rows.random(6, 4)})
    assert all(torch.equal(found.plain(), whole().plain()) for found in fresh.values())
    with pytest.raises(StateMismatchError, match="different values in 'scale'"):
        manager.resume({"own": Rows.random(6, 4)})
    with pytest.raises(StateMismatchError, match="context differs"):
        manager.resume({"rows": Rows.random(6, 4, offset=1.0)})
    with pytest.raises(StateMismatchError, match="layout that saved it"):
        manager.resume({"rows": None})
    assert list(manager.load(keys=["rows"])["rows"]) == ["0:3,0:4", "3:6,0:4"]
