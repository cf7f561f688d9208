"""Moves the files of checkpoints into stores and out of them, with their checksums."""

from collections import Counter
from collections.abc import Sequence

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.format.files import FileRecord, name_problem
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.cache.cache import Cache
from ckptmgr.storage.cache.entry import CachedFiles
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.block_sources import Sharing
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reader import Reader
from ckptmgr.storage.io.resources import IOResources
from ckptmgr.storage.io.reuse import Reuse
from ckptmgr.storage.io.scaling import requests_in_flight
from ckptmgr.storage.io.sources import Source
from ckptmgr.storage.io.uploader import Uploader
from ckptmgr.storage.io.writer import DiskWriter, FileWriter


class Transfer:
    """Writes and reads checkpoints' files, and keeps threads and buffers between operations.

    It is thread-safe and fork-safe. Its operations stop when the caller's `CancelScope` does.
    """

    def __init__(self, config: CheckpointConfig, cache: Cache | None = None) -> None:
        self.config = config
        self.cache = cache
        self.resources = IOResources(config)

    def write(
        self,
        backend: Backend,
        folder: str,
        checkpoint_id: str,
        sources: Sequence[Source],
        progress: Progress,
        reuse: Reuse | None = None,
        ranks: int = 1,
    ) -> list[FileRecord]:
        """Store `sources` in `folder`, durably, and return their records in the same order.

        With `reuse`, unchanged files are linked or copied from its previous checkpoint.
        `ranks` write to the folder at once, and share a bound on their requests.
        Nothing is still running when this returns or raises.
        """
        _check_names(sources, backend.url_of(folder))
        self.resources.downloads.trim(0)  # The buffers of a resume are of no more use.
        total = sum(source.size for source in sources)
        kind = self.config.writer.type
        with progress.bar("Saving", total):
            if kind == "mock":
                return FileWriter(self.resources, progress, backend, folder).write(sources, Reuse())
            if backend.local_path is not None:
                writer: FileWriter = DiskWriter(self.resources, progress, backend, folder)
            else:
                cache, direct = self.cache, kind == "fast"
                cached = CachedFiles(cache, checkpoint_id, total, direct=direct) if cache else None
                writer = Uploader(self.resources, progress, backend, folder, cached)
                writer.limit = requests_in_flight(self.config, ranks)
            return writer.write(sources, reuse if reuse and self.config.incremental else Reuse())

    def reader(
        self,
        copies: Sequence[Replica],
        progress: Progress,
        *,
        share: bool = False,
        peers: Sharing | None = None,
    ) -> Reader:
        """Verified reads of one checkpoint, from the first of its `copies` that has each block.

        With `share`, the trainers of one node divide the downloads that they have in common.
        With `peers`, blocks also come from other ranks.
        """
        return Reader(self.resources, copies, progress, self.cache, share=share, peers=peers)

    def close(self) -> None:
        """End the threads and free the buffers. A later operation makes them again."""
        self.resources.close()


def _check_names(sources: Sequence[Source], where: str) -> None:
    """Refuse, before a byte is written, what no reader would accept."""
    for name, count in Counter(source.name for source in sources).items():
        problem = "two files have that name" if count > 1 else name_problem(name)
        if problem:
            raise ConfigError(f"Cannot store {name!r} in {where}: {problem}. Give it another name.")
