"""Locks that survive a Ctrl-C.

Those that `threading` writes in Python do not: a signal between two of their lines leaves them
held for good, which ends in a hang. Here both ends of a `with` statement are single C calls.
"""

import threading
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any


def semaphore(count: int) -> "AbstractContextManager[object, None]":
    """Lets `count` threads in at once."""
    permits: SimpleQueue[object] = SimpleQueue()
    for _ in range(count):
        permits.put(None)
    # `put` ignores its last two arguments.
    kind = type("Semaphore", (), {"__enter__": permits.get, "__exit__": permits.put})
    made: AbstractContextManager[object, None] = kind()
    return made


class Condition(threading.Condition):
    """A `threading.Condition` on a lock of its own."""

    __slots__ = ("__enter__", "__exit__")

    def __init__(self) -> None:
        self._own: Any = threading.RLock()
        super().__init__(self._own)
        self.__enter__ = self._own.__enter__  # type: ignore[method-assign]
        self.__exit__ = self._own.__exit__  # type: ignore[method-assign]

    def wait(self, timeout: float | None = None) -> bool:
        """Holds the lock again however it ends, or a Ctrl-C would turn into a RuntimeError."""
        try:
            return super().wait(timeout)
        finally:
            if not self._own._is_owned():
                self._own.acquire()


def new_future() -> "Future[Any]":
    """A future that the main thread may ask, cancel or wait for."""
    future: Future[Any] = Future()
    future._condition = Condition()
    return future
