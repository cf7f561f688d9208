"""Decides between locations whose histories have diverged, and tells which checkpoints lost.

Within one location the number decides, so only each location's newest manifest is compared.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import reduce

from ckptmgr.format.history import MAX_LOSING, History, Spans, joined, unknown_history
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.names import Names

Look = Callable[[Catalog, int], CatalogEntry | None]
"""What a location holds under a number, or None if that is not to be had."""


@dataclass(frozen=True)
class Head:
    """The newest checkpoint of one location whose manifest can be read."""

    catalog: Catalog
    id: str
    created: datetime
    history: History
    #: False if the manifest has no history of its own, as those of the first release.
    is_recorded: bool = True

    @property
    def number(self) -> int:
        return self.history.number

    @property
    def path(self) -> str:
        return self.catalog.backend.url_of(self.catalog.layout.final(self.number))


@dataclass(frozen=True)
class Ranking:
    """The outcome of comparing `heads`. `history` is the winner's, and rejects the `losers`."""

    heads: Sequence[Head]
    winner: Head
    losers: Sequence[Head]
    history: History

    @property
    def generation(self) -> int:
        """The highest that any location shows."""
        return max(head.history.generation for head in self.heads)

    def report(self, loser: Head) -> str:
        return (
            f"{loser.path} is on a losing branch: the run went on without it, to "
            f"{self.winner.path}. The branch is never resumed unless you name one of its "
            "checkpoints, and never mirrored or pruned"
        )


class Branches:
    """Tells the checkpoints of losing branches from those of `history`."""

    def __init__(self, history: History | None) -> None:
        self.history = history

    @property
    def may_lose(self) -> bool:
        """False if no checkpoint at all is losing."""
        return self.history is not None and bool(self.history.losing)

    def is_losing(self, entry: CatalogEntry) -> bool:
        if self.history is None or not self.may_lose:
            return False
        return (own := history_of(entry)) is not None and self.history.rejects(own)

    def mark(self, entry: CatalogEntry) -> CatalogEntry:
        return replace(entry, losing=True) if self.is_losing(entry) else entry

    def suspects(self, numbers: Iterable[int]) -> list[int]:
        """Those of `numbers` whose manifests must be read to tell whether they are losing."""
        spans = set(self.history.losing.values()) if self.history else set()
        return [n for n in numbers if any(a <= n <= b for a, b in spans)] if spans else []

    def losing_in(self, catalog: Catalog, names: Names) -> set[int]:
        """The losing numbers of a listing. It reads each suspect once, and no other."""
        catalog.look_all(self.suspects(names.finals - catalog.known.copy().keys()), names)
        return {n for n, entry in catalog.known.copy().items() if self.is_losing(entry)}

    def before_removal(self, entries: Sequence[CatalogEntry]) -> None:
        """Called by a prune with what it is about to remove."""


def history_of(entry: CatalogEntry | None) -> History | None:
    """None without a readable manifest. One that was moved to another number has lost its own."""
    if entry is None or entry.replica is None:
        return None
    manifest = entry.replica.manifest
    if manifest.history is not None and manifest.history.number == entry.number:
        return manifest.history
    return unknown_history(manifest.id, entry.number)


def find_head(catalog: Catalog, numbers: Iterable[int], look: Look) -> Head | None:
    for number in sorted(numbers, reverse=True):
        entry = look(catalog, number)
        if entry and entry.replica and (history := history_of(entry)):
            manifest = entry.replica.manifest
            is_recorded = history is manifest.history
            return Head(catalog, manifest.id, manifest.created, history, is_recorded)
    return None


def rank(heads: Iterable[Head | None], look: Look, known_losing: Spans) -> Ranking | None:
    """Compare the heads, the primary's first. It looks at others only if the manifests disagree."""
    ordered = sorted(filter(None, heads), key=lambda head: -head.number)
    tips: list[Head] = []
    for head in ordered:
        if not any(_follows(tip, head, look) for tip in tips):
            tips.append(head)
    if not tips:
        return None
    winner = reduce(lambda best, tip: tip if _outranks(tip, best) else best, tips)
    history, losers = winner.history, []
    for head in ordered:
        if head is winner:
            continue
        if winner.history.rejects(head.history) or _diverges(winner, head, look):
            losers.append(head)
            history = history.rejecting(winner.history.branch_of(head.history))
            history = history.rejecting(_unrecorded_branch(winner, head, look))
        elif not history.may_include(head.history):
            history = history.merged(head.history)
    return Ranking(ordered, winner, losers, history.rejecting(known_losing))


def mark_losing(
    surveys: Mapping[Catalog, Sequence[CatalogEntry]], known_losing: Spans | None = None
) -> dict[Catalog, list[CatalogEntry]]:
    """The entries of each location's survey, with `losing` set. It makes no request."""
    entries = {catalog: {e.number: e for e in survey} for catalog, survey in surveys.items()}

    def look(catalog: Catalog, number: int) -> CatalogEntry | None:
        return entries[catalog].get(number)

    ranking = rank([find_head(c, entries[c], look) for c in entries], look, known_losing or {})
    branches = Branches(ranking.history if ranking else None)
    return {catalog: list(map(branches.mark, survey)) for catalog, survey in surveys.items()}


def losing_note(catalog: Catalog, numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)
    return (
        f"{catalog.backend.url} holds a losing branch, which the run went on without: {shown}. "
        "It stays whole, since no prune removes it"
    )


def _outranks(one: Head, other: Head) -> bool:
    if one.is_recorded and other.is_recorded:
        return (one.history.generation, one.created) > (other.history.generation, other.created)
    return one.created > other.created


def _follows(high: Head, low: Head, look: Look) -> bool:
    """Whether both are certainly of one history."""
    if high.id == low.id or high.history.includes(low.history):
        return True
    return high.number > low.number and _id_at(high.catalog, low.number, look) == low.id


def _diverges(winner: Head, head: Head, look: Look) -> bool:
    if _follows(winner, head, look):
        return False
    is_replaced = _id_at(winner.catalog, head.number, look) is not None
    return is_replaced or not winner.history.may_include(head.history)


def _unrecorded_branch(winner: Head, loser: Head, look: Look) -> Spans:
    """What the loser's ancestry does not name is found by walking back to a common checkpoint."""
    listed = loser.catalog.last.finals if loser.catalog.last else ()
    spans: Spans = {}
    for number in sorted(n for n in listed if n <= loser.history.horizon)[: -MAX_LOSING - 1 : -1]:
        if (older := find_head(loser.catalog, [number], look)) is not None:
            if not _diverges(winner, older, look):
                break
            spans = joined(spans, {older.history.writer: (number, number)})
    return spans


def _id_at(catalog: Catalog, number: int, look: Look) -> str | None:
    entry = look(catalog, number)
    return entry.checkpoint.id if entry and entry.checkpoint else None
