"""Keeps one mirror up to date with the primary, on a thread that no save waits for."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ckptmgr.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from ckptmgr.retention import awaits_score, reads_metrics, waits_for_metrics
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.names import Names
from ckptmgr.storage.catalog.ranking import Branches, Ranking
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.replication.copy import ConflictError, Copier, complete, is_there
from ckptmgr.storage.replication.lineage import look_at_head
from ckptmgr.storage.replication.merging import are_copies, merge
from ckptmgr.storage.replication.primary import Primary
from ckptmgr.storage.run.run import Run
from ckptmgr.storage.run.space import make_room
from ckptmgr_aio.cancel import Cancelled, CancelScope
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError

logger = logging.getLogger(__name__)

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
# A pass for `wait` looks at this many of the newest again, for pins that another process made.
_RECENT = 32


class Mirror(ForkSafe):
    """Works in passes, on its own thread, which ends when there is nothing to do.

    A pass copies what the mirror lacks, newest first, merges late metrics both ways, and then
    prunes the mirror. It never overwrites a checkpoint there, and prunes only once the newest has
    arrived. It copies and prunes nothing of a losing branch.
    """

    def __init__(
        self, primary: Primary, run: Run, copier: Callable[[Run, Transfer], Copier] | None = None
    ) -> None:
        self.run = run
        self._primary = primary
        primary.run.catalog.damage.mirrors.append(run.catalog.damage)
        primary.mirrors.append(run.catalog)
        self._transfer = Transfer(run.config)
        self._copier = (copier or partial(Copier, trusts_target=True))(run, self._transfer)
        #: Numbers that the mirror was seen to hold with the right id, and whether pinned.
        self._copied: dict[int, bool] = {}
        self._refused: set[int] = set()
        #: Numbers whose pin has changed. Only a pass takes them, so it cannot overwrite the news.
        self._outdated: set[int] = set()
        #: By number, the id of each copy whose pin may have crossed an `unpin`.
        self._unsure_pins: dict[int, str] = {}
        super().__init__()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._asked = self._done = self._behind = 0
        self._running = self._stopping = self._thorough = self._has_copied = False
        #: From a `wait` until the newest has arrived, `mirror_interval` does not hold it back.
        self._owes_newest = False
        self._progress = time.monotonic()
        self._newest: int | None = None
        self._failure: Exception | None = None
        self._ahead: str | None = None
        #: The tickets of the `wait` calls under way, and what the first pass after each found.
        self._awaited: set[int] = set()
        self._problems: dict[int, str | None] = {}

    def committed(self) -> None:
        self._behind += 1
        if self._behind == 3:
            logger.warning(
                "The mirror %s is falling behind. It skips ahead to the newest checkpoint, "
                "and catches up later",
                self.run.backend.url,
            )
        self.wake()

    def compare_again(self, number: int) -> None:
        """Have the next pass compare `number` afresh."""
        self._outdated.add(number)

    def wake(self, *, thorough: bool = False) -> int:
        """Ask for a pass, and return its ticket. A `wait` follows one that is `thorough`."""
        with ReleaseOnError(self._changed), self._changed:
            self._asked += 1
            self._stopping = False
            self._thorough |= thorough
            self._owes_newest |= thorough
            if thorough:
                self._awaited.add(self._asked)
            self._changed.notify_all()
            if not self._running:
                # Python 3.12 starts no thread at exit. Then `wait` makes the pass itself.
                with suppress(RuntimeError):
                    threading.Thread(target=self._work, name="ckptmgr-mirror", daemon=True).start()
                    self._running = True
            return self._asked

    def wait(self, ticket: int) -> str | None:
        """Wait for the pass of `ticket` while it makes progress. Returns its problem, if any."""
        if not self._running and self._done < ticket:
            self._attempt()
        # Longer than any one request can take, with its retries.
        patience = 2 * (self.run.config.retry_deadline + self.run.config.request_timeout)
        with ReleaseOnError(self._changed), self._changed:
            began = time.monotonic()
            while self._done < ticket and self._running:
                left = max(began, self._progress) + patience - time.monotonic()
                if left <= 0:
                    break
                self._changed.wait(left)
            self._awaited.discard(ticket)
            return self._problems.pop(ticket, self._problem("it gives no answer"))

    def wait_until_idle(self) -> bool:
        """Wait for the passes that were asked for, and their retries. True if it has the newest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            return self._has_newest()

    def close(self, timeout: float) -> None:
        with ReleaseOnError(self._changed), self._changed:
            self._stopping = True
            self._changed.notify_all()
            is_idle = self._changed.wait_for(lambda: not self._running, timeout)
        if is_idle:
            self._transfer.close()
            self.run.close()

    def _work(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            went_well = self._attempt()
            with self._changed:
                if not went_well:
                    self._changed.wait_for(lambda: self._stopping or self._has_news(), pause)
                pause = _FIRST_PAUSE if went_well else min(2 * pause, _LONGEST_PAUSE)
                if self._stopping or (went_well and not self._has_news()):
                    self._running = False
                    self._changed.notify_all()
                    return

    def _has_newest(self) -> bool:
        return (newest := self._newest) is not None and (newest < 0 or newest in self._copied)

    def _problem(self, why: object) -> str | None:
        if self._has_newest():
            return self._ahead
        what = "the newest checkpoint" if self._newest is None else f"checkpoint {self._newest}"
        return f"The mirror {self.run.backend.url} lacks {what}: {why}"

    def _has_news(self) -> bool:
        return self._done < self._asked

    def _attempt(self) -> bool:
        """One pass. False if the mirror failed in a way that may be temporary."""
        with self._changed:
            ticket, thorough, self._thorough = self._asked, self._thorough, False
        went_well = True
        try:
            if not self._pass(ticket, thorough):
                return True
        except Cancelled:
            return True
        except Exception as error:
            logger.warning("The mirror %s will catch up later: %s", self.run.backend.url, error)
            self._failure, went_well = error, False
            self._report_failure(self._newest, error)
        with self._changed:
            self._done = ticket
            # Now, since the next pass may begin before a `wait` has woken.
            served = {each for each in self._awaited if each <= ticket}
            self._problems |= dict.fromkeys(served, self._problem(self._failure))
            self._awaited -= served
            self._changed.notify_all()
        return went_well

    def _pass(self, ticket: int, thorough: bool) -> bool:
        """False if it gave way to a later pass."""
        source, target = self._primary.run.catalog, self.run.catalog
        if ticket > self._done:
            self._newest = self._ahead = None
        while self._outdated:
            self._copied.pop(number := self._outdated.pop(), None)
            self._refused.discard(number)
        self._primary.lineage.meet_mirrors()
        ours = source.names()
        numbers, newest = self._choose(ours, thorough)
        if newest < 0 and self._primary.lineage.saved is None:
            return True
        theirs = look_at_head(target)
        if len(numbers) < len(ours.finals):
            # They may have lost to a checkpoint that the mirror holds no longer.
            numbers, newest = self._choose(ours, thorough=False)
        self._settle_pins()
        ranking = self._primary.lineage.compare(source, target)
        if newest < 0 or (ranking and any(loser.catalog is source for loser in ranking.losers)):
            self._newest, self._ahead = -1, self._find_outranked(ranking)
            return True
        self._copied = {
            n: pin
            for n, pin in self._copied.copy().items()
            if n in theirs.finals and not self._was_replaced(n)
        }
        self._ahead = self._find_ahead(ours, theirs)
        self._refused.discard(newest)
        numbers = self._thinned(numbers, newest, ours, theirs)
        if newest in numbers and self._is_due(newest):
            self._replicate(newest)
        with self._changed:
            self._owes_newest &= self._asked != ticket or newest not in self._copied
        self._behind = 0 if self._asked == ticket else self._behind
        older = [number for number in numbers if number < newest and self._is_due(number)]
        self._compare([number for number in older if number in theirs.finals], ours, theirs)
        for number in filter(self._is_due, older):
            if self._asked != ticket:
                break
            self._replicate(number)
        self._merge([n for n in numbers if n in theirs.finals], ours, theirs, thorough)
        self._prune()
        return self._asked == ticket

    def _choose(self, ours: Names, thorough: bool) -> tuple[list[int], int]:
        """The numbers that the mirror should hold, and the newest of them or -1."""
        numbers = self._primary.to_copy(ours)
        if thorough:
            self._primary.run.catalog.look_all(numbers[:_RECENT], ours)
        self._newest = newest = next((n for n in numbers if self._is_checkpoint(n, ours)), -1)
        return numbers, newest

    def _thinned(self, numbers: list[int], newest: int, ours: Names, theirs: Names) -> list[int]:
        """Those of `numbers` that `mirror_interval` lets the mirror hold."""
        interval, source = self.run.config.mirror_interval, self._primary.run.catalog
        if not interval:
            return numbers
        last = next(
            filter(None, map(self.run.catalog.record_of, sorted(theirs.finals)[::-1])), None
        )

        def goes(number: int) -> bool:
            entry = source.known.get(number) or source.look(number, ours)
            if entry.pinned or number != newest:
                return entry.pinned
            if self._owes_newest or self._awaited or last is None or entry.checkpoint is None:
                return True
            # A clock that was set back must not stop the copies.
            return not 0 <= (entry.checkpoint.created - last.created).total_seconds() < interval

        return [number for number in numbers if number in theirs.finals or goes(number)]

    def _merge(self, numbers: list[int], ours: Names, theirs: Names, thorough: bool) -> None:
        source, rule = self._primary.run, self._primary.rule
        # Where the rule waits for metrics, the primary's own prune has just looked for new ones.
        if thorough or not waits_for_metrics(rule):
            source.catalog.refresh(numbers, ours, partial(awaits_score, rule))
        if thorough or reads_metrics(rule):
            self.run.catalog.refresh(numbers, theirs, partial(awaits_score, rule))
        if thorough:
            self.run.catalog.look_all(numbers[:_RECENT], theirs)
        self._primary.merged(merge(source, self.run, numbers))

    def _find_outranked(self, ranking: Ranking | None) -> str | None:
        """The manager may have gone on from an old disk while the mirror did not answer."""
        saved = self._primary.lineage.saved
        if saved is None or ranking is None or not ranking.history.rejects(saved):
            return None
        problem = (
            f"Checkpoint {saved.number}, which was just saved, is on a losing branch and is not "
            f"mirrored: a resume would take {ranking.winner.path}. Call resume to go on from "
            "that one. To go on from this one instead, resume it by the record that its save "
            "returned, or by its number, and save again"
        )
        logger.warning("%s", problem)
        return problem

    def _find_ahead(self, ours: Names, theirs: Names) -> str | None:
        """A save made while the mirror was down may have a lower number than an older one there."""
        last = self._primary.last_commit
        if last < 0 or max(theirs.finals, default=-1) <= max([last, *ours.finals]):
            return None
        # Another writer may have saved here, and copied, between the two listings.
        top = max([last, *self._primary.run.catalog.names().finals])
        for number in sorted((n for n in theirs.finals if n > top), reverse=True):
            if (entry := self.run.catalog.look(number, theirs)).status == "ok":
                problem = (
                    f"A resume on another node would take {entry.path} and not checkpoint {last}, "
                    "which was just saved. Save again, which numbers after it"
                )
                logger.warning("%s", problem)
                return problem
        return None

    def _is_checkpoint(self, number: int, names: Names) -> bool:
        catalog = self._primary.run.catalog
        entry = catalog.known.get(number)
        return (entry is not None and entry.exists) or catalog.look(number, names).exists

    def _was_replaced(self, number: int) -> bool:
        """Whether the two were last seen to hold different checkpoints under this number."""
        entries = (run.catalog.known.get(number) for run in (self._primary.run, self.run))
        return len({entry.checkpoint.id for entry in entries if entry and entry.checkpoint}) > 1

    def _is_due(self, number: int) -> bool:
        if number in self._refused:
            return False
        entry = self._primary.run.catalog.known.get(number)
        return number not in self._copied or bool(
            entry and entry.pinned and not self._copied[number]
        )

    def _compare(self, numbers: list[int], ours: Names, theirs: Names) -> None:
        """After a restart most are there already, so they are looked at several at once."""
        sources = self._primary.run.catalog.look_all(numbers, ours)
        for entry, there in zip(sources, self.run.catalog.look_all(numbers, theirs), strict=True):
            self._primary.lineage.note_own(entry)
            with suppress(ConflictError):
                if is_there(entry, there) and entry.pinned <= there.pinned and not there.claimed:
                    self._copied[entry.number] = there.pinned

    def _replicate(self, number: int) -> None:
        self._check_open()
        try:
            with self._primary.holding(number):
                entry = self._primary.run.catalog.look(number)
                if entry.exists:
                    self._copy(entry)
        except CheckpointNotFoundError as error:
            self._failure = error
        except (ConflictError, CorruptCheckpointError, UnsupportedFormatError) as error:
            logger.error("Checkpoint %d is not mirrored: %s", number, error)
            if isinstance(error, CorruptCheckpointError):
                # Otherwise the next save would link the damaged file.
                self._primary.run.catalog.damage.unreported.add(number)
                self._primary.run.catalog.note_damage(number, error)
            self._refused.add(number)
            self._failure = error
            self._report_failure(number, error)

    def _report_failure(self, number: int | None, error: Exception) -> None:
        source = self._primary.run.catalog
        lacking = None if number is None or number in self._copied else source.record_of(number)
        source.emit("failed", lacking, f"mirror failed for {self.run.backend.url}: {error}")

    def _copy(self, entry: CatalogEntry) -> None:
        number = entry.number
        there = self.run.catalog.look(number)
        self._primary.lineage.note_own(entry)
        if entry.pinned and entry.checkpoint:
            self._unsure_pins[number] = entry.checkpoint.id
        if is_there(entry, there):
            # The pin comes first: a damaged copy may hold the only good bytes of another file.
            complete(entry, there, self.run)
            self._check_sizes(there)
        else:
            copy = partial(self._copier.copy, entry, number, Progress(), self._make_room)
            copied = CancelScope(self._check_open).run(copy)
            self._has_copied = True
            # A delete that came meanwhile found nothing here to act on.
            source = self._primary.run.catalog
            if number in self._primary.deleted and not are_copies(entry, source.look(number)):
                self.run.unpin(number)
                self.run.delete(number)
                return
            self.run.catalog.emit("mirrored", copied, f"Mirrored {entry.path} to {copied.path}")
        self._copied[number] = entry.pinned
        self._settle_pins()

    def _settle_pins(self) -> None:
        """Take back a pin that was written here after `unpin` had looked.

        Each side acts first and then looks at the other, so one of the two sees the pin.
        """
        source = self._primary.run.catalog
        for number, checkpoint_id in self._unsure_pins.copy().items():
            is_pinned = True
            while (entry := source.look(number)).exists and entry.pinned != is_pinned:
                there = self.run.catalog.look(number).checkpoint
                if there is None or there.id != checkpoint_id:
                    break
                (self.run.pin if entry.pinned else self.run.unpin)(number)
                is_pinned = entry.pinned
                if number in self._copied:
                    self._copied[number] = is_pinned
            del self._unsure_pins[number]

    def _check_sizes(self, there: CatalogEntry) -> None:
        try:
            self._copier.check_sizes(there)
        except CorruptCheckpointError as error:
            self.run.catalog.note_damage(there.number, error)
            raise ConflictError(
                f"{error}. Move {there.path} out of the run to have it copied again"
            ) from error

    def _prune(self) -> None:
        if not self._primary.prunes:
            return
        # A manager that has only read leaves the mirror as it is.
        if self._newest in self._copied and (self._has_copied or self._primary.has_committed):
            self.run.tidy(self._primary.rule, None, *self._to_keep())

    def _make_room(self) -> bool:
        if not (self._primary.has_committed and self._primary.prunes):
            return make_room(self.run)
        return make_room(self.run, self._primary.rule, *self._to_keep())

    def _to_keep(self) -> tuple[frozenset[int], Branches]:
        """Keep what the primary still holds: it may be pinned there, and would be copied again."""
        ours = self._primary.run.catalog.names()
        spare = (ours.finals - self._primary.losing(ours)) | self._refused
        return spare, self._primary.lineage.branches(self.run.catalog)

    def _check_open(self) -> None:
        """What cancels a copy. That the copy asks also shows `wait` that it still moves."""
        self._progress = time.monotonic()
        if self._stopping:
            raise Cancelled
