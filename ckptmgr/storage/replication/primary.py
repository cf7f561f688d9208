"""The primary's prunes, which wait for the mirrors that copy from it."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ckptmgr.retention import Rule, reads_metrics
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.names import Names
from ckptmgr.storage.catalog.ranking import Branches
from ckptmgr.storage.replication.lineage import Lineage
from ckptmgr.storage.replication.merging import are_copies
from ckptmgr.storage.run.run import Run
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError

logger = logging.getLogger(__name__)


class Primary(ForkSafe):
    """What the mirrors' threads and the saving thread share about the primary.

    A checkpoint is not pruned while a mirror copies it. That prune runs when the copy ends.
    Likewise it waits for the merge of late metrics that a mirror's copy lacks.
    """

    def __init__(self, run: Run, rule: Rule | None, lineage: Lineage) -> None:
        self.run = run
        self.lineage = lineage
        self.rule = rule
        #: The numbers that this manager has deleted. A run that was wiped uses them again.
        self.deleted: set[int] = set()
        self.late_prunes = 0
        self.mirrors: list[Catalog] = []
        #: False from a rollback, which removes nothing, to the next save.
        self.prunes = True
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._held: Counter[int] = Counter()
        self.last_commit = -1
        self._owes_prune = self._awaits_merge = False

    @property
    def has_committed(self) -> bool:
        return self.last_commit >= 0

    @property
    def is_unused_in_child(self) -> bool:
        return self._creator.is_other and not self.has_committed

    def to_copy(self, names: Names) -> list[int]:
        """The numbers that the mirrors should hold, newest first."""
        damage = self.run.catalog.damage
        passed = damage.numbers - damage.unreported
        # A resume takes a node-local save that was never confirmed, if it is whole.
        passed |= {
            number
            for number, entry in self.run.catalog.known.copy().items()
            if entry.partial and not (entry.replica and entry.replica.is_joined_whole)
        }
        return sorted(names.finals - passed - self.losing(names), reverse=True)

    def losing(self, names: Names) -> set[int]:
        return self._branches().losing_in(self.run.catalog, names)

    @contextmanager
    def pruning(self) -> Iterator[set[int]]:
        """The numbers to spare. No copy starts during the block."""
        with ReleaseOnError(self._lock), self._lock:
            yield set(+self._held)

    def committed(self, number: int, prunes: bool = True) -> None:
        with self.pruning() as held:
            self.last_commit, self._owes_prune, self.prunes = number, prunes and bool(held), prunes
            if prunes:
                self._tidy(number)

    def merged(self, has_news: bool) -> None:
        """Prune again if that waited for this merge, or the primary has got metrics from it."""
        with self.pruning():
            is_due = self._awaits_merge or (has_news and reads_metrics(self.rule))
            if is_due and self.prunes and self.has_committed:
                self._prune_late()

    @contextmanager
    def holding(self, number: int) -> Iterator[None]:
        with self._lock:
            self._held[number] += 1
        try:
            yield
        finally:
            with self.pruning():
                self._held -= Counter([number])
                if self._owes_prune:
                    self._prune_late()

    def _branches(self) -> Branches:
        return self.lineage.branches(self.run.catalog)

    def _prune_late(self) -> None:
        self._owes_prune = bool(self._held)
        waited = self._awaits_merge
        try:
            self._tidy(None)
        except Exception as error:
            logger.warning("Could not prune %s: %s", self.run.backend.url, error)
            self.run.catalog.emit(
                "failed", None, f"prune failed in {self.run.backend.url}: {error}"
            )
        # While it waits for another mirror, `wait` must not start pass after pass.
        if not (waited and self._awaits_merge):
            self.late_prunes += 1

    def _tidy(self, committed: int | None) -> None:
        self._awaits_merge = False
        self.run.tidy(self.rule, committed, set(+self._held), self._branches(), self._is_unmerged)

    def _is_unmerged(self, entry: CatalogEntry) -> bool:
        """Whether a mirror was last seen to hold it without all its metrics. It asks no mirror."""
        for mirror in self.mirrors if entry.late.records and entry.checkpoint else ():
            there = mirror.known.get(entry.number)
            if there is None:
                lacks = mirror.last is not None and entry.number in mirror.last.finals
            else:
                lacks = are_copies(entry, there) and bool(entry.late.missing_from(there.late))
            if lacks and not (there and there.condemned):
                self._awaits_merge = True
                return True
        return False
