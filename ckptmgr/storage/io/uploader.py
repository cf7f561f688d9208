"""Stores the files of one save in a remote store and, from the same memory, in the cache."""

import errno
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial

from ckptmgr.config import GIB, MIB
from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.files import FileRecord, check_range, spans
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.base import PART_SIZE, Backend
from ckptmgr.storage.backends.os_errors import as_storage_error, restart_if_dropped
from ckptmgr.storage.cache.entry import CachedFiles
from ckptmgr.storage.io.compressing import CompressedSource
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.resources import DRIVER_COPIES, IOResources, whole_blocks
from ckptmgr.storage.io.reuse import Previous
from ckptmgr.storage.io.sources import Digests, Source, StoredSource, bytes_of, steps
from ckptmgr.storage.io.writer import FileWriter
from ckptmgr_aio.cancel import check_cancelled
from ckptmgr_aio.pool import settle


class Uploader(FileWriter):
    """Each file is one job: fill, hash, then upload while the cache is written."""

    def __init__(
        self,
        resources: IOResources,
        progress: Progress,
        backend: Backend,
        folder: str,
        cached: CachedFiles | None,
    ) -> None:
        super().__init__(resources, progress, backend, folder)
        self.limit = resources.config.max_requests
        self._cached = cached
        resources.chunks.trim(0)  # Uploads may take the whole budget.
        fits = resources.uploads.total // (2 + DRIVER_COPIES)
        # One request carries any shard that the budget has room for.
        self._largest = min(fits, max(128 * MIB, 2 * (resources.config.shard_size or 0)), GIB)
        self._part = whole_blocks(min(fits, PART_SIZE))

    def has_file(self, path: str, size: int) -> bool:
        # Ask for the last byte and one more: only a file of the right size gives exactly one.
        try:
            return len(self.backend.read(path, size - 1, size + 1)) == 1
        except FileNotFoundError:
            return False

    def has_folder(self) -> bool:
        if not self.backend.renames:
            return True
        parent, _, name = self.folder.rpartition("/")
        return bool(self.backend.list(self.folder)) or any(
            entry.name == name for entry in self.backend.list(parent)
        )

    def unchanged(self, previous: Previous, copied: Mapping[str, FileRecord]) -> set[str]:
        # The manifest is written last, so a file that is younger has replaced the checkpoint's own.
        listed = self.backend.list(previous.folder, recursive=True)
        times = {entry.name: entry.modified or 0.0 for entry in listed}
        published = times.get(MANIFEST, -math.inf)
        return {name for name, old in copied.items() if times.get(old.name, math.inf) <= published}

    def reads_back(self, source: Source) -> bool:
        # One upload beats a copy and a download, unless it needs a download of its own.
        return isinstance(source, StoredSource) and source.is_remote

    def read_back(self, path: str, record: FileRecord, where: str) -> None:
        size = whole_blocks(min(PART_SIZE, self.resources.downloads.total // (2 * DRIVER_COPIES)))

        def check(start: int, stop: int) -> None:
            check_cancelled()
            with self.resources.downloads.take(0, extra=self.backend.memory_to_read(stop - start)):
                data = self.backend.read(path, start, stop)
                self.progress.count("downloaded", len(data))
                check_range(record, start, stop, data, where)

        for span in spans(record, 0, record.size, size):
            try:
                check(*span)
            except CorruptCheckpointError:
                check(*span)  # Bytes can go bad on the way, but hardly twice.

    def reused(self, source: Source, previous: Previous, old: FileRecord) -> None:
        cached = self._cached
        if not cached or cached.link(source.name, previous.id, old.name, old.size):
            return
        if isinstance(source, CompressedSource):
            return  # It has only the plain bytes. A resume fetches the stored ones.
        with self.resources.uploads.take(self.buffer_for(source)) as buffer:
            for start, stop in steps(0, source.size, self.step):
                check_cancelled()
                if not cached.usable:
                    return
                self._cache_part(source.name, start, bytes_of(source, start, stop, buffer))

    def store(self, source: Source, digests: Digests) -> None:
        if source.size > self._largest:
            restart_if_dropped(partial(self._stream, source, digests))
        else:
            self._send_whole(source, digests)
        self.progress.count("uploaded", source.size)

    def _send_whole(self, source: Source, digests: Digests) -> None:
        size = source.size
        own = size if source.memory is None else 0
        extra = max(
            _memory_to_fill(source, min(size, self.step)), self.backend.memory_to_write(size)
        )
        with self.resources.uploads.take(own, extra=extra) as buffer:
            for start, stop in steps(0, size, self.step):
                self.hashed(source, digests, start, stop, buffer[start:])
            view = buffer if source.memory is None else source.memory
            with self._while_caching(partial(self._cache_whole, source.name, view)):
                self._send(source.name, partial(self.backend.write, self.path(source.name), view))
        self.progress.advance(size)

    def _stream(self, source: Source, digests: Digests) -> None:
        def parts(buffer: memoryview) -> Generator[memoryview, None, None]:
            for start, stop in steps(0, source.size, self._part):
                view = self.hashed(source, digests, start, stop, buffer)
                with self._while_caching(partial(self._cache_part, source.name, start, view)):
                    yield view
                self.progress.advance(stop - start)

        own = self._part if source.memory is None else 0
        gathered = min(source.size, PART_SIZE)
        extra = gathered + max(
            _memory_to_fill(source, self._part), self.backend.memory_to_write(self._part)
        )
        with (
            self.resources.uploads.take(own, extra=extra) as buffer,
            closing(parts(buffer)) as each,
        ):
            path = self.path(source.name)
            self._send(source.name, partial(self.backend.write_parts, path, source.size, each))

    def _send(self, name: str, write: Callable[..., None]) -> None:
        """Upload a file. This makes subfolders, but never the folder of a claim that was lost."""
        nested = "/" in name
        with as_storage_error("write", self.backend.url_of(self.path(name))):
            if nested and not self.has_folder():
                raise FileNotFoundError(errno.ENOENT, "")
            write(parents=nested or not self.backend.renames)

    @contextmanager
    def _while_caching(self, keep: Callable[[], None]) -> Iterator[None]:
        """Run `keep`, a write to the cache, in parallel with the block, and wait for it."""
        if self._cached is None:
            yield
            return
        future = self.resources.cache_writers.submit(keep)
        try:
            yield
        finally:
            settle([future])
        future.result()

    def _cache_whole(self, name: str, view: memoryview) -> None:
        write = partial(self.resources.write_memory, view=view, durable=False)
        if self._cached and view and self._cached.store(name, view, write):
            self.progress.count("written", len(view))

    def _cache_part(self, name: str, offset: int, view: memoryview) -> None:
        if self._cached and self._cached.put(name, offset, view):
            self.progress.count("written", len(view))


def _memory_to_fill(source: Source, nbytes: int) -> int:
    """The memory that a source needs to give `nbytes`: a download, or a packed copy of a tensor."""
    if source.memory is not None:
        return 0
    return nbytes * (1 + DRIVER_COPIES if isinstance(source, StoredSource) else 1)
