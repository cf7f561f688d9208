"""The part of a save that touches the store: claim, write, report and publish, on all ranks."""

import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime, timezone

import msgspec

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.rendezvous import polling
from ckptmgr.errors import CheckpointError, CoordinationError
from ckptmgr.format.checkpoint import Checkpoint, Stats, checkpoint_of
from ckptmgr.format.files import FileRecord, describe
from ckptmgr.format.index import INDEX, RankEntry, Section, encode, section_name
from ckptmgr.format.manifest import Manifest, decode_manifest, encode_manifest, encode_metrics
from ckptmgr.pipeline.context import Context, Destination
from ckptmgr.pipeline.save.agreement import Agreement
from ckptmgr.pipeline.save.indexing import Contribution, build_index, features_of, split_sections
from ckptmgr.pipeline.save.labels import Labels
from ckptmgr.pipeline.save.layout import ShardLayout
from ckptmgr.state.records import Captured
from ckptmgr.storage.catalog.replica import open_replica
from ckptmgr.storage.commit.claim import Claim, claim_visible
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous
from ckptmgr.storage.io.sources import FileSource, MemorySource, Source
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr_aio.cancel import CancelScope

logger = logging.getLogger(__name__)

# How long a network file system may take to show rank 0's claim to another machine.
_VISIBLE_SECONDS = 5.0

WriteShards = Callable[[Destination], list[FileRecord]]


@dataclass(frozen=True)
class Save:
    """One save that is ready to be stored. `afterwards` unwinds once the session has ended."""

    collective: Collective
    progress: Progress
    labels: Labels
    captured: Captured
    agreement: Agreement
    layout: ShardLayout
    afterwards: ExitStack


class _Claimed(msgspec.Struct):
    """What rank 0 has claimed. `previous` is the folder and id of the checkpoint to reuse.

    `manager` tells rank 0's manager from any other, and `url` is the run as that one names it.
    """

    number: int
    id: str
    folder: str
    previous: tuple[str, str] | None
    manager: str
    url: str


