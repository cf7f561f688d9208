"""What the ranks' commit adds to a claim: the sizes of all ranks, and a safe clean-up."""

import threading

import pytest
import torch

from ckptmgr import CheckpointError, CheckpointManager, PerRank, StorageError
from ckptmgr.distributed import rendezvous
from ckptmgr.storage.io.transfer import Transfer
from tests.support.runs import files_of, leftovers
from tests.support.threads import run_threads


def save_as(rank, url):
    with CheckpointManager(url) as manager:
        try:
            return manager.save({"own": PerRank(torch.full((9,), rank))})
        except CheckpointError as error:
            return error


@pytest.mark.parametrize("victim", ["first shard", "other shard", "section", "index"])
def test_a_file_that_any_rank_lost_after_writing_it_stops_the_publish(
    disk_store, monkeypatch, victim
):
    write, local, cut = Transfer.write, threading.local(), []
    rank, call = {"first shard": (0, 0), "other shard": (1, 0), "section": (1, 1), "index": (0, 2)}[
        victim
    ]

    def write_and_truncate(self, backend, folder, *args):
        records = write(self, backend, folder, *args)
        if (local.rank, next(local.calls)) == (rank, call):
            cut.append(records[0].name)
            (backend.local_path / folder / cut[0]).write_bytes(b"short")
        return records

    def as_rank(rank):
        local.rank, local.calls = rank, iter(range(9))
        return save_as(rank, disk_store.url)

    monkeypatch.setattr(Transfer, "write", write_and_truncate)
    for error in run_threads(2, as_rank):
        assert f"the file {cut[0]} has 5 bytes" in str(error)
    assert (CheckpointManager(disk_store.url).list(), leftovers(disk_store.open())) == ([], [])


def test_a_failed_save_is_not_cleaned_up_under_a_rank_that_still_writes(disk_store, monkeypatch):
    write, local, seen = Transfer.write, threading.local(), []
    writing, failed = threading.Event(), threading.Event()

    def fail_or_stall(*args):
        if local.rank == 0:
            assert writing.wait(60)
            raise StorageError("the disk is full")
        records = write(*args)
        if seen:
            return records
        writing.set()
        assert failed.wait(60)
        seen.extend(name.rpartition("/")[2] for name in files_of(disk_store.open()))
        assert sorted(seen) == sorted(["claim.json", *(record.name for record in records)])
        return records

    def as_rank(rank):
        local.rank = rank
        try:
            return save_as(rank, disk_store.url)
        finally:
            failed.set()

    monkeypatch.setattr(Transfer, "write", fail_or_stall)
    monkeypatch.setattr(rendezvous, "_LEAVE_SECONDS", 0.05)
    assert all("the disk is full" in str(error) for error in run_threads(2, as_rank))
    assert seen
    CheckpointManager(disk_store.url).gc(0)
    assert leftovers(disk_store.open()) == []
