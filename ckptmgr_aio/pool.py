"""Daemon threads that survive a fork and still take work while the interpreter exits."""

import _thread
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ckptmgr_aio.cancel import CancelScope
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError, SafeFuture

T = TypeVar("T")
_Task = tuple["Future[Any]", Callable[[], Any]]

# A thread that has had no work for this long ends, so a pool that is never closed leaks nothing.
IDLE_SECONDS = 30.0


class Pool(ForkSafe):
    """Runs calls on up to `max_threads` threads, in the order they came.

    Threads start on demand. Where none can be started, as at exit in Python 3.12, `submit` runs
    the call itself. Nothing waits for the threads at exit: whoever submits must.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        if max_threads < 1:
            raise ValueError(f"max_threads must be at least 1, not {max_threads}")
        self._max_threads = max_threads
        self._name = name
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        # Not a Condition: a Ctrl-C within its `notify` makes a later one wake nobody.
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._tasks: deque[_Task] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._closing = False

    def submit(self, fn: Callable[..., T], *args: Any) -> "Future[T]":
        """Call `fn(*args)` on one of the threads."""
        future: Future[T] = SafeFuture()
        self.start(future, partial(fn, *args))
        return future

    def start(self, future: "Future[T]", call: Callable[[], T]) -> None:
        """Like `submit`, with a future that the caller has stored, so no Ctrl-C can lose it."""
        # Once the interpreter finalizes, a daemon thread never gets the GIL again.
        if sys.is_finalizing() or not self._enqueue((future, call)):
            _run(future, call)

    def close(self) -> None:
        """Finish what was submitted and end the threads. A later `submit` starts new ones."""
        if sys.is_finalizing():
            return
        with ReleaseOnError(self._lock), self._lock:
            self._closing = True
            for _ in range(self._idle):
                self._wake.put(None)
            threads = self._threads - {threading.current_thread()}
        try:
            for thread in threads:
                thread.join()
        finally:
            self._closing = False

    def _enqueue(self, task: _Task) -> bool:
        with ReleaseOnError(self._lock), self._lock:
            if len(self._tasks) < self._idle:
                self._wake.put(None)
            elif len(self._threads) < self._max_threads:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                if not _start(thread):
                    return False
                self._threads.add(thread)
            self._tasks.append(task)
        return True

    def _work(self) -> None:
        while task := self._next_task():
            _run(*task)
            del task  # Or an idle thread would keep the last call's buffers alive.

    def _next_task(self) -> _Task | None:
        with self._lock:
            woken = True
            while not self._tasks:
                if self._closing or not woken:
                    self._threads.discard(threading.current_thread())
                    return None
                self._idle += 1
                self._lock.release()  # No signal is raised on these threads.
                try:
                    self._wake.get(timeout=IDLE_SECONDS)
                except Empty:
                    woken = False
                finally:
                    self._lock.acquire()
                self._idle -= 1
            return self._tasks.popleft()


def _start(thread: threading.Thread) -> bool:
    """Start `thread`, or return False if the interpreter or the system refuses.

    A short-lived thread makes the call, since no signal is raised there. A Ctrl-C within
    `Thread.start` can leave a lock held that every later thread needs.
    """
    started: SimpleQueue[bool] = SimpleQueue()

    def start() -> None:
        try:
            with suppress(RuntimeError):
                thread.start()
        finally:
            started.put(thread.ident is not None)

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError:
        return False
    return started.get()


def _run(future: "Future[T]", call: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
        del future, call  # The traceback holds this frame, which would close a cycle.


def settle(futures: Iterable["Future[Any]"]) -> None:
    """Wait until all `futures` are done. A Ctrl-C meanwhile is raised only then."""
    waiting = list(futures)
    interrupt: BaseException | None = None
    while waiting:
        try:
            if not waiting[-1].done():
                waiting[-1].exception()
            waiting.pop()
        except CancelledError:
            pass
        except BaseException as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt


def abandon(futures: Collection["Future[Any]"]) -> None:
    """Cancel those of `futures` that have not started, and `settle` the others."""
    for future in futures:
        future.cancel()
    settle(futures)


def run_all(pool: Pool, jobs: Iterable[Callable[[], T]], *, limit: int) -> list[T]:
    """Run `jobs`, at most `limit` at once, and return their results in order.

    After a failure no new job starts, and the first error is raised. No job is still running when
    this returns or raises, on Ctrl-C either. The calling thread takes jobs too, so a single job
    costs no hand-off, and a job may itself call `run_all` on the same pool.

    The jobs run in a scope within the caller's, which a failure or a Ctrl-C cancels.
    """
    todo = deque(enumerate(jobs))
    results: list[Any] = [None] * len(todo)
    errors: list[BaseException] = []

    def work(busy: AbstractContextManager[object]) -> None:
        with busy:
            while True:
                try:
                    index, job = todo.popleft()
                except IndexError:
                    return
                try:
                    results[index] = job()
                except BaseException as error:
                    todo.clear()
                    errors.append(error)

    scope = CancelScope(lambda: errors)
    helpers = [threading.RLock() for _ in range(min(limit, len(todo)) - 1)]
    try:
        for busy in helpers:
            pool.submit(scope.run, work, busy)
        scope.run(work, nullcontext())
    except BaseException as error:
        errors.append(error)
    # A helper that has yet to start will find nothing to do, so only the busy ones are awaited.
    while helpers:
        try:
            todo.clear()
            with ReleaseOnError(helpers[-1]), helpers[-1]:
                helpers.pop()
        except BaseException as error:
            errors.append(error)
    if not errors:
        return results
    try:
        # Ctrl-C takes priority over an earlier failure, which the caller might catch and retry.
        raise min(errors, key=lambda error: isinstance(error, Exception))
    finally:
        errors.clear()
