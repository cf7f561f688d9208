"""The history that one manager's saves continue, and what it has learned of other branches."""

import logging
import os
from collections.abc import Sequence
from datetime import datetime, timezone

from msgspec.structs import replace

from ckptmgr.format.history import History
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.fan_out import FanOut
from ckptmgr.storage.catalog.names import Names
from ckptmgr.storage.catalog.ranking import (
    Branches,
    Head,
    Look,
    Ranking,
    find_head,
    history_of,
    rank,
)
from ckptmgr.storage.catalog.selection import Selection
from ckptmgr_aio.forks import ForkSafe

logger = logging.getLogger(__name__)

# Seconds that the first copy waits for the other mirrors, one of which may outrank the primary.
_MEETING = 3.0


class Lineage(ForkSafe):
    """Gives each save its history, and each prune and copy the branches to leave alone.

    Only rank 0's history is used. The saving thread calls `resumed` and `next`, and the mirrors'
    threads the rest. It never queries a mirror for a save: it goes by the catalogs' caches.
    """

    def __init__(self, fan_out: FanOut) -> None:
        self._fan_out = fan_out
        #: The history of the last save, since the last resume.
        self.saved: History | None = None
        #: Whether the state in memory came from this run, by `resume` or `load`.
        self.has_read = False
        #: On every rank: the run was rolled back, and the state in memory is from before that.
        self.must_resume = False
        self._has_resumed = False
        #: The checkpoint that was read, and how the locations ranked then, until the next save.
        self._read: tuple[History, Ranking | None] | None = None
        #: The primary's newest before the first save.
        self._origin: History | None = None
        #: The highest number of each writer that this manager saved, or met on the primary.
        self._own: dict[str, int] = {}
        self._warned: set[str] = set()
        self._has_met = False
        super().__init__()

    def _reset(self) -> None:
        self._writer = os.urandom(8).hex()

    def resumed(self, selection: Selection, *, in_place: bool) -> None:
        """A `load` counts as a resume, unless the manager's state has another source already."""
        self.must_resume &= not in_place
        history = history_of(selection.chosen.best) if selection.chosen else None
        if history is None or (not in_place and (self._has_resumed or self.saved)):
            return
        self.has_read, self._has_resumed = True, in_place
        self.saved, self._read = None, (history, selection.ranking)
        self._reset()

    def next(self, primary: Catalog, number: int) -> History:
        """The history of the save that has claimed `number`."""
        look = _cached(primary)
        parent, *others = (_head(c, look) for c in (primary, *self._fan_out.catalogs[1:]))
        if self.saved is not None and number <= self.saved.number:
            # The run was wiped, and its numbers have begun again.
            self.saved = None
            self._reset()
        base = self._base(parent, others, number, look)
        first = History(writer=self._writer, generation=0, ancestry={})
        history = (base or first).continued(self._writer, number)
        history = self._against_mirrors(Head(primary, "", _now(), history), others, look)
        self.saved, self._read = history.trimmed(), None
        self._own[self._writer] = number
        return self.saved

    def meet_mirrors(self) -> None:
        """Before the first copy, unless the manager has just compared them to resume."""
        if not (self._has_met or self.has_read) and self._fan_out.catalogs[2:]:
            self._fan_out.prefetch(look_at_head, _MEETING)
        self._has_met = True

    def compare(self, *fresh: Catalog) -> Ranking | None:
        """Rank all locations, with requests only to those in `fresh`, and report who lost."""
        look = _cached(*fresh)
        ranking = self._rank([_head(catalog, look) for catalog in self._fan_out.catalogs], look)
        if ranking is not None:
            self._fan_out.note_losing(ranking.history.losing)
            for loser in ranking.losers:
                self.warn_once(loser.history.writer, ranking.report(loser))
        return ranking

    def branches(self, catalog: Catalog) -> Branches:
        """For a prune of `catalog`."""
        primary = self._fan_out.catalogs[0]
        ranking = self.compare(primary, catalog)
        history = ranking.history if ranking else None
        return Branches(history) if catalog is primary else _MirrorBranches(history, self, catalog)

    def note_own(self, entry: CatalogEntry) -> None:
        """The primary holds this, so its copies are of this run, whatever the ancestry says."""
        if (history := history_of(entry)) is not None:
            self._own[history.writer] = max(history.number, self._own.get(history.writer, -1))

    def is_own(self, history: History) -> bool:
        origin = self._origin
        if self.saved is None and (head := _head(self._fan_out.catalogs[0], _cached())):
            origin = head.history
        is_noted = history.number <= self._own.get(history.writer, -1)
        return is_noted or (origin is not None and origin.may_include(history))

    def note_losing(self, entry: CatalogEntry, history: History) -> None:
        self._fan_out.note_losing({history.writer: (history.number, history.number)})
        self.warn_once(history.writer, f"{entry.path} is on a losing branch, and is never pruned")

    def warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            logger.warning("%s", message)

    def _rank(self, heads: Sequence[Head | None], look: Look) -> Ranking | None:
        return rank(heads, look, self._fan_out.losing.copy())

    def _base(
        self, parent: Head | None, others: Sequence[Head | None], number: int, look: Look
    ) -> History | None:
        """What the save follows, before it is compared with the mirrors."""
        if self._read is not None:
            return self._after_resume(*self._read, parent)
        if self.saved is not None:
            return _with_parent(self.saved, parent)
        self._origin = parent.history if parent else None
        ranking = self._rank([parent, *others], look)
        # It goes on from a mirror's newest only if that continues what the primary holds.
        if ranking is None or parent in ranking.losers or ranking.winner.number >= number:
            return self._origin
        return ranking.history

    def _after_resume(self, read: History, seen: Ranking | None, parent: Head | None) -> History:
        base = seen.history if seen else parent.history if parent else read
        generation = max(read.generation, seen.generation if seen else 0)
        if base.rejects(read):
            # The user named a checkpoint of the losing branch, which wins from here on.
            base = read.rejecting(read.branch_of(base))
        if parent is not None:
            theirs = parent.history
            generation = max(generation, theirs.generation)
            is_news = seen is not None and all(h.catalog is not parent.catalog for h in seen.heads)
            if is_news and not (base.may_include(theirs) or theirs.may_include(base)):
                base = base.rejecting(base.branch_of(theirs))
        base = _with_parent(base, parent)
        if not base.rejects(read) and not base.may_include(read):
            base = base.merged(read)
        return replace(base, generation=generation + 1)

    def _against_mirrors(self, own: Head, others: Sequence[Head | None], look: Look) -> History:
        """Record the branches that this save outranks. It stays as it is if it loses."""
        history = own.history
        # Had a mirror answered in time, a manager that read nothing would have gone on from it.
        late = [h.history.generation + 1 for h in others if h and self._would_follow(h, history)]
        history = replace(history, generation=max([history.generation, *late]))
        own = Head(own.catalog, own.id, own.created, history)
        ranking = self._rank([own, *others], look)
        if ranking is None or ranking.winner is not own:
            return history
        # Or a clock that runs behind could hand the win back.
        beaten = [loser.history.generation + 1 for loser in ranking.losers]
        return replace(ranking.history, generation=max([ranking.history.generation, *beaten]))

    def _would_follow(self, head: Head, own: History) -> bool:
        theirs = head.history
        if self.has_read or self._writer in theirs.ancestry or own.may_include(theirs):
            return False
        return self._origin is None or theirs.may_include(self._origin)


