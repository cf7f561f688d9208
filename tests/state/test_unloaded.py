"""What a strict resume makes of the tensors that a wrapper or a plain state dict has in excess."""

import copy
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import nn

from ckptmgr import PerRank, StateMismatchError, UnsupportedTypeError
from tests.state.compare import assert_same
from tests.state.handlers.test_state_dicts import Holder
from tests.state.memory import Memory
from tests.support.wrappers import AppState, CachingWrapper, CopyingWrapper, Wrapper, layers


class Merging(Wrapper):
    def load_state_dict(self, state):
        own = self.model.state_dict()
        self.model.load_state_dict({key: state.get(key, value) for key, value in own.items()})


def per_rank(model):
    return PerRank(Wrapper(model))


@dataclass
class Fields:
    weights: Any


def in_a_dataclass(model):
    return Fields(model.state_dict())


class GivingFields(Wrapper):
    def state_dict(self):
        return in_a_dataclass(self.model)

    def load_state_dict(self, state):
        super().load_state_dict(state.weights)


WRAPS = [Wrapper, CachingWrapper, CopyingWrapper, Merging, per_rank, nn.Module.state_dict]


@pytest.mark.parametrize("wrap", WRAPS)
def test_new_layers_raise_before_anything_changes_or_warn(wrap, caplog):
    saved, fresh = Memory({"m": wrap(layers("ab"))}), layers("abc", 1)
    with pytest.raises(StateMismatchError, match=r"'c.weight', 'c.bias'. Nothing was changed"):
        saved.resume({"m": wrap(fresh)})
    assert_same(fresh.state_dict(), layers("abc", 1).state_dict())
    saved.resume({"m": wrap(fresh)}, strict=False)
    assert torch.equal(fresh["a"].weight, layers("a")["a"].weight)
    assert "'c.weight'" in caplog.text


@pytest.mark.parametrize("wrap", WRAPS)
def test_renamed_keys_that_nothing_maps_raise_and_do_not_advise_leniency(wrap, caplog):
    saved, fresh = Memory({"m": wrap(layers("ab"))}), layers("xy", 1)
    with pytest.raises(StateMismatchError, match=r"'x\.weight'") as raised:
        saved.resume({"m": wrap(fresh)})
    assert "strict=False" not in str(raised.value)
    saved.resume({"m": wrap(fresh)}, strict=False)
    assert "nothing was loaded" in caplog.text


def by_copy(wrapper, state):
    wrapper.model.load_state_dict(state)


def by_assignment(wrapper, state):
    wrapper.model.load_state_dict(state, assign=True)


def by_data(wrapper, state):
    for name, parameter in wrapper.model.named_parameters():
        parameter.data.copy_(state[name])


def by_rebuilding(wrapper, state):
    wrapper.model = layers("x", 2)
    wrapper.model.load_state_dict(state)


@pytest.mark.parametrize("load", [by_copy, by_assignment, by_data, by_rebuilding])
@pytest.mark.parametrize("same_values", [False, True])
def test_an_object_may_map_old_keys_to_new_ones(load, same_values, caplog):
    class Renaming(Wrapper):
        def load_state_dict(self, state):
            load(self, {f"x{key[1:]}": value for key, value in state.items()})

    old, fresh = layers("a"), Renaming(layers("x", 1))
    if same_values:
        fresh.model["x"].load_state_dict(old["a"].state_dict())
    Memory({"m": Wrapper(old)}).resume({"m": fresh})
    assert torch.equal(fresh.model["x"].weight, old["a"].weight)
    assert not caplog.text


def test_a_module_within_a_state_dict_counts_too():
    with pytest.raises(StateMismatchError, match=r"'new/b.weight'.*Nothing was changed"):
        Memory({"h": Holder(m=layers("a"))}).resume({"h": Holder(m=layers("a"), new=layers("b"))})


def test_weights_that_deepspeed_would_overwrite_are_refused_behind_a_wrapper_too():
    fresh = layers("a")
    fresh["a"].weight._hp_mapping = None
    with pytest.raises(UnsupportedTypeError, match="DeepSpeed"):
        Memory({"m": Wrapper(layers("a"))}).resume({"m": Wrapper(fresh)})


def test_a_failure_after_loading_says_that_the_objects_have_changed(manager):
    manager.save({"m": Wrapper(layers("ab"))})
    with pytest.raises(StateMismatchError, match=r"'c.weight'.*partly overwritten"):
        manager.resume({"m": Wrapper(layers("ac"))})


