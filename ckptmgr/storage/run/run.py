"""A run in one location, and the operations on its checkpoints."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from datetime import timedelta

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.late_metrics import MetricsRecord
from ckptmgr.retention import Rule, as_number, as_rule
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.paths import Location, Options
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.fan_out import FanOut
from ckptmgr.storage.catalog.names import Names
from ckptmgr.storage.catalog.ranking import Branches
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.catalog.selection import Selection, list_checkpoints
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.commit.clock import StoreClock
from ckptmgr.storage.commit.numbering import take_given, take_next
from ckptmgr.storage.commit.removal import collect, remove_checkpoint
from ckptmgr.storage.commit.sweep import Sweep
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.run import pins, scores
from ckptmgr.storage.run.pruning import Pruning

logger = logging.getLogger(__name__)

# Within the class, the name `list` is its method.
Checkpoints = list[Checkpoint]
Entries = list[CatalogEntry]
Paths = list[str]


class Run:
    """The checkpoints named `<prefix>.<number>` in one folder. Opening it touches nothing.

    Threads and processes may use one run at once. They coordinate only through files in the store.
    """

    def __init__(self, backend: Backend, prefix: str, config: CheckpointConfig) -> None:
        self.catalog = Catalog(backend, prefix, config)
        self.backend = backend
        self.prefix = prefix
        self.config = config
        self._clock = StoreClock(self.catalog)
        self._claimed: set[int] = set()

    def survey(self) -> Entries:
        return self.catalog.survey()

    def list(self) -> Checkpoints:
        """The checkpoints, oldest first. Each that cannot be read is left out, with a warning."""
        return list_checkpoints(FanOut([self.catalog]))

    def select(self, number: int | Checkpoint | None = None, or_folder: bool = False) -> Selection:
        """What `number` means in this location alone."""
        return Selection(FanOut([self.catalog]), number, or_folder)

    def latest(self) -> Checkpoint | None:
        return self.select().latest()

    def previous(self) -> Replica | None:
        """The newest readable checkpoint as of the last listing. It may have gone since."""
        names = self.catalog.last or self.catalog.names()
        known = self.catalog.known.copy()
        numbers = (names.finals | known.keys()) - self.catalog.damage.numbers
        for number in sorted(numbers, reverse=True):
            entry = known.get(number)
            if entry is None or entry.status == "unfinished":
                entry = self.catalog.look(number, names)
            if entry.status == "ok" and not entry.condemned:
                return entry.replica
        return None

    def claim(self, checkpoint_id: str, *, at_least: int = 0, number: int | None = None) -> Claim:
        """Begin a save under the next number, or a copy under the given one.

        Stale saves are collected before it writes, since it may need their space.
        """
        self.backend.check_writable()
        if number is None:
            number = take_next(self._sweep(), checkpoint_id, at_least)
        else:
            take_given(self._sweep(), checkpoint_id, as_number(number))
        claim = Claim(self.catalog, number, checkpoint_id, self._claimed.discard)
        self._claimed.add(number)
        claim.start()
        try:
            self._sweep_quietly(self.catalog.last or self.catalog.names())
        except BaseException:
            claim.abandon()
            raise
        return claim

    def prune(
        self,
        rule: Rule | int | None,
        dry_run: bool = False,
        verify: bool = False,
        *,
        spare: Collection[int] = (),
        progress: Progress | None = None,
        branches: Branches | None = None,
    ) -> Checkpoints:
        """Remove what `rule` does not keep, and return it. The numbers in `spare` stay."""
        rule = as_rule(rule)
        names = self.catalog.names()
        if not dry_run:
            self._sweep_quietly(names)
        if rule is None:
            return []
        pruning = Pruning(self.catalog, rule, names, spare, branches)
        entries = pruning.thorough(verify, progress or Progress())
        if dry_run:
            return [entry.checkpoint for entry in entries if entry.checkpoint]
        return pruning.remove(entries)

    def tidy(
        self,
        rule: Rule | None,
        committed: int | None,
        spare: Collection[int] = (),
        branches: Branches | None = None,
        must_wait: Callable[[CatalogEntry], bool] = lambda entry: False,
    ) -> None:
        """The prune that follows a commit. It makes no request for each checkpoint."""
        last = self.catalog.last
        if rule is None and last is not None and last.tmps <= {committed} and not last.has_clock:
            return
        entry = None if committed is None else self.catalog.known.get(committed)
        names = self.catalog.names(again=True)
        self._sweep_quietly(names)
        if rule is not None:
            pruning = Pruning(self.catalog, rule, names, spare, branches)
            pruning.remove([e for e in pruning.after_commit(entry) if not must_wait(e)])

    def delete(self, number: int | Checkpoint) -> None:
        """Remove one checkpoint, even the newest or a damaged one, but not a pinned one."""
        asked, number = number, as_number(number)
        names = self.catalog.names()
        entry = self.catalog.look(number)
        if entry.half_removed and collect(self.catalog, number, highest=number >= names.top):
            return
        entry.require(asked)
        if self.catalog.is_link(number):
            raise ConfigError(f"{entry.path} is a symbolic link. Remove the link by hand")
        if entry.pinned or not remove_checkpoint(self.catalog, entry, names):
            raise ConfigError(f"{entry.path} is pinned. Unpin it first")

    def pin(self, number: int | Checkpoint) -> None:
        pins.pin(self.catalog, self.catalog.look(as_number(number)).require(number), self._sweep())

    def unpin(self, number: int | Checkpoint) -> None:
        pins.unpin(self.catalog, self.catalog.look(as_number(number)).require(number))

    def add_records(self, entry: CatalogEntry, records: Sequence[MetricsRecord]) -> CatalogEntry:
        """Add late metrics to the checkpoint of `entry`, and return its new entry."""
        self.backend.check_writable()
        return scores.add_records(self.catalog, entry, records, self._sweep())

    def gc(
        self,
        older_than: timedelta | float | None = None,
        dry_run: bool = False,
        *,
        dead: Collection[int] = (),
    ) -> Paths:
        """Remove what dead writers left, and return the folders that it cleared."""
        timeout = self.config.claim_timeout if older_than is None else as_seconds(older_than)
        self._clock.forget()
        sweep = Sweep(self.catalog, self._clock, timeout, dry_run, dead)
        names = self.catalog.names()
        return sweep.run(names, self._claimed.copy()) + sweep.orphaned_metrics(names)

    def close(self) -> None:
        """Release threads and connections. A later call opens them again."""
        self.catalog.close()
        self.backend.close()

    def _sweep(self) -> Sweep:
        return Sweep(self.catalog, self._clock, self.config.claim_timeout)

    def _sweep_quietly(self, names: Names) -> None:
        try:
            self._sweep().run(names, self._claimed.copy())
        except StorageError as error:
            logger.warning("Could not collect unfinished saves in %s: %s", self.backend.url, error)


def open_run(
    path: Location,
    prefix: str,
    options: Options | None,
    backend: str | None,
    config: CheckpointConfig,
) -> "closing[Run]":
    """The run at `path`, for a `with` block that closes it."""
    opened = open_backend(path, storage_options=options, backend=backend, config=config)
    return closing(Run(opened, prefix, config))


def as_seconds(age: object) -> float:
    seconds = age.total_seconds() if isinstance(age, timedelta) else age
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise ConfigError(f"older_than must be a timedelta or a number of seconds, not {age!r}")
    if seconds < 0:
        raise ConfigError(f"older_than cannot be negative, but it is {age!r}")
    return seconds