class _MirrorBranches(Branches):
    """A mirror may hold a branch that no manifest rejects yet, below a copy that came later."""

    def __init__(self, history: History | None, lineage: Lineage, catalog: Catalog) -> None:
        super().__init__(history)
        self._lineage, self._url = lineage, catalog.backend.url

    @property
    def may_lose(self) -> bool:
        return self.history is not None

    def is_losing(self, entry: CatalogEntry) -> bool:
        if self.history is None or (own := history_of(entry)) is None:
            return False
        if self.history.rejects(own):
            return True
        if self.history.may_include(own) or self._lineage.is_own(own):
            return False
        self._lineage.note_losing(entry, own)
        return True

    def before_removal(self, entries: Sequence[CatalogEntry]) -> None:
        lineage = self._lineage
        histories = () if lineage.has_read else filter(None, map(history_of, entries))
        if foreign := [history.number for history in histories if not lineage.is_own(history)]:
            lineage.warn_once(
                self._url,
                f"Pruning the mirror {self._url} from checkpoint {min(foreign)} on. It holds "
                "checkpoints of another run, and this manager never resumed from them. To continue "
                "that run, call resume first. To keep it, give this run a mirror of its own",
            )


def look_at_head(catalog: Catalog) -> Names:
    """List a location and read its newest manifest, for the comparisons that go by the cache."""
    names = catalog.names()
    find_head(catalog, names.finals, lambda catalog, number: catalog.look(number, names))
    return names


def _with_parent(history: History, parent: Head | None) -> History:
    """Jobs that write to one primary share one history."""
    if parent is None or history.includes(parent.history) or history.rejects(parent.history):
        return history
    return history.merged(parent.history)


def _cached(*fresh: Catalog) -> Look:
    """Looks in the catalogs' caches. Only those in `fresh` are asked for what their cache lacks."""

    def look(catalog: Catalog, number: int) -> CatalogEntry | None:
        entry, names = catalog.known.get(number), catalog.last
        is_missing = entry is None or not entry.exists
        if is_missing and catalog in fresh and names is not None and number in names.finals:
            return catalog.look(number, names)
        return entry

    return look


def _head(catalog: Catalog, look: Look) -> Head | None:
    listed = catalog.last.finals if catalog.last else frozenset()
    return find_head(catalog, listed | catalog.known.copy().keys(), look)


def _now() -> datetime:
    return datetime.now(timezone.utc)
