"""Optimizers: by name, fresh or not, merged from stages, and within wrappers."""

import copy

import pytest
import torch
from torch import nn, optim

from ckptmgr import PerRank, StateMismatchError
from tests.state.compare import assert_same
from tests.state.memory import Memory


def setup(names="ab", make=optim.AdamW, steps=0, dtype=torch.float32, width=2):
    model = nn.ModuleDict({name: nn.Linear(width, width, dtype=dtype) for name in names})
    objs = {"optimizer": make(model.parameters()), "model": model}
    train(objs, steps)
    return objs


def train(objs, steps):
    def closure():
        objs["optimizer"].zero_grad()
        loss = sum((p - 1).pow(2).sum() for p in objs["model"].parameters())
        loss.backward()
        return loss

    for _ in range(steps):
        objs["optimizer"].step(closure)
        if "scheduler" in objs:
            objs["scheduler"].step()


def state_of(objs, name):
    return objs["optimizer"].state[objs["model"][name].weight]


OPTIMIZERS = [
    *(optim.AdamW, optim.Adagrad, optim.NAdam, optim.ASGD, optim.Adafactor, optim.Rprop),
    lambda params: optim.SGD(params, 0.1, momentum=0.9),
    lambda params: optim.LBFGS(params, 0.01, max_iter=2),
    lambda params: optim.Adam(params, torch.tensor(0.1), fused=True),
]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_training_goes_on_exactly_with_no_dummy_step(make, steps):
    objs = setup(make=make, steps=2)
    saved = Memory(objs)
    assert_same(saved.load()["optimizer"], objs["optimizer"].state_dict())
    fresh = saved.resume(setup(make=make, steps=steps))
    for each in (objs, fresh):
        train(each, 2)
    assert_same(fresh["model"].state_dict(), objs["model"].state_dict())
    assert_same(fresh["optimizer"].state_dict(), objs["optimizer"].state_dict())


SCHEDULERS = [
    lambda o: optim.lr_scheduler.MultiStepLR(o, [1, 4]),
    lambda o: optim.lr_scheduler.LambdaLR(o, lambda step: 1 / (step + 1)),
    lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    lambda o: optim.lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: optim.lr_scheduler.SequentialLR(
        o, [optim.lr_scheduler.LinearLR(o), optim.lr_scheduler.CosineAnnealingLR(o, 5)], [2]
    ),
]


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_schedulers_go_on_exactly(schedule):
    objs, fresh = setup(), setup()
    for each in (objs, fresh):
        each["scheduler"] = schedule(each["optimizer"])
    train(objs, 3)
    Memory(objs).resume(fresh)
    for each in (objs, fresh):
        train(each, 3)
    assert_same(fresh["model"].state_dict(), objs["model"].state_dict())


def test_reordered_parameters_of_one_shape_get_their_own_state():
    objs = setup("ab", steps=1)
    fresh = Memory(objs).resume(setup("ba"))
    assert_same([state_of(fresh, n) for n in "ab"], [state_of(objs, n) for n in "ab"])


def test_the_same_key_in_two_modules_is_two_names():
    def make(order):
        nets = {"g": nn.Linear(2, 2), "d": nn.Linear(2, 2)}
        model = nn.ModuleList(nets[name] for name in order)
        return {"nets": nets, "optimizer": optim.Adam(model.parameters())}, model

    objs, model = make("gd")
    train(objs | {"model": model}, 1)
    fresh = Memory(objs).resume(make("dg")[0])
    assert_same(*(each["optimizer"].state[each["nets"]["g"].weight] for each in (fresh, objs)))


@pytest.mark.parametrize("saves_model", [True, False])
@pytest.mark.parametrize("resumes_model", [True, False])
def test_position_decides_where_no_module_names_the_parameters(saves_model, resumes_model):
    objs, fresh = setup(steps=1), setup()
    saved = Memory(objs if saves_model else {"optimizer": objs["optimizer"]})
    saved.resume(
        fresh if resumes_model else {"optimizer": fresh["optimizer"]}, strict=["optimizer"]
    )
    assert_same(fresh["optimizer"].state_dict(), objs["optimizer"].state_dict())


