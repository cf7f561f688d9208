"""Stores the files of one save: what every destination shares, and the local disk."""

import logging
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import msgspec

from ckptmgr.config import MIB
from ckptmgr.errors import CheckpointError
from ckptmgr.format.files import FileRecord
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.resources import IOResources, whole_blocks
from ckptmgr.storage.io.reuse import Previous, find_reusable
from ckptmgr.storage.io.sources import Digests, Source, bytes_of, steps
from ckptmgr_aio.cancel import check_cancelled
from ckptmgr_aio.system import sync, sync_folder

log = logging.getLogger(__name__)


class FileWriter:
    """Fills and hashes files, and stores nothing: the mock writer, and the base of the others.

    One serves one `Transfer.write`. Each file is a job, and several run at once.
    """

    def __init__(
        self, resources: IOResources, progress: Progress, backend: Backend, folder: str
    ) -> None:
        self.resources = resources
        self.progress = progress
        self.backend = backend
        self.folder = folder
        self.step = whole_blocks(min(8 * MIB, resources.uploads.total // 4))
        self.limit = resources.config.writer.io_multiplier

    def write(self, sources: Sequence[Source], previous: Previous | None) -> list[FileRecord]:
        """Store `sources`, taking from `previous` those that it holds already."""
        reusable = find_reusable(self.resources, sources, previous) if previous else {}
        jobs = [
            partial(self._reuse_or_store, source, previous, reusable.get(source.name))
            for source in sources
        ]
        return self.resources.run(jobs, self.limit)

    def store(self, source: Source, digests: Digests) -> None:
        """Store one file, and add all its bytes to `digests`."""
        self._feed(source, digests, lambda view: None)

    def _feed(self, source: Source, digests: Digests, use: Callable[[memoryview], object]) -> None:
        with self.resources.uploads.take(self.buffer_for(source)) as buffer:
            for start, stop in steps(0, source.size, self.step):
                use(self.hashed(source, digests, start, stop, buffer))
                self.progress.advance(stop - start)

    def can_copy(self, old: str, size: int) -> bool:
        """Whether the store has `old` at that size, and the save's folder still exists."""
        return False

    def reused(self, source: Source, previous: Previous, old: FileRecord) -> None:
        """Called once `source` was linked or copied within the store."""

    def path(self, name: str) -> str:
        """The path of one of the save's files within the backend."""
        return f"{self.folder}/{name}" if self.folder else name

    def buffer_for(self, source: Source) -> int:
        """The buffer size for reading `source` in steps. One that is in memory needs none."""
        return min(self.step, source.size) if source.memory is None else 0

    def hashed(
        self, source: Source, digests: Digests, start: int, stop: int, buffer: memoryview
    ) -> memoryview:
        """A range of `source`, hashed while it is still in the CPU's cache."""
        check_cancelled()
        view = bytes_of(source, start, stop, buffer)
        digests.add(view, start)
        return view

    def _reuse_or_store(
        self, source: Source, previous: Previous | None, old: FileRecord | None
    ) -> FileRecord:
        if previous and old and self._copy(f"{previous.folder}/{old.name}", source):
            self.reused(source, previous, old)
            self.progress.count("reused", source.size)
            self.progress.advance(source.size)
            return msgspec.structs.replace(old, name=source.name)
        if not source.size:
            # No step reads an empty file, so let its source check that it is still empty.
            source.fill(memoryview(bytearray()), 0)
        digests = Digests(source)
        self.store(source, digests)
        return digests.record()

    def _copy(self, old: str, source: Source) -> bool:
        new = self.path(source.name)
        try:
            return self.can_copy(old, source.size) and self.backend.copy(old, new)
        except (OSError, CheckpointError) as error:
            log.info(
                "Writing %s again, because the copy of its earlier version failed: %s",
                self.backend.url_of(new),
                error,
            )
        # What a failed link left may share its inode with the previous checkpoint.
        self.backend.remove(new)
        return False


class DiskWriter(FileWriter):
    """Writes to a backend whose folder is on a mounted disk."""

    @property
    def _root(self) -> Path:
        return cast(Path, self.backend.local_path)

    def write(self, sources: Sequence[Source], previous: Previous | None) -> list[FileRecord]:
        top = self._root / self.folder
        below = sorted({p for source in sources for p in Path(source.name).parents[:-1]})
        if not self.backend.renames:
            with as_storage_error("create", top):
                top.mkdir(parents=True, exist_ok=True)
        for name in below:
            # Never with its parents: if the claim's folder is gone, the save has lost its claim.
            with as_storage_error("create", top / name):
                (top / name).mkdir(exist_ok=True)
        records = super().write(sources, previous)
        for folder in [*(top / name for name in reversed(below)), top] if sources else ():
            with as_storage_error("sync", folder):
                sync_folder(str(folder))
        return records

    def can_copy(self, old: str, size: int) -> bool:
        with suppress(OSError):
            found = (self._root / old).lstat()
            is_whole = stat.S_ISREG(found.st_mode) and found.st_size == size
            return is_whole and (self._root / self.folder).is_dir()
        return False

    def store(self, source: Source, digests: Digests) -> None:
        path = self._root / self.path(source.name)

        def fill(view: memoryview, offset: int) -> None:
            check_cancelled()
            source.fill(view, offset)
            digests.add(view, offset)
            self.progress.advance(len(view))

        with as_storage_error("write", path):
            if self.resources.config.writer.type == "python":
                with open(path, "xb") as file:
                    self._feed(source, digests, file.write)
                    file.flush()
                    sync(file.fileno())
            elif source.memory is not None:
                # `run` raises a job's error as it is, so the job itself must name the path.
                write = as_storage_error("write", path)(self.resources.write_memory)
                jobs = [
                    partial(write, path, source.memory, durable=True),
                    partial(super().store, source, digests),
                ]
                self.resources.run(jobs, 2 if source.size > MIB else 1)
            else:
                self.resources.block_io.write(path, source.size, fill, durable=True)
        self.progress.count("written", source.size)
