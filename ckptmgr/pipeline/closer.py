"""Finishes the copies of a manager that is never closed: when it is dropped, or at exit."""

from __future__ import annotations

import _thread
import threading
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.save.background import at_exit
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr_aio.forks import ForkSafe

if TYPE_CHECKING:
    from ckptmgr.pipeline.save.saver import Saver


class Closer(ForkSafe):
    """Holds a manager's parts but not the manager, so that dropping that one is noticed.

    It is armed from a save or a resume until `close`, and never in a child that only inherited it.
    """

    def __init__(self, manager: object, context: Context, replicated: ReplicatedRun) -> None:
        self._context, self._replicated = context, replicated
        self._saver: Saver | None = None
        super().__init__()
        if replicated.runs[1:]:
            weakref.finalize(manager, self._dropped).atexit = False

    def _reset(self) -> None:
        self._is_armed = False
        # Keeps a release from cancelling the copies that the exit waits for.
        self._lock = threading.Lock()

    def arm(self, saver: Saver | None) -> None:
        if self._replicated.runs[1:]:
            self._saver, self._is_armed = saver or self._saver, True
            at_exit(self, self._finish)

    def disarm(self) -> None:
        self._saver, self._is_armed = None, False
        at_exit(self, None)

    def wait(self, saver: Saver | None) -> None:
        """Finish the pending save and the copies, and raise if either failed."""
        if saver is not None:
            saver.join()
        try:
            # Rank 0 alone copies to the mirrors, or the ranks would race for the same claims.
            if self._context.leads:
                self._replicated.wait()
            else:
                self._replicated.follow_wait()
        finally:
            if saver is not None:
                saver.wait()

    def _finish(self) -> None:
        with self._lock:
            try:
                self.wait(self._saver)
            finally:
                self._replicated.at_exit()
        self._context.events.flush()

    def _dropped(self) -> None:
        # The garbage collector may call this under any lock, so another thread does even the start.
        if self._is_armed:
            with suppress(RuntimeError):
                _thread.start_new_thread(self._start, ())

    def _start(self) -> None:
        with suppress(RuntimeError):
            threading.Thread(target=self._release, name="ckptmgr-close", daemon=True).start()

    def _release(self) -> None:
        """It starts no copy, which could collide with those of the manager that follows."""
        if self._saver is not None:
            self._saver.close()
        self._context.close()
        is_caught_up = self._replicated.wait_until_idle()
        with self._lock:
            self._replicated.close()
        if not is_caught_up and self._context.leads:
            # One entry for each run, however many of its managers are dropped.
            urls = tuple((run.backend.url, run.prefix) for run in self._replicated.runs)
            at_exit(urls, self._finish)
        self.disarm()
