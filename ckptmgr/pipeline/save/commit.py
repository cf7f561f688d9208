"""The commit of a checkpoint by all ranks: begin, write, publish. It knows files, not tensors."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from msgspec import Struct, structs

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.polling import polling
from ckptmgr.distributed.world import machine
from ckptmgr.errors import CheckpointError, CoordinationError, StorageError
from ckptmgr.format.checkpoint import Checkpoint, checkpoint_of
from ckptmgr.format.files import FileRecord
from ckptmgr.format.manifest import Manifest, decode_manifest, encode_manifest
from ckptmgr.pipeline.context import Context
from ckptmgr.storage.backends.os_errors import is_full
from ckptmgr.storage.catalog.names import number_in_name
from ckptmgr.storage.catalog.replica import open_replica
from ckptmgr.storage.commit.claim import Claim, claim_visible
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.io.sources import Source
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr.storage.run.space import describe_leftovers, full_error, with_room
from ckptmgr_aio.cancel import CancelScope
from ckptmgr_aio.forks import ForkSafe

logger = logging.getLogger(__name__)

# How long a network file system may take to show rank 0's claim to another machine.
_VISIBLE_SECONDS = 5.0


@dataclass
class Commit:
    """One rank's view of a commit. With the defaults it has claimed nothing, as in a mock save."""

    collective: Collective
    progress: Progress
    checkpoint_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    number: int = -1
    #: Where the files go, and the checkpoint whose unchanged files may be linked.
    folder: str = ""
    reuse: Reuse = field(default_factory=Reuse)
    #: What this rank has written. The publish checks the size of each in the store.
    files: list[FileRecord] = field(default_factory=list)
    #: Only rank 0 has it.
    claim: Claim | None = None
    is_published: bool = False
    #: The disk was full on this rank, and whether the save may then start again.
    full: StorageError | None = None
    may_retry: bool = False
    #: When this rank could start to write.
    begun: float = field(default_factory=time.monotonic)

    @property
    def sizes(self) -> dict[str, int]:
        return {record.name: record.size for record in self.files}


class _Claimed(Struct):
    """What rank 0 has claimed. `previous` is the folder and id of the checkpoint to reuse.

    `manager` tells rank 0's manager from any other, and `url` is the run as that one names it.
    """

    number: int
    id: str
    folder: str
    previous: tuple[str, str] | None
    manager: str
    url: str


class _Written(Struct, array_like=True):
    """How long a rank took to write its files, and where it runs."""

    seconds: float
    host: str


class Full(Struct):
    """Rank 0's answer when a rank found the disk full. `why` is for the ranks that did not."""

    has_room: bool
    why: str
    leftovers: str


#: The manifest's bytes, and the checkpoint's path.
Published = tuple[bytes, str]


class _TryAgain(Exception):
    """The disk was full, and rank 0 has made room. Every rank starts the commit again."""


