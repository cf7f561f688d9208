"""Each driver against faults, as a proxy before its real server makes them."""

import errno
import logging
import random
import signal
import threading
import time

import pytest

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.retry import Failure, FailureKind, Retries
from ckptmgr_aio.cancel import CancelScope
from tests.support.proxy import Reply

DATA = random.Random(0).randbytes(200_000)


@pytest.fixture
def retry_log(caplog):
    caplog.set_level(logging.WARNING)
    return lambda: [r.getMessage() for r in caplog.records if r.name.endswith(".retry")]


@pytest.mark.parametrize("fault", ["503", "500", "429", "reset", "stall", "cut", "hang", "lost"])
def test_every_verb_outlives_a_fault(connected, fault):
    backend, proxy = connected(request_timeout=0.15 if fault in ("stall", "hang") else 30)
    for verb, expected in [
        (lambda: backend.write("a", DATA), None),
        (lambda: backend.read("a", 5, len(DATA) + 5), DATA[5:]),
        (lambda: backend.copy("a", "b"), True),
        (lambda: backend.remove("a"), None),
        (lambda: {e.name: e.size for e in backend.list("")}, {"b": len(DATA), "file": 7}),
    ]:
        proxy.reset()
        proxy.inject(fault)
        assert verb() == expected
        assert proxy.log[0].fault == fault


def test_each_try_is_one_request_and_one_log_line(connected, retry_log):
    backend, proxy = connected()
    for verb in (lambda: backend.write("file", DATA), lambda: backend.read("file", 0, 9)):
        proxy.inject("503", times=2)
        verb()
    assert len(proxy.log) == 6
    assert len(retry_log()) == 4
    assert all(backend.url_of("file") in line and "503" in line for line in retry_log())


@pytest.mark.parametrize("fault", ["503", "down", "stall"])
def test_an_outage_raises_at_the_deadline_and_is_never_an_empty_listing(connected, fault):
    backend, proxy = connected(retry_deadline=0.3, request_timeout=0.3 if fault == "stall" else 30)
    proxy.inject(fault, times=None)
    with pytest.raises(StorageError, match=r"Cannot list .* in \d+ tries") as caught:
        backend.list("")
    assert backend.url in str(caught.value)
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("reply", [Reply(200), Reply(200, b"<html></html>"), Reply(404, b"No")])
def test_another_servers_answer_is_never_an_empty_listing(connected, reply):
    backend, proxy = connected(retry_deadline=0.05)
    proxy.inject(reply, times=None)
    with pytest.raises(StorageError):
        backend.list("")


def test_denied_access_fails_at_once(connected, retry_log):
    backend, proxy = connected()
    proxy.inject("403", times=None)
    for verb in (
        lambda: backend.list(""),
        lambda: backend.read("file", 0, 9),
        lambda: backend.write("file", b"1"),
        lambda: backend.create("new", b"1"),
        lambda: backend.remove("file"),
        lambda: backend.copy("file", "new"),
    ):
        with pytest.raises(StorageError, match=r"403.*permissions") as caught:
            verb()
        assert caught.value.errno == errno.EACCES
    assert retry_log() == []


def test_expired_credentials_get_a_new_client(connected):
    backend, proxy = connected()
    backend.list("")
    proxy.inject("expired", times=4)
    assert backend.read("file", 0, 9) == b"content"
    assert len({request.connection for request in proxy.log}) == 5


def test_a_new_s3_client_reads_renewed_credentials(s3_store, opened, monkeypatch):
    options = s3_store.storage_options
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", options.pop("key"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", options.pop("secret"))
    with s3_store.behind_proxy() as (store, proxy):
        backend = opened(store)
        backend.list("")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
        proxy.inject("expired")
        proxy.inject(Reply(204))
        backend.remove("file")
    renewed = ["Credential=renewed/" in request.headers["authorization"] for request in proxy.log]
    assert renewed == [False, False, True]


def test_credentials_that_never_worked_are_not_waited_for(proxied, opened):
    store, proxy = proxied
    proxy.inject("expired", times=None)
    with pytest.raises(StorageError, match=r"in 3 tries.*Renew the credentials"):
        opened(store).list("")


def test_a_create_whose_answer_was_lost_finds_itself(connected):
    backend, proxy = connected()
    proxy.inject("lost")
    with pytest.raises(FileExistsError):
        backend.create("claim", b"mine")
    assert backend.read("claim", 0, 9) == b"mine"


def test_a_slow_download_outlasts_the_request_timeout_in_one_try(connected):
    backend, proxy = connected(request_timeout=1)
    backend.write("slow", DATA)
    proxy.reset()
    proxy.rate = len(DATA) / 1.4
    assert backend.read("slow", 0, len(DATA)) == DATA
    assert len(proxy.log) == 1


def test_a_slow_upload_outlasts_the_request_timeout_in_one_try(s3_store, opened):
    with s3_store.behind_proxy(rate=24 << 20) as (store, proxy):
        opened(store, request_timeout=1.5).write("slow", bytes(48 << 20))
    assert len(proxy.log) == 1


def test_slow_work_that_shows_no_progress_gets_longer_each_time(connected, retry_log):
    backend, proxy = connected(request_timeout=0.1)
    proxy.latency = 0.3
    assert backend.copy("file", "twin")
    assert "nothing moved" in retry_log()[0]


@pytest.mark.parametrize("fault", ["503", "stall"])
def test_an_operation_that_gives_up_waits_for_no_deadline(s3_store, opened, fault):
    with s3_store.behind_proxy(stall=1e4) as (store, proxy):
        backend = opened(store, request_timeout=1e4, retry_deadline=1e4)
        proxy.inject(fault)
        with pytest.raises(StorageError):
            CancelScope(lambda: proxy.log).run(backend.write, "file", b"1")
        assert CancelScope(lambda: True).run(backend.list, "") == ()


def test_ctrl_c_ends_a_request_and_leaves_the_backend_usable(connected):
    backend, proxy = connected()
    proxy.inject("stall")

    def interrupt():
        while not proxy.log:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            backend.write("file", DATA)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert backend.read("file", 0, 9) == b"content"


def test_pauses_grow_with_jitter_and_spare_the_trainers_generator(monkeypatch):
    pauses, timeouts = [], []
    monkeypatch.undo()  # The real pauses.
    monkeypatch.setattr("ckptmgr.storage.backends.retry._sleep", pauses.append)

    def attempt(timeout):
        timeouts.append(timeout)
        if len(timeouts) < 14:
            raise Failure(FailureKind.STALLED, "stalled")

    state = random.getstate()
    Retries("test", CheckpointConfig(request_timeout=10), proven=True).run(attempt)
    assert random.getstate() == state
    assert pauses[0] <= 0.1 and 5 <= pauses[-1] <= 20 and len(set(pauses)) == 13
    assert timeouts[:3] == [10, 20, 40] and max(timeouts) <= 300
