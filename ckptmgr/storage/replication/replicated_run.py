"""A run in all its locations: the primary, where saves commit, and the mirrors."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.event import Emit, ignore
from ckptmgr.format.history import History
from ckptmgr.retention import Mode, Rule, as_number, as_rule, check_ranking
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.paths import Location, Options
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.fan_out import PATIENCE, Answers, FanOut
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.catalog.search import Search, explaining_steps
from ckptmgr.storage.catalog.selection import Found, Selection, id_of, list_checkpoints, look_up
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.io.contents import reading
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.replication import merging
from ckptmgr.storage.replication.lineage import Lineage, look_at_head
from ckptmgr.storage.run.run import Checkpoints, Paths, Run

if TYPE_CHECKING:
    from ckptmgr.storage.replication.mirror import Mirror
    from ckptmgr.storage.replication.primary import Primary

logger = logging.getLogger(__name__)


# A failed copy is retried later anyway, so requests to a mirror give up early.
_MIRROR_DEADLINE = 15.0
# Seconds that the first save into an empty primary waits to learn the mirrors' numbers.
_FIRST_LISTING = 3.0
_CLOSE_TIMEOUT = 2.0


class ReplicatedRun:
    """The manager's interface to storage. Opening it touches nothing.

    A save commits on the primary alone, and never waits for a copy. Reads consider every location.
    The methods run on the caller's thread, and each mirror copies on a thread of its own.
    """

    def __init__(
        self,
        path: Location,
        *,
        prefix: str = "checkpoint",
        keep: Rule | int | None = None,
        storage_options: Options | None = None,
        backend: str | None = None,
        mirrors: Sequence[Location | tuple[Location, Options | None]] = (),
        config: CheckpointConfig,
        emit: Emit = ignore,
    ) -> None:
        self.rule = as_rule(keep)
        opened = open_backend(path, storage_options=storage_options, backend=backend, config=config)
        self.primary = self._open_primary(opened, prefix, config)
        #: The primary, and then the mirrors.
        self.runs = (self.primary, *_open_mirrors(mirrors, self.primary))
        # A rule or a mirror shows the intent to write, so do not wait for the first save to refuse.
        for run in self.runs if self.rule is not None else self.runs[1:]:
            run.backend.check_writable()
        for run in self.runs:
            run.catalog.emit = emit
            run.backend._report_retries(partial(emit, "retried", None))
        self._fan_out = FanOut([run.catalog for run in self.runs])
        self.lineage = Lineage(self._fan_out)
        self._mirrored: Primary | None = None
        self._mirrors: tuple[Mirror, ...] = ()
        if self.runs[1:]:
            from ckptmgr.storage.replication import primary

            self._mirrored = primary.Primary(self.primary, self.rule, self.lineage)
            self._mirrors = tuple(self._open_mirror(self._mirrored, run) for run in self.runs[1:])

    def _open_primary(self, backend: Backend, prefix: str, config: CheckpointConfig) -> Run:
        return Run(backend, prefix, config)

    def _open_mirror(self, primary: "Primary", run: Run) -> "Mirror":
        from ckptmgr.storage.replication.mirror import Mirror

        return Mirror(primary, run)

    def claim(self, checkpoint_id: str) -> Claim:
        """Begin a save, numbered above every number seen in the primary or a mirror."""
        return self.primary.claim(checkpoint_id, at_least=self.above_mirrors())

    def above_mirrors(self) -> int:
        """The lowest number that is above all those seen in a mirror."""
        if self._mirrors and not self._fan_out.has_listed:
            self._fan_out.has_listed = True
            # On a new node that did not resume, 0 would sort before all that the mirrors hold.
            is_empty = not self.primary.catalog.names().finals
            self._fan_out.prefetch(look_at_head, _FIRST_LISTING if is_empty else 0)
        tops = [names.top for run in self.runs[1:] if (names := run.catalog.last)]
        return max(tops, default=-1) + 1

    def make_room(self, prunes: bool = True) -> bool:
        """Free what a full primary can spare. True if anything went."""
        from ckptmgr.storage.run.space import make_room  # On demand, so that `ls` starts fast.

        if self._mirrored is None or not prunes:
            return make_room(self.primary, self.rule if prunes else None)
        with self._mirrored.pruning() as held:
            branches = self.lineage.branches(self.primary.catalog)
            return make_room(self.primary, self.rule, held, branches)

    def history_for(self, number: int) -> History:
        """What the manifest of the save that has claimed `number` records."""
        return self.lineage.next(self.primary.catalog, number)

    def committed(self, checkpoint: Checkpoint, prunes: bool = True) -> None:
        """Prune by the rule, and wake the mirrors. A failure warns, since the save is safe."""
        try:
            if self._mirrored is None:
                self.primary.tidy(self.rule if prunes else None, checkpoint.number)
            else:
                self._mirrored.committed(checkpoint.number, prunes)
        except Exception as error:
            logger.warning("%s is committed, but pruning failed: %s", checkpoint.path, error)
            self.primary.catalog.emit("failed", None, f"prune failed after a save: {error}")
        for mirror in self._mirrors:
            mirror.committed()

    def select(self, number: int | Checkpoint | None = None, or_folder: bool = False) -> Selection:
        """What `number` means among the primary and the mirrors."""
        return Selection(self._fan_out, number, or_folder)

    def previous(self) -> Replica | None:
        return self.primary.previous()

    def list(self) -> Checkpoints:
        return list_checkpoints(self._fan_out)

    def latest(self) -> Checkpoint | None:
        return self.select().latest()

    def best(self, metric: str, mode: Mode = "min") -> Checkpoint | None:
        """The best by `metric`, leaving out those that were found damaged in every location."""
        check_ranking(metric, mode)
        search, intact = Search(best=metric, mode=mode), self._intact(self.list())
        if (found := search.match(intact)) is None and intact:
            logger.warning(
                "%s. So best() gives None, which resume and load take for the newest. "
                "find(best=...) raises instead",
                search.why_none(intact, self.primary.backend.url),
            )
        return found

    def find(self, search: Search) -> Checkpoint:
        """A step means its checkpoint even if that is damaged. The best is the best intact one."""

        def among(listed: Checkpoints) -> Checkpoints:
            return listed if search.best is None else self._intact(listed)

        listed = list_checkpoints(self._fan_out, lambda found: search.match(among(found)))
        return search.require(among(listed), self.primary.backend.url)

    def explaining_steps(self, number: int | Checkpoint) -> AbstractContextManager[None]:
        return explaining_steps(self._fan_out, number)

    def follow(
        self,
        after: int | Checkpoint | None,
        unscored: str | None,
        timeout: float | None,
        interval: float,
    ) -> Iterator[Checkpoint]:
        from ckptmgr.storage.catalog.following import Follower

        return Follower(self._fan_out, after, unscored).follow(timeout, interval)

    def set_metrics(self, number: int | Checkpoint, metrics: dict[str, float]) -> Checkpoint:
        """Add them on the primary, and in each mirror that holds the checkpoint and answers."""
        if self._mirrored is None:
            entry = self.select(as_number(number)).choose().best.require(number)
            return merging.set_metrics({self.primary: entry}, metrics)
        return merging.set_metrics(self._holders(number, listed=True)[0], metrics)

    def verify(self, number: int | Checkpoint | None, progress: Progress) -> Checkpoint:
        """Check every byte of each replica. Without a number: of the newest, damaged or not."""
        selection = self.select(number)
        for found in selection.candidates():
            try:
                for catalog, entry in found.entries.items():
                    if entry.exists:
                        _verify(catalog, entry, progress)
            except CheckpointNotFoundError as error:
                selection.reject(found.best.number, error)
            else:
                return found.open()[0]
        raise selection.empty_error()

    def prune(
        self, keep: Rule | int | None = None, dry_run: bool = False, verify: bool = False
    ) -> Checkpoints:
        """Apply `keep`, or else the manager's rule, in each location. Returns what went."""
        rule = self.rule if keep is None else as_rule(keep)
        if self._mirrored is None:
            return self.primary.prune(rule, dry_run, verify)

        def prune(run: Run, spare: set[int] | frozenset[int]) -> Checkpoints:
            branches = self.lineage.branches(run.catalog)
            return run.prune(rule, dry_run, verify, spare=spare, branches=branches)

        look_at_head(self.primary.catalog)
        self._fan_out.prefetch(look_at_head, PATIENCE)
        if rule is not None and not dry_run:
            self._merge_all()
        with self._mirrored.pruning() as held:
            removed = {c.number: c for c in prune(self.primary, held)}
        names = self.primary.catalog.names()
        spare = names.finals - removed.keys() - self._mirrored.losing(names)
        for run in self.runs[1:]:
            try:
                for checkpoint in prune(run, spare):
                    removed.setdefault(checkpoint.number, checkpoint)
            except StorageError as error:
                logger.warning("Could not prune the mirror %s: %s", run.backend.url, error)
        return [removed[number] for number in sorted(removed)]

    def gc(self, older_than: timedelta | float | None = None, dry_run: bool = False) -> Paths:
        cleared = self.primary.gc(older_than, dry_run)
        for run in self.runs[1:]:
            try:
                cleared += run.gc(older_than, dry_run)
            except StorageError as error:
                logger.warning("Could not collect in the mirror %s: %s", run.backend.url, error)
        return cleared

    def delete(self, number: int | Checkpoint) -> None:
        """Remove it from every location, or a resume would find it again."""
        if self._mirrored is None:
            self.primary.delete(number)
            return
        asked, number = number, as_number(number)
        holders, answers = self._holders(asked)
        for entry in holders.values():
            if entry.pinned:
                raise ConfigError(f"{entry.path} is pinned. Unpin it first")
        if self.primary in holders:
            self.primary.delete(number)
            self._mirrored.deleted.add(number)
            # A copy in flight may have landed since the look.
            holders = self._holders(number, holders[self.primary])[0]
        for run in holders:
            run.delete(number)
        answers.require_all(f"Checkpoint {number} may be left in a mirror; delete it again")

    def pin(self, number: int | Checkpoint) -> None:
        """Pin it on the primary, and the mirrors follow. If the primary lacks it, pin theirs."""
        try:
            self.primary.pin(number)
        except CheckpointNotFoundError:
            if self._mirrored is None:
                raise
            self._pin_in_mirrors(number)
            return
        if self._mirrored is None:
            return
        for mirror in self._mirrors:
            mirror.compare_again(as_number(number))
        # Every rank may pin, but only the one that commits may start the mirrors' copies.
        if self._mirrored.has_committed and self._is_mirrored(as_number(number)):
            for mirror in self._mirrors:
                mirror.wake()
            return
        try:
            self._pin_in_mirrors(number)
        except (StorageError, CheckpointNotFoundError) as error:
            logger.warning("A mirror gets the pin when it catches up: %s", error)

    def unpin(self, number: int | Checkpoint) -> None:
        if self._mirrored is None:
            self.primary.unpin(number)
            return
        # First, and only then the look at the mirrors: a pin that lands there later is taken back.
        with suppress(CheckpointNotFoundError):
            self.primary.unpin(number)
        holders, answers = self._holders(number, listed=True)
        number = as_number(number)
        for run in holders.keys() - {self.primary}:
            run.unpin(number)
        for mirror in self._mirrors:
            mirror.compare_again(number)
        answers.require_all(f"Checkpoint {number} may stay pinned in a mirror; unpin it again")

    def wait(self) -> None:
        """Finish the copies, which is rank 0's job. Raises if a mirror lacks the newest."""
        # A forked child that saved nothing has no part in its parent's copies.
        if self._mirrored is None or self._mirrored.is_unused_in_child:
            return
        late_prunes = None
        # A copy delays the prune of its source, which the other mirrors then keep too. Once the
        # primary has pruned it, they need another pass.
        while late_prunes != self._mirrored.late_prunes:
            late_prunes = self._mirrored.late_prunes
            tickets = [mirror.wake(thorough=True) for mirror in self._mirrors]
            problems = [m.wait(ticket) for m, ticket in zip(self._mirrors, tickets, strict=True)]
            if any(problems):
                raise StorageError("; ".join(filter(None, problems)))

    def follow_wait(self) -> None:
        """What the ranks other than 0 do in `wait`. They have no part in the copies."""

    def at_exit(self) -> None:
        """Called when the process ends with the manager still open, after `wait`."""

    def wait_until_idle(self) -> bool:
        """Let the copies under way end, and start none. True if each mirror has the newest."""
        caught_up = [mirror.wait_until_idle() for mirror in self._mirrors]
        return all(caught_up)

    def close(self) -> None:
        """Stop copying, and release threads and connections. It does not `wait`."""
        for mirror in self._mirrors:
            mirror.close(_CLOSE_TIMEOUT)
        self._fan_out.close()
        self.primary.close()

    def _intact(self, checkpoints: Checkpoints) -> Checkpoints:
        damaged = set.intersection(*(run.catalog.damage.numbers for run in self.runs))
        return [checkpoint for checkpoint in checkpoints if checkpoint.number not in damaged]

    def _holders(
        self, asked: int | Checkpoint, like: CatalogEntry | None = None, *, listed: bool = False
    ) -> tuple[dict[Run, CatalogEntry], Answers[CatalogEntry]]:
        """The locations that hold this checkpoint, and not another one under its number.

        A number that two histories share means the primary's, or with `listed` the winner's.
        """
        number = as_number(asked)
        answers = look_up(self._fan_out, number)
        if self.primary.catalog in answers.errors:
            raise answers.errors[self.primary.catalog]
        ids = {entry.checkpoint.id for entry in answers.values.values() if entry.checkpoint}
        if listed and len(ids) > 1:
            like = self.select(asked).choose().best
        like = like or Found.of(number, answers, id_of(asked)).best.require(asked)
        entries = {run: entry for run in self.runs if (entry := answers.values.get(run.catalog))}
        return {run: e for run, e in entries.items() if e.exists and _same(e, like)}, answers

    def _merge_all(self) -> None:
        """Merge the late metrics of every checkpoint that the primary shares with a mirror."""
        answers = self._fan_out.ask(Catalog.survey, lambda entries: True)
        answers.warn()
        held = {c: {e.number for e in entries} for c, entries in answers.values.items()}
        mirrors = [run for run in self.runs[1:] if run.catalog in held]
        # The second turn hands on what the first took from a later mirror.
        for run in mirrors + mirrors[:-1]:
            shared = held[run.catalog] & held.get(self.primary.catalog, set())
            try:
                merging.merge(self.primary, run, sorted(shared))
            except StorageError as error:
                logger.warning("Could not merge the metrics of %s: %s", run.backend.url, error)

    def _is_mirrored(self, number: int) -> bool:
        """False if the primary's checkpoint is damaged or losing, so that no pass copies it."""
        catalog = self.primary.catalog
        entry = catalog.look(number)
        if entry.status != "ok" or number in catalog.damage.numbers:
            return False
        return not self.lineage.branches(catalog).is_losing(entry)

    def _pin_in_mirrors(self, asked: int | Checkpoint) -> None:
        holders, answers = self._holders(asked, listed=True)
        number = as_number(asked)
        for run in holders:
            if run is not self.primary:
                run.pin(number)
        answers.require_all(f"Checkpoint {number} may be unpinned in a mirror; pin it again")


