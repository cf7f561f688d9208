"""`restore` into a model that has changed: `rename`, `on_shape`, and the report of both."""

import copy
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from ckptmgr import ConfigError, ResumeReport, StateMismatchError, restore
from tests.state.compare import assert_same


def layers(*names, widths=(4, 4, 4, 4)):
    made = [nn.Linear(a, b) for a, b in pairwise(widths)]
    return nn.Sequential(OrderedDict(zip(names, made, strict=False)))


def with_optimizer(model, kind=torch.optim.AdamW):
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.1)}


def train(objs, steps=2):
    losses = []
    for step in range(steps):
        objs["optimizer"].zero_grad()
        loss = objs["model"](torch.arange(8.0).view(2, 4) + step).square().mean()
        loss.backward()
        objs["optimizer"].step()
        losses.append(loss.item())
    return losses


@pytest.fixture
def saved(manager):
    objs = with_optimizer(layers("l1", "l10", "head"))
    train(objs)
    return manager.save(objs).path, objs


@pytest.mark.parametrize(
    ("names", "rename"),
    [
        (("a", "l10", "head"), {"model/l1": "model/a"}),
        (("l10", "l1", "head"), {"model/l1": "model/l10", "model/l10.": "model/l1."}),
        (("l10", "l11", "head"), {"model/l1": "model/l10", "model/l10": "model/l11"}),
        (("x1", "x10", "head"), lambda path: path.replace("model/l", "model/x")),
    ],
)
def test_renamed_layers_train_on_exactly(saved, names, rename):
    path, old = saved
    new = with_optimizer(layers(*names))
    assert restore(path, new, rename=rename).report == ResumeReport()
    assert train(new, 3) == train(old, 3)


def test_a_model_becomes_a_part_of_another_and_a_part_becomes_the_model(saved):
    path, old = saved
    outer = nn.Sequential(OrderedDict(body=layers("l1", "l10", "head"), new=nn.Linear(4, 2)))
    objs, fresh = with_optimizer(outer), outer.new.weight.clone()
    restore(path, objs, rename={"model": "model/body", "model/new": None})
    assert_same(dict(outer.body.state_dict()), dict(old["model"].state_dict()))
    assert outer.new.weight.equal(fresh)
    assert outer.new.weight not in objs["optimizer"].state
    state = objs["optimizer"].state[outer.body.l10.bias]
    assert_same(state, old["optimizer"].state[old["model"].l10.bias])

    part = with_optimizer(nn.Linear(4, 4))
    restore(path, part, rename={"model": None, "model/l10": "model"})
    assert part["model"].weight.equal(old["model"].l10.weight)
    assert_same(part["optimizer"].state[part["model"].bias], state)


def test_a_moving_average_takes_the_place_of_the_model(manager):
    objs = {"model": nn.Linear(2, 2), "ema": nn.Linear(2, 2)}
    live = nn.Linear(2, 2)
    restore(manager.save(objs).path, {"model": live}, rename={"ema": "model"})
    assert live.weight.equal(objs["ema"].weight)


def test_a_head_that_is_left_alone_keeps_its_values_and_gets_no_state(saved):
    path, old = saved
    for widths in (4, 4, 4, 4), (4, 4, 4, 7):
        new = with_optimizer(layers("l1", "l10", "head", widths=widths))
        head = copy.deepcopy(new["model"].head.state_dict())
        assert restore(path, new, rename={"model/head": None}).report == ResumeReport()
        assert_same(new["model"].head.state_dict(), head)
        assert new["model"].l10.weight.equal(old["model"].l10.weight)
        assert len(new["optimizer"].state) == 4
        train(new)


def test_a_new_learning_rate_is_left_alone(saved):
    new = with_optimizer(layers("l1", "l10", "head"))
    new["optimizer"].param_groups[0]["lr"] = 0.5
    restore(saved[0], new, rename={"optimizer/param_groups/0/lr": None})
    assert new["optimizer"].param_groups[0]["lr"] == 0.5
    assert len(new["optimizer"].state) == 6


def test_the_state_dict_of_an_optimizer_follows_its_parameters_keys(manager):
    old, new = with_optimizer(layers("a", "b")), with_optimizer(layers("b", "a"))
    train(old)
    path = manager.save(old | {"optimizer": get_optimizer_state_dict(*old.values())}).path
    new["optimizer"] = get_optimizer_state_dict(*new.values())
    restore(path, new, rename={"model/a": "model/b", "model/b": "model/a"})
    wanted = old["optimizer"].state[old["model"].a.weight]["exp_avg"]
    assert new["optimizer"]["state"]["b.weight"]["exp_avg"].equal(wanted)


