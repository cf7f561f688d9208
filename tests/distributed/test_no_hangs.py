"""A rank raises, dies, is late or never calls."""

import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

from ckptmgr import CheckpointError, CheckpointManager, PerRank, StorageError
from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.storage.io.transfer import Transfer
from tests.support.processes import Died, run_ranks
from tests.support.threads import run_threads

IMPATIENT = {"coordination_timeout": 2}


@pytest.fixture(params=["disk", "s3"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


def outcome(call, *args, **options):
    try:
        return call(*args, **options)
    except CheckpointError as error:
        return f"{type(error).__name__}: {error}"


def own(rank):
    return {"own": PerRank(torch.full((9,), rank))}


def shards(store):
    return [e.name for e in store.open().list("", recursive=True) if "safetensors" in e.name]


def _raises(rank, store):
    # The default timeout is ten minutes, so the others can only pass by being told at once.
    manager, write = CheckpointManager(store.url, **store.kwargs), Transfer.write
    results = [outcome(manager.save, own(rank) | {"bad": object() if rank == 1 else 0})]

    def full(*args):
        raise StorageError("the disk is full")

    for culprit in (2, 0):
        Transfer.write = full if rank == culprit else write
        results.append(outcome(manager.save_async(own(rank)).result))
    Transfer.write = write
    results.append(manager.list())
    return results, manager.save(own(rank)).number


def test_when_a_rank_raises_the_others_name_it_and_the_next_save_works(store):
    results = run_ranks(3, _raises, store)
    for rank, ((*errors, committed), number) in enumerate(results):
        for error, culprit, cause in zip(errors, (1, 2, 0), ("bad", "full", "full"), strict=True):
            assert cause in error
            assert error.startswith(f"CoordinationError: rank {culprit} ") == (rank != culprit)
        assert (committed, number) == ([], 2)
    assert {name.partition("/")[0] for name in shards(store)} == {"checkpoint.2"}


def _dies(rank, store, victim):
    if rank == victim:
        Transfer.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    manager = CheckpointManager(store.url, **store.kwargs, config=IMPATIENT)
    manager.list()  # The driver's slow start must not count against the short timeout.
    dist.barrier()
    return outcome(manager.save, own(rank))


@pytest.mark.parametrize("victim", [0, 2])
def test_when_a_rank_dies_the_others_name_it_and_gc_clears_up(store, victim):
    results = run_ranks(3, _dies, store, victim)
    assert results.pop(victim) == Died(-signal.SIGKILL)
    assert all(result.startswith(f"CoordinationError: rank {victim} ") for result in results)
    manager = CheckpointManager(store.url, **store.kwargs)
    assert manager.resume({}) is None
    manager.gc(older_than=0)
    assert shards(store) == []


def test_when_rank_0_dies_with_the_store_the_others_say_so(disk_store):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    survivor = run_ranks(2, _dies, disk_store, 0, hosted_by_rank_0=port)[1]
    assert survivor.startswith("CoordinationError") and "rank 0" in survivor


def _skips(rank, store, absent):
    manager = CheckpointManager(store.url, **store.kwargs, config=IMPATIENT)
    dist.barrier()
    first = None if rank == absent else outcome(manager.save, own(rank), step=1)
    dist.barrier()
    mixed = outcome(manager.save, own(rank), step=1 if rank == absent else 2)
    return first, mixed, manager.list(), manager.save(own(rank), step=3).step


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_calls_is_named_and_its_late_call_mixes_nothing(disk_store, absent):
    for rank, (first, mixed, committed, step) in enumerate(
        run_ranks(3, _skips, disk_store, absent)
    ):
        if rank != absent:
            assert first.startswith(f"CoordinationError: rank {absent} did not call save")
            assert "process_group=False" in first
        assert "could mix" in mixed
        assert (committed, step) == ([], 3)


def test_a_rank_that_is_slow_but_alive_is_waited_for(tmp_path):
    class Slow:
        def __init__(self, seconds):
            self.seconds = seconds

        def state_dict(self):
            time.sleep(self.seconds)
            return {}

        def load_state_dict(self, state):
            pass

    config = {"coordination_timeout": 1}
    saved = run_threads(
        2, lambda r: CheckpointManager(tmp_path, config=config).save([Slow(2.5 * r)])
    )
    assert saved[0] == saved[1]


def test_ranks_that_call_different_verbs_are_told(tmp_path):
    manager = [CheckpointManager(tmp_path) for _ in range(2)]
    results = run_threads(2, lambda r: outcome([manager[0].save, manager[1].resume][r], {"x": 1}))
    assert all("Rank 0 called save, but rank 1 called resume" in result for result in results)


def test_local_paths_that_are_not_one_folder_are_an_error_on_every_rank(tmp_path):
    def call(verb):
        def on_rank(rank):
            manager = CheckpointManager(
                tmp_path / f"node{rank}", config={"coordination_timeout": 1}
            )
            return outcome(getattr(manager, verb), {"x": torch.ones(2)})

        return run_threads(2, on_rank)

    assert all("not the same folder" in result for result in call("save"))
    assert not (tmp_path / "node1").exists() and CheckpointManager(tmp_path / "node0").list() == []
    CheckpointManager(tmp_path / "node0").save({"x": torch.ones(2)})
    assert all("not the same folder" in result for result in call("resume"))


def test_saves_leave_no_keys_behind_in_the_store(tmp_path):
    store = dist.HashStore()

    def keys_after(count):
        run_threads(
            3, lambda r: [CheckpointManager(tmp_path).save(own(r)) for _ in range(count)], store
        )
        return store.num_keys()

    assert keys_after(1) == keys_after(5)


def test_a_message_larger_than_the_store_takes_arrives_whole():
    store, data = dist.TCPStore("127.0.0.1", 0, 1, True), os.urandom(9 << 20)
    kv_store, before = KVStore(store, "test/"), store.num_keys()
    kv_store.put("key", data)
    assert kv_store.peek("key") == data
    kv_store.delete("key", len(data))
    assert store.num_keys() == before
