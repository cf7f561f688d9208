"""Ranks as threads of this process, on a store in memory: the real protocol, started at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch.distributed as dist

from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.world import World


def run_threads(size, function, store=None):
    """Each rank's result of `function(rank)`. Managers and schedules within act as that rank."""
    kv_store = KVStore(store or dist.HashStore(), "") if size > 1 else None
    return run_worlds([World(rank, size, kv_store) for rank in range(size)], function)


def run_worlds(worlds, function):
    size, local = len(worlds), threading.local()

    def as_rank(rank):
        local.world = worlds[rank]
        return function(rank)

    def find_world(group):
        return World() if group is False else local.world

    with (
        mock.patch("ckptmgr.pipeline.context.find_world", find_world),
        mock.patch("ckptmgr.distributed.schedule.find_world", find_world),
        mock.patch(
            "ckptmgr.pipeline.context.global_rank", lambda: getattr(local, "world", World()).rank
        ),
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(as_rank, range(size)))