def _verify(catalog: Catalog, entry: CatalogEntry, progress: Progress) -> None:
    try:
        with reading(entry.open(), catalog.config, progress) as reader:
            reader.verify()
    except CorruptCheckpointError as error:
        catalog.note_damage(entry.number, error)
        raise


def _same(one: CatalogEntry, other: CatalogEntry) -> bool:
    return not (one.checkpoint and other.checkpoint) or one.checkpoint.id == other.checkpoint.id


def _open_mirrors(mirrors: object, primary: Run) -> Iterator[Run]:
    if not isinstance(mirrors, Sequence) or isinstance(mirrors, str | bytes):
        raise ConfigError("mirrors must be a list of URLs, or of (URL, storage_options) pairs")
    deadline = min(primary.config.retry_deadline, _MIRROR_DEADLINE)
    config = replace(primary.config, retry_deadline=deadline)
    seen = [(primary.backend.url, None)]
    for item in mirrors:
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        path, options = item if is_pair else (item, None)
        backend = open_backend(path, storage_options=options, config=config)
        # With other options, one URL may name a bucket on another server.
        key = (backend.url, None if backend.local_path else options or None)
        if key in seen:
            raise ConfigError(f"{backend.url} is given twice among the path and its mirrors")
        seen.append(key)
        yield Run(backend, primary.prefix, config)