def test_a_parameter_outside_the_modules_is_found_among_named_ones():
    def make(names):
        objs, free = setup(names), nn.Parameter(torch.zeros(()))
        objs["optimizer"].add_param_group({"params": [free]})
        return objs, free

    (objs, free), (fresh, fresh_free) = make("ab"), make("ba")
    free.grad = torch.ones(())
    objs["optimizer"].step()
    Memory(objs).resume(fresh)
    assert_same(fresh["optimizer"].state[fresh_free], objs["optimizer"].state[free])
    assert len(fresh["optimizer"].state) == 1


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"names": "a"}, "put their module in objs"),
        ({"width": 3}, r"shape \(2, 2\), not \(3, 3\)"),
        ({"make": optim.SGD}, "another kind of optimizer"),
    ],
)
def test_an_optimizer_that_cannot_be_the_saved_one_raises(other, message, plain):
    objs = setup(steps=1)
    saved = Memory({"optimizer": objs["optimizer"].state_dict()} if plain else objs)
    with pytest.raises(StateMismatchError, match=message):
        saved.resume({"optimizer": setup(**other)["optimizer"]}, strict=False)


def test_a_state_dict_that_the_caller_took_resumes_by_position():
    objs, fresh = setup(steps=1), setup()
    Memory({name: value.state_dict() for name, value in objs.items()}).resume(fresh)
    assert_same(fresh["optimizer"].state_dict(), objs["optimizer"].state_dict())


def test_renamed_parameters_are_never_matched_by_position():
    objs, fresh = setup("ab", steps=1), setup("ac")
    with pytest.raises(StateMismatchError, match=r"parameters.*'model/c\.weight'"):
        Memory(objs).resume(fresh, strict=["optimizer"])
    Memory(objs).resume(fresh, strict=False)
    assert_same([state_of(fresh, "a"), state_of(fresh, "c")], [state_of(objs, "a"), {}])


def test_state_is_filled_in_place_and_new_state_is_not_copied():
    saved, stepped, fresh = Memory(setup(steps=2)), setup(steps=1), setup()
    before, group = dict(state_of(stepped, "a")), stepped["optimizer"].param_groups[0]
    saved.resume(stepped)
    assert all(state_of(stepped, "a")[key] is tensor for key, tensor in before.items())
    assert stepped["optimizer"].param_groups[0] is group
    saved.finish(plan := saved.plan(fresh))
    assert any(target.blocks[0][1] is state_of(fresh, "a")["exp_avg"] for target in plan.targets)


def test_state_that_was_not_there_at_the_save_is_removed():
    assert not Memory(setup()).resume(setup(steps=1))["optimizer"].state


class Wrapper:
    """As the wrappers of Accelerate and others: it owns nothing, and forwards."""

    def __init__(self, params):
        self.inner = optim.AdamW(params)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("make", [optim.AdamW, Wrapper])
def test_float32_state_beside_bfloat16_parameters_is_not_rounded(make):
    objs = setup(make=make, steps=1, dtype=torch.bfloat16)
    state_of(objs, "a")["master"] = torch.randn(2, 2)
    state_of(objs, "a")["codes"] = torch.tensor([257, 259], dtype=torch.int16)
    fresh = Memory(objs).resume(setup("ba", make=make, dtype=torch.bfloat16))
    assert_same(state_of(fresh, "a"), state_of(objs, "a"))


def test_new_state_follows_its_parameters_dtype_and_memory_format():
    def make(**to):
        model = nn.Conv2d(2, 2, 2).to(**to)
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    objs, fresh = make(), make(dtype=torch.float64, memory_format=torch.channels_last)
    train(objs, 1)
    state = Memory(objs).resume(fresh)["optimizer"].state[weight := fresh["model"].weight]
    assert (state["exp_avg"].dtype, state["exp_avg"].stride()) == (weight.dtype, weight.stride())
    assert state["step"].dtype == torch.float32
    train(fresh, 1)


