"""A rank that is alive but stuck, and a store that is slower than the saves."""

import logging
import socket
import threading
import time
from contextlib import ExitStack

import pytest
import torch

from ckptmgr import CheckpointManager, CoordinationError, PerRank
from ckptmgr.distributed.collective import Collective
from ckptmgr.pipeline.save import saver
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.io.writer import DiskWriter
from tests.support.threads import run_threads


class Stuck:
    """On rank 1, the method named `where` waits until `released` is set."""

    def __init__(self, rank, where, released):
        self.where, self.released = where if rank == 1 else None, released

    def state_dict(self):
        if self.where == "state_dict":
            assert self.released.wait(60)
        return {}

    def load_state_dict(self, state):
        if self.where == "load_state_dict":
            assert self.released.wait(60)


class Warnings(logging.Handler):
    """Sets `enough` once `count` threads have warned."""

    def __init__(self, count):
        super().__init__(logging.WARNING)
        self.count, self.texts, self.enough = count, [], threading.Event()

    def emit(self, record):
        if f"rank 1 on {socket.gethostname()} has made no progress" in record.getMessage():
            self.texts.append(record.getMessage())
            if len(self.texts) == self.count:
                self.enough.set()


def test_every_rank_warns_of_a_stuck_one_with_its_stack_and_the_save_goes_on(tmp_path, monkeypatch):
    warnings = Warnings(3)
    monkeypatch.setattr(logging.getLogger("ckptmgr"), "handlers", [warnings])
    managers = [CheckpointManager(tmp_path, config={"coordination_timeout": 2}) for _ in range(3)]
    saved = run_threads(3, lambda r: managers[r].save([Stuck(r, "state_dict", warnings.enough)]))
    assert [checkpoint.number for checkpoint in saved] == [0] * 3
    (text,) = set(warnings.texts)
    assert "for 2 s in save, phase capture" in text and "in state_dict" in text


@pytest.mark.parametrize(("verb", "where"), [("save", "state_dict"), ("resume", "load_state_dict")])
def test_with_stall_timeout_every_rank_raises(tmp_path, verb, where):
    released = threading.Event()
    CheckpointManager(tmp_path).save([Stuck(0, None, None)])

    def on_rank(rank):
        manager = CheckpointManager(tmp_path, config={"stall_timeout": 1.5})
        try:
            with pytest.raises(CoordinationError) as raised:
                getattr(manager, verb)([Stuck(rank, where, released)])
        finally:
            released.set()
        return str(raised.value)

    for text in run_threads(3, on_rank):
        assert f"rank 1 on {socket.gethostname()} has made no progress for 1.5 s in {verb}" in text
        assert f"in {where}" in text
    assert len(CheckpointManager(tmp_path).list()) == 1


def test_a_rank_that_keeps_moving_bytes_and_those_that_wait_for_it_are_not_stuck(
    tmp_path, monkeypatch
):
    write = DiskWriter.write

    def slowly(writer, sources, *rest):
        for _ in range(30 * any(".rank1." in source.name for source in sources)):
            writer.progress.advance(1)
            time.sleep(0.1)
        return write(writer, sources, *rest)

    monkeypatch.setattr(DiskWriter, "write", slowly)
    managers = [CheckpointManager(tmp_path, config={"stall_timeout": 2}) for _ in range(2)]
    saved = run_threads(2, lambda rank: managers[rank].save({"own": PerRank(torch.ones(2))}))
    assert saved[0].number == 0 and saved[1].stats.seconds["write"] > 2


def test_the_wait_for_the_previous_save_is_a_phase_and_warns_once(tmp_path, monkeypatch, caplog):
    write, turn, waits = Transfer.write, saver.Saver._turn, threading.Semaphore(0)

    def held_until_the_next_call(transfer, backend, folder, checkpoint_id, sources, *rest):
        if sources[0].name == "index.json":
            assert waits.acquire(timeout=60)
            time.sleep(0.05)
        return write(transfer, backend, folder, checkpoint_id, sources, *rest)

    def noted_turn(self):
        if not self._background.is_idle:
            waits.release()
        return turn(self)

    monkeypatch.setattr(Transfer, "write", held_until_the_next_call)
    monkeypatch.setattr(saver.Saver, "_turn", noted_turn)
    monkeypatch.setattr(saver, "_LONG_WAIT_SECONDS", 0.05)
    with CheckpointManager(tmp_path) as manager:
        futures = [manager.save_async({"x": torch.ones(2)}) for _ in range(3)]
    first, *later = (future.result().stats.seconds for future in futures)
    assert "wait" not in first and all(seconds["wait"] >= 0.05 for seconds in later)
    assert caplog.text.count("for the previous save") == 1


def test_a_writer_process_counts_as_stuck_only_while_it_moves_no_bytes(s3_store, monkeypatch):
    config = {"writer": {"decoupled": True}, "shard_size": "64KiB", "max_requests": 1}
    released, holds = threading.Event(), [lambda: None]

    def save(rank):
        own = {f"t{i}": torch.rand(1 << 14) for i in range(16 if rank else 1)}
        return managers[rank].save_async({"own": PerRank(own)}).result()

    def stuck(rank):
        try:
            with pytest.raises(CoordinationError, match=r"rank 1 .* no progress .* phase write"):
                save(rank)
        finally:
            released.set()

    with s3_store.behind_proxy() as (store, proxy), ExitStack() as stack:
        managers = [
            stack.enter_context(CheckpointManager(to.url, **to.kwargs, config=own, cache_dir=False))
            for to, own in ((s3_store, {}), (store, config))
        ]
        # Nothing matches: the proxy only takes its time over each upload of rank 1.
        proxy.inject("500", method="PUT", match=lambda request: holds[-1]() and False)
        run_threads(2, save)  # The process starts, which takes long on a busy machine.
        monkeypatch.setattr("ckptmgr.pipeline.context.Collective", lambda *a: Collective(*a[:4], 3))
        holds.append(lambda: time.sleep(0.3))
        assert run_threads(2, save)[1].stats.seconds["write"] > 4
        holds.append(lambda: released.wait(60))
        run_threads(2, stuck)
