"""Decides whether the ranks of a resume share their reads, and on what terms."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptmgr.config import MIB
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.nodes import Nodes, find_nodes
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.load.peers.session import Session, Terms
from ckptmgr.storage.backends.posix import is_on_network
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.resources import whole_blocks

#: A smaller checkpoint is read sooner than the ranks have connected.
WORTH_SHARING = 16 * MIB


@dataclass
class PeerReads:
    """The peer reads of one resume. Rank 0's `peer_reads` counts for all."""

    context: Context
    collective: Collective
    _attempts: int = field(default=0, init=False)
    _nodes: Nodes | None = field(default=None, init=False)

    @contextmanager
    def open(
        self, checkpoint_id: str, replica: Replica | None, progress: Progress
    ) -> Iterator[Session | None]:
        """Collective. The session for a checkpoint, whose first `replica` rank 0 passes."""
        terms, always = None, False
        if self.collective.size > 1:
            terms, always = self.collective.decide(
                lambda: self._terms(replica), tuple[Terms | None, bool]
            )
        if terms is None or not self._pays(terms, always):
            yield None
            return
        self._attempts += 1
        resources = self.context.transfer.resources
        folders = self.folders(checkpoint_id, terms)
        name = f"reads.{self._attempts}"
        with Session(self.collective, self.nodes, terms, folders, resources, progress, name) as own:
            yield own

    @property
    def nodes(self) -> Nodes:
        """Collective, the first time. The cache's folder tells them apart, or the run's."""
        if self.context.node_local is not None:
            return self.context.node_local.nodes
        # Before Python 3.12, all instances would wait on the one lock of a `cached_property`.
        if self._nodes is None:
            self._nodes = find_nodes(self.collective, self._node_folder())
        return self._nodes

    def _node_folder(self) -> Path | None:
        folder = None
        with suppress(OSError):
            folder = self.context.cache.root if self.context.cache else Path(tempfile.gettempdir())
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def folders(self, checkpoint_id: str, terms: Terms) -> list[Path]:
        """The folders on this node that may hold files of the checkpoint, to serve to others."""
        cache, node_local = self.context.cache, self.context.node_local
        if terms.shared_disk:
            return []
        parts = node_local.folders_of(checkpoint_id) if node_local else []
        return [*parts, *(cache.folders_of(checkpoint_id, peers=True) if cache else ())]

    def _pays(self, terms: Terms, always: bool) -> bool:
        if terms.shared_disk and len(self.nodes) == self.collective.size:
            return False
        # The ranks of a single node share through their cache, or read a disk that is local.
        return always or len(self.nodes) > 1

    def _terms(self, replica: Replica | None) -> tuple[Terms | None, bool]:
        """The terms, and whether they hold even for a job on a single node."""
        config = self.context.config
        if replica is None or (config.peer_reads is False and replica.spread is None):
            return None, False
        manifest, disk = replica.manifest, replica.backend.local_path
        is_small = manifest.nbytes < WORTH_SHARING
        if is_small and config.peer_reads == "auto" and self.context.node_local is None:
            return None, False
        largest = min(self.context.transfer.resources.chunk, config.memory_budget // 128)
        size = whole_blocks(min(max(manifest.nbytes // 64, MIB), 8 * MIB, largest))
        # All ranks read the index, which counts once that adds a hundredth to the bytes read.
        costly = 100 * manifest.index.size * self.collective.size > manifest.nbytes
        is_shared = disk is not None and replica.spread is None
        terms = Terms(size, is_shared, manifest.index if costly else None)
        cache = self.context.cache
        slow = is_on_network(disk) if disk else (cache is None or manifest.nbytes > cache.limit)
        return terms, config.peer_reads is True or slow
