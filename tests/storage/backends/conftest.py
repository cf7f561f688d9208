from contextlib import ExitStack, closing

import pytest

from ckptmgr.config import CheckpointConfig


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    """The same tries, with less idling between them. One test is about the pauses themselves."""
    monkeypatch.setattr("ckptmgr.storage.backends.retry._FIRST_PAUSE", 0.005)
    monkeypatch.setattr("ckptmgr.storage.backends.loop._LAST_WAIT", 0.3)


@pytest.fixture
def opened():
    """Opens a Store with some settings, and closes it after the test."""
    with ExitStack() as stack:
        yield lambda store, **settings: stack.enter_context(
            closing(store.open(CheckpointConfig(**{"retry_deadline": 30, **settings})))
        )


@pytest.fixture
def proxied(cloud_store):
    """Each cloud's Store behind a proxy, and that proxy."""
    with cloud_store.behind_proxy() as pair:
        yield pair


@pytest.fixture
def connected(proxied, opened):
    """Opens `proxied` with some settings, writes b"content" to "file", and clears the log."""
    store, proxy = proxied

    def connect(**settings):
        backend = opened(store, **settings)
        backend.write("file", b"content")
        proxy.reset()
        return backend, proxy

    return connect