def test_load_hooks_run():
    fresh, calls = setup(), []
    fresh["optimizer"].register_load_state_dict_pre_hook(
        lambda _, state: calls.append(len(state["state"]))
    )
    Memory(setup(steps=1)).resume(fresh)
    assert calls == [4]


def test_the_optimizers_that_step_are_listed_once_wherever_they_are():
    class Accelerated(optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer = optimizer
            self.state_dict, self.param_groups = optimizer.state_dict, optimizer.param_groups

    a, b, c = (setup()["optimizer"] for _ in range(3))
    saved = Memory({"nested": {"x": [a, a]}, "own": PerRank(b), "wrapped": Accelerated(c)})
    assert saved.captured.optimizers == [a, b, c]


def grouped(names, lr=0.1, steps=0):
    objs = setup(names)
    named = list(objs["model"].named_parameters())
    groups = [{"params": named[::2]}, {"params": named[1::2], "weight_decay": 0.0}]
    objs["optimizer"] = optim.AdamW(groups, lr)
    train(objs, steps)
    return objs


def test_pipeline_stages_load_into_one_process_and_back():
    stages = [grouped("a", steps=1), grouped("b", steps=1)]
    saved = Memory(*stages)
    whole = saved.resume(grouped("ab", lr=9))
    assert [group["lr"] for group in whole["optimizer"].param_groups] == [0.1, 0.1]
    assert_same(state_of(whole, "b"), state_of(stages[1], "b"))
    by_torch = grouped("ab")["optimizer"]
    by_torch.load_state_dict(copy.deepcopy(saved.load()["optimizer"]))
    torch.testing.assert_close(
        by_torch.state_dict()["state"], whole["optimizer"].state_dict()["state"]
    )
    assert by_torch.state_dict()["param_groups"] == whole["optimizer"].state_dict()["param_groups"]
    again = [grouped("b"), grouped("a")]
    Memory(whole).resume(*again)
    assert_same(state_of(again[0], "b"), state_of(stages[1], "b"))
    assert again[0]["optimizer"].param_groups[1]["param_names"] == ["b.bias"]


def test_stages_keep_their_own_options_and_cannot_share_a_group():
    saved = Memory(grouped("a", lr=0.1), grouped("b", lr=0.2))
    again = [grouped("a", lr=9), grouped("b", lr=9)]
    saved.resume(*again)
    assert [each["optimizer"].param_groups[0]["lr"] for each in again] == [0.1, 0.2]
    with pytest.raises(StateMismatchError, match="different 'lr'"):
        saved.resume(grouped("ab"))


def test_replicas_with_different_options_are_refused():
    with pytest.raises(StateMismatchError, match=r"'optimizer/param_groups/0/lr'.*PerRank"):
        Memory(grouped("a", lr=0.1), grouped("a", lr=0.2))


def test_swapped_groups_get_their_own_options_with_a_warning(caplog):
    fresh = grouped("a")
    fresh["optimizer"].param_groups.reverse()
    Memory(grouped("a")).resume(fresh)
    assert [group["weight_decay"] for group in fresh["optimizer"].param_groups] == [0, 0.01]
    assert "scheduler" in caplog.text


def test_a_wrapper_that_inherits_its_load_passes_the_state_to_what_it_wraps():
    class Inheriting(optim.AdamW):
        """As Lightning's. torch's own load would set the attributes of the wrapper alone."""

        def __init__(self, params):
            self._optimizer = optim.AdamW(params)

        def __getattr__(self, name):
            return getattr(self._optimizer, name)

    objs = setup(steps=1)
    fresh = Memory(objs).resume(setup(make=Inheriting))
    assert_same(fresh["optimizer"]._optimizer.state_dict(), objs["optimizer"].state_dict())
