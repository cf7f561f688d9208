"""Real ranks over gloo save on one layout and resume on another."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptmgr
from ckptmgr import CheckpointManager, RNGState, Sharded, UnsupportedTypeError
from ckptmgr.pipeline.save.snapshot import Snapshot
from tests.support.processes import run_ranks
from tests.support.training import assert_same


@pytest.fixture(params=["disk", "s3"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


def manager_of(store, **options):
    return CheckpointManager(store.url, **store.kwargs, **options)


class Net(nn.Module):
    """The head's 2 rows leave some of 3 or 4 ranks with nothing, and 10 rows divide unevenly."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(10, 16), nn.Linear(16, 10), nn.Linear(10, 2)

    def forward(self, x):
        return self.head(self.down(self.up(x).relu()))


def build(layout, seed):
    torch.manual_seed(seed)
    model = Net()
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif layout != "plain":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        if layout == "fsdp+tp":
            parallelize_module(
                model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
        fully_shard(model, mesh=mesh["dp"] if layout == "fsdp+tp" else mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.05)}


def step(objs):
    objs["optimizer"].zero_grad()
    batch = torch.randn(4, 10, generator=torch.Generator().manual_seed(0))
    loss = objs["model"](batch).square().mean()
    loss.backward()
    objs["optimizer"].step()
    return loss.item()


def gathered(objs):
    """Every parameter and moment, whole, as torch itself joins them."""

    def full(value):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()

    state = objs["optimizer"].state
    return {
        name: {"value": full(p), **{key: full(value) for key, value in state[p].items()}}
        for name, p in objs["model"].named_parameters()
    }


def _save(rank, store, layout):
    objs = build(layout, 0)
    step(objs), step(objs)
    with manager_of(store) as manager:
        manager.save_async(objs | {"rng": RNGState()}, step=2, overlap=True)
        return gathered(objs), step(objs), step(objs)


def _resume(rank, store, layout):
    objs = build(layout, 1)
    assert manager_of(store).resume(objs | {"rng": RNGState()}).step == 2
    return gathered(objs), step(objs), step(objs)


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [
        ((4, "fsdp"), [(3, "fsdp"), (2, "fsdp"), (1, "fsdp"), (1, "plain")]),
        ((1, "plain"), [(4, "fsdp")]),
        ((4, "fsdp+tp"), [(3, "fsdp"), (4, "hsdp")]),
        ((4, "hsdp"), [(4, "fsdp+tp")]),
    ],
    ids=["fsdp", "plain", "2x2", "hsdp"],
)
def test_every_parameter_and_moment_is_bit_identical_and_training_goes_on(store, saved, resumed):
    state, *losses = run_ranks(saved[0], _save, store, saved[1])[0]
    for size, layout in resumed:
        for found, *later in run_ranks(size, _resume, store, layout):
            assert_same(found, state)
            assert later == pytest.approx(losses, rel=1e-4)
    merged = ckptmgr.load(store.url, **store.kwargs)
    assert_same(dict(merged["model"]), {name: values["value"] for name, values in state.items()})
    assert len(merged["rng"]) == saved[0]


class Stages(nn.ModuleDict):
    def __init__(self, names):
        super().__init__({name: nn.Linear(10, 10) for name in names})

    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


def stage_objs(names, seed):
    torch.manual_seed(seed)
    model = Stages(names)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _save_stage(rank, store):
    objs = stage_objs([f"layer{rank}"], rank)
    step(objs)
    manager_of(store).save(objs)
    return gathered(objs)


def _resume_stage(rank, store):
    objs = stage_objs([f"layer{1 - rank}"], 9)
    manager_of(store).resume(objs)
    return gathered(objs)


def test_two_pipeline_stages_load_into_one_process_and_back(store):
    first, second = run_ranks(2, _save_stage, store)
    objs = stage_objs(["layer0", "layer1"], 9)
    manager_of(store).resume(objs)
    assert_same(gathered(objs), first | second)
    step(objs)
    manager_of(store).save(objs)
    second, first = run_ranks(2, _resume_stage, store)
    assert_same(first | second, gathered(objs))


FULL = torch.arange(3 * 5 * 7.0).view(3, 5, 7)


def _flat(rank, store, saves):
    part = torch.arange(FULL.numel()).chunk(dist.get_world_size())[rank]
    values = FULL.flatten()[part] if saves else torch.zeros(len(part))
    objs = {"zero": {"w": Sharded.flat(values, shape=FULL.shape, start=int(part[0]))}}
    manager_of(store).save(objs) if saves else manager_of(store).resume(objs)
    return values


def test_ranges_of_a_flattened_tensor_are_resharded(store):
    run_ranks(4, _flat, store, True)
    assert torch.equal(torch.cat(run_ranks(3, _flat, store, False)), FULL.flatten())
    assert torch.equal(manager_of(store).load()["zero"]["w"], FULL)


def _save_partial(rank, store):
    partial = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (2,)), [Partial()])
    with pytest.raises(UnsupportedTypeError, match="Partial"):
        manager_of(store).save({"gradient": partial})


def test_a_layout_that_is_not_supported_is_refused_by_name(disk_store):
    run_ranks(2, _save_partial, disk_store)
    assert manager_of(disk_store).list() == []


def _rows(rank, store, saves):
    size = dist.get_world_size()
    rows = torch.full((3072 // size, 1024), float(rank))
    objs = {"w": Sharded(rows, shape=(3072, 1024), offset=(rank * len(rows), 0))}
    manager = manager_of(store, cache_dir=False)
    stats = (manager.save(objs) if saves else manager.resume(objs)).stats
    return (stats.bytes_read + stats.bytes_downloaded) / rows.nbytes


def test_each_rank_reads_little_more_than_its_own_part(store):
    run_ranks(4, _rows, store, True)
    assert all(1 <= ratio < 1.1 for ratio in run_ranks(3, _rows, store, False))


def _change_early(rank, path):
    objs, copy_rest, go = build("fsdp", 0), Snapshot.copy_rest, threading.Event()
    step(objs)
    Snapshot.copy_rest = lambda snapshot: (go.wait(), copy_rest(snapshot))
    manager, weight, errors = CheckpointManager(path), objs["model"].up.weight, []
    for target in (lambda: weight, weight.to_local):
        go.clear()
        future = manager.save_async(objs, overlap=True)
        with torch.no_grad():
            target().mul_(2)
        go.set()
        errors.append(str(future.exception()))
    return errors, manager.list()


def test_an_overlapped_save_sees_an_early_change_to_a_dtensor_or_its_local_part(tmp_path):
    for errors, committed in run_ranks(2, _change_early, tmp_path):
        assert all("up.weight' changed" in error for error in errors) and not committed
