"""Runs one save at a time in the background, and sees to it that no failure goes unnoticed."""

import concurrent.futures.thread  # noqa: F401  (see `at_exit`)
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr_aio.forks import ForkSafe

logger = logging.getLogger(__name__)


class _SaveFuture(Future[Checkpoint]):
    """Knows whether somebody has taken its outcome."""

    taken = False

    def result(self, timeout: float | None = None) -> Checkpoint:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.taken = True
        return error

    def untaken_error(self) -> BaseException | None:
        return None if self.taken else self.exception()


class Background(ForkSafe):
    """A forked child starts with nothing pending: the save is its parent's."""

    def _reset(self) -> None:
        self._future: _SaveFuture | None = None
        self._thread: threading.Thread | None = None

    @property
    def is_current(self) -> bool:
        """Whether the caller is a callback of the save's future."""
        return self._thread is threading.current_thread()

    def start(self, save: Callable[[], Checkpoint]) -> Future[Checkpoint]:
        """The last save must have been joined."""
        future = _SaveFuture()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                checkpoint = save()
            except BaseException as error:
                logger.error("A background save failed: %s", error)
                future.set_exception(error)
            else:
                future.set_result(checkpoint)

        # No daemon, so that a normal exit waits for it.
        thread = threading.Thread(target=run, name="ckptmgr-save", daemon=False)
        self._future, self._thread = future, thread
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting.
            self._thread = None
            run()
        return future

    def join(self) -> None:
        """Wait for the pending save. Its failure is kept for `raise_failure`."""
        if self._thread is None or self.is_current:
            return
        # Ctrl-C within Thread.join can mark a running thread as ended, so wait on the future.
        if self._future is not None:
            Future.exception(self._future)
        self._thread.join()
        self._thread = None

    def raise_failure(self) -> None:
        """Raise the failure of the joined save, unless it was taken from its future."""
        future, self._future = self._future, None
        if future is not None and (error := future.untaken_error()) is not None:
            raise error


_at_exit: dict[object, tuple[int, Callable[[], None]]] = {}


def at_exit(owner: object, finish: Callable[[], None] | None) -> None:
    """Call `finish` when this process ends normally, or with None no longer."""
    if finish is None:
        _at_exit.pop(owner, None)
    else:
        _at_exit[owner] = os.getpid(), finish


def _finish_all() -> None:
    for pid, finish in list(_at_exit.values()):
        if pid == os.getpid():
            try:
                finish()
            except Exception as error:
                logger.error("At exit, the last checkpoint is not stored everywhere: %s", error)


# Plain atexit is too late: by then concurrent.futures refuses the work of the cloud drivers. These
# hooks run in reverse order, and that module was imported above, so this one comes before its.
with suppress(RuntimeError):
    threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
