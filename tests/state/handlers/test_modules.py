"""Modules: wrappers, hooks, versions, and `strict`."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckptmgr import ConfigError, StateMismatchError
from tests.state.compare import assert_same
from tests.state.memory import Memory


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version") != 2:
            state[f"{prefix}weight"] = torch.zeros_like(self.weight)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def compiled(module):
    return torch.compile(module, backend="eager")


def build(inner=lambda m: m):
    # `module` is also what DDP calls its attribute, but this one is no wrapper.
    block = nn.ModuleDict({"module": inner(Versioned(2, 2)), "norm": nn.BatchNorm1d(2)})
    return nn.Sequential(inner(block), nn.Linear(2, 1))


WRAPPERS = [
    nn.DataParallel,
    compiled,
    checkpoint_wrapper,
    lambda m: compiled(checkpoint_wrapper(m)),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrappers_are_seen_through_at_any_depth_in_both_directions(wrap):
    bare = build()
    wrapped = Memory({"model": bare}).resume({"model": wrap(build(wrap))})["model"]
    saved = Memory({"model": wrapped})
    assert_same(saved.load()["model"], bare.state_dict())
    assert_same(saved.resume({"model": build()})["model"].state_dict(), bare.state_dict())


def test_a_state_dict_that_the_caller_took_resumes_into_a_module_and_the_reverse():
    model, target = nn.DataParallel(nn.Linear(2, 2)), nn.DataParallel(nn.Linear(2, 2))
    Memory({"model": model.state_dict()}).resume({"model": target})
    assert_same(target.state_dict(), model.state_dict())
    target = nn.Linear(2, 2)
    Memory({"model": model}).resume({"model": target.state_dict()})
    assert torch.equal(target.weight, model.module.weight)


def test_the_tensors_of_a_module_are_described_as_they_live():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    model[0].bias.requires_grad_(False)
    tensors = {tensor.name: tensor for tensor in Memory({"m": model}).captured.tensors}
    assert list(tensors) == [f"m/{key}" for key in model.state_dict()]
    assert tensors["m/0.weight"].live is model[0].weight
    assert [name for name, tensor in tensors.items() if tensor.frozen] == ["m/0.bias"]
    assert {name for name, tensor in tensors.items() if tensor.is_buffer} == {
        f"m/{name}" for name, _ in model.named_buffers()
    }


def tied():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    model[1].weight = model[0].weight
    return model


def test_tied_embeddings_are_stored_once_and_fill_live_memory():
    model, fresh = tied(), tied()
    saved = Memory({"model": model})
    assert len(saved.captured.tensors) == 2
    assert [target.is_live for target in saved.plan({"model": fresh}).targets] == [True, True]
    saved.resume({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


class Extra(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    "extra", [{"seen": [1, torch.ones(2)]}, torch.ones(3, dtype=torch.uint8), None]
)
def test_extra_state_takes_its_structure_from_the_checkpoint(extra):
    fresh = nn.Sequential(Extra(torch.empty(0)))
    Memory({"m": nn.Sequential(Extra(extra))}).resume({"m": fresh})
    assert_same(fresh[0].extra, extra)


def test_hooks_that_give_copies_and_take_them_back_are_honoured():
    def make():
        def double(module, state, prefix, metadata):
            state["twice"] = state.pop("weight") * 2

        def halve(module, state, *args):
            state["weight"] = state.pop("twice") / 2

        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(double)
        model.register_load_state_dict_pre_hook(halve)
        return model

    model = make()
    assert torch.equal(Memory({"m": model}).resume({"m": make()})["m"].weight, model.weight)


def test_a_module_with_its_own_narrow_methods_is_called_through_them():
    class Adapter(nn.Linear):
        def state_dict(self):
            return {"b": self.bias.detach().clone()}

        def load_state_dict(self, state):
            self.bias.data = state["b"]

    model = Adapter(2, 2)
    assert torch.equal(Memory({"m": model}).resume({"m": Adapter(2, 2)})["m"].bias, model.bias)


def test_a_lazy_module_takes_its_shapes_from_the_checkpoint():
    model = nn.Linear(3, 2)
    assert torch.equal(
        Memory({"m": model}).resume({"m": nn.LazyLinear(2)})["m"].weight, model.weight
    )


@pytest.mark.filterwarnings("ignore")
def test_an_observer_may_resize_its_buffers():
    observers = pytest.importorskip("torch.ao.quantization")
    observer, fresh = observers.PerChannelMinMaxObserver(), observers.PerChannelMinMaxObserver()
    observer(torch.randn(3, 4))
    Memory({"m": observer}).resume({"m": fresh})
    assert_same(fresh.state_dict(), observer.state_dict())


def test_a_module_may_migrate_an_old_key_when_strict_allows():
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias, self.scale = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2, 2))

        def _load_from_state_dict(self, state, prefix, *args):
            state["scale"] = state.pop("weight")
            super()._load_from_state_dict(state, prefix, *args)

    old = nn.Linear(2, 2)
    assert torch.equal(
        Memory({"m": old}).resume({"m": Renamed()}, strict=False)["m"].scale, old.weight
    )


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"m": layers("a", "b", "c")}, r"missing in the checkpoint: 'c\.weight'"),
        (lambda: {"m": layers("a")}, r"extra keys for 'm': 'b\.weight'"),
        (lambda: {"m": layers("a", "b"), "ema": layers("a")}, "no object 'ema'"),
    ],
)
def test_strict_raises_before_any_change_or_logs_what_it_lets_pass(make, message, caplog):
    model, fresh = layers("a", "b"), make() | {"n": 0}
    saved, before = Memory({"m": model, "n": 1}), fresh["m"].a.weight.clone()
    for strict in (True, list(fresh)):
        with pytest.raises(StateMismatchError, match=message):
            saved.resume(fresh, strict=strict)
    assert torch.equal(fresh["m"].a.weight, before)
    for strict in (False, ["n"], "n"):
        caplog.clear()
        saved.resume(fresh, strict=strict)
        assert len(caplog.records) == 1
    assert torch.equal(fresh["m"].a.weight, model.a.weight)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers("x"), "None of the keys"),
        (lambda: nn.ModuleDict({"a": nn.Linear(3, 2)}), r"\(2, 3\), but \(2, 2\)"),
        (lambda: layers("a").to("meta"), "meta device"),
    ],
)
def test_some_mismatches_raise_however_lenient(make, message):
    with pytest.raises(StateMismatchError, match=message):
        Memory({"m": layers("a")}).resume({"m": make()}, strict=False)


@pytest.mark.parametrize("strict", [["modle"], None, 1, [None], iter(["model"])])
def test_a_wrong_strict_is_refused(strict):
    with pytest.raises(ConfigError, match="strict"):
        Memory({"model": 1}).resume({"model": 0}, strict=strict)


def test_modules_within_containers_are_restored_and_never_dropped():
    nets = {"g": layers("a"), "d": [layers("b")]}
    fresh = {"g": layers("a"), "d": [layers("b"), layers("c")], "new": layers("a")}
    saved = Memory({"nets": nets})
    with pytest.raises(StateMismatchError, match=r"'nets/d/1'.*'nets/new'"):
        saved.resume({"nets": fresh})
    saved.resume({"nets": fresh}, strict=False)
    assert torch.equal(fresh["d"][0].b.weight, nets["d"][0].b.weight)
    assert (len(fresh["d"]), list(fresh)) == (2, ["g", "d", "new"])


def test_strict_is_judged_on_the_union_of_pipeline_stages():
    stages = [{"m": layers("a")}, {"m": layers("b")}]
    saved = Memory(*stages)
    whole = saved.resume({"m": layers("a", "b")})["m"]
    assert torch.equal(whole.b.weight, stages[1]["m"].b.weight)
    saved.resume({"m": layers("b")}, {"m": layers()}, {"m": layers("a")})
    with pytest.raises(StateMismatchError, match=r"extra keys for 'm': 'b\.weight'"):
        saved.resume({"m": layers("a")}, {"m": layers("a")})


def test_a_parameter_subclass_that_only_carries_attributes_is_a_parameter():
    class Tagged(nn.Parameter):
        pass

    def make():
        model = nn.Linear(2, 2)
        model.weight = Tagged(torch.randn(2, 2))
        return model

    model, fresh = make(), make()
    Memory({"m": model}).resume({"m": fresh})
    assert type(fresh.weight) is Tagged
    assert torch.equal(fresh.weight, model.weight)


def test_a_live_state_dict_with_keys_that_were_not_saved_warns(caplog):
    Memory({"m": layers("a")}).resume({"m": layers("a", "b").state_dict()})
    assert "'b.weight'" in caplog.text


class Total(nn.Module):
    """Keeps its state as the metrics of torchmetrics do: in an attribute that it rebinds."""

    def __init__(self, total):
        super().__init__()
        self.total = total

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[f"{prefix}total"] = self.total.clone()

    def _load_from_state_dict(self, state, prefix, *args):
        self.total = state[f"{prefix}total"]


@pytest.mark.parametrize("total", [torch.tensor([1, 2]), torch.tensor(0.5)])
def test_a_metrics_state_may_have_left_its_first_shape_and_dtype(total):
    fresh = nn.Sequential(Total(torch.tensor(0)))
    Memory({"model": nn.Sequential(Total(total))}).resume({"model": fresh})
    assert_same(fresh[0].total, total)
