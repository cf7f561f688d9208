"""Where the blocks of a read can come from: a local disk, the cache, a peer or a remote store.

A source moves stored bytes, and neither verifies nor decodes them. A new one is a class here and
an entry in `Reader._sources`.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ckptmgr.errors import CheckpointError, CorruptCheckpointError, StorageError
from ckptmgr.format.files import FileRecord, spans
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.os_errors import storage_error
from ckptmgr.storage.cache.entry import CachedFiles
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.progress import ByteCounter, Progress
from ckptmgr.storage.io.requests import Blocks, ReadRequest, Sink
from ckptmgr.storage.io.resources import SLACK, IOResources
from ckptmgr_aio.cancel import check_cancelled

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class BlockSource(Protocol):
    """One place that may have blocks of a checkpoint. It is called from several threads."""

    @property
    def replica(self) -> Replica | None:
        """The copy that is damaged or down if this fails. None if a miss only costs time."""

    def fetch(self, request: ReadRequest) -> None:
        """Pass what is here of `request.missing` to `request.offer`, or raise `Unavailable`."""


class Sharing(Protocol):
    """The other ranks of a resume, as one rank's reader sees them. `keep` caches a good block."""

    def source(self, keep: Sink | None) -> BlockSource:
        """The other nodes' disks."""

    def read(
        self,
        blocks: Blocks,
        sink: Sink,
        fetch: Callable[[ReadRequest], None],
        keep: Sink | None,
        limit: int,
    ) -> Blocks:
        """Read those of `blocks` that other ranks want too, and return the rest.

        What no rank passes to this one comes from `fetch`, with `limit` calls at a time.
        """


class Unavailable(Exception):
    """A source cannot give a file. Errors of the sink are never wrapped in this."""

    def __init__(self, error: CheckpointError) -> None:
        self.error = error


class Postponed(Exception):
    """Another trainer is fetching these blocks, so the read does its other requests first."""


@dataclass(frozen=True)
class _Source:
    resources: IOResources
    progress: Progress

    def _read_file(self, request: ReadRequest, path: Path, where: str, kind: ByteCounter) -> None:
        record = request.record
        with ExitStack() as stack:
            with _reading(where, record):
                # Opening a pipe would wait forever.
                if not stat.S_ISREG(os.stat(path).st_mode):
                    raise CorruptCheckpointError(f"{where}/{record.name} is not a file")
                file = stack.enter_context(self.resources.block_io.open(path))
            for missing in request.missing:
                for start, stop in spans(record, *missing, self.resources.chunk):
                    check_cancelled()
                    with self.resources.chunks.take(stop - start + SLACK) as buffer:
                        with _reading(where, record):
                            view = file.read(buffer, start, stop)
                        self.progress.count(kind, request.offer(start, stop, view, where))


@dataclass(frozen=True)
class DiskSource(_Source):
    """A copy on a mounted disk, whose backend has its folder at `root`."""

    replica: Replica
    root: Path

    def fetch(self, request: ReadRequest) -> None:
        path = self.root / self.replica.path(request.record.name)
        self._read_file(request, path, self.replica.url, "read")


@dataclass(frozen=True)
class CacheSource(_Source):
    """This trainer's cache and, if `shared`, those of the node's other trainers."""

    files: CachedFiles
    shared: bool
    replica = None

    def fetch(self, request: ReadRequest) -> None:
        start, stop = request.missing[0][0], request.missing[-1][1]
        for path in self.files.holders(request.record.name, start, stop, peers=self.shared):
            with suppress(Unavailable):
                self._read_file(request, path, "the cache", "from_cache")
            if not request.missing:
                return

    def keep(self, record: FileRecord, offset: int, view: memoryview) -> None:
        """Add verified blocks."""
        if self.files.put(record.name, offset, view):
            self.progress.count("written", len(view))


@dataclass(frozen=True)
class StoreSource(_Source):
    """A copy in a remote store. The blocks that pass their check go into `cache` too."""

    replica: Replica
    cache: CacheSource | None

    def fetch(self, request: ReadRequest) -> None:
        with self._turn(request):
            # Bytes can go bad on the way. Only those that are bad twice are bad in the store.
            for _ in range(2):
                for start, stop in request.missing:
                    self._download(request, start, stop)

    @contextmanager
    def _turn(self, request: ReadRequest) -> Iterator[None]:
        """Of the trainers that share a cache, let one at a time download the same request."""
        # A trainer that is alive but stuck gets as long as one request does.
        deadline = time.monotonic() + self.resources.config.request_timeout
        while self.cache and self.cache.shared and time.monotonic() < deadline:
            with self.cache.files.turn(request.key) as won:
                if won:
                    self.cache.fetch(request)
                    yield
                    return
            if not request.postponed:
                raise Postponed
            check_cancelled()
            time.sleep(0.02)
        yield

    def _download(self, request: ReadRequest, start: int, stop: int) -> None:
        record, replica, size = request.record, self.replica, stop - start
        backend = replica.backend
        memory = backend.memory_to_read(size)
        if type(backend).read_into is not Backend.read_into:
            memory = max(memory - size, 0)  # Its result is this buffer, and no copy of it.
        # The buffer is aligned for the cache, and writable for the sink.
        with self.resources.downloads.take(size, extra=memory) as buffer:
            check_cancelled()
            with _reading(replica.url, record):
                count = backend.read_into(replica.path(record.name), start, buffer)
            self.progress.count("downloaded", count)
            keep = self.cache.keep if self.cache else None
            request.offer(start, stop, buffer[:count], replica.url, keep)


def missing_file(where: str, name: str) -> CorruptCheckpointError:
    """The error for a file that the manifest leads to, and that is not there."""
    return CorruptCheckpointError(f"{where}/{name} is missing")


@contextmanager
def _reading(where: str, record: FileRecord) -> Iterator[None]:
    """Tell a file that is not there, which is damage, from a store that fails, which is not."""
    try:
        yield
    except (StorageError, CorruptCheckpointError) as error:
        raise Unavailable(error) from None
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in _NO_SUCH_FILE:
            raise Unavailable(missing_file(where, record.name)) from None
        raise Unavailable(storage_error("read", f"{where}/{record.name}", error)) from None
