"""A driver's client: made on first use, shared by threads, never shared by processes."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

logger = logging.getLogger(__name__)


class Client(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Client)


@dataclass(eq=False)
class _OpenClient(Generic[C]):
    client: C
    users: int = 0


@dataclass
class _Process(Generic[C]):
    current: _OpenClient[C] | None = None
    # Reentrant, since the garbage collector may close a connection at any point.
    lock: threading.RLock = field(default_factory=threading.RLock)
    connecting: threading.Lock = field(default_factory=threading.Lock)


class Connection(Generic[C]):
    """A client that is dropped is closed only when the last request on it has ended."""

    def __init__(self) -> None:
        self._by_pid: dict[int, _Process[C]] = {}

    @contextmanager
    def use(self, connect: Callable[[], C]) -> Iterator[C]:
        process = self._process()
        with process.connecting:
            held = self._join(process)
            if held is None:
                held = _OpenClient(connect(), users=1)
                _open.add(held)
                process.current = held
        try:
            yield held.client
        finally:
            self._leave(process, held)

    def drop(self, client: C | None = None) -> None:
        """Let the next use connect again, unless `client` is given and was replaced already."""
        process = self._process()
        if held := self._join(process):
            with process.lock:
                if process.current is held and (client is None or client is held.client):
                    process.current = None
            self._leave(process, held)

    def _process(self) -> _Process[C]:
        return self._by_pid.get(os.getpid()) or self._by_pid.setdefault(os.getpid(), _Process())

    @staticmethod
    def _join(process: _Process[C]) -> _OpenClient[C] | None:
        with process.lock:
            held = process.current
            if held:
                held.users += 1
            return held

    @staticmethod
    def _leave(process: _Process[C], held: _OpenClient[C]) -> None:
        with process.lock:
            held.users -= 1
            if held.users or process.current is held:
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


def _keep_inherited_clients_forever() -> None:
    """If a child freed them, even as it exits, they would hang up on the parent's sockets."""
    for held in tuple(_open):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    _open.clear()


_open: "weakref.WeakSet[object]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_clients_forever)