def test_other_tensors_warn_and_so_does_a_parameter_that_is_loaded_elsewhere(caplog):
    model = layers("a")
    saved = Memory({"m": model, "best": {}, "h": Holder(), "tied": Wrapper(layers("a"))})
    tied = layers("a")
    tied["b"] = tied["a"]
    tied.register_buffer("count", torch.zeros(1))
    objs = {"m": model, "best": model.state_dict(), "h": Holder(), "tied": Wrapper(tied)}
    saved.resume(objs)
    Memory({"h": Holder(a=torch.ones(1))}).resume({"h": Holder(a=torch.ones(1), b=[torch.ones(1)])})
    for key in ("'a.weight'", "'b.weight'", "'count'", "'b/0'"):
        assert key in caplog.text


def test_where_no_object_matches_nothing_is_said_to_be_loaded(caplog):
    saved = Memory({"net": layers("a")})
    with pytest.raises(StateMismatchError, match="no object 'model': it has 'net'") as raised:
        saved.resume({"model": layers("a")})
    assert "strict=False" not in str(raised.value)
    saved.resume({"model": layers("a")}, strict=False)
    assert "nothing was loaded" in caplog.text


class Prefixing(Wrapper):
    def state_dict(self):
        return {f"net.{key}": value.clone() for key, value in self.model.state_dict().items()}


class WithACritic(Wrapper):
    """Gives copies of two modules that have the same keys."""

    def __init__(self, model):
        self.model, self.critic = model, layers("abc", seed=7)

    def state_dict(self):
        return copy.deepcopy([self.model.state_dict(), self.critic.state_dict()])


@pytest.mark.parametrize("wrap", [in_a_dataclass, GivingFields, Prefixing, WithACritic])
def test_new_layers_are_found_in_other_forms_of_state(wrap):
    fresh = layers("abc", 1)
    with pytest.raises(StateMismatchError, match=r"c\.weight'.*Nothing was changed"):
        Memory({"m": wrap(layers("ab"))}).resume({"m": wrap(fresh)})


class InPlace(Wrapper):
    """Counts on the checkpointer to fill its tensors, as DCP does."""

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("wrap", [InPlace, in_a_dataclass])
@pytest.mark.parametrize("make", [lambda: layers("a").bfloat16(), lambda: layers("a", width=5)])
def test_a_parameter_that_is_neither_filled_nor_loaded_raises(wrap, make):
    saved, fresh = Memory({"m": wrap(layers("a", 1))}), make()
    with pytest.raises(StateMismatchError, match=r"not loaded.*a\.weight'"):
        saved.resume({"m": wrap(fresh)})


def test_a_wrapper_may_cast_its_parameters_and_grow_its_other_tensors(caplog):
    def grown(size):
        return Holder(replay=torch.ones(size), points=nn.Parameter(torch.ones(size)))

    fresh = {"m": Wrapper(layers("a", 1).double()), "h": grown(1)}
    Memory({"m": Wrapper(layers("a")), "h": grown(9)}).resume(fresh)
    assert len(fresh["h"].state["points"]) == 9
    assert torch.equal(fresh["m"].model["a"].weight, layers("a")["a"].weight.double())
    assert not caplog.text


class Optional(InPlace):
    def state_dict(self):
        return {"ema": self.model and self.model.state_dict()}


@pytest.mark.parametrize(
    "form",
    [
        lambda model: {"ema": model and model.state_dict()},
        lambda model: {"ema": model and model["a"].weight},
        lambda model: list(model.parameters()) if model else [],
        lambda model: [model.state_dict()] if model else [],
        lambda model: model and model.state_dict(),
        Optional,
    ],
)
def test_parameters_in_whose_place_nothing_was_saved_raise(form, caplog):
    model = layers("a")
    with pytest.raises(StateMismatchError, match="not loaded"):
        Memory({"x": form(None)}).resume({"x": form(model)})
    # Beside its module it is only an alias, as the best weights so far are at the start.
    Memory({"x": form(None), "m": model}).resume({"x": form(model), "m": model})
    assert not caplog.text


def test_parameters_that_a_wrappers_optimizer_no_longer_trains_point_to_add_param_group():
    def build(names, trained):
        model = layers(names)
        parameters = [each for name in trained for each in model[name].parameters()]
        return {"app": AppState(model, torch.optim.SGD(parameters))}

    saved = Memory(build("ab", "ab"))
    with pytest.raises(StateMismatchError, match=r"'b\.weight'.*add_param_group"):
        saved.resume(build("ab", "a"))
    saved.resume(build("ab", "ab"))


def test_a_new_field_of_a_dataclass_keeps_its_object():
    @dataclass
    class State:
        step: int
        optimizer: Any = None

    old, optimizer = State(5), torch.optim.SGD(layers("a").parameters())
    del old.optimizer, State.optimizer
    saved, live = Memory({"s": old}), State(0, optimizer)
    with pytest.raises(StateMismatchError, match="no object 's/optimizer'"):
        saved.resume({"s": live})
    saved.resume({"s": live}, strict=False)
    assert (live.step, live.optimizer) == (5, optimizer)