class Committer:
    """It remembers this rank's files of the last save, to compare the next one with."""

    def __init__(self, context: Context, replicated: ReplicatedRun) -> None:
        self._context, self._replicated = context, replicated
        self._backend = replicated.primary.backend
        self._last: Previous | None = None
        self._name = uuid.uuid4().hex
        #: Rank 0's manager that was last seen to share this one's folder.
        self._partner: str | None = None
        self._damage = replicated.primary.catalog.damage

    def write(self, sources: Sequence[Source], to: Destination) -> list[FileRecord]:
        """Store files from within this process."""
        if not sources:
            return []
        transfer = self._context.transfer
        return transfer.write(
            self._backend, to.folder, to.checkpoint_id, sources, to.progress, to.previous
        )

    def commit(self, save: Save, write_shards: WriteShards) -> Checkpoint:
        """Collective. Nothing is published before every rank has reported its files durable."""
        if self._context.config.writer.type == "mock":
            return self._rehearse(save, write_shards)
        collective, progress = save.collective, save.progress
        claims: list[Claim] = []
        with progress.phase("claim"):
            slot = collective.decide(lambda: self._claim(save, claims), _Claimed)
            if collective.rank != 0 and slot.manager != self._partner:
                self._check_folder(slot, collective.rank)
            to = Destination(slot.folder, slot.id, self._previous(slot, collective.rank), progress)
        try:
            with progress.phase("write"):
                scope = CancelScope(collective.check)
                contribution, records = scope.run(self._write_all, save, to, write_shards)
            with progress.phase("commit"):
                contributions = collective.gather(contribution, Contribution)
                data, path = collective.decide(
                    lambda: self._publish(save, claims, to, contributions), tuple[bytes, str]
                )
        except BaseException:
            if (cache := self._context.cache) is not None:
                cache.discard(slot.id)
            raise
        self._last = Previous(path.rpartition("/")[2], slot.id, records)
        if (cache := self._context.cache) is not None:
            cache.settle(slot.id)
        return self._report(checkpoint_of(decode_manifest(data, path), slot.number, path), progress)

    def _claim(self, save: Save, claims: list[Claim]) -> _Claimed:
        def end_unpublished() -> None:
            # Cleaning up under a rank that still writes would leave its files with no claim.
            for claim in claims:
                claim.abandon() if save.collective.all_left else claim.leave()

        save.afterwards.callback(end_unpublished)
        claims.append(claim := self._replicated.claim(uuid.uuid4().hex))
        reuses = self._context.config.incremental and not self._damage.forbids_reuse
        replica = self._replicated.previous() if reuses else None
        previous = None if replica is None else (replica.folder, replica.manifest.id)
        return _Claimed(
            claim.number, claim.id, claim.folder, previous, self._name, self._backend.url
        )

    def _check_folder(self, slot: _Claimed, rank: int) -> None:
        """In another folder this rank's files would be lost, or replace those of a checkpoint."""
        for waited in polling():
            if claim_visible(self._backend, self._replicated.primary.prefix, slot.number, slot.id):
                self._partner = slot.manager
                return
            if waited > min(_VISIBLE_SECONDS, self._context.config.coordination_timeout):
                raise CoordinationError(
                    f"{self._backend.url} on rank {rank} is not the same folder as {slot.url} on "
                    "rank 0. All ranks must save to one place: use a shared file system or a "
                    "bucket."
                )

    def _previous(self, slot: _Claimed, rank: int) -> Previous | None:
        if slot.previous is None:
            return None
        folder, checkpoint_id = slot.previous
        if self._last is not None and self._last.id == checkpoint_id:
            return Previous(folder, checkpoint_id, self._damage.intact(folder, self._last.files))
        try:
            replica = open_replica(self._backend, folder)
            reader = self._context.transfer.reader([replica], Progress())
            own = reader.section(rank).files if rank < replica.manifest.world_size else []
            files = [*reader.index().shared.files, *own]
            return Previous(folder, replica.manifest.id, self._damage.intact(folder, files))
        except CheckpointError as error:
            logger.warning("Reusing nothing of the previous checkpoint: %s", error)
            return None

    def _write_all(
        self, save: Save, to: Destination, write_shards: WriteShards
    ) -> tuple[Contribution, list[FileRecord]]:
        files = save.agreement.files
        records = write_shards(to) + self.write([FileSource(f.name, f.path) for f in files], to)
        shared, own = split_sections(
            save.layout.shards,
            save.layout.tensors,
            save.captured.per_rank,
            {file.name: file.per_rank for file in files},
            {record.name: record for record in records},
        )
        sizes = {record.name: record.size for record in records}
        if own == Section():
            entry = RankEntry()
        elif save.collective.size == 1:
            entry = RankEntry(section=own)
        else:
            record = self._write_index(section_name(save.collective.rank), encode(own), to)
            entry, sizes[record.name] = RankEntry(file=record), record.size
        return Contribution(shared, entry, sizes, features_of(own)), records

    def _write_index(self, name: str, data: bytes, to: Destination) -> FileRecord:
        return self.write([MemorySource(name, data)], replace(to, previous=None))[0]

    def _publish(
        self, save: Save, claims: list[Claim], to: Destination, contributions: list[Contribution]
    ) -> tuple[bytes, str]:
        if save.layout.plan is None:
            raise CoordinationError("Only rank 0, which holds the plan, can publish")
        index = build_index(
            save.layout.plan, save.agreement.trees, save.captured.is_list, contributions
        )
        # Another rank's failure stops the writes, but never the publish that follows them.
        record = CancelScope(save.collective.check).run(self._write_index, INDEX, encode(index), to)
        sizes = {name: size for part in contributions for name, size in part.sizes.items()}
        sizes[record.name] = record.size
        requires = features_of(index.shared).union(*(part.requires for part in contributions))
        data = encode_manifest(
            _manifest(save, to.checkpoint_id, record, sum(sizes.values()), sorted(requires))
        )
        checkpoint = claims[0].publish(data, sizes)
        claims.clear()
        if to.previous is None:
            self._damage.forbids_reuse = False
        with save.progress.phase("prune"):
            self._replicated.committed(checkpoint)
        return data, checkpoint.path

    def _rehearse(self, save: Save, write_shards: WriteShards) -> Checkpoint:
        logger.warning("writer.type is mock: this save is timed, and NO checkpoint is stored")
        to = Destination("", uuid.uuid4().hex, None, save.progress)
        with save.progress.phase("write"):
            nbytes = sum(record.size for record in self._write_all(save, to, write_shards)[1])
        manifest = _manifest(save, to.checkpoint_id, describe(INDEX, b""), nbytes)
        return self._report(checkpoint_of(manifest, -1, ""), save.progress)

    def _report(self, checkpoint: Checkpoint, progress: Progress) -> Checkpoint:
        stats = progress.stats()
        if checkpoint.path:
            logger.info("Saved %s (step %s)", checkpoint.path, checkpoint.step)
        if self._context.config.writer.show_statistics:
            # Asked for by name, so it must show even where logging was never set up.
            level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
            logger.log(level, "Save statistics: %s", _summary(stats))
        return replace(checkpoint, stats=stats)


def _manifest(
    save: Save, checkpoint_id: str, index: FileRecord, nbytes: int, requires: Sequence[str] = ()
) -> Manifest:
    return Manifest(
        id=checkpoint_id,
        step=save.labels.step,
        metrics=encode_metrics(save.labels.metrics),
        metadata=save.labels.metadata,
        created=datetime.now(timezone.utc),
        world_size=save.collective.size,
        nbytes=nbytes,
        index=index,
        requires=tuple(requires),
    )


def _summary(stats: Stats) -> str:
    phases = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in stats.seconds.items())
    return (
        f"{stats.bytes_written} bytes written, {stats.bytes_uploaded} uploaded, "
        f"{stats.bytes_reused} reused; {phases}"
    )