class Committer(ForkSafe):
    """Commits one checkpoint at a time in the primary, on the caller's thread.

    Every rank calls `begin`, then `write` as often as it needs, then `publish`. Nothing is
    published before every rank has reported its files durable, and nothing is cleaned up while a
    rank may still write. Rank 0's part in the store is the `Claim`, which a copy uses by itself.
    """

    def __init__(self, context: Context, replicated: ReplicatedRun, *, prunes: bool = True) -> None:
        self._context, self._replicated, self._prunes = context, replicated, prunes
        self._backend = replicated.primary.backend
        self._name = uuid.uuid4().hex
        #: Rank 0's manager that was last seen to share this one's folder.
        self._partner: str | None = None
        self._damage = replicated.primary.catalog.damage
        super().__init__()

    def _reset(self) -> None:
        #: This rank's files of the last commit, and when this process wrote or checked each.
        self._last: Previous | None = None

    def commit(
        self,
        collective: Collective,
        progress: Progress,
        cleanup: ExitStack,
        write: Callable[[Commit], object],
        manifest_of: Callable[[Commit, list[Any]], Manifest],
        kind: Any,
    ) -> Checkpoint:
        """Collective: `begin`, `write`, which returns this rank's report, and `publish`.

        If any rank finds the disk full and rank 0 can make room, all start again, once.
        """

        def attempt(may_retry: bool) -> Checkpoint:
            commit, report = self.begin(collective, progress, cleanup), None
            commit.may_retry = may_retry
            with noting_full(commit):
                report = write(commit)
            self._report_damage(commit)
            return self.publish(commit, partial(manifest_of, commit), report, kind)

        with suppress(_TryAgain):
            return attempt(may_retry=True)
        return attempt(may_retry=False)

    def begin(self, collective: Collective, progress: Progress, cleanup: ExitStack) -> Commit:
        """Collective: claim the next number. `cleanup` must unwind after `collective` has ended."""
        commit = Commit(collective, progress)
        collective.follow(progress)
        cleanup.callback(self._clean_up, commit)
        with progress.phase("claim"):
            claimed = collective.decide(lambda: self._claim(commit), _Claimed)
            if collective.rank != 0 and claimed.manager != self._partner:
                self._check_folder(claimed, collective.rank)
            commit.number, commit.checkpoint_id = claimed.number, claimed.id
            commit.folder, commit.begun = claimed.folder, time.monotonic()
            commit.reuse = Reuse(self._previous(claimed, collective.rank))
        return commit

    def write(self, commit: Commit, sources: Sequence[Source], *, reuse: bool = True) -> None:
        """Store files durably, and add their records to `commit.files`."""
        if sources:
            # Another rank's failure stops the writes, but never the publish that follows them.
            scope, write = CancelScope(commit.collective.check), self._context.transfer.write
            to = self._backend, commit.folder, commit.checkpoint_id
            reusing = commit.reuse if reuse else None
            ranks = commit.collective.size
            commit.files += scope.run(write, *to, sources, commit.progress, reusing, ranks)

    def publish(
        self,
        commit: Commit,
        manifest_of: Callable[[list[Any]], Manifest],
        report: object = None,
        kind: Any = None,
    ) -> Checkpoint:
        """Collective: check the files of all ranks, and publish. Then rank 0 alone prunes.

        Rank 0 calls `manifest_of` with each rank's `report`, whose type is `kind`. That call may
        still `write`. The commit sets the manifest's `id`, `nbytes` and `history`.
        """

        def publish() -> Published:
            if commit.claim is None:
                raise CoordinationError("Only rank 0, which holds the claim, can publish")
            manifest = manifest_of([report for _, (report,), _ in reports])
            sizes = {
                name: size for own, _, _ in reports for name, size in own.items()
            } | commit.sizes
            filled = structs.replace(
                manifest,
                id=commit.checkpoint_id,
                history=self._replicated.history_for(commit.number),
                nbytes=sum(sizes.values()),
            )
            path = self._publish(commit, commit.claim, data := encode_manifest(filled), sizes)
            if commit.reuse.previous is None:
                self._damage.forbids_reuse = False
            return data, path

        def on_rank_0() -> Published | Full:
            full = {rank: why for rank, (_, _, why) in enumerate(reports) if why}
            if not full:
                with noting_full(commit):
                    return publish()
            return self._make_room(commit, *min(full.items(), default=(0, str(commit.full))))

        with commit.progress.phase("commit"):
            # A rank that found the disk full has no report.
            mine = commit.sizes, [] if commit.full else [report], str(commit.full or "")
            written = _Written(time.monotonic() - commit.begun, machine())
            gathered = commit.collective.gather(
                (mine, written), tuple[tuple[dict[str, int], list[kind], str], _Written]
            )
            reports = [report for report, _ in gathered]
            answer = commit.collective.decide(on_rank_0, Published | Full)
        answer = self._complete(commit, answer)
        if isinstance(answer, Full):
            if answer.has_room:
                raise _TryAgain
            if commit.full is not None:
                raise full_error(commit.full, answer.leftovers) from commit.full
            raise CoordinationError(f"{answer.why.rstrip('.')}.{answer.leftovers}")
        data, path = answer
        commit.is_published = True
        self._last = commit.reuse.committed(
            path.rpartition("/")[2], commit.checkpoint_id, commit.files
        )
        if (cache := self._context.cache) is not None:
            cache.settle(commit.checkpoint_id)
        saved = checkpoint_of(decode_manifest(data, path), commit.number, path)
        # Before the prune and the copies, so that their events follow this one.
        with_stats = replace(saved, stats=commit.progress.stats())
        slowest = _slowest([written for _, written in gathered])
        self._context.events.emit("saved", with_stats, f"Saved {path}{slowest}")
        self._committed(commit, saved)
        return saved

    def _publish(self, commit: Commit, claim: Claim, data: bytes, sizes: dict[str, int]) -> str:
        """On rank 0. Returns the checkpoint's path."""
        return claim.publish(data, sizes).path

    def _complete(self, commit: Commit, answer: Published | Full) -> Published | Full:
        """On every rank, with rank 0's answer. Only a node-local commit has more to do."""
        return answer

    def _committed(self, commit: Commit, saved: Checkpoint) -> None:
        if commit.claim is not None:
            # The other ranks have their answer, and go on meanwhile.
            with commit.progress.phase("prune"):
                self._replicated.committed(saved, self._prunes)

    def _claim(self, commit: Commit) -> _Claimed:
        replicated = self._replicated
        take = partial(replicated.claim, commit.checkpoint_id)
        free = partial(replicated.make_room, self._prunes)
        commit.claim = claim = with_room(replicated.primary, take, free)
        reuses = self._context.config.incremental and not self._damage.forbids_reuse
        replica = self._replicated.previous() if reuses else None
        previous = None if replica is None else (replica.folder, replica.manifest.id)
        return _Claimed(
            claim.number, claim.id, claim.folder, previous, self._name, self._backend.url
        )

    def _report_damage(self, commit: Commit) -> None:
        found, previous = commit.progress.damage, commit.reuse.previous
        if found and previous is not None:
            number = number_in_name(previous.folder)
            record = None if number is None else self._replicated.primary.catalog.record_of(number)
            self._context.events.emit("damaged", record, found[0])
            found.clear()

    def _make_room(self, commit: Commit, rank: int, error: str) -> Full:
        """On rank 0. Every rank has reported, so none is writing, and the save's files can go."""
        if commit.claim is not None:
            commit.claim.abandon()
        if commit.may_retry and self._replicated.make_room():
            return Full(True, "", "")
        why = f"rank {rank} failed in save: StorageError: {error}"
        return Full(False, why, describe_leftovers(self._replicated.primary))

    def _check_folder(self, claimed: _Claimed, rank: int) -> None:
        """In another folder this rank's files would be lost, or replace those of a checkpoint."""
        prefix = self._replicated.primary.prefix
        for waited in polling():
            if claim_visible(self._backend, prefix, claimed.number, claimed.id):
                self._partner = claimed.manager
                return
            if waited > min(_VISIBLE_SECONDS, self._context.config.coordination_timeout):
                raise CoordinationError(
                    f"{self._backend.url} on rank {rank} is not the same folder as {claimed.url} "
                    "on rank 0. All ranks must save to one place: use a shared file system or a "
                    "bucket. To save to each node's own disk, pass node_local=True."
                )

    def _previous(self, claimed: _Claimed, rank: int) -> Previous | None:
        if claimed.previous is None:
            return None
        folder, checkpoint_id = claimed.previous
        if self._last is not None and self._last.id == checkpoint_id:
            intact = self._damage.intact(folder, self._last.files)
            return structs.replace(self._last, folder=folder, files=intact)
        try:
            replica = open_replica(self._backend, folder)
            reader = self._context.transfer.reader([replica], Progress())
            own = reader.section(rank).files if rank < replica.manifest.world_size else []
            files = [*reader.index().shared.files, *own]
            return Previous(folder, replica.manifest.id, self._damage.intact(folder, files))
        except CheckpointError as error:
            logger.warning("Reusing nothing of the previous checkpoint: %s", error)
            return None

    def _clean_up(self, commit: Commit) -> None:
        if commit.is_published:
            return
        if (claim := commit.claim) is not None:
            # Cleaning up under a rank that still writes would leave its files with no claim.
            claim.abandon() if commit.collective.all_left else claim.leave()
        if (cache := self._context.cache) is not None:
            cache.discard(commit.checkpoint_id)


def _slowest(ranks: Sequence[_Written]) -> str:
    """The end of rank 0's event. The others, and a process that saves alone, have none."""
    if len(ranks) < 2:
        return ""
    order = sorted(range(len(ranks)), key=lambda rank: ranks[rank].seconds)
    slowest, median = ranks[order[-1]], ranks[order[(len(order) - 1) // 2]]
    return (
        f". The slowest was rank {order[-1]} on {slowest.host}, which wrote for "
        f"{slowest.seconds:.2f} s; the median is {median.seconds:.2f} s"
    )


@contextmanager
def noting_full(commit: Commit) -> Iterator[None]:
    """End the block if the disk is full, and leave the error for the ranks to agree on."""
    try:
        yield
    except StorageError as error:
        if not is_full(error):
            raise
        commit.full = error
