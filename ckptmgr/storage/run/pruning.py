"""Applies a retention rule to a run.

Nothing is removed on the evidence of a listing or a cached entry alone. Each checkpoint that goes,
and the newest and the best that stay, are read from the store again. A few others are checked for
late metrics, and the rest cost no request.
"""

import logging
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timezone
from functools import partial
from itertools import filterfalse

from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedFormatError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.retention import (
    Rule,
    awaits_score,
    kept_by,
    kept_by_number,
    ranked_best,
    reads_metrics,
    waits_for_metrics,
)
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.names import Names
from ckptmgr.storage.catalog.ranking import Branches, history_of
from ckptmgr.storage.commit.removal import remove_checkpoint
from ckptmgr.storage.io.contents import reading
from ckptmgr.storage.io.progress import Progress

logger = logging.getLogger(__name__)

# Limits on the checkpoints that a prune after a commit inspects, besides those that it removes.
# The newest of those that stay:
_KEEPERS = 8
# The best of each `keep_best`:
_BEST = 5
# Those that turn out to be pinned or unreadable:
_STUCK = 16
# Those that were pinned or unreadable the last time. The next prune goes on with the others.
_RECHECKS = 8


class Pruning:
    """One application of `rule` to the listing `names`. It never removes a number in `spare`.

    It passes over losing branches: those of `branches`, or else those that the newest rejects.
    """

    def __init__(
        self,
        catalog: Catalog,
        rule: Rule,
        names: Names,
        spare: Collection[int],
        branches: Branches | None = None,
    ) -> None:
        self._catalog = catalog
        self._rule = rule
        self._names = names
        self._spare = spare
        self._given = branches
        self._now = datetime.now(timezone.utc)
        self._fresh: dict[int, CatalogEntry] = {}
        self._cached = catalog.known.copy()
        self._unusual = self._cached.keys() & catalog.unusual.copy()
        for number in list(self._unusual):
            entry = self._cached[number]
            if entry.status == "unfinished" or entry.claimed or entry.condemned:
                self._unusual.remove(number)
                del self._cached[number]

    def after_commit(self, committed: CatalogEntry | None) -> list[CatalogEntry]:
        """What to remove, now that the newest checkpoint is known to be whole."""
        names = self._names
        if committed is not None:
            self._fresh[committed.number] = committed
        self._look(names.finals & names.tmps)
        if kept_by_number(self._rule, ()) is None:
            self._look(names.finals - self._cached.keys())
        is_scored_late = any(self._cached[number].late.files for number in self._unusual)
        if waits_for_metrics(self._rule) or (is_scored_late and reads_metrics(self._rule)):
            unseen_yet, is_due = (
                names.finals - self._fresh.keys(),
                partial(awaits_score, self._rule),
            )
            self._fresh |= {e.number: e for e in self._catalog.refresh(unseen_yet, names, is_due)}
        rechecks = _RECHECKS
        while True:
            keepers, unwanted = self._decide()
            if not unwanted:
                return []
            unseen = [number for number in unwanted if number not in self._fresh]
            stuck = sum(not self._can_go(self._fresh[n]) for n in unwanted if n in self._fresh)
            promising = [n for n in unseen if not (old := self._cached.get(n)) or self._can_go(old)]
            wanted = promising[: max(0, _STUCK - stuck)]
            if rechecks:
                # `_cached` has those first that were seen longest ago.
                doubtful = set(unseen).difference(promising)
                wanted += [number for number in self._cached if number in doubtful][:rechecks]
                rechecks = 0
            if not self._look([*keepers[:_KEEPERS], *wanted, *self._best(keepers)]):
                return self._removable(unwanted)

    def thorough(self, verify: bool, progress: Progress) -> list[CatalogEntry]:
        """What to remove, after a look at every checkpoint and a check of the newest."""
        self._look(self._names.finals)
        losing = self._losing()
        has_newest = False
        for number in sorted(self._fresh.keys() - losing, reverse=True):
            # If the newest saw NaN, the last good one must be whole too.
            if not self._counts(number) or (has_newest and self._saw_nan(number)):
                continue
            if self._is_whole(self._fresh[number], verify, progress):
                has_newest = True
                if not self._saw_nan(number):
                    break
        return self._removable(self._decide()[1])

    def remove(self, entries: Sequence[CatalogEntry]) -> list[Checkpoint]:
        """Newest first, so that one which can never be deleted holds up no later prune."""
        if self._given is not None:
            self._given.before_removal(entries)
        removed = []
        for entry in sorted(entries, key=lambda entry: -entry.number):
            is_gone = remove_checkpoint(self._catalog, entry, self._names, entry.late.files)
            if is_gone and entry.checkpoint:
                removed.append(entry.checkpoint)
                logger.info("Pruned %s", entry.path)
                self._catalog.emit("pruned", entry.checkpoint, f"Pruned {entry.path}")
        return removed[::-1]

    def _decide(self) -> tuple[list[int], list[int]]:
        """The intact numbers that the rule keeps, and the numbers to remove.

        Both are newest first, except that the newest without NaN leads those that are kept.
        """
        numbers = sorted(self._names.finals - self._losing())
        doubtful = self._doubtful()
        there = _without(numbers, {n for n, entry in doubtful.items() if not entry.exists})
        unsound = {n for n in doubtful if not self._counts(n)} | self._catalog.damage.numbers
        intact = _without(there, unsound)
        if not intact:
            return [], []
        # One that was never seen counts as good. It comes first, so that it is looked at.
        last_good = next((n for n in reversed(intact) if not self._saw_nan(n)), intact[-1])
        keepers = self._select(intact) | {intact[-1], last_good}
        # A lost record may have corrected a good score, so that score displaces no other.
        sure = _without(intact, {n for n, entry in doubtful.items() if entry.late.problems})
        if len(sure) < len(intact) and reads_metrics(self._rule):
            keepers |= self._select(sure)
        # A damaged checkpoint displaces no other, but stays as long as an intact one would.
        others = self._select(there) if len(there) > len(intact) else set()
        if self._saw_nan(last_good):
            # A damaged one is then all that is left of the good weights, and may yet be mended.
            others.update([n for n in there if not self._saw_nan(n)][-1:])
        kept = keepers | others | {there[-1], *self._spare}
        ordered = [last_good, *sorted(keepers - {last_good}, reverse=True)]
        return ordered, _without(numbers, kept)[::-1]

    def _doubtful(self) -> dict[int, CatalogEntry]:
        """All the entries that may not count as an intact checkpoint with sound metrics."""
        if False in self._catalog.supported.copy().values():
            return self._cached | self._fresh
        return {number: self._cached[number] for number in self._unusual} | self._fresh

    def _best(self, keepers: list[int]) -> set[int]:
        """Those whose scores push others out. A score may have been corrected since it was read."""
        if not reads_metrics(self._rule):
            return set()
        entries = filter(None, map(self._entry, keepers))
        return ranked_best(self._rule, [e.checkpoint for e in entries if e.checkpoint], _BEST)

    def _losing(self) -> set[int]:
        entries = self._cached | self._fresh
        branches = self._given
        if branches is None:
            newest = map(entries.get, sorted(self._names.finals, reverse=True))
            branches = Branches(next(filter(None, map(history_of, newest)), None))
        if not branches.may_lose:
            return set()
        if self._look(branches.suspects(self._names.finals - entries.keys())):
            entries |= self._fresh
        return {n for n in self._names.finals & entries.keys() if branches.is_losing(entries[n])}

    def _select(self, numbers: list[int]) -> set[int]:
        chosen = kept_by_number(self._rule, numbers)
        if chosen is None:
            entries = filter(None, map(self._entry, numbers))
            chosen = kept_by(self._rule, [e.checkpoint for e in entries if e.checkpoint], self._now)
        return chosen.intersection(numbers)

    def _entry(self, number: int) -> CatalogEntry | None:
        return self._fresh.get(number) or self._cached.get(number)

    def _counts(self, number: int) -> bool:
        entry = self._entry(number)
        if number in self._catalog.damage.numbers or (entry and self._is_newer(entry)):
            return False
        return entry is None or (entry.status == "ok" and not (entry.condemned or entry.partial))

    def _saw_nan(self, number: int) -> bool:
        entry = self._entry(number)
        return bool(entry and entry.checkpoint and entry.checkpoint.saw_nan)

    def _can_go(self, entry: CatalogEntry) -> bool:
        # Without an atomic rename, removing it before its writer confirms would fail that save.
        unconfirmed = entry.claimed and not self._catalog.backend.renames
        if entry.checkpoint is None or entry.pinned or unconfirmed or self._is_newer(entry):
            return False
        # One node cannot tell what the others need. Only the prune of the whole job can.
        if entry.replica is not None and entry.replica.is_part and entry.replica.spread is None:
            return False
        return not entry.late.problems and not self._catalog.is_link(entry.number)

    def _removable(self, unwanted: list[int]) -> list[CatalogEntry]:
        entries = [self._fresh[number] for number in reversed(unwanted) if number in self._fresh]
        self._catalog.each(self._check_format, list(filter(self._can_go, entries)))
        return list(filter(self._can_go, entries))

    def _is_newer(self, entry: CatalogEntry) -> bool:
        return bool(entry.checkpoint and self._catalog.supported.get(entry.checkpoint.id) is False)

    def _check_format(self, entry: CatalogEntry) -> None:
        """Another writer's index may hold a tag or dtype that its manifest does not announce."""
        replica, supported = entry.replica, self._catalog.supported
        if replica is None or replica.manifest.id in supported:
            return
        try:
            with reading(replica, self._catalog.config) as reader:
                reader.files()
        except UnsupportedFormatError as error:
            logger.warning("A checkpoint in a newer format is not pruned: %s", error)
            supported[replica.manifest.id] = False
        except CheckpointError as error:
            logger.debug("The index of %s is unreadable: %s", entry.path, error)

    def _look(self, numbers: Iterable[int]) -> bool:
        """Read the entries that this prune has not read yet. False if there were none."""
        unseen = [number for number in dict.fromkeys(numbers) if number not in self._fresh]
        for entry in self._catalog.look_all(unseen, self._names):
            self._fresh[entry.number] = entry
        return bool(unseen)

    def _is_whole(self, entry: CatalogEntry, verify: bool, progress: Progress) -> bool:
        if entry.replica is None:
            return False
        try:
            with reading(entry.replica, self._catalog.config, progress) as reader:
                reader.check_sizes()
                if verify:
                    reader.verify()
        except CorruptCheckpointError as error:
            logger.warning("A damaged checkpoint does not count towards the rule: %s", error)
            self._catalog.note_damage(entry.number, error)
        except UnsupportedFormatError:
            self._catalog.supported[entry.replica.manifest.id] = False
        except CheckpointNotFoundError:
            self._fresh[entry.number] = CatalogEntry(
                number=entry.number, path=entry.path, status="absent"
            )
        else:
            return True
        return False


def _without(numbers: list[int], unwanted: set[int]) -> list[int]:
    return list(filterfalse(unwanted.__contains__, numbers)) if unwanted else numbers
