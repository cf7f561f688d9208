"""A copy to a mirror in which every node uploads its share.

Rank 0's `Mirror` decides what is copied and when, claims and publishes, as for any run. Each copy
is a collective call among the nodes' first ranks.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import cast

from msgspec import Struct

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.world import World
from ckptmgr.errors import CheckpointNotFoundError, CoordinationError, CorruptCheckpointError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.late_metrics import MetricsRecord, with_records
from ckptmgr.pipeline.nodes.parts import divide, held_files, own_part, union
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.replication.copy import Copier
from ckptmgr.storage.run.run import Run
from ckptmgr.storage.run.scores import write_records
from ckptmgr_aio.cancel import POLL_SECONDS, CancelScope, is_cancelled
from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)


class _Call(Struct):
    number: int
    id: str
    may_reuse: bool


class _Offer(Struct):
    sizes: dict[str, int] = {}
    records: list[MetricsRecord] = []


@dataclass
class _Attempt:
    """Rank 0's side of one try at a copy."""

    source: CatalogEntry
    claim: Claim | None = None
    offers: Sequence[_Offer] = ()
    #: A node found its copy of a file damaged, and will not offer that again.
    met_damage: bool = False


class ShareCopier(Copier):
    """On rank 0, `copy` calls the other nodes. There, `share` answers."""

    def __init__(
        self, own: Run, target: Run, transfer: Transfer, call: Callable[[], World]
    ) -> None:
        super().__init__(target, transfer)
        self._own, self._call = own, call
        self._last: Previous | None = None

    def collective(self, nodes: World) -> Collective:
        """The call of one copy. Its ranks are the nodes."""
        config = self.target.config
        return Collective(nodes, "mirror", config.coordination_timeout, None, config.stall_timeout)

    def share(self, collective: Collective, attempt: _Attempt | None = None) -> None:
        """Collective among the nodes: offer what is here, and upload a share of it."""
        own = cast(_Attempt, attempt)  # Only rank 0 decides, and it has one.
        collective.follow(progress := Progress())
        call = collective.decide(lambda: self._describe(own), _Call)
        entry = own_part(self._own.catalog, call.number, call.id)
        part = entry and entry.replica
        held = {r.name: r for r in (held_files(self._transfer, part, progress) if part else ())}
        late = list(entry.late.records.values()) if entry else []
        offers = collective.gather(_Offer({n: r.size for n, r in held.items()}, late), _Offer)
        folder, shares = collective.decide(
            lambda: self._claim(own, offers), tuple[str, list[list[str]]]
        )
        records, met_damage = [held[name] for name in shares[collective.rank]], False
        reuse = Reuse(self._last if call.may_reuse else None)
        if part and records:
            reader = self._transfer.reader([part], progress)
            write = self.target.backend, folder, call.id, [reader.source(r) for r in records]
            try:
                scope = CancelScope(collective.check)
                scope.run(self._transfer.write, *write, progress, reuse, collective.size)
            except CorruptCheckpointError as error:
                if len(part.damage.intact(part.folder, records)) == len(records):
                    raise
                logger.warning("%s. Another node may have an intact copy", str(error).rstrip("."))
                met_damage = True
        reports = collective.gather(met_damage, bool)
        if not collective.decide(lambda: any(reports), bool):
            final = self.target.catalog.layout.final(call.number)
            self._last = reuse.committed(final, call.id, records)
        elif attempt is not None:
            attempt.met_damage = True

    def _copy(self, source: CatalogEntry, number: int | None, progress: Progress) -> Checkpoint:
        pool = Pool(1, "ckptmgr-mirror")
        try:
            while True:
                future: futures.Future[Checkpoint | None]
                future = pool.submit(copy_context().run, self._try, source)
                # Asking shows `wait` that the copy still moves, while this node waits for others.
                while not futures.wait([future], POLL_SECONDS).done:
                    is_cancelled()
                if (copied := future.result()) is not None:
                    return copied
        finally:
            pool.close()

    def _try(self, source: CatalogEntry) -> Checkpoint | None:
        attempt, replica = _Attempt(source), source.open()
        collective = self.collective(self._call())
        try:
            with _joined(collective):
                self.share(collective, attempt)
            claim = attempt.claim
            if claim is None or attempt.met_damage:
                return None
            records = {r.call: r for offer in attempt.offers for r in offer.records}
            write_records(self.target.backend, claim.folder, records.values())
            sizes = union(offer.sizes for offer in attempt.offers)
            copied = claim.publish(replica.manifest_bytes, sizes, pinned=source.pinned)
            attempt.claim = None
        finally:
            # Cleaning up under a node that still uploads would leave its files with no claim.
            if attempt.claim is not None:
                attempt.claim.abandon() if collective.all_left else attempt.claim.leave()
        if records:
            self.target.catalog.look(claim.number)  # The commit cached only the manifest's metrics.
        return replace(copied, metrics=with_records(replica.manifest.metrics, records.values()))

    def _describe(self, attempt: _Attempt) -> _Call:
        damage = self.target.catalog.damage
        may_reuse, damage.forbids_reuse = not damage.forbids_reuse, False
        return _Call(attempt.source.number, attempt.source.open().manifest.id, may_reuse)

    def _claim(self, attempt: _Attempt, offers: Sequence[_Offer]) -> tuple[str, list[list[str]]]:
        source, manifest = attempt.source, attempt.source.open().manifest
        sizes = [offer.sizes for offer in offers]
        if not any(sizes):
            raise CheckpointNotFoundError(f"{source.path} was removed before it was copied")
        if sum(union(sizes).values()) != manifest.nbytes:
            raise CorruptCheckpointError(f"No node has an intact copy of a file of {source.path}")
        attempt.offers = offers
        attempt.claim = self.target.claim(manifest.id, number=source.number)
        return attempt.claim.folder, divide(sizes)


def _joined(collective: Collective) -> ExitStack:
    """The usual advice for a rank that does not call, to save alone, would be wrong for a copy."""
    stack = ExitStack()
    try:
        stack.enter_context(collective)
    except CoordinationError as error:
        raise CoordinationError(
            "A node is gone, still busy with an earlier copy, or was given other mirrors. "
            f"Counting each node as one rank, {str(error).partition('. ')[0]}"
        ) from error
    return stack
