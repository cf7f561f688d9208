"""Four real nodes save with one peer copy, against the bare writes and sends of as many bytes."""

import mmap
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import states
from benchmarks.harness import MIB, OURS, emptied, race, ratio, timed
from ckptmgr import CheckpointManager
from ckptmgr_aio import AioHandle
from ckptmgr_aio.blocks import BlockIO
from tests.support.processes import run_ranks

BARE = "direct writes and gloo sends"
NODES = 4


def _aligned(nbytes):
    memory = mmap.mmap(-1, nbytes)
    return memoryview(memory), torch.frombuffer(memory, dtype=torch.uint8).fill_(1)


def _bare(block_io, folder, own, copy):
    """The send runs beside the first write. Nothing is hashed, and there is no commit."""
    rank = dist.get_rank()
    moves = dist.isend(own[1], (rank + 1) % NODES), dist.irecv(copy[1], (rank - 1) % NODES)
    block_io.write_memory(folder / "own", own[0], durable=True)
    for move in moves:
        move.wait()
    block_io.write_memory(folder / "copy", copy[0], durable=True)


def _together(folder, call):
    emptied(folder)
    dist.barrier()
    return timed(lambda: (call(), dist.barrier()))


def _save(rank, folder, scale, rounds):
    torch.manual_seed(0)
    state, folder = states.reference(scale), folder / f"node.{rank}"
    manager = CheckpointManager(folder, node_local=True, config={"incremental": False})
    share = -(-manager.save({"state": state}).nbytes // NODES // MIB) * MIB or MIB
    block_io = BlockIO(AioHandle(), buffer_size=64 * MIB, double_buffer=True)
    calls = {
        OURS: partial(manager.save, {"state": state}),
        BARE: partial(_bare, block_io, folder, _aligned(share), _aligned(share)),
    }
    return race({name: partial(_together, folder, call) for name, call in calls.items()}, rounds)


def node_local(bench):
    seconds = run_ranks(NODES, _save, bench.folder, bench.scale, bench.rounds)[0]
    saves = bench.table("4 nodes: durable node-local save with one peer copy", seconds)
    bench.figure(
        "Node-local save with one peer copy, time against the bare writes and sends",
        ratio(saves, OURS, BARE),
        "x",
        at_most=1.3,
    )
