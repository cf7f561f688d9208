"""Groups that end, children that are forked, and managers that are mixed up."""

import os
import socket
import threading

import pytest
import torch
import torch.distributed as dist

from ckptmgr import CheckpointManager, ConfigError, CoordinationError, PerRank
from ckptmgr.storage.io.transfer import Transfer
from tests.support.processes import run_ranks
from tests.support.threads import run_threads


def _fork(rank, path):
    manager = CheckpointManager(path, config={"coordination_timeout": 2})
    dist.barrier()
    manager.save({"x": 1})
    if rank == 0:
        if (child := os.fork()) == 0:
            status = 1
            try:
                manager.save({"x": 2})
            except ConfigError as error:
                status = int("process_group=False" not in str(error))
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    return manager.save({"x": 3}).number


def test_a_forked_child_cannot_stand_in_for_its_rank(tmp_path):
    assert run_ranks(2, _fork, tmp_path) == [1, 1]


def _outlast_the_group(rank, path, port):
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    go, write = threading.Event(), Transfer.write
    Transfer.write = lambda *args: (go.wait(), write(*args))[1]
    with CheckpointManager(path) as manager:
        manager.save_async({"own": PerRank(torch.tensor(rank))})
        dist.destroy_process_group()
        go.set()
    # A store that lived on would hand its old keys to the next group on that port.
    with socket.socket() as probe:
        return rank == 0 and probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_pending_save_keeps_the_store_of_a_destroyed_group_only_until_it_ends(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert run_ranks(2, _outlast_the_group, tmp_path, port) == [False, False]
    assert CheckpointManager(tmp_path).load()["own"] == [0, 1]


def test_ranks_that_mix_up_two_managers_damage_neither_run(memory_store):
    urls = memory_store.url, memory_store.sibling().url

    def on_rank(rank):
        config = {"coordination_timeout": 1, "incremental": False}
        a, b = (CheckpointManager(url, config=config) for url in urls)
        for value, manager in enumerate((a, b, b)):
            manager.save({"own": PerRank(torch.full((9,), value))})
        with pytest.raises(CoordinationError, match="not the same folder"):
            (a, b)[rank].save({"own": PerRank(torch.full((9,), 7))})

    run_threads(2, on_rank)
    assert CheckpointManager(urls[1]).verify(1).number == 1
