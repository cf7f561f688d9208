"""Ctrl-C at each point where Python can raise it: as a function begins, and as a call returns."""

import gc
import itertools
from concurrent.futures import TimeoutError
from contextlib import suppress

import pytest

from ckptmgr.pipeline.save.background import SaveFuture
from ckptmgr_aio import AioHandle, FastFileReader, FastFileWriter, FastFileWriterConfig
from ckptmgr_aio.buffer_pool import BufferPool, Loan
from ckptmgr_aio.locks import SafeFuture
from ckptmgr_aio.pool import Pool
from tests.support.aio import BLOCK, NOISE, is_interrupted, open_descriptors

DATA = NOISE[: BLOCK + 5]


def write(handle, path):
    with FastFileWriter(path, FastFileWriterConfig(buffer_size=2 * BLOCK, handle=handle)) as writer:
        writer.write(DATA)


def pwrite(handle, path):
    handle.pwrite(DATA, path, durable=True)


def read(handle, path):
    with FastFileReader(path, handle=handle, buffer_size=2 * BLOCK) as reader:
        assert reader.read() == DATA


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("call", [write, pwrite, read])
def test_ctrl_c_anywhere_costs_no_descriptor_and_no_thread(tmp_path, monkeypatch, call):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    monkeypatch.setattr("ckptmgr_aio.pool.IDLE_SECONDS", 1e4)  # A lost wake-up then hangs.
    path = tmp_path / "file"
    path.write_bytes(DATA)
    gc.collect()
    before = open_descriptors()
    with AioHandle(BLOCK, 2, engine="threads") as handle:
        stops = next(n for n in itertools.count() if not is_interrupted(n, call, handle, path))
    gc.collect()
    assert stops > 50
    assert open_descriptors() <= before
    assert path.read_bytes() == DATA


@pytest.mark.parametrize("method", ["result", "exception", "done", "cancel"])
@pytest.mark.parametrize("kind", [SafeFuture, SaveFuture])
def test_ctrl_c_anywhere_in_a_future_stays_ctrl_c_and_blocks_no_other_thread(kind, method):
    if (kind, method) == (SaveFuture, "cancel"):
        method = "withdraw"

    def call(future):
        with suppress(TimeoutError):
            getattr(future, method)(*([0.001] if method in ("result", "exception") else []))

    pool = Pool(1, "test-interrupts")
    for stop in itertools.count():
        if not is_interrupted(stop, call, future := kind()):
            break
        assert pool.submit(future.running).result(30) is False
    assert stop > 5


def test_a_loan_interrupted_anywhere_can_be_given_back_and_the_next_one_gets_its_buffer():
    def hand_over(pool, first, second):
        pool.request(first)
        pool.receive(first)
        pool.request(second)
        pool.give_back(first)

    threads = Pool(1, "test-interrupts")
    for stop in itertools.count():
        pool, first, second = BufferPool(BLOCK), Loan(BLOCK), Loan(BLOCK)
        if not is_interrupted(stop, hand_over, pool, first, second):
            break
        pool.give_back(first)
        threads.submit(pool.request, second).result(30)
        assert len(pool.receive(second, 30)) == BLOCK
        pool.request(third := Loan(BLOCK))
        assert third.granted.empty()
        held = second.buffer
        pool.give_back(second)
        assert pool.receive(third, 30) is held
    assert stop > 20
