"""Copies to a mirror in which every node uploads its share, beside the training and its saves.

Rank 0's `Mirror` decides what is copied and when, claims and publishes, as for any run. Each copy
is a collective call among the nodes' first ranks, under keys of its own.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import cast

from msgspec import Struct

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.polling import polling
from ckptmgr.distributed.world import World
from ckptmgr.errors import (
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
)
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
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)

# What all nodes together may ask of the store each second, to learn of a copy.
_POLLS_PER_SECOND = 200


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

    def share(self, collective: Collective, attempt: _Attempt | None = None) -> None:
        """Collective among the nodes: offer what is here, and upload a share of it."""
        own = cast(_Attempt, attempt)  # Only rank 0 decides, and it has one.
        call = collective.decide(lambda: self._describe(own), _Call)
        entry = own_part(self._own.catalog, call.number, call.id)
        part = entry and entry.replica
        held = {r.name: r for r in (held_files(self._transfer, part) if part else ())}
        late = list(entry.late.records.values()) if entry else []
        offers = collective.gather(_Offer({n: r.size for n, r in held.items()}, late), _Offer)
        folder, shares = collective.decide(
            lambda: self._claim(own, offers), tuple[str, list[list[str]]]
        )
        records, met_damage = [held[name] for name in shares[collective.rank]], False
        reuse = Reuse(self._last if call.may_reuse else None)
        if part and records:
            reader = self._transfer.reader([part], Progress())
            write = self.target.backend, folder, call.id, [reader.source(r) for r in records]
            try:
                CancelScope(collective.check).run(self._transfer.write, *write, Progress(), reuse)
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
        collective = Collective(self._call(), "mirror", self.target.config.coordination_timeout)
        try:
            with collective:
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


@dataclass
class _Session:
    """`store` keeps the server of `kv_store` alive, if that runs in this process."""

    node: int
    kv_store: KVStore
    store: object
    worlds: list[World]
    ended: threading.Event = field(default_factory=threading.Event)
    thread: threading.Thread | None = None


class Uploads(ForkSafe):
    """Keeps a node's first rank within reach of rank 0's copies, from `start` to `stop`.

    A thread polls the store. On the other nodes it answers rank 0's calls. On rank 0 it answers
    their `wait`, by calling `finish`, since no node may leave while its share is needed.
    """

    def __init__(self, config: CheckpointConfig, finish: Callable[[], None]) -> None:
        self._config, self._finish = config, finish
        self._copiers: list[ShareCopier] = []
        super().__init__()

    def _reset(self) -> None:
        self._session: _Session | None = None
        self._is_alone = False
        #: On rank 0, held by a `wait`: its own or another node's. A pass resets the last result.
        self.waiting = threading.RLock()

    def copier(self, own: Run, target: Run, transfer: Transfer) -> ShareCopier:
        mirror = len(self._copiers)
        self._copiers.append(ShareCopier(own, target, transfer, lambda: self._call(mirror)))
        return self._copiers[-1]

    def start(self, world: World, leaders: Sequence[int], name: str) -> None:
        self._is_alone = len(leaders) == 1
        if self._is_alone or world.kv_store is None or world.rank not in leaders:
            return
        if not self._copiers:
            return
        node, kv_store = leaders.index(world.rank), world.kv_store.within(f"uploads/{name}")
        worlds = [
            World(node, len(leaders), kv_store.within(str(i)).with_own_waiter(), store=world.store)
            for i in range(len(self._copiers))
        ]
        self._session = session = _Session(node, kv_store, world.store(), worlds)
        session.thread = threading.Thread(
            target=self._poll, args=(session,), name="ckptmgr-uploads", daemon=True
        )
        session.thread.start()

    def wait(self) -> None:
        """On a node other than rank 0's: return when rank 0 needs nothing more from it."""
        session = self._session
        if session is None or session.node == 0:
            return
        kv_store, beat, since = session.kv_store, -1, 0.0
        # Rank 0 may have taken the store with it when it had finished.
        with suppress(CoordinationError):
            ticket = kv_store.add("asked", 1)
            for waited in polling(session.worlds[0].size):
                if kv_store.add("answered", 0) >= ticket or kv_store.has("ended"):
                    return
                if (latest := kv_store.add("beat", 0)) != beat:
                    beat, since = latest, waited
                if waited - since > self._config.coordination_timeout:
                    logger.warning("Rank 0 gives no answer, so the mirrors may lack the newest")
                    return

    def stop(self) -> None:
        session, self._session = self._session, None
        if session is not None and session.thread is not None:
            session.ended.set()
            session.thread.join()
            with suppress(CoordinationError):
                session.kv_store.put("gone" if session.node else "ended", b"")

    def _call(self, mirror: int) -> World:
        """On rank 0: tell the other nodes to join a copy."""
        if self._is_alone:
            return World()
        session = self._session
        if session is None or session.kv_store.has("gone"):
            raise StorageError("A node has closed its manager. The copy follows the next save")
        session.kv_store.add(f"calls/{mirror}", 1)
        return session.worlds[mirror]

    def _poll(self, session: _Session) -> None:
        pool, kv_store = Pool(len(self._copiers), "ckptmgr-mirror"), session.kv_store
        keys = [f"calls/{i}" for i in range(len(self._copiers))] if session.node else ["asked"]
        seen, running = [0] * len(keys), dict[int, futures.Future[None]]()
        with suppress(CoordinationError):
            while not session.ended.wait(_pause(session)):
                if session.node == 0:
                    kv_store.add("beat", 1)
                for i, key in enumerate(keys):
                    if (i in running and not running[i].done()) or (
                        count := kv_store.add(key, 0)
                    ) == seen[i]:
                        continue
                    if session.node:
                        running[i] = pool.submit(self._answer, session, i)
                    else:
                        running[i] = pool.submit(self._flush, session, count - seen[i])
                    seen[i] = count
        # One that waits for a dead rank 0 ends by itself.
        if not futures.wait(running.values(), 2.0).not_done:
            pool.close()

    def _answer(self, session: _Session, mirror: int) -> None:
        copier, timeout = self._copiers[mirror], self._config.coordination_timeout
        try:
            with Collective(session.worlds[mirror], "mirror", timeout) as collective:
                CancelScope(session.ended.is_set).run(copier.share, collective)
        except Exception as error:  # Rank 0 has been told. It warns, and tries again.
            logger.info("This node's upload to %s ended: %s", copier.target.backend.url, error)

    def _flush(self, session: _Session, tickets: int) -> None:
        try:
            self._finish()
        finally:
            session.kv_store.add("answered", tickets)


def _pause(session: _Session) -> float:
    return max(0.05, session.worlds[0].size / _POLLS_PER_SECOND)
