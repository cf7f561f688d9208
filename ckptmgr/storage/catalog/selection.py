"""Chooses the checkpoint to read. The manager, the converters and the command all choose here."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.late_metrics import with_records
from ckptmgr.retention import as_number
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.fan_out import Answers, FanOut
from ckptmgr.storage.catalog.names import Names, number_in_name
from ckptmgr.storage.catalog.ranking import (
    Branches,
    Ranking,
    find_head,
    losing_note,
    mark_losing,
    rank,
)
from ckptmgr.storage.catalog.replica import LonePartError, Replica
from ckptmgr.storage.catalog.search import explaining_steps

logger = logging.getLogger(__name__)

Opened = tuple[Checkpoint, list[Replica]]
"""A checkpoint, and every replica of it in the order in which to read them."""
_Seen = dict[tuple[Catalog, int], CatalogEntry]

# A newer format comes before damage, because it stops a resume and damage does not.
_PRECEDENCE = ("ok", "newer format", "damaged", "unfinished", "absent")


@dataclass(frozen=True)
class Found:
    """What the primary and the mirrors hold under one number, in that order."""

    entries: Mapping[Catalog, CatalogEntry]

    @classmethod
    def of(
        cls, number: int, answers: Answers[CatalogEntry], checkpoint_id: str | None = None
    ) -> "Found":
        """Where two histories share the number, it means `checkpoint_id`, or else the winner's.

        Raises if a location that failed may hold the only good replica: that is not damage.
        """
        entries = answers.values
        if any(e.checkpoint and e.checkpoint.id == checkpoint_id for e in entries.values()):
            entries = {
                catalog: entry
                for catalog, entry in entries.items()
                if entry.checkpoint is None or entry.checkpoint.id == checkpoint_id
            }
            is_enough = any(entry.status == "ok" for entry in entries.values())
        else:
            is_enough = any(map(_is_ok, entries.values()))
        if not is_enough:
            answers.require_all(f"Checkpoint {number} cannot be read")
        answers.warn()
        if any(entry.exists and not entry.losing for entry in entries.values()):
            entries = {catalog: entry for catalog, entry in entries.items() if not entry.losing}
        return cls(entries)

    @property
    def best(self) -> CatalogEntry:
        """The entry that stands for the number. It decides between locations that disagree.

        Its checkpoint has the late metrics of every replica.
        """
        best = min(self.entries.values(), key=lambda entry: _PRECEDENCE.index(entry.status))
        if len(self.entries) == 1 or best.checkpoint is None or best.replica is None:
            return best
        manifest = best.replica.manifest
        records = (record for e in self.entries.values() for record in e.late.records.values())
        metrics = with_records(manifest.metrics, (r for r in records if r.id == manifest.id))
        return replace(best, checkpoint=replace(best.checkpoint, metrics=metrics))

    def open(self) -> Opened:
        """Raises unless one entry is "ok": replicas that all lack their index are of no use."""
        best = self.best
        if best.checkpoint is None or best.status != "ok":
            raise best.error()
        entries = sorted(self.entries.values(), key=lambda entry: entry.status != "ok")
        replicas = []
        for replica in filter(None, (entry.replica for entry in entries)):
            if replica.manifest.id == best.checkpoint.id:
                replicas.append(replica)
            else:
                logger.warning("%s is another checkpoint than %s", replica.url, best.path)
        return best.checkpoint, replicas


class Selection:
    """What one call means by a path and a number, among the primary and the mirrors.

    With a number it means that checkpoint alone. With none it means the newest, and falls back to
    older ones, but never to a losing branch. `or_folder` lets the path be one checkpoint's own
    folder instead of a run. To select by a label, let a `Search` pick a record, and pass it as
    the number.

    Making one touches nothing. It serves one call, on one thread. It never concludes that a run is
    empty, or wholly damaged, unless every location has answered.
    """

    def __init__(
        self, fan_out: FanOut, number: int | Checkpoint | None = None, or_folder: bool = False
    ) -> None:
        self._fan_out, self._asked, self._or_folder = fan_out, number, or_folder
        self._primary = fan_out.catalogs[0]
        self._first_damage: CheckpointError | None = None
        #: How the locations' histories compared, and the last candidate that `readable` gave.
        self.ranking: Ranking | None = None
        self.chosen: Found | None = None

    @property
    def falls_back(self) -> bool:
        """False if one checkpoint is meant. Its damage is then raised as it is."""
        return self._asked is None and self._only is None

    def candidates(self) -> Iterator[Found]:
        """The candidate checkpoints, damaged or not, in the order in which to try them."""
        if self._only is not None:
            yield self._only
        elif self._asked is not None:
            yield self._by_number(self._asked)
        else:
            yield from self._newest_first()

    def choose(self) -> Found:
        """The first candidate, damaged or not. The selection then means that one alone."""
        self._only = next(self.candidates(), None)
        if self._only is None:
            raise self.empty_error()
        return self._only

    def readable(self, *, record: bool = True) -> Iterator[Opened]:
        """Each candidate whose manifest is intact. It raises at its end if any was damaged."""
        for found in self.candidates():
            try:
                opened = found.open()
            except CorruptCheckpointError as error:
                self.reject(found.best.number, error, record=record)
            else:
                self.chosen = found
                yield opened
        if self._first_damage is not None:
            raise CorruptCheckpointError(
                f"Every checkpoint of {self._primary.backend.url} is damaged. The newest: "
                f"{self._first_damage}. Keep them: a store that misreads looks the same, which "
                "`ckptmgr check` shows. Restore one from a backup, or start afresh at another path."
            ) from self._first_damage

    def latest(self) -> Checkpoint | None:
        """The first that is readable, or None if the run is empty."""
        return next((checkpoint for checkpoint, _ in self.readable(record=False)), None)

    def find(self, number: int, checkpoint_id: str | None = None) -> Found:
        """The candidate that another rank has chosen. This does not list the run."""
        return self._only or Found.of(number, look_up(self._fan_out, number), checkpoint_id)

    def reject(self, number: int, error: CheckpointError, *, record: bool = True) -> None:
        """A candidate is damaged or gone. Raises `error` unless the selection falls back."""
        if isinstance(error, LonePartError):
            raise error
        is_damage = isinstance(error, CorruptCheckpointError)
        if is_damage and record:
            catalogs = self._fan_out.catalogs
            # One event, with the record of whichever location has one.
            holder = next((c for c in catalogs if c.record_of(number)), catalogs[0])
            holder.note_damage(number, error)
            for catalog in catalogs:
                catalog.damage.add(number)
        if not self.falls_back:
            raise error
        if is_damage:
            self._first_damage = self._first_damage or error
            logger.warning("Passing over the damaged checkpoint %d: %s", number, error)

    def note_repair(self, number: int) -> None:
        """A read succeeded only because another replica made up for damage in the first."""
        why = f"A copy of checkpoint {number} is damaged, and another made up for it"
        self._primary.note_damage(number, why)

    def empty_error(self) -> CheckpointNotFoundError:
        """What to raise if there is no candidate."""
        return CheckpointNotFoundError(
            f"There is no checkpoint named {self._primary.layout.prefix}.<number> in "
            f"{self._primary.backend.url}. Check the path and the prefix"
        )

    @cached_property
    def _only(self) -> Found | None:
        """The checkpoint whose own folder the path is, or the one that `choose` took."""
        entry = self._primary.own_folder() if self._or_folder else None
        if entry is None:
            return None
        if self._asked is not None and as_number(self._asked) != number_in_name(entry.path):
            raise ConfigError(f"{entry.path} is one checkpoint's folder. Leave the number out")
        return Found({self._primary: entry.require(self._asked)})

    def _by_number(self, asked: int | Checkpoint) -> Found:
        number = as_number(asked)
        among, failed = self._fan_out.catalogs, {}
        if among[1:]:
            # The number may be in two histories. And a save may follow, which must outrank both.
            listings = self._fan_out.ask(Catalog.names, lambda names: number in names.finals)
            self._rank(listings.values)
            among, failed = tuple(listings.values), listings.errors
        answers = self._fan_out.ask(lambda c: self._marked(c.look(number)), _is_ok, among)
        answers.errors.update(failed)
        found = Found.of(number, answers, id_of(asked))
        if not found.best.exists:
            # This raises a better error if the path is a checkpoint's own folder.
            self._fan_out.ask(Catalog.names, bool, [self._primary])
        with explaining_steps(self._fan_out, asked):
            found.best.require(asked)
        return found

    def _newest_first(self) -> Iterator[Found]:
        """Each checkpoint of the history that wins, from the highest number down.

        It lists again before each, so a caller whose checkpoint was pruned gets its successor. It
        ends only once the listings repeat: one alone may miss both the old and the new checkpoint.
        """
        given: set[int] = set()
        recent: list[dict[Catalog, Names]] = []
        failed = Answers[Any]({}, {})
        while True:
            # A location that has failed is not asked again within one search.
            among = [catalog for catalog in self._fan_out.catalogs if catalog not in failed.errors]
            self._fan_out.has_listed = True
            answers = self._fan_out.ask(Catalog.names, lambda names: names.finals, among)
            answers.warn()
            failed.errors.update(answers.errors)
            numbers = {n for names in answers.values.values() for n in names.finals} - given
            # A change inside a folder takes one more round to show.
            rounds = 2 if numbers else 1
            if recent[-rounds:] == [answers.values] * rounds:
                break
            recent = [*recent[-1:], answers.values]
            # After a round with no candidate, the ranking may rest on a checkpoint that has gone.
            seen = self._rank(answers.values) if self.ranking is None or recent[1:] else {}
            for number in sorted(numbers, reverse=True):
                found = self._look_listed(number, answers.values, seen)
                if found.best.exists and not found.best.losing:
                    given.add(number)
                    recent = []
                    yield found
                    break
        failed.require_all("It is unknown whether the run has an intact checkpoint")

    def _rank(self, listings: Mapping[Catalog, Names]) -> _Seen:
        """Compare the locations' newest manifests, and return the entries that this has read."""
        seen: _Seen = {}

        def look(catalog: Catalog, number: int) -> CatalogEntry | None:
            if (catalog, number) not in seen and number in listings[catalog].finals:
                seen[catalog, number] = catalog.look(number, listings[catalog])
            return seen.get((catalog, number))

        def look_in_time(catalog: Catalog, number: int) -> CatalogEntry | None:
            answer = self._fan_out.ask(lambda c: look(c, number), bool, [catalog])
            answer.require_all("The histories of the run cannot be compared")
            return answer.values[catalog]

        among = [catalog for catalog, names in listings.items() if names.finals]
        heads = self._fan_out.ask(lambda c: find_head(c, listings[c].finals, look), bool, among)
        heads.warn()
        self.ranking = rank(heads.values.values(), look_in_time, self._fan_out.losing.copy())
        if self.ranking is not None:
            self._fan_out.note_losing(self.ranking.history.losing)
            for loser in self.ranking.losers:
                logger.warning("%s", self.ranking.report(loser))
        return seen

    def _marked(self, entry: CatalogEntry) -> CatalogEntry:
        return Branches(self.ranking.history if self.ranking else None).mark(entry)

    def _look_listed(self, number: int, listings: Mapping[Catalog, Names], seen: _Seen) -> Found:
        def look(catalog: Catalog) -> CatalogEntry:
            entry = seen.get((catalog, number)) or catalog.look(number, listings[catalog])
            return self._marked(entry)

        among = [catalog for catalog, names in listings.items() if number in names.finals]
        return Found.of(number, self._fan_out.ask(look, _is_ok, among))


