"""Locks and futures that a Ctrl-C does not leave locked.

A KeyboardInterrupt can come between taking a lock and entering the block that releases it: in
`threading.Condition`, and on Python 3.14 in any `with lock`. Other threads would then hang. Nothing
here tries to prevent that. The lock is released afterwards, as the error passes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class ReleaseOnError:
    """For `with ReleaseOnError(lock), lock:`, where this thread does not hold `lock` yet.

    `lock` must be an RLock or a Condition, since only those know which thread holds them.
    """

    def __init__(self, lock: "threading.RLock | threading.Condition") -> None:
        self._lock = lock

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with suppress(RuntimeError):  # Not held, as is usual.
                self._lock.release()


class Permits:
    """A semaphore. That of `threading` has a lock, which a Ctrl-C could leave held."""

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def run(self, call: Callable[..., T], *args: Any, **options: Any) -> T:
        """Make the call once a permit is free."""
        try:
            # Inside `try`: a Ctrl-C may add a permit, which is harmless, but never loses one.
            self._free.get()
            return call(*args, **options)
        finally:
            self._free.put(None)


def _releasing(method: Callable[..., Any]) -> Any:
    def call(future: "Future[Any]", *args: Any, **options: Any) -> Any:
        try:
            with ReleaseOnError(future._condition):
                return method(future, *args, **options)
        finally:
            del future  # The traceback of its error holds this frame, which would close a cycle.

    return call


class SafeFuture(Future[T]):
    """A future that the main thread may query, cancel or wait for."""

    add_done_callback = _releasing(Future.add_done_callback)
    cancel = _releasing(Future.cancel)
    cancelled = _releasing(Future.cancelled)
    done = _releasing(Future.done)
    running = _releasing(Future.running)

    @_releasing
    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            return super().exception(timeout)
        except RuntimeError as error:
            # A Ctrl-C ended `Condition.wait` without the lock, so releasing it failed.
            raise error.__context__ or error from None

    @_releasing
    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # As in `_releasing`.
