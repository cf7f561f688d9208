"""A run whose weights went NaN keeps its last good checkpoint."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager, PerRank, keep_best
from ckptmgr.cli.app import run as command
from ckptmgr.pipeline.save.snapshot import Snapshot
from ckptmgr.state.save.capture import capture
from ckptmgr.state.save.roles import mark_parameters
from tests.support.processes import run_ranks

NAN = float("nan")


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return {"inner": self.model.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["inner"])


def holding(value):
    model = nn.Module()
    model.w = nn.Parameter(value, requires_grad=False)
    return model


def save(manager, objs, how="save", **labels):
    if how == "save":
        return manager.save(objs, **labels)
    return manager.save_async(objs, overlap=how == "overlap", **labels).result()


def save_series(manager, pattern, **labels):
    """A checkpoint for each letter: "n" has NaN."""
    for letter in pattern:
        manager.save({"model": holding(torch.tensor([NAN if letter == "n" else 1.0]))}, **labels)
    return [checkpoint.number for checkpoint in manager.list()]


@pytest.mark.parametrize("how", ["save", "async"])
def test_nan_is_told_from_every_other_value_of_each_type(tmp_path, how):
    names = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    names += ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
    with CheckpointManager(tmp_path) as manager:
        for dtype in (getattr(torch, name) for name in names):
            largest = torch.finfo(dtype).max
            extremes = torch.tensor([largest, -largest, 0, -0.0, torch.inf], dtype=torch.float64)
            extremes = extremes.to(dtype)
            good = extremes[:4] if extremes.isnan().any() else extremes
            assert not save(manager, {"m": holding(good)}, how).saw_nan, dtype
            bad = torch.tensor([1, -NAN, 1]).to(dtype)
            assert save(manager, {"m": holding(bad)}, how).saw_nan, dtype


@pytest.mark.parametrize("how", ["save", "async", "overlap"])
@pytest.mark.parametrize("wrap", [lambda m: m, Wrapper, nn.Module.state_dict])
def test_one_bad_parameter_among_many_is_seen(tmp_path, how, wrap):
    model = nn.Sequential(nn.Linear(1500, 1500), *(nn.Linear(3, 3) for _ in range(100)))
    objs = {"model": wrap(model), "optimizer": torch.optim.SGD(model.parameters())}
    with CheckpointManager(tmp_path, config={"aio": {"block_size": 1 << 20}}) as manager:
        assert not save(manager, objs, how).saw_nan
        for part in (model[0].weight.data[1200:1210], model[77].bias.data):
            part.fill_(NAN)
            assert save(manager, objs, how).saw_nan
            part.zero_()


def test_a_parameter_is_known_behind_a_wrapper_or_within_a_subclass_whatever_its_name(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    manager = CheckpointManager(tmp_path)
    for value in (1.0, NAN):
        plain = torch.tensor([value])
        for model in (Wrapper(holding(plain)), holding(TwoTensor(plain, plain.clone()))):
            assert manager.save({"model": model}).saw_nan == (value != 1)


def test_nan_outside_the_parameters_does_not_count(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("best", torch.tensor(NAN))
    model.loss = nn.BCELoss(weight=torch.tensor([NAN]))
    objs = {"model": model, "losses": torch.tensor([NAN]), "log": {"loss": torch.tensor(NAN)}}
    objs["wrapped"] = Wrapper(nn.BatchNorm1d(1))
    objs["wrapped"].model.running_var.fill_(NAN)
    saved = CheckpointManager(tmp_path).save(objs, metrics={"loss": NAN})
    assert not saved.saw_nan and "saw_nan" not in Path(saved.path, "manifest.json").read_text()


def test_an_overlapped_save_judges_its_snapshot_and_not_the_next_step(tmp_path, gate_at, writes):
    model = nn.Linear(2, 2)
    optimizer, copies = torch.optim.SGD(model.parameters()), gate_at(Snapshot, "copy_rest")
    model.weight.grad = torch.full((2, 2), NAN)
    with CheckpointManager(tmp_path) as manager:
        future = manager.save_async({"model": model, "optimizer": optimizer}, overlap=True)
        copies.open()
        optimizer.step()
        writes.open()
    assert model.weight.isnan().all() and not future.result().saw_nan


def test_it_warns_shows_in_ls_and_stays_readable_for_the_release(
    tmp_path, caplog, capsys, on_release
):
    manager = CheckpointManager(tmp_path)
    save_series(manager, "g")
    manager.resume({"model": holding(torch.zeros(1))})
    assert "NaN" not in caplog.text
    save_series(manager, "n")
    assert "checkpoint.1 has NaN" in caplog.text
    caplog.clear()
    assert manager.resume({"model": holding(torch.zeros(1))}).saw_nan
    assert "checkpoint.1 has NaN" in caplog.text
    command(["ls", str(tmp_path)])
    assert ["NaN" in line for line in capsys.readouterr().out.splitlines()] == [False, False, True]
    assert json.loads((tmp_path / "checkpoint.1/manifest.json").read_text())["format"] == 1
    snippet = "import sys, ckptmgr; print(ckptmgr.CheckpointManager(sys.argv[1]).verify().number)"
    assert on_release(snippet, str(tmp_path)).strip() == "1"


@pytest.mark.parametrize("keep", [1, keep_best("loss")], ids=["by number", "by metric"])
def test_a_prune_keeps_the_newest_without_nan_until_there_is_a_newer(tmp_path, keep):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    save_series(CheckpointManager(run), "gg" + "n" * 12)
    with CheckpointManager(
        run, keep=keep, mirrors=[mirror]
    ) as manager:  # It has seen none of them.
        save_series(manager, "nn")
    for path in (run, mirror):
        assert save_series(CheckpointManager(path), "") == [1, 15]
    assert CheckpointManager(run).prune(keep, verify=True) == []
    assert save_series(CheckpointManager(run, keep=keep), "g") == [16]


def test_a_damaged_checkpoint_is_not_the_last_good_one(tmp_path):
    manager = CheckpointManager(tmp_path)
    save_series(manager, "gggnn")
    next((tmp_path / "checkpoint.2").glob("*.safetensors")).unlink()
    manager.prune(1)
    assert save_series(manager, "") == [1, 4]


def test_the_only_checkpoint_without_nan_stays_though_it_is_damaged(tmp_path):
    manager = CheckpointManager(tmp_path)
    save_series(manager, "gnn")
    next((tmp_path / "checkpoint.0").glob("*.safetensors")).unlink()
    assert [checkpoint.number for checkpoint in manager.prune(1)] == [1]


def _on_ranks(rank, folder):
    from torch.distributed.fsdp import fully_shard

    model, own, seen = fully_shard(nn.Linear(8, 8)), holding(torch.zeros(3)), []
    with CheckpointManager(folder) as manager:
        for bad in (None, model.weight.to_local().data, own.w.data):
            if bad is not None and rank == 1:
                bad.fill_(NAN)
            for how, wrapped in (("save", model), ("async", Wrapper(model))):
                seen.append(save(manager, {"m": wrapped, "own": PerRank(own)}, how).saw_nan)
            if bad is not None:
                bad.zero_()
    return seen


def test_nan_on_one_rank_marks_the_checkpoint_for_all(tmp_path):
    assert run_ranks(2, _on_ranks, tmp_path) == [[False, False, True, True, True, True]] * 2


def test_a_wrapper_does_not_unmark_the_parameters_that_an_engines_handler_has_marked():
    captured = capture({"copy": torch.ones(2)}, allow_pickle=False, rank=0, scratch=Path)
    captured.tensors[0].is_parameter = True
    mark_parameters(captured, (), [[torch.nn.Linear(1, 1)]])
    assert captured.tensors[0].is_parameter
