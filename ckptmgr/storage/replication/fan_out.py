"""Puts a question to the first place and to every mirror at once, without hanging on a mirror."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ckptmgr.errors import StorageError
from ckptmgr.storage.run.run import Run

if TYPE_CHECKING:
    from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Seconds that a mirror gets when the others' answers would do, and when it failed the last time.
PATIENCE = 10.0
PATIENCE_WHEN_DOWN = 2.0


@dataclass
class Answers(Generic[T]):
    """By place, the first place first: its answer, or why it gave none."""

    values: dict[Run, T]
    errors: dict[Run, StorageError]

    def warn(self) -> None:
        for run, error in self.errors.items():
            logger.warning("Going on without %s: %s", run.backend.url, error)

    def require_all(self, problem: str) -> None:
        for run, error in self.errors.items():
            raise StorageError(f"{problem}, since {run.backend.url} failed: {error}") from error


class FanOut:
    """All places of a run. With no mirror, a question is a plain call and its errors pass."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = tuple(runs)
        self._pools: dict[Run, Pool] = {}
        self._open: dict[Run, set[futures.Future[Any]]] = {run: set() for run in runs}
        self._down: set[Run] = set()

    def ask(
        self,
        question: Callable[[Run], T],
        enough: Callable[[T], object],
        among: Sequence[Run] | None = None,
    ) -> Answers[T]:
        """Once one answer is `enough`, the other mirrors are waited for only briefly."""
        primary = self.runs[0]
        if len(self.runs) == 1:
            return Answers({primary: question(primary)}, {})
        runs = self.runs if among is None else among
        began = time.monotonic()
        pending = {run: self._submit(run, question) for run in runs if run is not primary}
        answers = Answers[T]({}, {})
        if primary in runs:
            try:
                answers.values[primary] = question(primary)
            except StorageError as error:
                answers.errors[primary] = error
        while pending:
            hurry = any(map(enough, answers.values.values()))
            limits = {run: began + self._patience(run, hurry) for run in pending}
            timeout = max(0.0, min(limits.values()) - time.monotonic())
            futures.wait(pending.values(), timeout, futures.FIRST_COMPLETED)
            for run in [r for r in pending if pending[r].done() or limits[r] <= time.monotonic()]:
                self._take(run, pending.pop(run), answers, limits[run] - began)
        answers.values = {run: answers.values[run] for run in runs if run in answers.values}
        return answers

    def glance(self, question: Callable[[Run], object], seconds: float) -> None:
        """Ask the mirrors, for the sake of what their catalogs remember."""
        futures.wait([self._submit(run, question) for run in self.runs[1:]], seconds)

    def close(self) -> None:
        """End the idle threads. One that still waits for a mirror ends by itself."""
        pools, self._pools = self._pools, {}
        for run, pool in pools.items():
            if not self._open[run]:
                pool.close()

    def _submit(self, run: Run, question: Callable[[Run], T]) -> "futures.Future[T]":
        from ckptmgr_aio.pool import Pool

        def answer() -> T:
            value = question(run)
            self._down.discard(run)
            return value

        if run not in self._pools:
            self._pools[run] = Pool(4, "ckptmgr-ask")
        future = self._pools[run].submit(answer)
        self._open[run].add(future)
        future.add_done_callback(self._open[run].discard)
        return future

    def _patience(self, run: Run, hurry: bool) -> float:
        longest = run.config.retry_deadline + run.config.request_timeout
        if not hurry:
            return longest
        return min(longest, PATIENCE_WHEN_DOWN if run in self._down else PATIENCE)

    def _take(
        self, run: Run, future: "futures.Future[T]", answers: Answers[T], waited: float
    ) -> None:
        try:
            if future.cancel() or not future.done():
                raise StorageError(f"It gave no answer within {waited:.0f} seconds")
            answers.values[run] = future.result()
        except StorageError as error:
            answers.errors[run] = error
            self._down.add(run)