def id_of(asked: int | Checkpoint) -> str | None:
    return asked.id if isinstance(asked, Checkpoint) else None


def look_up(fan_out: FanOut, number: int) -> Answers[CatalogEntry]:
    """What each location holds under `number`."""
    return fan_out.ask(lambda catalog: catalog.look(number), _is_ok)


def list_checkpoints(
    fan_out: FanOut, enough: Callable[[list[Checkpoint]], object] | None = None
) -> list[Checkpoint]:
    """The checkpoints of all locations, oldest first. A losing or unreadable one only warns.

    So does a location that fails, unless the others hold nothing, or not `enough`.
    """
    answers = fan_out.ask(Catalog.survey, lambda entries: any(e.exists for e in entries))
    by_number: dict[int, dict[Catalog, CatalogEntry]] = {}
    for catalog, entries in mark_losing(answers.values, fan_out.losing.copy()).items():
        if losing := [entry.number for entry in entries if entry.losing]:
            logger.warning("%s", losing_note(catalog, losing))
        for entry in entries:
            if not entry.losing:
                by_number.setdefault(entry.number, {})[catalog] = entry
    best = [entry for n in sorted(by_number) if (entry := Found(by_number[n]).best).exists]
    if not best:
        answers.require_all("It is unknown whether the run has a checkpoint")
    intact = [entry.checkpoint for entry in best if entry.status == "ok" and entry.checkpoint]
    if enough is not None and not enough(intact):
        answers.require_all("It is unknown whether the run has such a checkpoint")
    answers.warn()
    for entry in best:
        if entry.status != "ok":
            logger.warning("Checkpoint %d is left out of the list: %s", entry.number, entry.reason)
    return intact


def _is_ok(entry: CatalogEntry) -> bool:
    return entry.status == "ok" and not entry.losing
