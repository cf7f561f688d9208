"""Commits an older checkpoint again, so that it is the newest. Needs no torch."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime, timezone
from typing import Any

from msgspec.structs import replace

from ckptmgr.distributed.collective import Collective
from ckptmgr.errors import ConfigError, CorruptCheckpointError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.manifest import Manifest, encode_metrics
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.save.commit import Commit, Committer
from ckptmgr.retention import as_number
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.catalog.selection import Opened
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr_aio.cancel import CancelScope

logger = logging.getLogger(__name__)


class Rollback:
    """One rollback: a save whose sources are a stored checkpoint's files, and which prunes nothing.

    Every rank calls `run`, on the caller's thread. Rank 0 alone reads and writes, so it does not
    matter how many ranks saved the checkpoint.
    """

    _old: Checkpoint
    _replica: Replica

    def __init__(
        self, context: Context, replicated: ReplicatedRun, asked: int | Checkpoint
    ) -> None:
        self._context, self._replicated, self._asked = context, replicated, asked
        self._selection = replicated.select(asked)
        self._committer = Committer(context, replicated, prunes=False)
        self._progress = Progress(context.shows_bars)

    def run(self) -> Checkpoint:
        with ExitStack() as cleanup, self._context.collective("rollback") as collective:
            if self._context.config.writer.type == "mock":
                raise ConfigError("writer.type is mock, which stores nothing. Use another writer")
            self._replicated.primary.backend.check_writable()
            numbers = collective.gather(as_number(self._asked), int)
            commit = self._begin(collective, numbers, cleanup)
            again = self._committer.publish(commit, self._manifest)
        self._replicated.lineage.must_resume = True
        logger.info("Rolled back to checkpoint %d, as %s", as_number(self._asked), again.path)
        return again

    def _begin(self, collective: Collective, numbers: list[int], cleanup: ExitStack) -> Commit:
        """Collective: verify the checkpoint, claim a number, and write the files."""
        collective.decide(lambda: self._choose(collective, numbers), None)
        commit = self._committer.begin(collective, self._progress, cleanup)
        if collective.rank == 0:
            self._write(commit)
        return commit

    def _open(self, numbers: list[int]) -> Opened:
        require_one_number(numbers, "roll back to")
        return next(self._selection.readable())

    def _choose(self, collective: Collective, numbers: list[int]) -> None:
        """Take the first replica of which every byte is intact."""
        self._old, replicas = self._open(numbers)
        damage = []
        for replica in replicas:
            try:
                reader = self._context.transfer.reader([replica], self._progress)
                CancelScope(collective.check).run(reader.verify)
            except CorruptCheckpointError as error:
                replica.damage.add(self._old.number)
                self._context.events.emit("damaged", self._old, str(error))
                damage.append(error)
                logger.warning("Cannot roll back from %s: %s", replica.url, error)
            else:
                self._replica = replica
                return
        raise damage[0]

    def _write(self, commit: Commit) -> None:
        replica, primary = self._replica, self._replicated.primary
        reader = self._context.transfer.reader([replica], self._progress)
        records = reader.files()
        can_link = replica.backend is primary.backend and not primary.catalog.damage.forbids_reuse
        previous = Previous(replica.folder, replica.manifest.id, records)
        commit.reuse = Reuse(previous if can_link else None)
        self._committer.write(commit, [reader.source(record) for record in records])

    def _manifest(self, reports: list[Any]) -> Manifest:
        # As a resume and a save would, it outranks every location. That comes this late so that a
        # rollback which fails earlier leaves the history of this manager's saves as it was.
        lineage = self._replicated.lineage
        lineage.resumed(self._selection, in_place=True)
        lineage.must_resume = True
        return replace(
            self._replica.manifest,
            metrics=encode_metrics(dict(self._old.metrics)),
            created=datetime.now(timezone.utc),
            rollback_of=self._old.rollback_of or self._old.id,
        )


def require_one_number(numbers: Sequence[int], verb: str) -> None:
    """Raise unless all ranks of a collective call have named the same checkpoint."""
    if len(set(numbers)) > 1:
        raise ConfigError(
            f"The ranks want to {verb} different checkpoints: {sorted(set(numbers))}. "
            "Pass the same number on every rank"
        )
