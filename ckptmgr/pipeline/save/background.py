"""Runs one save at a time in the background, and sees to it that no failure goes unnoticed."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress

from ckptmgr._compat.python import before_threads_end
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.pipeline.events import in_handler
from ckptmgr_aio.forks import Creator, ForkSafe
from ckptmgr_aio.locks import SafeFuture

logger = logging.getLogger(__name__)


class SaveFuture(SafeFuture[Checkpoint]):
    """A future that records whether its result or error was retrieved."""

    taken = False
    thread: threading.Thread | None = None

    def cancel(self) -> bool:
        """A save cannot be cancelled: the other ranks count on it."""
        return False

    def withdraw(self) -> bool:
        """True if the save has not begun. Then it never will."""
        return bool(super().cancel())

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error: BaseException | None = super().exception(timeout)
        self.taken = True
        return error

    @property
    def has_unseen_error(self) -> bool:
        """It must be done. This takes nothing."""
        return not (self.cancelled() or self.taken) and super().exception() is not None

    def join(self) -> None:
        """Wait for the save, and for its callbacks unless the caller is one. It takes nothing."""
        # Ctrl-C within Thread.join can mark a running thread as ended, so wait on the future.
        with suppress(CancelledError):
            super().exception()
            if self.thread is not None and self.thread is not threading.current_thread():
                self.thread.join()


class Background(ForkSafe):
    """A forked child starts with nothing pending: the save is its parent's."""

    def _reset(self) -> None:
        self._future: SaveFuture | None = None
        self._failed: SaveFuture | None = None

    @property
    def is_idle(self) -> bool:
        return (future := self._future) is None or future.done()

    @property
    def is_current(self) -> bool:
        """Whether the caller is a callback of the save's future."""
        return (future := self._future) is not None and future.thread is threading.current_thread()

    def start(self, future: SaveFuture, save: Callable[[], Checkpoint]) -> None:
        """It must be idle. If this raises, `future.withdraw` tells whether the save has begun."""

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                checkpoint = save()
            except BaseException as error:
                logger.error("A background save failed: %s", error)
                future.set_exception(error)
            else:
                future.set_result(checkpoint)

        self._future = future
        at_exit(future, self.join)
        future.add_done_callback(lambda done: at_exit(done, None))
        # Once the main thread has ended, as in an atexit hook, nothing may wait for a new thread.
        if threading.main_thread().is_alive():
            future.thread = threading.Thread(target=run, name="ckptmgr-save", daemon=False)
            with suppress(RuntimeError):
                return future.thread.start()
            future.thread = None
        return run()

    def join(self) -> None:
        """Wait for the pending save, and any that its callbacks start. It raises no failure."""
        joined = None
        while (future := self._future) is not None and future is not joined:
            future.join()
            joined = future

    def raise_failure(self) -> None:
        """Raise the failure of the last save, unless it was taken already. It must be idle."""
        if (error := self._take_failure()) is not None:
            raise error

    @contextmanager
    def raising_failure_afterwards(self) -> Iterator[None]:
        """`raise_failure`, but only once the save in the block has ended: it may be the job's last.

        A background save is waited for, since the error may end the process or its peers. If that
        save fails too, its own error is raised, with the earlier one as its context.
        """
        earlier = self._take_failure()
        if earlier is None:
            yield
            return
        try:
            yield
            self.join()
            self.raise_failure()
        except BaseException as error:
            _add_context(error, earlier)
            raise
        logger.warning("This checkpoint is saved. The error that follows is of the save before it")
        raise earlier

    def _take_failure(self) -> BaseException | None:
        future = self._future
        if not self.is_current:  # Else others have yet to wait for this callback.
            self._future = None
        unseen = [each for each in (self._failed, future) if each and each.has_unseen_error]
        if in_handler():
            # What a handler raises is only logged, so the failure waits for the training's call.
            self._failed = next(iter(unseen), None)
            return None
        self._failed = unseen[1] if unseen[1:] else None
        return unseen[0].exception() if unseen else None


def _add_context(error: BaseException, earlier: BaseException) -> None:
    """Put `earlier` at the end of the chain that a traceback of `error` shows."""
    chain = [error]
    while (context := chain[-1].__context__) is not None and context not in chain:
        chain.append(context)
    if context is None and earlier not in chain:
        chain[-1].__context__ = earlier


_at_exit: dict[object, tuple[Creator, Callable[[], None]]] = {}


def at_exit(owner: object, finish: Callable[[], None] | None) -> None:
    """Call `finish` when this process ends normally, or with None no longer."""
    if finish is None:
        _at_exit.pop(owner, None)
    else:
        _at_exit[owner] = Creator(), finish


def _finish_all() -> None:
    for creator, finish in list(_at_exit.values()):
        if not creator.is_other:
            try:
                finish()
            except Exception as error:
                logger.error("At exit, the last checkpoint is not stored everywhere: %s", error)


before_threads_end(_finish_all)
