"""The planner, the index and the fill, with ranks that exist only as lists of boxes."""

from collections import Counter
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptmgr import CheckpointManager, Sharded, StateMismatchError
from ckptmgr.format.boxes import slices, whole
from ckptmgr.pipeline.save.plan import LocalShards, Spec, choose_writers, make_plan
from tests.support.threads import run_threads

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)


@st.composite
def tilings(draw, box, depth=2):
    """Boxes that cover `box` exactly once, with cuts that need not line up."""
    dim = draw(st.integers(0, len(box[0]) - 1))
    if not depth or box[1][dim] < 2 or not draw(st.integers(0, 4)):
        return [box]
    at = draw(st.integers(1, box[1][dim] - 1))

    def with_value(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    left = box[0], with_value(box[1], at)
    right = with_value(box[0], box[0][dim] + at), with_value(box[1], box[1][dim] - at)
    return draw(tilings(left, depth - 1)) + draw(tilings(right, depth - 1))


def plan_for(shape, boxes, mode="replica"):
    local_shards = [LocalShards([(box,)], "node", 1) for box in boxes]
    specs = [Spec("w", "float32", shape, False, False, 0)]
    return make_plan([(range(len(boxes)), specs)], local_shards, mode)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data(), shapes, st.sampled_from([1, 20_000]))
def test_any_saved_tiling_loads_into_any_other(tmp_path_factory, data, shape, scale):
    folder = tmp_path_factory.mktemp("run")
    shape = (*shape[:-1], shape[-1] * scale)
    full = torch.arange(prod(shape), dtype=torch.int32).view(shape)
    saved, wanted = data.draw(tilings(whole(shape))), data.draw(tilings(whole(shape)))
    saved += data.draw(st.lists(st.sampled_from(saved), max_size=2))  # Replicas.

    def part(tensor, box):
        return {"w": Sharded(tensor[slices(box, (0,) * len(shape))], shape=shape, offset=box[0])}

    options = {"config": {"shard_size": 1 << 20}}
    run_threads(
        len(saved), lambda r: CheckpointManager(folder, **options).save(part(full, saved[r]))
    )
    filled = torch.full(shape, -1, dtype=torch.int32)
    run_threads(len(wanted), lambda r: CheckpointManager(folder).resume(part(filled, wanted[r])))
    assert torch.equal(filled, full)
    assert torch.equal(CheckpointManager(folder).load()["w"], full)
    shards = list(folder.rglob("*.safetensors"))
    headers = sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in shards)
    assert sum(path.stat().st_size for path in shards) - headers == full.nbytes


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.data(), shapes)
def test_a_hole_or_an_overlap_is_an_error(data, shape):
    boxes = data.draw(tilings(whole(shape), 3).filter(lambda boxes: len(boxes) > 1))
    boxes = data.draw(st.permutations(boxes))
    plan_for(shape, boxes)
    with pytest.raises(StateMismatchError, match="a hole"):
        plan_for(shape, boxes[1:])
    with pytest.raises(StateMismatchError, match="an overlap"):
        plan_for(shape, [*boxes[1:], whole(shape)])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 3000), max_size=3).map(tuple), max_size=8),
    st.integers(2, 9),
)
def test_writers_get_equal_shares_of_replicated_state(shapes, size):
    shapes = [*shapes, (3, 100_000)]
    specs = [Spec(str(i), "float32", shape, False, False, i) for i, shape in enumerate(shapes)]
    local_shards = [LocalShards([(whole(shape),) for shape in shapes], "node", 1)] * size
    rank_plans = make_plan([(range(size), specs)], local_shards, "replica").rank_plans
    shares = [
        sum(prod(b[1]) for boxes in rank_plan.shares.values() for b in boxes)
        for rank_plan in rank_plans
    ]
    assert sum(shares) == sum(map(prod, shapes))
    assert max(shares) <= 1.05 * min(shares)


def test_buffers_are_written_by_the_lowest_rank_and_count_towards_its_share():
    specs = [Spec(name, "uint8", (100_000,), name == "b", False, 0) for name in "abcd"]
    local_shards = [LocalShards([(whole((100_000,)),)], "node", 1)] * 2
    rank_plans = make_plan([([0, 1], specs)], local_shards, "replica").rank_plans
    assert [sorted(rank_plan.shares) for rank_plan in rank_plans] == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("replica", list(range(8))), ("socket", [0, 2, 4, 6]), ("machine", [0, 4])],
)
def test_data_parallel_chooses_the_writers(mode, expected):
    local_shards = [LocalShards([], f"node{rank // 4}", 2) for rank in range(8)]
    assert choose_writers(tuple(range(8)), local_shards, mode) == expected


def test_a_repeated_save_plans_nothing_until_a_shape_changes(tmp_path, monkeypatch):
    calls = Counter()
    monkeypatch.setattr(
        "ckptmgr.pipeline.save.layout.make_plan", lambda *a: (calls.update("p"), make_plan(*a))[1]
    )

    def saves(rank):
        manager, planned = CheckpointManager(tmp_path), []
        for size in (3, 3, 3, 4):
            manager.save({"all": torch.ones(2), **({"one": torch.ones(size)} if rank else {})})
            planned.append(calls["p"])
        return planned

    assert run_threads(2, saves)[0] == [1, 1, 1, 2]
    assert CheckpointManager(tmp_path).load()["one"].shape == (4,)
