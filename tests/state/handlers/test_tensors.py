"""Tensors, and the dicts and lists that hold them."""

from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn

from ckptmgr import StateMismatchError, UnsupportedTypeError
from tests.state.compare import assert_same
from tests.state.memory import Memory


def views():
    z = torch.randn(2, 3, dtype=torch.complex64)
    return {
        "transposed": torch.randn(3, 4).t(),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.randn(3).expand(4, 3),
        "windows": torch.randn(6).unfold(0, 3, 1),
        "base": z,
        "conj": z.conj(),
        "neg": torch.randn(3, dtype=torch.complex64).conj().imag,
        "grad": torch.randn(2, requires_grad=True),
        "parameter": nn.Parameter(torch.randn(2)),
        "frozen": nn.Parameter(torch.randn(2), requires_grad=False),
        "empty": torch.empty(0, 2),
    }


def test_views_of_every_kind_are_saved_and_filled_in_place(manager):
    saved, fresh = views(), views()
    before = dict(fresh)
    manager.save({"views": saved})
    manager.resume({"views": fresh})
    assert_same(fresh, saved)
    assert all(fresh[key] is before[key] for key in before)
    assert_same(manager.load()["views"], saved)


def test_the_size_follows_the_view(manager):
    assert manager.save({"few": torch.zeros(1 << 22)[:10]}).nbytes < 20_000


def test_ties_are_stored_once_and_tied_again():
    weight = torch.randn(3, 3)
    saved = Memory({"a": weight, "b": {"same": weight.detach(), "other": weight.t()}})
    assert [tensor.name for tensor in saved.captured.tensors] == ["a/", "b/other"]
    loaded = saved.load()
    assert loaded["a"] is loaded["b"]["same"]
    untied = saved.resume({"a": torch.zeros(3, 3), "b": {"same": torch.zeros(3, 3)}})
    assert torch.equal(untied["a"], weight)
    assert torch.equal(untied["b"]["same"], weight)


def test_a_tie_to_a_parameter_comes_back_as_the_plain_tensor_that_it_was():
    model, fresh = nn.Linear(2, 2), {"model": nn.Linear(2, 2), "alias": None}
    Memory({"model": model, "alias": model.weight.detach()}).resume(fresh)
    assert_same(fresh["alias"], model.weight.detach())
    assert fresh["alias"].data_ptr() == fresh["model"].weight.data_ptr()


def test_one_tied_target_takes_two_saved_tensors_only_if_they_are_equal(manager):
    tied = torch.zeros(2)
    manager.save({"a": torch.tensor([1, float("nan")]), "b": torch.tensor([1, float("nan")])})
    manager.resume({"a": tied, "b": tied})
    assert tied[0] == 1
    manager.save({"a": torch.ones(2), "b": torch.zeros(2)})
    with pytest.raises(StateMismatchError, match=r"'b' shares its memory with 'a/'"):
        manager.resume({"a": tied, "b": tied})


@pytest.mark.parametrize("is_nested", [False, True])
def test_best_weights_that_start_as_the_models_own_state_dict_part_from_it(is_nested, caplog):
    def build(model):
        return {"best": model.state_dict(), "model": [model] if is_nested else model}

    model, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    objs = build(model)
    objs["best"].update(weight=torch.ones(2, 2), bias=model.bias.detach().clone())
    best = Memory(objs).resume(build(fresh))["best"]
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same(best, objs["best"])
    assert best["bias"].data_ptr() == fresh.bias.data_ptr()
    assert caplog.text.count("replaced in its container") == 1


def test_totals_that_start_as_one_zero_get_their_own_values(manager):
    totals = {"a": torch.tensor(1.0), "b": torch.tensor(2.0)}
    manager.save({"totals": totals})
    fresh = dict.fromkeys(totals, torch.zeros(()))
    manager.resume({"totals": fresh})
    assert_same(fresh, totals)


def test_an_expanded_target_cannot_take_differing_rows(manager):
    manager.save({"a": torch.randn(2, 3)})
    with pytest.raises(StateMismatchError, match="among its own elements"):
        manager.resume({"a": torch.zeros(3).expand(2, 3)})


