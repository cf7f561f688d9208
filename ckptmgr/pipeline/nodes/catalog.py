"""The parts of all nodes as one location, for the selection, the retention rule and the mirrors."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from ckptmgr.format.history import History, Spans
from ckptmgr.format.late_metrics import MetricsRecord, with_records
from ckptmgr.format.manifest import PART, decode_manifest
from ckptmgr.pipeline.nodes.parts import Inventory, Part, join, own_part, sizes_in
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.late_metrics import LateMetrics
from ckptmgr.storage.catalog.names import Names
from ckptmgr.storage.catalog.ranking import Head, find_head, history_of, rank
from ckptmgr.storage.catalog.replica import Replica, Spread

logger = logging.getLogger(__name__)


class Survey(Struct):
    """The checkpoints of all nodes. The `hidden` are reached only by their numbers."""

    top: int = -1
    listed: dict[int, Part] = {}
    hidden: list[Part] = []


class JobCatalog(Catalog):
    """Shows the last survey, and asks no other node. Any thread may read it.

    It hides the branches that lost between the nodes, and a first save that was torn.
    """

    def __init__(self, own: Catalog) -> None:
        super().__init__(own.backend, own.layout.prefix, own.config)
        self.own = own
        self.shown = Survey()

    def look(self, number: int, names: Names | None = None) -> CatalogEntry:
        """The entry has this node's files, and the metrics that were set here since the survey."""
        shown = self.shown
        part = shown.listed.get(number) or next(
            (p for p in shown.hidden if p.number == number), None
        )
        if part is None:
            return CatalogEntry(number=number, path=self._url(number), status="absent")
        own = own_part(self.own, number, part.id)
        if own is None:
            return self._entry(part)
        here = frozenset(sizes_in(self.own, number))
        return self._entry(part, here, list(own.late.records.values()))

    def show(self, survey: Survey) -> None:
        before = self.shown.listed
        news = [self._entry(part) for n, part in survey.listed.items() if before.get(n) is not part]
        # Before and after: no listing may show one that is unknown, and each forgets the unlisted.
        for shown in (self.shown, survey):
            self.shown = shown
            for entry in news:
                self._remember(entry)
        self.names()

    def note_metrics(self, number: int) -> CatalogEntry:
        """This node's part has got late metrics since the survey."""
        self._remember(entry := self.look(number))
        return entry

    def forget(self, gone: Sequence[tuple[int, str]]) -> None:
        shown = self.shown
        listed = {n: part for n, part in shown.listed.items() if (n, part.id) not in gone}
        hidden = [part for part in shown.hidden if (part.number, part.id) not in gone]
        self.show(Survey(shown.top, listed, hidden))

    def update(self, inventories: Sequence[Inventory], since: int | None) -> Spans:
        """Replace what it shows from `since` on. Returns the branches that lost between nodes."""
        old = self.shown
        listed = {n: part for n, part in old.listed.items() if since is None or n < since}
        hidden = [part for part in old.hidden if since is None or part.number < since]
        parts = join(part for inventory in inventories for part in inventory.parts)
        entries = {(part.number, part.id): self._entry(part) for part in parts}
        winner = self._winner(inventories, parts, entries)
        for part in sorted(parts, key=lambda part: (not part.confirmed, part.status != "ok")):
            history = history_of(entries[part.number, part.id])
            if self._is_lost(part) or part.number in listed or _is_off(history, winner):
                hidden.append(part)
            else:
                listed[part.number] = part
        self.show(Survey(max(inventory.top for inventory in inventories), listed, hidden))
        return winner.losing if winner else {}

    def torn(self) -> list[tuple[int, str]]:
        """The saves that never returned and cannot be read, where a later one is whole."""
        shown = self.shown
        whole = (n for n, e in self.known.copy().items() if e.status == "ok" and not e.partial)
        newest = max(whole, default=-1)
        return [
            (part.number, part.id)
            for part in (*shown.listed.values(), *shown.hidden)
            if part.unacknowledged and part.number < newest
            if not (part.pinned or self.is_complete(part))
        ]

    def is_complete(self, part: Part) -> bool:
        """Whether some node has each file."""
        if not part.manifest:
            return False
        manifest = decode_manifest(part.manifest, self._url(part.number))
        return sum(part.sizes.values()) >= manifest.nbytes

    def _is_lost(self, part: Part) -> bool:
        """Whether it is a first save that never returned, and cannot be read."""
        return part.is_first and not self.is_complete(part)

    def _listing(self, again: bool) -> Names:
        shown = self.shown
        return Names(frozenset(shown.listed), top=shown.top)

    def _winner(
        self,
        inventories: Sequence[Inventory],
        parts: Sequence[Part],
        entries: dict[tuple[int, str], CatalogEntry],
    ) -> History | None:
        """A save that was torn decides nothing, or it could outrank those that returned."""
        counted = {
            (part.number, part.id) for part in parts if part.confirmed and not self._is_lost(part)
        }
        heads: dict[str, Head] = {}
        for inventory in inventories:
            keys = [(part.number, part.id) for part in inventory.parts]
            own = {key[0]: entries[key] for key in keys if key in counted}
            if head := find_head(self, own, lambda _, number, own=own: own[number]):  # type: ignore[misc]
                heads[head.id] = head
        ranking = rank(heads.values(), lambda catalog, number: None, {})
        if ranking is None:
            return None
        for loser in ranking.losers:
            if loser.id not in self._warned:
                self._warned.add(loser.id)
                logger.warning("On a node of this job, %s", ranking.report(loser))
        return ranking.history

    def _entry(
        self, part: Part, here: frozenset[str] = frozenset(), more: Sequence[MetricsRecord] = ()
    ) -> CatalogEntry:
        number, url = part.number, self._url(part.number)
        if not part.manifest:
            return CatalogEntry(
                number=number, path=url, status=part.status, reason=part.reason, pinned=part.pinned
            )
        manifest, spread = decode_manifest(part.manifest, url), Spread(part.sizes, here)
        folder = self.layout.final(number)
        replica = Replica(self.backend, folder, manifest, part.manifest, self.damage, PART, spread)
        entry = self.entry_of(number, replica, part.pinned)
        records = {record.call: record for record in (*part.records, *more)}
        metrics = with_records(manifest.metrics, records.values())
        return replace(
            entry,
            checkpoint=entry.checkpoint and replace(entry.checkpoint, metrics=metrics),
            late=LateMetrics(frozenset(records), records, tuple(part.problems)),
            partial=not part.confirmed or not replica.is_joined_whole,
        )

    def _url(self, number: int) -> str:
        return self.backend.url_of(self.layout.final(number))


def _is_off(history: History | None, winner: History | None) -> bool:
    """Whether a checkpoint neither leads to the winner's newest nor follows it."""
    if history is None or winner is None:
        return False
    return winner.rejects(history) or not (winner.may_include(history) or history.includes(winner))
