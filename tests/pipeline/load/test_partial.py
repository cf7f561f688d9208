from dataclasses import dataclass

import pytest
import torch

from ckptmgr import CheckpointManager, PerRank, StateMismatchError, load, register_type
from tests.support.training import assert_same, flip_bit


@dataclass
class Settings:
    rate: float
    depth: int


class Notes:
    def serialize(self, folder):
        for name in ("a.txt", "b.txt"):
            (folder / name).write_text(name)

    def deserialize(self, folder):
        pass


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    register_type(Settings)
    model = torch.nn.ModuleDict({"h": torch.nn.Sequential(*map(torch.nn.Linear, *[[2] * 11] * 2))})
    optimizer = torch.optim.Adam(model.parameters())
    model.h(torch.ones(2)).sum().backward()
    optimizer.step()
    x = {"list": [1, {"a": 2, "b": 3}], 7: "seven", "settings": Settings(0.5, 2)}
    objs = {"model": model, "model.ema": 1, "a*": 2, "ab": 3, "opt": optimizer, "x": x}
    with CheckpointManager(tmp_path_factory.mktemp("run")) as manager:
        return manager.save(
            objs | {"own": PerRank({"t": torch.ones(2), "n": 1}), "n": Notes()}
        ).path


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["model/h.1"], ["h.1.weight", "h.1.bias"]),
        (["model/h.1."], ["h.1.weight", "h.1.bias"]),
        (["model/h.1*.bias", "model/h.0.weight"], ["h.0.weight", "h.1.bias", "h.10.bias"]),
    ],
)
def test_a_prefix_ends_at_a_dot_and_a_star_stands_for_any_text(run, keys, names):
    whole, part = load(run)["model"], load(run, keys=keys)
    assert list(part) == ["model"] and part["model"]._metadata == whole._metadata
    assert_same(dict(part["model"]), {name: whole[name] for name in names})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["a*"], {"a*": 2}),
        (["a*", "x/7"], {"a*": 2, "x": {7: "seven"}}),
        (["x/list/1/b"], {"x": {"list": {1: {"b": 3}}}}),
        (["x/list/*"], {"x": {"list": [1, {"a": 2, "b": 3}]}}),
        (["x/list/1/b", "x/list"], {"x": {"list": [1, {"a": 2, "b": 3}]}}),
        (["x/settings"], {"x": {"settings": Settings(0.5, 2)}}),
        (["x/settings/rate"], {"x": {"settings": {"rate": 0.5}}}),
        (["own/rank 0/n"], {"own": [{"n": 1}]}),
        (["n/b.txt"], {"n": {"b.txt": b"b.txt"}}),
        (["opt/param_groups/0/lr"], {"opt": {"param_groups": [{"lr": 0.001}]}}),
    ],
)
def test_the_result_keeps_its_nesting(run, keys, expected):
    assert load(run, keys=keys) == expected


def test_an_objects_name_means_that_object_alone(run):
    assert list(load(run, keys=["model", "x/7"])) == ["model", "x"]


def test_an_optimizers_state_is_chosen_by_name_and_numbered_as_in_the_whole(run):
    state = load(run)["opt"]["state"]
    part = load(run, keys=["opt/state/model/h.1.*/exp_avg", "own/*/t"])
    expected = {number: {"exp_avg": state[number]["exp_avg"]} for number in (2, 3)}
    assert_same(part, {"opt": {"state": expected}, "own": [{"t": torch.ones(2)}]})


@pytest.mark.parametrize("key", ["model/h.11", "model/h.1.wei", "*/none", "modle/h.1", ""])
def test_a_key_that_leads_nowhere_raises(run, key):
    with pytest.raises(StateMismatchError, match=r"nothing under|no object named"):
        load(run, keys=["ab", key])


def test_only_damage_in_what_is_asked_for_makes_it_fall_back(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        for at in range(2):
            manager.save({"x": {"at": at, "notes": Notes()}})
        flip_bit(next(tmp_path.glob("checkpoint.1/files/*/a.txt")))
        assert manager.load(keys=["x/at", "x/notes/b.txt"])["x"]["at"] == 1
        assert manager.load(keys=["x/at", "x/notes/a.txt"])["x"]["at"] == 0


def test_a_copy_for_each_key_is_chosen_by_that_key(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save({"own": PerRank({"a": 1, "b": 2}, key=3)})
        assert manager.load(keys=["own/3/b"]) == {"own": {3: {"b": 2}}}


def test_every_way_to_load_calls_a_decode_function_in_the_callers_modes(tmp_path):
    class Mode:
        pass

    register_type(Mode, lambda value: 0, lambda saved: torch.is_grad_enabled())
    manager = CheckpointManager(tmp_path)
    manager.save({"a": {"mode": Mode()}})
    for wanted in (True, False):
        with torch.set_grad_enabled(wanted), manager.open() as reader:
            assert manager.load() == manager.load(keys=["a/mode"]) == {"a": {"mode": wanted}}
            assert reader["a/mode"] is wanted
