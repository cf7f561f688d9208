"""Decides when to save: by steps, by time, and once more when the job is preempted."""

import operator
import signal
import threading
import time
from collections.abc import Iterable
from datetime import timedelta
from types import FrameType
from typing import Any

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.vote import Vote
from ckptmgr.distributed.world import find_world
from ckptmgr.errors import ConfigError
from ckptmgr.retention import as_span
from ckptmgr_aio.forks import Creator


class SaveSchedule:
    """Says at which steps to save. All ranks of `process_group` get the same answers.

    `due` is true at each positive multiple of `every_steps`, when `every` has passed since it was
    last true, and once after one of `signals` has arrived. Handlers that were installed before are
    still called. `close`, or the end of a `with` block, puts them back.
    """

    def __init__(
        self,
        every_steps: int | None = None,
        every: timedelta | None = None,
        signals: Iterable[int] = (signal.SIGTERM,),
        *,
        process_group: Any = None,
        timeout: timedelta = timedelta(minutes=10),
    ) -> None:
        if every_steps is not None and (type(every_steps) is not int or every_steps < 1):
            raise ConfigError(f"every_steps must be a positive integer, not {every_steps!r}")
        self._every_steps = every_steps
        self._every = None if every is None else as_span(every, "every").total_seconds()
        self._timeout = as_span(timeout, "timeout").total_seconds()
        self._process_group = process_group
        self._creator = Creator()
        self._last_due = time.monotonic()
        self._last: tuple[int, bool] | None = None
        self._signals_seen = self._signals_answered = 0
        self._preempted = self._closed = False
        self._store: object = None
        self._vote: Vote | None = None
        self._handlers: dict[int, Any] = {}
        self._install(signals)

    @property
    def preempted(self) -> bool:
        """Whether `due` has asked for the save that follows a signal. Exit after that save.

        It turns true only within `due`, so a loop cannot leave before it has saved.
        """
        return self._preempted

    def due(self, step: int) -> bool:
        """Whether to save now. Every rank calls it once in each step, with the same steps."""
        try:
            step = operator.index(step)
        except TypeError:
            raise ConfigError(f"step must be an integer, not {step!r}") from None
        if self._last is not None and self._last[0] == step:
            return self._last[1]
        if self._vote is None:
            self._vote = self._open_vote()
        by_steps = self._reached_multiple(step)
        seen = self._signals_seen
        signalled, self._signals_answered = seen > self._signals_answered, seen
        late = self._every is not None and time.monotonic() - self._last_due >= self._every
        agreed, preempted = self._vote.turn(late and not by_steps, signalled)
        self._preempted |= preempted
        self._last = step, by_steps or agreed
        if self._last[1]:
            self._last_due = time.monotonic()
        return self._last[1]

    def close(self) -> None:
        """Put the earlier signal handlers back, and tell the other ranks that this one is done."""
        self._closed = True
        for number, previous in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        if self._vote is not None:
            self._vote.close()
        self._store = None

    def __enter__(self) -> "SaveSchedule":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reached_multiple(self, step: int) -> bool:
        if self._every_steps is None or step <= 0:
            return False
        before = step - 1 if self._last is None or self._last[0] > step else self._last[0]
        return step // self._every_steps > max(before, 0) // self._every_steps

    def _open_vote(self) -> Vote:
        world = find_world(self._process_group)
        self._store = world.store()
        with Collective(world, "SaveSchedule.due", self._timeout) as collective:
            kv_store = world.kv_store and world.kv_store.within(f"{collective.id}/vote")
            kv_store = kv_store and kv_store.with_own_waiter()
        return Vote(kv_store, world.rank, world.size, self._timeout)

    def _install(self, signals: Iterable[int]) -> None:
        try:
            numbers = {signal.Signals(number) for number in signals}
        except (TypeError, ValueError):
            raise ConfigError(f"signals must be a list of signals, not {signals!r}") from None
        if uncatchable := numbers & {signal.SIGKILL, signal.SIGSTOP}:
            raise ConfigError(f"{min(uncatchable).name} cannot be caught, so no save can follow it")
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "Only the main thread can handle signals. Make the SaveSchedule there, or pass "
                "signals=()."
            )
        for number in numbers:
            self._handlers[number] = signal.getsignal(number)
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals_seen += 1
        previous = self._handlers[number]
        # No save follows in a forked child, or once a later schedule has put this closed one back.
        is_spent = self._creator.is_other or (
            self._closed and signal.getsignal(number) == self._on_signal
        )
        if is_spent and previous is signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif callable(previous) and (is_spent or previous is not signal.default_int_handler):
            previous(number, frame)
