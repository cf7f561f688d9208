"""A rollback of a node-local run: the nodes commit the files that they hold again."""

from collections.abc import Sequence
from contextlib import ExitStack

from ckptmgr.distributed.collective import Collective
from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import INDEX
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.nodes.commit import PartCommitter
from ckptmgr.pipeline.nodes.parts import divide, held_files, own_part, union
from ckptmgr.pipeline.nodes.run import NodeLocalRun
from ckptmgr.pipeline.save.commit import Commit
from ckptmgr.pipeline.save.rollback import Rollback
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.io.sources import MemorySource
from ckptmgr_aio.cancel import CancelScope


class PartRollback(Rollback):
    """Each node verifies what it holds, and links its share. Rank 0 takes the rest from a mirror.

    The new checkpoint gets its peer copies among the nodes that the job has now.
    """

    _replicated: NodeLocalRun

    def __init__(self, context: Context, run: NodeLocalRun, asked: int | Checkpoint) -> None:
        super().__init__(context, run, asked)
        self._committer = PartCommitter(context, run, prunes=False)
        self._mirrored: list[Replica] = []

    def _begin(self, collective: Collective, numbers: list[int], cleanup: ExitStack) -> Commit:
        job, transfer = self._replicated.primary, self._context.transfer
        collective.follow(self._progress)
        self._replicated.meet(collective)
        target = collective.decide(lambda: self._find(numbers), tuple[int, str])
        entry = own_part(job.own.catalog, *target) if collective.rank in job.leaders else None
        part, held = entry and entry.replica, list[FileRecord]()
        if part:
            held = CancelScope(collective.check).run(
                lambda: held_files(transfer, part, self._progress, verify=True)
            )
        offers = job.gather(collective, {r.name: r.size for r in held}, dict[str, int])
        rest = self._from_mirror(union(offers)) if collective.rank == 0 else []
        shares = collective.decide(lambda: self._divide(offers, rest), list[list[str]])
        share = [r for r in held if r.name in shares[job.nodes.of_rank[collective.rank]]]
        # The commit hands out the index from rank 0.
        keepers = [job.leaders[node] for node, names in enumerate(shares) if INDEX in names]
        index = b""
        if part and collective.rank in keepers:
            index = part.backend.read(part.path(INDEX), 0, part.manifest.index.size)
        index = b"".join(collective.gather(index, bytes))

        commit = self._committer.begin(collective, self._progress, cleanup)
        if part:
            reader, commit.reuse = (
                transfer.reader([part], self._progress),
                Reuse(Previous(part.folder, part.manifest.id, share)),
            )
            self._committer.write(commit, [reader.source(r) for r in share if r.name != INDEX])
        if keepers and collective.rank == 0:
            self._committer.write(commit, [MemorySource(INDEX, index)], reuse=False)
        if rest:
            reader = transfer.reader(self._mirrored, self._progress)
            self._committer.write(commit, [reader.source(record) for record in rest], reuse=False)
        return commit

    def _find(self, numbers: list[int]) -> tuple[int, str]:
        self._old, replicas = self._open(numbers)
        self._replica = replicas[0]
        self._mirrored = [replica for replica in replicas if replica.spread is None]
        return self._old.number, self._old.id

    def _from_mirror(self, held: dict[str, int]) -> list[FileRecord]:
        if sum(held.values()) == self._old.nbytes or not self._mirrored:
            return []
        reader = self._context.transfer.reader(self._mirrored, self._progress)
        return [record for record in reader.files() if record.name not in held]

    def _divide(
        self, offers: Sequence[dict[str, int]], rest: Sequence[FileRecord]
    ) -> list[list[str]]:
        if sum(union(offers).values()) + sum(record.size for record in rest) != self._old.nbytes:
            why = f"No node or mirror has an intact copy of every file of {self._old.path}"
            self._replicated.primary.catalog.note_damage(self._old.number, why)
            raise CorruptCheckpointError(why)
        return divide(offers)
