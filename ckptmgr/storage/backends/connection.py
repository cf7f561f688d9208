"""A driver's client: made on first use, shared by threads, never shared by processes."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from ckptmgr_aio.forks import ForkSafe, keep_forever

logger = logging.getLogger(__name__)


class Client(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Client)


class _OpenClient(ForkSafe, Generic[C]):
    def __init__(self, client: C) -> None:
        self.client = client
        self.users = 1
        super().__init__()

    @property
    def inherited(self) -> bool:
        return self._creator.is_other

    def _reset(self) -> None:
        if self.inherited:
            keep_forever(self)  # Freeing it would hang up on the parent's sockets.


class Connection(ForkSafe, Generic[C]):
    """A client that is dropped is closed only when the last request on it has ended."""

    def _reset(self) -> None:
        self._current: _OpenClient[C] | None = None
        # Reentrant, since the garbage collector may close a connection at any point.
        self._lock = threading.RLock()
        self._connecting = threading.Lock()

    @contextmanager
    def use(self, connect: Callable[[], C]) -> Iterator[C]:
        with self._connecting:
            held = self._join()
            if held is None:
                held = self._current = _OpenClient(connect())
        try:
            yield held.client
        finally:
            self._leave(held)

    def drop(self, client: C | None = None) -> None:
        """Let the next use connect again, unless `client` is given and was replaced already."""
        if held := self._join():
            with self._lock:
                if self._current is held and (client is None or client is held.client):
                    self._current = None
            self._leave(held)

    def _join(self) -> _OpenClient[C] | None:
        with self._lock:
            held = self._current
            if held:
                held.users += 1
            return held

    def _leave(self, held: _OpenClient[C]) -> None:
        with self._lock:
            held.users -= 1
            if held.users or self._current is held or held.inherited:
                return
        try:
            held.client.close()
        except Exception as error:
            logger.debug("Closing a connection failed with %s", type(error).__name__)


def detach_finalizers(filesystem: object) -> None:
    """Take over a driver's cleanup. Its own would run in a forked child too, and hang there."""
    for reference in weakref.getweakrefs(filesystem):
        finalizer = getattr(reference, "__callback__", None)
        if isinstance(finalizer, weakref.finalize):
            finalizer.detach()
