"""A run in all its places: the path that saves commit on, and its mirrors."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.retention import Mode, Rule, as_number, as_rule, best_of, check_ranking
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.finding import Found, Listings, latest_of, newest_first
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.io.contents import reading
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.replication.fan_out import Answers, FanOut
from ckptmgr.storage.run.run import Checkpoints, Paths, Run, readable

if TYPE_CHECKING:
    from ckptmgr.storage.replication.mirror import Mirror, Primary

logger = logging.getLogger(__name__)

Path = str | os.PathLike[str]
Options = Mapping[str, Any] | None

# A mirror's copies are tried again anyway, so its requests give up soon and hold nobody for long.
_MIRROR_DEADLINE = 15.0
# What the first save into an empty path spends at most to learn where the mirrors' numbers stand.
_FIRST_GLANCE = 3.0
_CLOSE_TIMEOUT = 2.0


class ReplicatedRun:
    """All that a manager asks of storage. Opening it touches nothing."""

    def __init__(
        self,
        path: Path,
        *,
        prefix: str = "checkpoint",
        keep: Rule | int | None = None,
        storage_options: Options = None,
        backend: str | None = None,
        mirrors: Sequence[Path | tuple[Path, Options]] = (),
        config: CheckpointConfig,
    ) -> None:
        self.rule = as_rule(keep)
        opened = open_backend(path, storage_options=storage_options, backend=backend, config=config)
        self.primary = Run(opened, prefix, config)
        self._fan_out = FanOut([self.primary, *_open_mirrors(mirrors, self.primary)])
        self._pid = os.getpid()
        self._has_listed = False
        self._primary: Primary | None = None
        self._mirrors: tuple[Mirror, ...] = ()
        if self.runs[1:]:
            from ckptmgr.storage.replication import mirror

            self._primary = mirror.Primary(self.primary, self.rule)
            self._mirrors = tuple(mirror.Mirror(self._primary, run) for run in self.runs[1:])

    @property
    def runs(self) -> tuple[Run, ...]:
        """The first place, and then the mirrors."""
        return self._fan_out.runs

    def claim(self, checkpoint_id: str) -> Claim:
        """Begin a save, numbered after all that is known of the mirrors too."""
        if self._mirrors and not self._has_listed:
            self._has_listed = True
            # On a new node that did not resume, 0 would sort before all that the mirrors hold.
            is_empty = not self.primary.catalog.names().finals
            self._fan_out.glance(lambda run: run.catalog.names(), _FIRST_GLANCE if is_empty else 0)
        tops = [names.top for run in self.runs[1:] if (names := run.catalog.last)]
        return self.primary.claim(checkpoint_id, at_least=max(tops, default=-1) + 1)

    def committed(self, checkpoint: Checkpoint) -> None:
        """Prune by the rule, and wake the mirrors. A failure warns, since the save is safe."""
        try:
            if self._primary is None:
                self.primary.tidy(self.rule, checkpoint.number)
            else:
                self._primary.committed(checkpoint.number)
        except Exception as error:
            logger.warning("%s is committed, but pruning failed: %s", checkpoint.path, error)
        for mirror in self._mirrors:
            mirror.committed()

    def candidates(self, number: int | Checkpoint | None = None) -> Iterator[Found]:
        """Newest first among all places, or that one. It ends only if every place answered."""
        if number is not None:
            yield self._named(number)
            return
        failed = Answers[Any]({}, {})
        yield from newest_first(lambda: self._list_all(failed), self._look_listed)
        # The caller has found none to its liking, and a silent place may hold one.
        failed.require_all("It is unknown whether the run has an intact checkpoint")

    def find(self, number: int) -> Found:
        """What stands under `number`, with no listing of the run."""
        return _found(number, self._look(number))

    def mark_damaged(self, number: int) -> None:
        for run in self.runs:
            run.catalog.damaged.add(number)

    def previous(self) -> Replica | None:
        return self.primary.previous()

    def list(self) -> Checkpoints:
        """Oldest first. Each is the record of the first place that holds it."""
        answers = self._fan_out.ask(Run.survey, lambda slots: any(s.exists for s in slots))
        by_number: dict[int, list[CatalogEntry]] = {}
        for slots in answers.values.values():
            for slot in slots:
                by_number.setdefault(slot.number, []).append(slot)
        best = [Found(number, by_number[number]).best for number in sorted(by_number)]
        if not any(slot.exists for slot in best):
            answers.require_all("It is unknown whether the run has a checkpoint")
        answers.warn()
        return readable(best)

    def latest(self) -> Checkpoint | None:
        return latest_of(self.candidates())

    def best(self, metric: str, mode: Mode = "min") -> Checkpoint | None:
        check_ranking(metric, mode)
        damaged = set.intersection(*(run.catalog.damaged for run in self.runs))
        return best_of([c for c in self.list() if c.number not in damaged], metric, mode)

    def verify(self, number: int | Checkpoint | None, progress: Progress) -> Checkpoint:
        """Read every copy through, each by itself. Without a number: the newest, damaged or not."""
        for found in self.candidates(number):
            try:
                for slot in found.slots:
                    if slot.exists:
                        self._verify(slot, progress)
            except CheckpointNotFoundError:
                if number is not None:
                    raise
            else:
                return found.open()[0]
        raise CheckpointNotFoundError(f"There is no checkpoint in {self.primary.backend.url}")

    def prune(
        self, keep: Rule | int | None = None, dry_run: bool = False, verify: bool = False
    ) -> Checkpoints:
        """Apply `keep`, or else the manager's rule, in each place. Returns what went."""
        rule = self.rule if keep is None else as_rule(keep)
        if self._primary is None:
            return self.primary.prune(rule, dry_run, verify)
        with self._primary.pruning() as held:
            removed = {c.number: c for c in self.primary.prune(rule, dry_run, verify, spare=held)}
        spare = self.primary.catalog.names().finals - removed.keys()
        for run in self.runs[1:]:
            try:
                for checkpoint in run.prune(rule, dry_run, verify, spare=spare):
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
        """Remove it from every place, or a resume would find it again."""
        if self._primary is None:
            self.primary.delete(number)
            return
        asked, number = number, as_number(number)
        holders, answers = self._holders(asked)
        for slot in holders.values():
            if slot.pinned:
                raise ConfigError(f"{slot.path} is pinned. Unpin it first")
        if self.primary in holders:
            self.primary.delete(number)
            self._primary.deleted.add(number)
            # A copy in flight may have landed since the look.
            holders = self._holders(number, holders[self.primary])[0]
        for run in holders:
            run.delete(number)
        answers.require_all(f"Checkpoint {number} may be left in a mirror; delete it again")

    def pin(self, number: int | Checkpoint) -> None:
        """Pin it in the first place; the mirrors follow. Failing that, wherever it is."""
        try:
            self.primary.pin(number)
        except CheckpointNotFoundError:
            if self._primary is None:
                raise
            self._pin_in_mirrors(number)
            return
        for mirror in self._mirrors:
            mirror.compare_again(as_number(number))
        if self._primary is None:
            return
        # Every rank may pin, but only the one that commits may start the mirrors' copies.
        if self._primary.has_committed:
            for mirror in self._mirrors:
                mirror.wake()
            return
        try:
            self._pin_in_mirrors(number)
        except (StorageError, CheckpointNotFoundError) as error:
            logger.warning("A mirror gets the pin when it catches up: %s", error)

    def unpin(self, number: int | Checkpoint) -> None:
        holders, answers = self._holders(number)
        number = as_number(number)
        for run in holders:
            run.unpin(number)
        for mirror in self._mirrors:
            mirror.compare_again(number)
        answers.require_all(f"Checkpoint {number} may stay pinned in a mirror; unpin it again")

    def wait(self) -> None:
        """Finish the copies, which is rank 0's job. Raises if a mirror lacks the newest."""
        # A forked child that saved nothing has no part in its parent's copies.
        if self._primary is None or not (os.getpid() == self._pid or self._primary.has_committed):
            return
        late_prunes = None
        # What one mirror's copy kept from a prune, the others have spared too, and can now let go.
        while late_prunes != self._primary.late_prunes:
            late_prunes = self._primary.late_prunes
            tickets = [mirror.wake(thorough=True) for mirror in self._mirrors]
            problems = [m.wait(ticket) for m, ticket in zip(self._mirrors, tickets, strict=True)]
            if any(problems):
                raise StorageError("; ".join(filter(None, problems)))

    def close(self) -> None:
        """Stop copying, and release threads and connections. It does not `wait`."""
        for mirror in self._mirrors:
            mirror.close(_CLOSE_TIMEOUT)
        self._fan_out.close()
        self.primary.close()

    def _named(self, asked: int | Checkpoint) -> Found:
        number = as_number(asked)

        def look(run: Run) -> CatalogEntry:
            if run is not self.primary:
                run.catalog.names()  # A save may follow, which must number after the mirror's.
            return run.catalog.look(number)

        found = _found(number, self._fan_out.ask(look, _is_ok))
        if not found.exists:
            # This raises the better error if the path is a checkpoint's own folder.
            self._fan_out.ask(lambda run: run.catalog.names(), lambda _: True, [self.primary])
            raise found.best.error()
        found.best.check_is(asked)
        return found

    def _list_all(self, failed: Answers[Any]) -> Listings:
        """A place that has failed is not asked again within one search."""
        self._has_listed = True
        among = [run for run in self.runs if run not in failed.errors]
        answers = self._fan_out.ask(lambda run: run.catalog.names(), lambda n: n.finals, among)
        answers.warn()
        failed.errors.update(answers.errors)
        return [answers.values.get(run) for run in self.runs]

    def _look_listed(self, number: int, listings: Listings) -> Sequence[CatalogEntry]:
        listed = {
            run: names
            for run, names in zip(self.runs, listings, strict=True)
            if names and number in names.finals
        }
        answers = self._fan_out.ask(
            lambda run: run.catalog.look(number, listed[run]), _is_ok, tuple(listed)
        )
        return _found(number, answers).slots

    def _look(self, number: int) -> Answers[CatalogEntry]:
        return self._fan_out.ask(lambda run: run.catalog.look(number), _is_ok)

    def _holders(
        self, asked: int | Checkpoint, like: CatalogEntry | None = None
    ) -> tuple[dict[Run, CatalogEntry], Answers[CatalogEntry]]:
        """The places that hold that number, less those where it is another checkpoint."""
        number = as_number(asked)
        answers = self._look(number)
        if self.primary in answers.errors:
            raise answers.errors[self.primary]
        if like is None:
            like = _found(number, answers).best
            if not like.exists:
                raise like.error()
            like.check_is(asked)
        holders = {run: s for run, s in answers.values.items() if s.exists and _same(s, like)}
        return holders, answers

    def _pin_in_mirrors(self, asked: int | Checkpoint) -> None:
        holders, answers = self._holders(asked)
        number = as_number(asked)
        for run in holders:
            if run is not self.primary:
                run.pin(number)
        answers.require_all(f"Checkpoint {number} may be unpinned in a mirror; pin it again")

    def _verify(self, slot: CatalogEntry, progress: Progress) -> None:
        try:
            if slot.replica is None or slot.status != "ok":
                raise slot.error()
            with reading(slot.replica, self.primary.config, progress) as reader:
                reader.verify()
        except CorruptCheckpointError:
            for run in self.runs:
                if run.backend.url_of(run.catalog.layout.final(slot.number)) == slot.path:
                    run.catalog.damaged.add(slot.number)
            raise


def _is_ok(slot: CatalogEntry) -> bool:
    return slot.status == "ok"


def _same(one: CatalogEntry, other: CatalogEntry) -> bool:
    return not (one.checkpoint and other.checkpoint) or one.checkpoint.id == other.checkpoint.id


def _found(number: int, answers: Answers[CatalogEntry]) -> Found:
    """A place that failed may hold the only good copy, and only damage makes a resume step back."""
    if not any(map(_is_ok, answers.values.values())):
        answers.require_all(f"Checkpoint {number} cannot be read")
    answers.warn()
    return Found(number, tuple(answers.values.values()))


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
