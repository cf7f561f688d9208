"""Hands a manager's events to the user's `on_event`."""

import atexit
import logging
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import iscoroutinefunction
from types import SimpleNamespace

from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.event import CheckpointEvent, Kind
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError

logger = logging.getLogger(__name__)

EventHandler = Callable[[CheckpointEvent], object]

_thread = threading.local()
# Marks an error that has had its event. A reference to it would keep its frames' tensors alive.
_REPORTED = "_ckptmgr_reported"


def in_handler() -> bool:
    """Whether the caller is an `on_event` handler."""
    return getattr(_thread, "handles", False)


class Events(ForkSafe):
    """Calls the handler with one event at a time, in order, on a thread that ends when idle.

    Events arise under locks, and on threads that the manager's verbs wait for. This thread holds no
    lock and only `flush` waits for it, so a handler may call the manager, and a slow one holds up
    no transfer.
    """

    def __init__(self, handler: EventHandler | None = None) -> None:
        if handler is not None and (not callable(handler) or iscoroutinefunction(handler)):
            raise ConfigError(f"on_event must be a plain function of one event, not {handler!r}")
        self.handler = handler
        self._is_probing = False
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[CheckpointEvent] = deque()
        self._emitted = self._handled = 0
        self._is_running = False

    def emit(self, kind: Kind, checkpoint: Checkpoint | None, detail: str) -> None:
        if self.handler is None:
            return
        with ReleaseOnError(self._changed), self._changed:
            self._queue.append(CheckpointEvent(kind=kind, checkpoint=checkpoint, detail=detail))
            self._emitted += 1
            _undelivered.add(self)
            self._start()

    @contextmanager
    def failures(self, verb: str) -> Iterator[None]:
        """An error of the block is a "failed" event, once, however often it is raised."""
        try:
            yield
        except Exception as error:
            if self.handler is not None and _REPORTED not in vars(error):
                vars(error)[_REPORTED] = True
                self.emit("failed", None, f"{verb} failed: {type(error).__name__}: {error}")
            raise

    def flush(self) -> None:
        """Wait until the handler has had the events so far. The caller must hold no lock."""
        if self.handler is None or in_handler():
            return
        with ReleaseOnError(self._changed), self._changed:
            ticket = self._emitted
            self._changed.wait_for(lambda: self._handled >= ticket or not self._is_running)
            if not self._queue or self._is_running:
                return
            self._start()
            is_started = self._is_running
        self.flush() if is_started else self._deliver()

    def pickles(self) -> bool:
        """Whether a pickled manager can take the handler along. If not, this warns."""
        # The handler may lead back to its manager, as a method of the trainer does.
        if self.handler is None or self._is_probing:
            return self._is_probing
        self._is_probing = True
        try:
            pickle.dump(self.handler, SimpleNamespace(write=lambda data: None))
        except Exception as error:
            logger.warning("The pickled manager has no on_event, as that cannot go: %s", error)
            return False
        finally:
            self._is_probing = False
        return True

    def _start(self) -> None:
        # Python 3.12 starts no thread at exit. Then `flush` calls the handler itself.
        if not self._is_running:
            with suppress(RuntimeError):
                threading.Thread(target=self._deliver, name="ckptmgr-events", daemon=False).start()
                self._is_running = True

    def _deliver(self) -> None:
        with self._changed:
            self._is_running = _thread.handles = True
        try:
            while (event := self._next()) is not None and self.handler is not None:
                try:
                    self.handler(event)
                except BaseException:  # Even a SystemExit would end only this thread, unseen.
                    logger.exception("on_event raised at a %r event", event.kind)
                with self._changed:
                    self._handled += 1
                    self._changed.notify_all()
        finally:
            _thread.handles = False

    def _next(self) -> CheckpointEvent | None:
        with self._changed:
            if self._queue:
                return self._queue.popleft()
            self._is_running = False
            _undelivered.discard(self)
            self._changed.notify_all()
            return None


_undelivered: set[Events] = set()


@atexit.register
def _flush_all() -> None:
    """Runs after the last save and its copies, whose events may have found no thread."""
    for events in _undelivered.copy():
        events.flush()
