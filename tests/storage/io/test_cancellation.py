"""Once an operation has failed or was interrupted, none of its threads waits out an outage."""

import signal
import threading
import time

import pytest

from ckptmgr import CheckpointManager
from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.errors import StorageError
from ckptmgr.format.files import BLOCK
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.resources import IOResources
from ckptmgr.storage.io.sources import MemorySource
from ckptmgr_aio.cancel import CancelScope, check_cancelled
from tests.support.transfers import blocks, make_transfer, save

# What is not given up hangs, and an interrupt cannot end that wait.
pytestmark = pytest.mark.timeout(120, method="thread")

PATIENT = CheckpointConfig(retry_deadline=1e4, request_timeout=1e4)
ID = "0" * 32


@pytest.fixture
def remote(s3_store):
    with s3_store.behind_proxy() as (store, proxy):
        backend = store.open(PATIENT)
        yield backend, proxy
        backend.close()


@pytest.fixture
def ctrl_c():
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, old)


def at_failure(proxy, count, act):
    """Call `act` once, at the `count`th request that fails."""
    once = threading.Lock()

    def watch(request):
        if sum(bool(r.fault) for r in proxy.log) >= count and once.acquire(blocking=False):
            act()

    proxy.on_request = watch


def small_files(count):
    return [MemorySource(f"f{i}", b"x") for i in range(count)]


def test_ctrl_c_ends_the_retries_of_every_upload(remote, ctrl_c):
    backend, proxy = remote
    proxy.inject("503", times=None)
    at_failure(proxy, 8, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        make_transfer().write(backend, "c", ID, small_files(4), Progress())


def test_ctrl_c_does_not_wait_to_abort_a_multipart_upload(remote, ctrl_c):
    backend, proxy = remote
    proxy.inject("503", times=None, match="uploadId")
    at_failure(proxy, 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        backend.write_parts("huge", 17 * MIB, [memoryview(bytes(17 * MIB))])
    assert len(proxy.requests("DELETE")) == 1


def test_ctrl_c_counts_when_the_caller_is_only_waiting(remote, ctrl_c):
    backend, proxy = remote
    proxy.inject("503", times=None)
    at_failure(proxy, 3, ctrl_c)
    both = threading.Barrier(2, timeout=30)

    def job():
        both.wait()
        if threading.current_thread() is not threading.main_thread():
            backend.write("f", b"x")

    with pytest.raises(KeyboardInterrupt):
        IOResources(PATIENT).run([job, job], 2)


def test_a_refused_upload_ends_the_others_and_is_the_error(remote):
    backend, proxy = remote
    proxy.inject("403", skip=2, match="/c/f0")
    proxy.inject("503", times=None)
    with pytest.raises(StorageError, match=r"/c/f0.*403"):
        make_transfer().write(backend, "c", ID, small_files(4), Progress())


def test_a_cancelled_scope_ends_the_retries_of_a_read_and_blames_no_copy(remote, caplog):
    backend, proxy = remote
    saved, told = save(make_transfer(), backend, "c", {"a": blocks(1), "b": blocks(1)}), []

    def check():
        if told:
            raise RuntimeError("another rank has failed")

    proxy.inject("503", times=None)
    at_failure(proxy, 4, lambda: told.append(True))
    reader = make_transfer().reader([saved.replica] * 2, Progress())
    with pytest.raises(RuntimeError, match="another rank"):
        CancelScope(check).run(
            reader.read, [(r, [(0, BLOCK)]) for r in saved.records[:2]], lambda *_: None
        )
    assert "other copies" not in caplog.text


def test_a_failed_copy_ends_the_reads_that_feed_it(remote, memory_store):
    backend, proxy = remote
    transfer = make_transfer()
    saved = save(transfer, backend, "c", {"a": blocks(1)})
    proxy.reset()
    proxy.inject("503", times=None)

    class Broken(MemorySource):
        def fill(self, view, offset):
            while not proxy.log:
                time.sleep(0.01)
            raise RuntimeError("no bytes")

    sources = [
        transfer.reader([saved.replica], Progress()).source(saved.records[0]),
        Broken("b", b"x"),
    ]
    with pytest.raises(RuntimeError, match="no bytes"):
        transfer.write(memory_store.open(), "c", ID, sources, Progress())


def test_no_job_waits_for_a_loan_that_ctrl_c_has_lost():
    resources, both, lost = IOResources(PATIENT), threading.Barrier(2, timeout=30), []

    def interrupted():
        lost.append(resources.uploads.take(0, extra=resources.uploads.total))
        lost[0].__enter__()
        both.wait()
        raise KeyboardInterrupt

    def waiting():
        both.wait()
        with resources.uploads.take(BLOCK):
            check_cancelled()

    with pytest.raises(KeyboardInterrupt):
        resources.run([interrupted, waiting], 2)


@pytest.mark.parametrize("verb", ["save", "list"])
def test_ctrl_c_ends_a_call_of_the_manager_during_an_outage(s3_store, ctrl_c, verb, monkeypatch):
    monkeypatch.setattr("ckptmgr.storage.commit.claim._CLEANING_SECONDS", 0.1)
    with s3_store.behind_proxy() as (store, proxy):
        manager = CheckpointManager(store.url, **store.kwargs, config=PATIENT)
        for _ in range(3):
            manager.save({"x": 1})

        def outage(request):
            if ".json" in request.target and "claim" not in request.target:
                proxy.inject("503", times=None)
                at_failure(proxy, 2, ctrl_c)

        proxy.on_request = outage
        with pytest.raises(KeyboardInterrupt):
            manager.save({"x": 2}) if verb == "save" else manager.list()
    assert len(CheckpointManager(s3_store.url, **s3_store.kwargs).list()) == 3
