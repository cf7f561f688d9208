"""Four real ranks save, and three resume, against torch.distributed.checkpoint."""

import shutil
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

from benchmarks import states
from benchmarks.harness import OURS, emptied, race, ratio, sync, timed
from ckptmgr import CheckpointManager
from tests.support.processes import run_ranks


def _sharded(scale):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shapes = states.gpt2_shapes(scale) * 3
    state = {
        f"tensor.{i}": empty(s, device_mesh=mesh, placements=[Shard(0)])
        for i, s in enumerate(shapes)
    }
    for tensor in state.values():
        tensor.to_local().uniform_()
    return state


def _together(prepare, folder, call):
    if dist.get_rank() == 0:
        prepare(folder)
    dist.barrier()
    return timed(lambda: (call(), dist.barrier()))


def _save(rank, folder, scale, rounds):
    state = _sharded(scale)
    calls = {
        OURS: partial(CheckpointManager(folder / OURS).save, {"state": state}),
        "DCP": partial(dcp.save, state, checkpoint_id=folder / "DCP"),
    }
    seconds = race(
        {k: partial(_together, emptied, folder / k, v) for k, v in calls.items()}, rounds
    )
    torch.manual_seed(0)
    replicated = CheckpointManager(folder / "replicated").save({"state": states.reference(scale)})
    return seconds, replicated.stats.bytes_written


def _resume(rank, folder, scale, rounds):
    state, stats = _sharded(scale), []
    calls = {
        OURS: lambda: stats.append(CheckpointManager(folder / OURS).resume({"state": state}).stats),
        "DCP": partial(dcp.load, state, checkpoint_id=folder / "DCP"),
    }
    seconds = race({k: partial(_together, sync, folder / k, v) for k, v in calls.items()}, rounds)
    return seconds, stats[0].bytes_read / sum(tensor.to_local().nbytes for tensor in state.values())


def ranks(bench):
    seconds, shares = zip(
        *run_ranks(4, _save, bench.folder, bench.scale, bench.rounds), strict=True
    )
    shutil.rmtree(bench.folder / "replicated")
    saves = bench.table("4 ranks: durable save", seconds[0])
    bench.figure("Save on 4 ranks, time against DCP", ratio(saves, OURS, "DCP"), "x", at_most=1)
    bench.figure(
        "Largest share of replicated state against the smallest",
        max(shares) / min(shares),
        "x",
        at_most=1.05,
    )
    seconds, read = zip(
        *run_ranks(3, _resume, bench.folder, bench.scale, bench.rounds), strict=True
    )
    loads = bench.table("Cold resume of that on 3 ranks", seconds[0])
    bench.figure("Resharded resume, time against DCP", ratio(loads, OURS, "DCP"), "x", at_most=1)
    bench.figure("Bytes that a rank reads against those that it needs", max(read), "x", at_most=1.2)