def test_inference_tensors_are_filled_and_new_tensors_are_none(manager):
    manager.save({"bn": nn.BatchNorm1d(2), "a": torch.ones(2, 3), "b": torch.ones(1)})
    with torch.inference_mode():
        fresh = {"bn": nn.BatchNorm1d(2), "a": torch.zeros(3, 2).t(), "b": None}
        fresh["bn"].weight.zero_()
    manager.resume(fresh)
    assert fresh["a"].all()
    assert fresh["bn"].weight.all()
    with torch.inference_mode():
        assert not manager.load()["b"].is_inference()


def test_new_tensors_are_on_the_cpu_whatever_the_default_device():
    saved = Memory({"a": torch.ones(2)})
    with torch.device("meta"):
        assert saved.load()["a"].tolist() == [1, 1]


def test_another_dtype_is_cast_with_a_warning(manager, caplog):
    manager.save({"a": torch.full((2,), 1.5)})
    target = torch.zeros(2, dtype=torch.bfloat16)
    manager.resume({"a": target})
    assert target.tolist() == [1.5, 1.5]
    assert "'a' (torch.float32 to torch.bfloat16)" in caplog.text


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (torch.ones(2), torch.zeros(3)),
        (torch.ones(2), torch.zeros(1, 2)),
        (torch.ones(2), torch.zeros(2, dtype=torch.int64)),
        (torch.ones(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int8)),
        (torch.ones(2, dtype=torch.complex64), torch.zeros(2)),
        (torch.ones(2), torch.zeros(2, device="meta")),
        (torch.ones(2).to_sparse(), torch.zeros(2)),
        (3, torch.zeros(())),
    ],
)
def test_a_target_that_does_not_fit_raises_before_anything_changes(saved, target):
    fresh = {"first": torch.zeros(1), "log": [], "x": target}
    with pytest.raises(StateMismatchError, match="'x'"):
        Memory({"first": torch.ones(1), "log": [1], "x": saved}).resume(fresh, strict=False)
    assert fresh["first"] == 0
    assert fresh["log"] == []


def test_dicts_and_lists_are_updated_in_place_to_the_saved_structure():
    saved = {
        "history": [1, {"w": torch.ones(2)}],
        "pair": (torch.ones(1), 2),
        "od": OrderedDict(a=1),
    }
    weight, first = torch.zeros(2), torch.zeros(1)
    history = [0, {"w": weight, "stale": 1}, 3]
    state = {"stale": 0, "pair": (first, 0), "history": history, "od": {}}
    Memory({"state": saved}).resume({"state": state})
    assert_same(state, saved)
    assert state["history"] is history
    assert history[1]["w"] is weight
    assert state["pair"][0] is first


def test_a_counter_is_replaced_not_added_to():
    counts = Counter(a=5)
    Memory({"counts": Counter(a=1)}).resume({"counts": counts})
    assert counts == Counter(a=1)


def test_one_fresh_list_in_two_places_takes_two_saved_lists():
    shared = []
    fresh = Memory({"x": {"a": [1], "b": [2]}}).resume({"x": {"a": shared, "b": shared}})
    assert fresh["x"] == {"a": [1], "b": [2]}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_round_trip(manager, layout):
    def make(dense):
        blocks = (2, 2) if layout.startswith("b") else None
        return dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)

    dense, target = torch.randn(4, 4).relu(), make(torch.eye(4))
    manager.save({"a": make(dense)})
    manager.resume({"a": target})
    for found in (target, manager.load()["a"]):
        assert found.layout == getattr(torch, f"sparse_{layout}")
        assert torch.equal(found.to_dense(), dense)


class Odd(torch.Tensor):
    pass


def freed():
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.ones(2).as_subclass(Odd), "Odd"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: nn.LazyLinear(2), "lazy"),
        (freed, "freed"),
    ],
)
def test_tensors_without_plain_values_are_refused_by_name(make, reason):
    with pytest.raises(UnsupportedTypeError, match=f"'x/t.*{reason}"):
        Memory({"x": {"t": make()}})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nothing_lands_on_a_gpu_that_was_not_there_before(manager):
    manager.save({"a": torch.ones(2, device="cuda"), "b": torch.ones(2, device="cuda")})
    fresh = {"a": torch.zeros(2, device="cuda"), "b": None}
    manager.resume(fresh)
    assert fresh["a"].is_cuda
    assert fresh["a"].all()
    assert fresh["b"].is_cpu
    assert manager.load()["a"].is_cpu
