"""Queries the primary and the mirrors in parallel, with a time limit for each mirror."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ckptmgr.errors import StorageError
from ckptmgr.format.history import Spans, joined
from ckptmgr.storage.catalog.catalog import Catalog

if TYPE_CHECKING:
    from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Seconds to wait for a mirror once another answer is enough; less if it failed the last time.
PATIENCE = 10.0
PATIENCE_WHEN_DOWN = 2.0


@dataclass
class Answers(Generic[T]):
    """The answer of each location, or its error. The primary comes first."""

    values: dict[Catalog, T]
    errors: dict[Catalog, StorageError]

    def warn(self) -> None:
        for catalog, error in self.errors.items():
            logger.warning("Going on without %s: %s", catalog.backend.url, error)

    def require_all(self, problem: str) -> None:
        for catalog, error in self.errors.items():
            raise StorageError(f"{problem}, since {catalog.backend.url} failed: {error}") from error


class FanOut:
    """The catalogs of a run's locations: the primary, and then the mirrors.

    The primary is queried on the caller's thread, and each mirror on threads of its own. With no
    mirror, a query is a plain call, and its errors are raised.
    """

    def __init__(self, catalogs: Sequence[Catalog]) -> None:
        self.catalogs = tuple(catalogs)
        #: Whether the mirrors were ever asked for a listing.
        self.has_listed = False
        #: The losing branches that comparisons of these catalogs have found.
        self.losing: dict[str, tuple[int, int]] = {}
        self._pools: dict[Catalog, Pool] = {}
        self._open: dict[Catalog, set[futures.Future[Any]]] = {c: set() for c in catalogs}
        self._down: set[Catalog] = set()

    def ask(
        self,
        query: Callable[[Catalog], T],
        enough: Callable[[T], object],
        among: Sequence[Catalog] | None = None,
    ) -> Answers[T]:
        """Once one answer is `enough`, the other mirrors are waited for only briefly."""
        primary = self.catalogs[0]
        if len(self.catalogs) == 1:
            return Answers({primary: query(primary)}, {})
        catalogs = self.catalogs if among is None else among
        began = time.monotonic()
        pending = {c: self._submit(c, query) for c in catalogs if c is not primary}
        answers = Answers[T]({}, {})
        if primary in catalogs:
            try:
                answers.values[primary] = query(primary)
            except StorageError as error:
                answers.errors[primary] = error
        while pending:
            hurry = any(map(enough, answers.values.values()))
            limits = {catalog: began + self._patience(catalog, hurry) for catalog in pending}
            timeout = max(0.0, min(limits.values()) - time.monotonic())
            futures.wait(pending.values(), timeout, futures.FIRST_COMPLETED)
            now = time.monotonic()
            for catalog in [c for c in pending if pending[c].done() or limits[c] <= now]:
                self._take(catalog, pending.pop(catalog), answers, limits[catalog] - began)
        answers.values = {c: answers.values[c] for c in catalogs if c in answers.values}
        return answers

    def prefetch(self, query: Callable[[Catalog], object], seconds: float) -> None:
        """Query the mirrors only to fill their catalogs, and wait at most `seconds`."""
        futures.wait([self._submit(catalog, query) for catalog in self.catalogs[1:]], seconds)

    def note_losing(self, spans: Spans) -> None:
        # In place, since several threads may add at once.
        self.losing.update(joined({w: self.losing.get(w, spans[w]) for w in spans}, spans))

    def close(self) -> None:
        """End the idle threads. One that still waits for a mirror ends by itself."""
        pools, self._pools = self._pools, {}
        for catalog, pool in pools.items():
            if not self._open[catalog]:
                pool.close()

    def _submit(self, catalog: Catalog, query: Callable[[Catalog], T]) -> "futures.Future[T]":
        from ckptmgr_aio.pool import Pool

        def answer() -> T:
            value = query(catalog)
            self._down.discard(catalog)
            return value

        if catalog not in self._pools:
            self._pools[catalog] = Pool(4, "ckptmgr-ask")
        future = self._pools[catalog].submit(answer)
        self._open[catalog].add(future)
        future.add_done_callback(self._open[catalog].discard)
        return future

    def _patience(self, catalog: Catalog, hurry: bool) -> float:
        longest = catalog.config.retry_deadline + catalog.config.request_timeout
        if not hurry:
            return longest
        return min(longest, PATIENCE_WHEN_DOWN if catalog in self._down else PATIENCE)

    def _take(
        self, catalog: Catalog, future: "futures.Future[T]", answers: Answers[T], waited: float
    ) -> None:
        try:
            if future.cancel() or not future.done():
                raise StorageError(f"It gave no answer within {waited:.0f} seconds")
            answers.values[catalog] = future.result()
        except StorageError as error:
            answers.errors[catalog] = error
            self._down.add(catalog)
