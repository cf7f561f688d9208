"""Waits for the new checkpoints of a run. It only reads.

An idle round costs each location one listing of the run and one more request, however many
checkpoints it holds. A commit shows in the listing, as a new folder or a `.tmp` folder that went.
"""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.manifest import MAX_MANIFEST
from ckptmgr.retention import as_number, check_ranking
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.fan_out import Answers, FanOut
from ckptmgr.storage.catalog.names import Names, manifest_among
from ckptmgr.storage.catalog.ranking import mark_losing
from ckptmgr.storage.catalog.selection import Found

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _View:
    """One location as of one round. A query that outlasts its round changes no view."""

    names: Names = field(default_factory=Names)
    entries: Mapping[int, CatalogEntry] = field(default_factory=dict)
    #: For each folder that is no readable checkpoint, a listing from before the last look at it.
    files: Mapping[int, tuple[Entry, ...]] = field(default_factory=dict)
    rounds: int = 0


class Follower:
    """Gives each checkpoint of the winning history once, by id. It runs on the caller's thread."""

    def __init__(
        self, fan_out: FanOut, after: int | Checkpoint | None, unscored: str | None
    ) -> None:
        if unscored is not None:
            check_ranking(unscored, "min")
        self._fan_out, self._unscored = fan_out, unscored
        self._after = -1 if after is None else as_number(after)
        self._views = dict.fromkeys(fan_out.catalogs, _View())
        self._given: set[str] = set()
        self._warned: set[str] = set()

    def follow(self, timeout: float | None, interval: float) -> Iterator[Checkpoint]:
        """Raises at once for a wrong argument, and not only at the first item."""
        if timeout is not None and not (_is_number(timeout) and timeout >= 0):
            raise ConfigError(f"timeout must be None or 0 or more seconds, not {timeout!r}")
        if not (_is_number(interval) and 0 < interval < math.inf):
            raise ConfigError(f"interval must be a positive number of seconds, not {interval!r}")
        return self._rounds(math.inf if timeout is None else timeout, interval)

    def _rounds(self, timeout: float, interval: float) -> Iterator[Checkpoint]:
        deadline = time.monotonic() + timeout
        while True:
            began, is_idle = time.monotonic(), True
            answers = self._fan_out.ask(self._poll, lambda view: view.entries)
            if not answers.values:
                answers.require_all("The run cannot be followed")
            answers.warn()
            self._views.update(answers.values)
            for found in self._new(answers):
                if (checkpoint := self._take(found)) is not None:
                    yield checkpoint
                    is_idle, deadline = False, time.monotonic() + timeout
            if not is_idle:
                continue
            if began >= deadline:
                if self._fan_out.catalogs[0] in answers.errors:
                    answers.require_all("It is unknown whether the run has a new checkpoint")
                return
            time.sleep(max(0.0, min(interval, deadline - time.monotonic())))

    def _poll(self, catalog: Catalog) -> _View:
        old, names = self._views[catalog], catalog.names()
        # The newest counts even if it is not above `after`: it tells which history wins.
        newest = max(names.finals - names.tmps, default=-1)
        wanted = {n for n in names.finals if n > self._after or n >= newest}
        entries = {n: entry for n, entry in old.entries.items() if n in wanted}
        waiting = {n for n, entry in entries.items() if entry.status != "ok"}
        due = (wanted - entries.keys()) | (waiting & (names.tmps ^ old.names.tmps))
        if due:
            # So that one whose writer died just after the publish comes before its successor.
            due |= waiting
        else:
            due = _probe(catalog, replace(old, entries=entries), waiting)
        files = {n: listed for n, listed in old.files.items() if n in waiting}
        for entry in catalog.look_all(sorted(due), names):
            if entry.status != "ok":
                files[entry.number] = catalog.backend.list(catalog.layout.final(entry.number))
                entry = catalog.look(entry.number)
            entries[entry.number] = entry
        return _View(names, entries, files, old.rounds + 1)

    def _new(self, answers: Answers[_View]) -> list[Found]:
        surveys = {catalog: list(view.entries.values()) for catalog, view in self._views.items()}
        by_number: dict[int, dict[Catalog, CatalogEntry]] = {}
        for catalog, entries in mark_losing(surveys, self._fan_out.losing.copy()).items():
            for entry in entries if catalog in answers.values else ():
                if entry.number > self._after and entry.exists and not entry.losing:
                    by_number.setdefault(entry.number, {})[catalog] = entry
        founds = [Found(by_number[number]) for number in sorted(by_number)]
        return [found for found in founds if self._wanted(found.best)]

    def _take(self, found: Found) -> Checkpoint | None:
        """While the caller worked on the last one, this one may have been pruned or scored."""
        number = found.best.number
        answers = self._fan_out.ask(
            lambda catalog: catalog.look(number), lambda entry: entry.exists, list(found.entries)
        )
        if not answers.values:
            answers.warn()
            return None
        for catalog, entry in answers.values.items():
            view = self._views[catalog]
            self._views[catalog] = replace(view, entries={**view.entries, number: entry})
        checkpoint = self._wanted(Found(answers.values).best)
        if checkpoint is not None:
            self._given.add(checkpoint.id)
        return checkpoint

    def _wanted(self, entry: CatalogEntry) -> Checkpoint | None:
        if entry.status != "ok" or entry.checkpoint is None:
            if entry.exists and entry.reason not in self._warned:
                self._warned.add(entry.reason)
                logger.warning("Passing over checkpoint %d: %s", entry.number, entry.reason)
            return None
        if self._unscored is not None and self._unscored in entry.checkpoint.metrics:
            self._given.add(entry.checkpoint.id)
        return None if entry.checkpoint.id in self._given else entry.checkpoint


def _probe(catalog: Catalog, view: _View, waiting: set[int]) -> set[int]:
    """The numbers to look at, by one request for what a listing of the run cannot show.

    That is a manifest which came to a folder in `waiting`, or a run that was made anew under the
    same numbers. They take turns.
    """
    turns = [*sorted(waiting), *sorted(view.entries.keys() - waiting)[-1:]]
    if not turns:
        return set()
    number = turns[view.rounds % len(turns)]
    replica = view.entries[number].replica
    if number in waiting or replica is None:
        listed = catalog.backend.list(catalog.layout.final(number))
        has_manifest = manifest_among([file.name for file in listed])
        return {number} if has_manifest and listed != view.files.get(number) else set()
    try:
        data = catalog.backend.read(replica.path(replica.manifest_name), 0, MAX_MANIFEST + 1)
    except FileNotFoundError:
        return {number}
    return set() if data == replica.manifest_bytes else set(view.entries)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
