"""Keeps the nodes within reach of rank 0's copies to mirrors, beside the training and its saves."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.polling import polling
from ckptmgr.distributed.world import World
from ckptmgr.errors import CoordinationError, StorageError
from ckptmgr.pipeline.nodes.shares import ShareCopier
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.run.run import Run
from ckptmgr_aio.cancel import CancelScope
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)

# How often all nodes together look into the store each second, to learn of a copy.
_POLLS_PER_SECOND = 100
_LEAVE_SECONDS = 2.0


class Uploads(ForkSafe):
    """One rank's link to the other nodes, from `start` to `stop`. Only a node's first rank has one.

    `finish` is rank 0's `wait`. Another node's `wait` asks for it, since no node may leave while
    its share is needed.
    """

    def __init__(self, config: CheckpointConfig, finish: Callable[[], None]) -> None:
        self._config, self._finish = config, finish
        self._copiers: list[ShareCopier] = []
        super().__init__()

    def _reset(self) -> None:
        self._listener: _Listener | None = None
        self._is_alone = False

    def copier(self, own: Run, target: Run, transfer: Transfer) -> ShareCopier:
        call = partial(self._call, len(self._copiers))
        self._copiers.append(ShareCopier(own, target, transfer, call))
        return self._copiers[-1]

    def start(self, world: World, leaders: Sequence[int], name: str) -> None:
        self._is_alone = len(leaders) == 1
        if self._copiers and world.kv_store and world.rank in leaders and not self._is_alone:
            kv_store, node = world.kv_store.within(f"uploads/{name}"), leaders.index(world.rank)
            nodes = World(node, len(leaders), kv_store, store=world.store)
            self._listener = _Listener(nodes, kv_store, self._copiers, self._finish)

    def wait(self) -> None:
        """On a node other than rank 0's: return when rank 0 needs nothing more from it."""
        if (listener := self._listener) is not None and listener.node:
            listener.wait(self._config.coordination_timeout)

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.stop()

    def _call(self, mirror: int) -> World:
        """On rank 0: tell the other nodes to join a copy."""
        if self._is_alone:
            return World()
        if (listener := self._listener) is None or listener.kv_store.add("gone", 0):
            raise StorageError("A node has closed its manager. The copy follows the next save")
        listener.kv_store.add(f"calls/{mirror}", 1)
        return listener.worlds[mirror]


class _Listener:
    """A thread that polls counters in the store, and starts what a raised one asks for.

    Rank 0 raises "calls/<mirror>" for a copy, "answered" after a `wait`, and "beat" while it lives.
    The other nodes raise "asked" for a `wait`, and "gone" when they no longer use the store.
    """

    def __init__(
        self,
        nodes: World,
        kv_store: KVStore,
        copiers: Sequence[ShareCopier],
        finish: Callable[[], None],
    ) -> None:
        self.node, self.kv_store = nodes.rank, kv_store
        self._size, self._copiers, self._finish = nodes.size, copiers, finish
        # Its server may run in this process, and must outlive the training's process group.
        self._store = nodes.store()
        #: For each mirror, the nodes as the ranks of its copies.
        self.worlds = [
            World(self.node, self._size, kv_store.within(str(i)).with_own_waiter())
            for i in range(len(copiers))
        ]
        keys = [f"calls/{i}" for i in range(len(copiers))] if self.node else ["asked"]
        self._seen = dict.fromkeys(keys, 0)
        self._pause = max(0.05, self._size / _POLLS_PER_SECOND)
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._poll, name="ckptmgr-uploads", daemon=True)
        self._thread.start()

    def wait(self, timeout: float) -> None:
        ticket, beat, since = 0, -1, 0.0
        with suppress(CoordinationError):
            for waited in polling(self._size):
                with self._lock:
                    if self._ended.is_set():
                        return
                    ticket = ticket or self.kv_store.add("asked", 1)
                    if self.kv_store.add("answered", 0) >= ticket:
                        return
                    if (latest := self.kv_store.add("beat", 0)) != beat:
                        beat, since = latest, waited
                if waited - since > timeout:
                    logger.warning("Rank 0 gives no answer, so the mirrors may lack the newest")
                    return

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()
        if self.node == 0:
            # It may take the store with it, and torch reports each request that then fails.
            with suppress(CoordinationError):
                self.kv_store.put("ended", b"")
                for waited in polling():
                    gone = self.kv_store.add("gone", 0)
                    if gone >= self._size - 1 or waited > _LEAVE_SECONDS + self._pause:
                        break
        self._store = None

    def _poll(self) -> None:
        pool, kv_store = Pool(len(self._seen), "ckptmgr-mirror"), self.kv_store
        running: dict[str, futures.Future[None]] = {}
        with suppress(CoordinationError):
            while not (self._ended.wait(self._pause) or kv_store.has("ended")):
                if self.node == 0:
                    kv_store.add("beat", 1)
                for mirror, key in enumerate(self._seen):
                    is_idle = key not in running or running[key].done()
                    if is_idle and (news := kv_store.add(key, 0) - self._seen[key]):
                        self._seen[key] += news
                        work = partial(self._share, mirror) if self.node else self._flush
                        running[key] = pool.submit(work)
            with self._lock:
                self._ended.set()
                if self.node:
                    kv_store.add("gone", 1)
        self._ended.set()
        # One that waits for a dead rank 0 ends by itself.
        if not futures.wait(running.values(), _LEAVE_SECONDS).not_done:
            pool.close()

    def _share(self, mirror: int) -> None:
        copier, key = self._copiers[mirror], f"calls/{mirror}"
        try:
            with copier.collective(self.worlds[mirror]) as collective:
                # Rank 0 may have given up on an earlier call. This one answers them all.
                self._seen[key] = self.kv_store.add(key, 0)
                CancelScope(self._ended.is_set).run(copier.share, collective)
        except Exception as error:  # Rank 0 has been told. It warns, and tries again.
            logger.info("This node's upload to %s ended: %s", copier.target.backend.url, error)

    def _flush(self) -> None:
        asked = self._seen["asked"]
        try:
            self._finish()
        finally:
            self.kv_store.add("answered", asked - self.kv_store.add("answered", 0))
