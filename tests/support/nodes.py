"""A tiny training whose state after a step does not depend on the ranks, for node-local runs."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from ckptmgr import CheckpointManager

CONFIG = {"shard_size": 40_000, "coordination_timeout": 20}


def open_run(folder, config=(), **options):
    return CheckpointManager(folder, node_local=True, config=CONFIG | dict(config), **options)


def whole(step):
    """The state of an unbroken run on one process."""
    generator = torch.Generator().manual_seed(0)
    names = "frozen", "replicated", "sharded"
    state = {name: torch.rand(120, 256, generator=generator) for name in names}
    for done in range(step + 1):
        train({"state": state}, done)
    return state


def train(objs, step):
    for name in ("replicated", "sharded"):
        _local(objs["state"][name]).mul_(0.5).add_(step + 1)


def state_at(step):
    """This rank's objects after `step`. -1 gives those of a new job."""
    state = whole(step)
    if dist.is_initialized():
        state["sharded"] = distribute_tensor(
            state["sharded"], _mesh(), [Shard(0)], src_data_rank=None
        )
    return {"state": state}


def is_at(objs, step):
    expected = state_at(step)["state"]
    return all(torch.equal(_local(objs["state"][k]), _local(v)) for k, v in expected.items())


def save_steps(manager, steps):
    return [manager.save(state_at(step), step=step) for step in steps]


def resumed(manager, *number):
    """The record of a resume into a new job, which must have exactly that step's state then."""
    record = manager.resume(objs := state_at(-1), *number)
    assert is_at(objs, -1 if record is None else record.step)
    return record


def numbers_in(folder):
    return sorted(int(path.parent.suffix[1:]) for path in folder.glob("checkpoint.*/part.json"))


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@functools.cache
def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))