def test_the_weights_of_an_engine_go_into_a_changed_module(manager):
    """What the refusal of an engine advises. Its tree is a dict of this form."""
    old = layers("a", "head")
    engine = {"deepspeed_stage": 2, "module": old, "fp32": old.state_dict(), "global_steps": 3}
    path = manager.save({"model": engine}).path
    new = layers("b", "head", widths=(4, 4, 7))
    rename = {"model": None, "model/module": "model", "model/module/a": "model/b"}
    restore(path, {"model": new}, rename=rename, on_shape="overlap")
    assert new.b.weight.equal(old.a.weight) and new.head.bias[:4].equal(old.head.bias)
    with pytest.raises(StateMismatchError, match="missing in the checkpoint"):
        restore(path, {"model": layers("b", "head", "more")}, rename=rename)


def test_a_function_that_gives_none_is_told_what_it_left_out(saved, caplog):
    new = with_optimizer(layers("l1", "l10", "head"))
    restore(saved[0], new, rename=lambda path: path)
    assert not caplog.text
    restore(saved[0], new, rename={"model/l1.weight": "model/l1.weight"}.get)
    assert "gave None for 'model/l1.bias', 'model/l10.weight'" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rename": {"l1": "a"}}, "matches nothing"),
        ({"rename": {"model/l": "model/a"}}, "matches nothing"),
        ({"rename": {"model/haed": None}}, "matches nothing"),
        ({"rename": {"model/l1": "modle/l1"}}, "matches nothing"),
        ({"rename": {"model/l1": "model/a", "model/l10": "model/a"}}, "maps both"),
        ({"rename": {"model": None, "optimizer": None}}, "leaves nothing"),
        ({"rename": {"optimizer/state/model/l1": "optimizer/state/model/a"}}, "follows its"),
        ({"rename": {"model": 3}}, "no key path"),
        ({"rename": [("a", "b")]}, "must be a function"),
        ({"rename": lambda path: False}, "Return a key path"),
        ({"on_shape": "pad"}, "'skip' or 'overlap'"),
    ],
)
def test_a_wrong_option_raises_and_changes_nothing(saved, options, words):
    new = with_optimizer(layers("l1", "l10", "head"))
    before = copy.deepcopy(new["model"].state_dict())
    with pytest.raises(ConfigError, match=words):
        restore(saved[0], new, strict=False, **options)
    assert_same(new["model"].state_dict(), before)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.RMSprop])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_overlap_fills_the_common_box_and_zeroes_the_rest_of_the_state(manager, kind, has_stepped):
    old = with_optimizer(layers("a", "b", widths=(4, 5, 3)), kind)
    new = with_optimizer(layers("a", "b", widths=(4, 2, 6)), kind)
    train(old)
    train(new, has_stepped)
    wanted = new["model"].b.weight.detach().clone()
    wanted[:3] = old["model"].b.weight.detach()[:, :2]
    report = restore(manager.save(old).path, new, on_shape="overlap").report
    assert new["model"].b.weight.equal(wanted)
    assert {"model/b.weight", "optimizer/state/model/b.weight"} < set(report.resized)
    state, before = (each["optimizer"].state[each["model"].b.weight] for each in (new, old))
    assert state.keys() == before.keys() and state["step"] == 2
    for key in state.keys() - {"step"}:
        assert state[key][:3].equal(before[key][:, :2]) and not state[key][3:].any()
    train(new)


def test_skip_leaves_a_tensor_of_another_shape_and_its_state_out(saved):
    path, old = saved
    new = with_optimizer(layers("l1", "l10", "head", widths=(4, 4, 4, 7)))
    head = new["model"].head.weight.clone()
    with pytest.raises(StateMismatchError, match="restore with on_shape"):
        restore(path, new, strict=False)
    assert "model/head.bias" in restore(path, new, on_shape="skip").report.resized
    assert new["model"].head.weight.equal(head) and len(new["optimizer"].state) == 4
    assert new["model"].l1.weight.equal(old["model"].l1.weight)
    train(new)


def test_a_tied_vocabulary_grows_and_stays_tied(manager):
    def tied(size):
        model = nn.ModuleDict({"embed": nn.Embedding(size, 3), "head": nn.Linear(3, size)})
        model.head.weight = model.embed.weight
        return model

    old, new = tied(5), tied(8)
    added = new.embed.weight[5:].clone()
    restore(manager.save({"model": old}).path, {"model": new}, on_shape="overlap")
    assert new.head.weight is new.embed.weight
    assert new.embed.weight.equal(torch.cat([old.embed.weight, added]))


def test_a_resume_reports_what_did_not_match(manager, saved):
    assert manager.resume(with_optimizer(layers("l1", "l10", "head"))).report == ResumeReport()
    new = {"model": layers("l1", "l10", "top"), "ema": nn.Linear(1, 1)}
    report = manager.resume(new, strict=False).report
    assert set(report.missing) == {"model/top.weight", "model/top.bias", "ema"}
    assert set(report.unexpected) == {"model/head.weight", "model/head.bias"}
    assert manager.latest().report is None
