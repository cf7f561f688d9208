"""DTensors, against torch's own distribution. A fake process group plays one rank at a time."""

import inspect
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from ckptmgr import PerRank, StateMismatchError, UnsupportedTypeError
from ckptmgr.state.handlers.dtensors import Cut, local_boxes
from ckptmgr.state.tensors import local_blocks
from tests.state.compare import assert_same
from tests.state.memory import Memory, region


@contextmanager
def as_rank(rank, size):
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


PLACEMENTS = [
    [Shard(0), Shard(1)],
    [Shard(0), Shard(0)],
    [Replicate(), Shard(1)],
    [Shard(1), Replicate()],
    [_StridedShard(0, split_factor=2), Shard(0)],
    [_StridedShard(1, split_factor=2), Replicate()],
    [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)],
]
SHAPES = [(12, 12), (7, 5), (2, 1), (13, 8)]


@pytest.mark.skipif(
    "src_data_rank" not in inspect.signature(distribute_tensor).parameters,
    reason="this torch cannot distribute a tensor without a real process group",
)
def test_the_blocks_of_all_ranks_are_where_torch_put_them():
    seen = {}
    for rank in range(6):
        with as_rank(rank, 6):
            mesh = init_device_mesh("cpu", (3, 2))
            for shape in SHAPES:
                whole = torch.arange(shape[0] * shape[1]).view(shape)
                for at, placements in enumerate(PLACEMENTS):
                    dtensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                    for offset, block in local_blocks(dtensor, per_rank=False).blocks:
                        assert torch.equal(block, region(whole, offset, block))
                        seen.setdefault((shape, at), set()).update(block.flatten().tolist())
    assert len(seen) == len(SHAPES) * len(PLACEMENTS)
    assert all(len(values) == shape[0] * shape[1] for (shape, _), values in seen.items())


def chunk(tensor, count, index):
    return [*tensor.chunk(count), *[tensor[:0]] * count][index]


@pytest.mark.parametrize(("dp", "tp"), [(2, 2), (3, 2), (2, 3), (3, 4), (4, 4)])
def test_fsdp_over_tensor_parallelism_is_right_at_any_size(dp, tp):
    for size in range(1, 40):
        for d in range(dp):
            for t in range(tp):
                local = chunk(chunk(torch.arange(size), tp, t), dp, d)
                boxes = local_boxes((size,), (Cut(0, tp, dp, d), Cut(0, 1, tp, t)), (len(local),))
                found = [at + i for (at,), (part,) in boxes for i in range(part.stop - part.start)]
                assert found == local.tolist()


def test_a_rank_outside_the_mesh_holds_nothing():
    with as_rank(2, 3):
        dtensor = DTensor.from_local(
            torch.ones(0), DeviceMesh("cpu", [0, 1]), [Shard(0)], shape=(4,), stride=(1,)
        )
        (tensor,) = Memory({"w": dtensor}).captured.tensors
        assert (tensor.shape, tensor.blocks) == ((4,), [])
        assert Memory({"w": torch.ones(4)}).plan({"w": dtensor}).targets == []


def test_layouts_that_are_no_tiling_are_refused_even_with_pickle():
    with as_rank(0, 2):
        mesh = init_device_mesh("cpu", (2,))
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        lopsided = DTensor.from_local(torch.ones(1), mesh, [Shard(0)], shape=(4,), stride=(1,))
        for value, reason in ((partial, "Partial"), (lopsided, "local tensor")):
            with pytest.raises(UnsupportedTypeError, match=f"'w'.*{reason}"):
                Memory({"w": value}, allow_pickle=True)
        with pytest.raises(UnsupportedTypeError, match="Partial"):
            Memory({"w": torch.ones(2)}).resume({"w": partial})


def test_within_per_rank_the_local_tensor_is_the_value():
    with as_rank(0, 2):
        mesh = init_device_mesh("cpu", (2,))
        a, b = (DTensor.from_local(torch.randn(2), mesh, [Partial()]) for _ in range(2))
        Memory({"w": PerRank(a)}).resume({"w": PerRank(b)})
        assert torch.equal(a.to_local(), b.to_local())


def build(shard=False, width=5):
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 1))
    if shard:
        # torch caches by equal meshes, which would hand one rank the coordinates of the last.
        names = (f"of rank {dist.get_rank()}",)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=names))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def step(objs):
    for parameter in objs["model"].parameters():
        parameter.grad = torch.ones_like(parameter) * parameter.detach()
    objs["optimizer"].step()


def test_plain_state_goes_into_a_fresh_fsdp2_optimizer_and_back():
    plain, ranks = build(), []
    step(plain)
    saved = Memory(plain)
    step(plain)
    for rank in range(2):
        with as_rank(rank, 2):
            objs = build(shard=True)
            saved.finish(saved.plan(objs, rank=rank, world_size=2))
            for parameter, state in objs["optimizer"].state.items():
                assert state["exp_avg"].placements == parameter.placements
                assert type(state["step"]) is torch.Tensor
            step(objs)
            ranks.append(objs)
            with pytest.raises(StateMismatchError, match="shape"):
                saved.plan(build(shard=True, width=6))

    def in_turn():
        for rank, objs in enumerate(ranks):
            with as_rank(rank, 2):
                yield objs

    back = Memory.of_ranks(in_turn(), 2).resume(build())
    for name in plain:
        assert_same(back[name].state_dict(), plain[name].state_dict())


@pytest.mark.filterwarnings("ignore")
def test_a_legacy_sharded_tensor_is_refused_by_name():
    legacy = pytest.importorskip("torch.distributed._shard.sharded_tensor")
    specs = pytest.importorskip("torch.distributed._shard.sharding_spec")
    with as_rank(0, 2):
        value = legacy.zeros(specs.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
        with pytest.raises(UnsupportedTypeError, match=r"'w'.*ShardedTensor"):
            Memory({"w": value}, allow_pickle=True)
