"""What ranks share, what each has for itself, and tensors that are sharded by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from ckptmgr import ConfigError, PerRank, RNGState, Sharded, StateMismatchError
from tests.state.compare import assert_same
from tests.state.handlers.test_state_dicts import Files, Holder
from tests.state.memory import Memory


def own(rank, **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, rank)
    values = {
        "number": rank,
        "tensor": torch.full((2,), rank),
        "dict": {"at": [rank, torch.full((1,), rank)]},
        "module": model,
        "holder": Holder(at=rank),
        "files": Files({"f": bytes([rank])}),
        "generator": np.random.default_rng(rank),
    }
    return {name: PerRank(value, **options) for name, value in values.items()}


def assert_is_rank(objs, rank):
    assert_same(Memory(objs).load(), Memory(own(rank)).load())


def test_each_rank_gets_its_own_of_every_kind_and_opens_no_other_section():
    saved, fresh = Memory(own(1), own(2), own(3)), own(9)
    saved.finish(saved.plan(fresh, rank=1, world_size=3))
    assert_is_rank(fresh, 2)
    assert saved.opened == {None, 1}
    assert saved.load(keys=["number"]) == {"number": [1, 2, 3]}
    assert Memory(own(1)).load()["number"] == [1]


def test_per_rank_works_within_containers_and_state_dicts():
    def make(rank):
        return {"x": {"at": PerRank(rank), "rng": RNGState(), "h": Holder(at=PerRank(rank), n=1)}}

    saved, fresh, empty = Memory(make(1), make(2)), make(9), {"x": {}}
    for objs in (fresh, empty):
        saved.finish(saved.plan(objs, rank=1, world_size=2))
        assert objs["x"]["at"].value == 2
        assert type(objs["x"]["rng"]) is RNGState
    assert fresh["x"]["h"].state["at"].value == 2
    assert saved.load()["x"]["h"] == {"at": [1, 2], "n": 1}


def test_a_value_may_become_per_rank_or_stop_being_so():
    assert Memory({"n": 5}).resume({"n": PerRank(0)}, {"n": PerRank(0)})["n"].value == 5
    assert Memory({"n": PerRank(5)}).resume({"n": 0}) == {"n": 5}


def test_another_world_size_raises_before_anything_changes():
    fresh = own(9)
    with pytest.raises(StateMismatchError, match=r"2 ranks, and there are 1.*on_resize"):
        Memory(own(1), own(2)).resume(fresh, strict=False)
    assert_is_rank(fresh, 9)


def test_on_resize_may_keep_the_value():
    assert_is_rank(Memory(own(1), own(2)).resume(own(9, on_resize="keep")), 9)


def test_on_resize_may_choose_from_all_saved_states():
    saved = Memory(own(1), own(2))
    assert_is_rank(saved.resume(own(9, on_resize=lambda states: states[-1])), 2)
    assert saved.resume({"number": PerRank(0, on_resize=sum)})["number"].value == 3


def test_on_resize_is_not_called_on_the_same_world_size():
    assert_is_rank(Memory(own(1)).resume(own(9, on_resize=pytest.fail)), 1)


def test_a_wrong_on_resize_is_refused():
    with pytest.raises(ConfigError, match="on_resize"):
        PerRank(1, on_resize="ignore")


def test_the_global_generators_stay_as_seeded_on_another_world_size(caplog):
    saved = Memory({"rng": RNGState()}, {"rng": RNGState()})
    seeded = torch.manual_seed(5).get_state()
    saved.resume({"rng": RNGState()})
    assert torch.equal(torch.get_rng_state(), seeded)
    assert "'rng'" in caplog.text


def test_an_object_that_only_some_ranks_saved_is_absent_on_the_others():
    saved = Memory({"n": PerRank(1)}, {})
    assert saved.load() == {"n": [1, None]}
    with pytest.raises(StateMismatchError, match="for rank 1"):
        saved.resume({"n": PerRank(0)}, {"n": PerRank(0)})


@pytest.mark.parametrize(
    ("a", "b", "path"),
    [
        (1, 2, "x"),
        (1, 1.0, "x"),
        (1, True, "x"),
        (1, PerRank(1), "x"),
        ([1], [1, 2], "x"),
        ({"a": [0, 1]}, {"a": [0, 2]}, "x/a/1"),
        ({0: "a", 1: "a"}, {0: "b"}, "x/0"),
        (Holder(at=1), Holder(at=2), "x/at"),
        (np.random.default_rng(0), np.random.default_rng(1), "x"),
    ],
)
def test_replicated_values_that_differ_name_the_key_the_ranks_and_the_cure(a, b, path):
    with pytest.raises(StateMismatchError, match=f"'{path}' differs.*rank 0.*rank 2.*PerRank"):
        Memory({"x": a}, {"x": a}, {"x": b})


def test_the_order_of_keys_may_differ_between_ranks():
    assert Memory({"x": {"a": 1, "b": 2}}, {"x": {"b": 2, "a": 1}}).load() == {
        "x": {"a": 1, "b": 2}
    }


WHOLE = torch.arange(30.0).view(2, 3, 5)


def flat_parts(ranks, fill=None):
    size = -(-30 // ranks)
    padded = torch.cat([WHOLE.flatten(), torch.full((size * ranks - 30,), -1.0)])
    padded = padded if fill is None else torch.full_like(padded, fill)
    return [
        Sharded.flat(padded[at : at + size], shape=WHOLE.shape, start=at)
        for at in range(0, len(padded), size)
    ]


def test_boxes_and_flat_ranges_reshard_into_each_other():
    boxes = [
        Sharded(WHOLE[:, a:b], shape=WHOLE.shape, offset=(0, a, 0))
        for a, b in [(0, 2), (2, 3), (3, 3)]
    ]
    parts = flat_parts(4, fill=-1)
    Memory(*({"w": box} for box in boxes)).resume(*({"w": part} for part in parts))
    assert torch.cat([part.tensor for part in parts]).tolist() == [*range(30), -1, -1]
    saved = Memory(*({"w": part} for part in flat_parts(7)))
    assert torch.equal(saved.load()["w"], WHOLE)
    box = Sharded(torch.zeros(1, 2, 2), shape=WHOLE.shape, offset=(1, 1, 2))
    assert torch.equal(saved.resume({"w": box})["w"].tensor, WHOLE[1:, 1:, 2:4])


def test_a_state_dict_gets_its_sharded_back_filled():
    part = flat_parts(2, fill=0)[1]
    holder = Memory({"h": Holder(w=WHOLE)}).resume({"h": Holder(w=part)})["h"]
    assert holder.state["w"] is part
    assert part.tensor.tolist() == list(range(15, 30))
    with pytest.raises(StateMismatchError, match="shape"):
        Memory({"h": Holder(w=WHOLE[0])}).resume({"h": holder})


def test_an_optimizer_may_shard_its_state_by_hand():
    def make(start, size, fill):
        flat = nn.Parameter(torch.zeros(size))
        optimizer = torch.optim.SGD([flat], 0.1, momentum=0.9)
        optimizer.state[flat]["momentum_buffer"] = torch.full((size,), fill)

        def declare(_, state):
            part = state["state"][0]["momentum_buffer"]
            state["state"] = {0: {"momentum_buffer": Sharded.flat(part, shape=[5], start=start)}}

        optimizer.register_state_dict_post_hook(declare)
        return {"optimizer": optimizer}

    whole = Memory(make(0, 3, 1.0), make(3, 2, 2.0)).resume(make(0, 5, 0.0))["optimizer"]
    assert next(iter(whole.state.values()))["momentum_buffer"].tolist() == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sharded(torch.ones(3), shape=[4], offset=[2]),
        lambda: Sharded(torch.ones(3), shape=[4, 1], offset=[0, 0]),
        lambda: Sharded(torch.ones(3), shape=4, offset=[0]),
        lambda: Sharded([1.0], shape=[1], offset=[0]),
        lambda: Sharded.flat(torch.ones(2, 2), shape=[4], start=0),
        lambda: Sharded.flat(torch.ones(2), shape=[4], start=-1),
    ],
)
def test_an_impossible_declaration_is_refused(make):
    with pytest.raises(ConfigError):
        make()
