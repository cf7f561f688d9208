"""Stores the files of one save: what every destination shares, and the local disk."""

import errno
import logging
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import msgspec

from ckptmgr.config import MIB
from ckptmgr.errors import CheckpointError, CorruptCheckpointError
from ckptmgr.format.files import FileRecord, check_range, spans
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.io.compressing import CompressedSource, compressed
from ckptmgr.storage.io.fetcher import is_still_there
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.resources import SLACK, IOResources, whole_blocks
from ckptmgr.storage.io.reuse import (
    Check,
    Previous,
    Reuse,
    Stamp,
    find_reusable,
    reverify_every,
    still_trusted,
)
from ckptmgr.storage.io.sources import Digests, Source, StoredSource, bytes_of, steps
from ckptmgr_aio.cancel import check_cancelled
from ckptmgr_aio.system import sync, sync_folder

log = logging.getLogger(__name__)


class FileWriter:
    """Fills and hashes files, and stores nothing: the mock writer, and the base of the others.

    One serves one `Transfer.write`. Each file is a job, and several run at once.

    A link or a copy goes by path, and so may take another file than the one whose checksums the
    save records. It is kept only if it is read back, or if its source was checked lately and is
    shown, after the copy, to be that same file still.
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

    def write(self, sources: Sequence[Source], reuse: Reuse) -> list[FileRecord]:
        """Store `sources`, taking from the previous checkpoint those that it holds already."""
        limit = self.limit
        if any(isinstance(source, CompressedSource) for source in sources):
            limit = max(limit, self.resources.cores + 1)  # Each core compresses, and one writes.
        previous, run = reuse.previous, partial(self.resources.run, limit=limit)
        wanted, trusted = self._plan(sources, previous) if previous else ({}, {})
        copied: dict[str, FileRecord] = {}
        records: dict[str, FileRecord] = {}

        def copy_or_store(source: Source) -> None:
            if previous and (old := wanted.get(source.name)) and self._copy(previous, old, source):
                copied[source.name] = old
            else:
                records[source.name] = self._write_anew(source, reuse)

        run([partial(copy_or_store, source) for source in sources])
        if previous and copied:
            tied = self._tied(previous, {n: old for n, old in copied.items() if n in trusted})

            def keep_or_store(source: Source) -> None:
                check = trusted[source.name] if source.name in tied else None
                kept = self._keep(source, reuse, previous, copied[source.name], check)
                records[source.name] = kept or self._write_anew(source, reuse)

            run([partial(keep_or_store, source) for source in sources if source.name in copied])
        # A load's share of the budget does not leave room for these.
        self.resources.compressed.trim(0)
        self.resources.coders.trim(0)
        return [_with_frames_of(source, records[source.name]) for source in sources]

    def store(self, source: Source, digests: Digests) -> None:
        """Store one file, and add all its bytes to `digests`."""
        self._feed(source, digests, lambda view: None)

    def _feed(self, source: Source, digests: Digests, use: Callable[[memoryview], object]) -> None:
        with self.resources.uploads.take(self.buffer_for(source)) as buffer:
            for start, stop in steps(0, source.size, self.step):
                use(self.hashed(source, digests, start, stop, buffer))
                self.progress.advance(stop - start)

    def has_file(self, path: str, size: int) -> bool:
        """Whether the store has that file at that size."""
        return False

    def has_folder(self) -> bool:
        """Whether the save's folder still exists. A copy must not bring it back."""
        return True

    def stamp(self, path: str) -> Stamp | None:
        """What tells the file from any other under its path, if the store has that."""
        return None

    def unchanged(self, previous: Previous, copied: Mapping[str, FileRecord]) -> set[str]:
        """Those of the `copied` files whose sources are still the ones that were checked."""
        return set()

    def reads_back(self, source: Source) -> bool:
        """Whether reading a copy back is cheaper than writing `source` anew."""
        return False

    def read_back(self, path: str, record: FileRecord, where: str) -> None:
        """Raise `CorruptCheckpointError` unless the store itself has these bytes at `path`."""
        raise NotImplementedError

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

    def _write_anew(self, source: Source, reuse: Reuse) -> FileRecord:
        if isinstance(source, CompressedSource):
            with compressed(self.resources, source) as (stored, frames):
                record = self._write_anew(stored, reuse)
            self.progress.advance(source.size - record.size)
            return msgspec.structs.replace(record, frames=frames)
        if not source.size:
            # No step reads an empty file, so let its source check that it is still empty.
            source.fill(memoryview(bytearray()), 0)
        digests = Digests(source)
        self.store(source, digests)
        reuse.checks[source.name] = Check(reuse.save, self.stamp(self.path(source.name)))
        return digests.record()

    def _plan(
        self, sources: Sequence[Source], previous: Previous
    ) -> tuple[dict[str, FileRecord], dict[str, Check]]:
        """By name, the files to link or copy, and the checks of those that need no reading back."""
        equal = find_reusable(self.resources, sources, previous)
        every = reverify_every(self.resources.config, self.backend)
        trusted = still_trusted(equal, previous, every)
        names = trusted.keys() | {source.name for source in sources if self.reads_back(source)}
        wanted = {name: old for name, old in equal.items() if name in names}
        return (wanted, trusted) if wanted and self._stands(previous) else ({}, {})

    def _keep(
        self, source: Source, reuse: Reuse, previous: Previous, old: FileRecord, check: Check | None
    ) -> FileRecord | None:
        """The record of a copy that holds good. Without a `check` it is read back to see."""
        stamp = self.stamp(self.path(source.name))
        if check is None and not self._is_sound(previous, old, source.name):
            return None
        reuse.checks[source.name] = Check(reuse.save if check is None else check.save, stamp)
        self.reused(source, previous, old)
        self.progress.count("reused", old.size)
        self.progress.advance(source.size)
        return msgspec.structs.replace(old, name=source.name)

    def _stands(self, previous: Previous) -> bool:
        """Whether its folder still holds that checkpoint. False if the store does not say."""
        with suppress(OSError):
            return is_still_there(self.backend, f"{previous.folder}/{MANIFEST}", previous.id)
        return False

    def _tied(self, previous: Previous, copied: Mapping[str, FileRecord]) -> set[str]:
        with suppress(OSError):
            if copied and (names := self.unchanged(previous, copied)) and self._stands(previous):
                return names
        return set()

    def _copy(self, previous: Previous, old: FileRecord, source: Source) -> bool:
        name, path = source.name, f"{previous.folder}/{old.name}"
        try:
            if self.has_file(path, old.size):
                return self.has_folder() and self.backend.copy(path, self.path(name))
            self._warn(previous, f"{self.backend.url_of(path)} is missing or has the wrong size")
        except (OSError, CheckpointError) as error:
            self._discard(name, error)
        return False

    def _is_sound(self, previous: Previous, old: FileRecord, name: str) -> bool:
        """Read the copy back, and remove it unless it is what `old` records."""
        try:
            self.read_back(self.path(name), old, self.backend.url_of(previous.folder))
        except (OSError, CheckpointError) as error:
            check_cancelled()
            if not isinstance(error, OSError) or error.errno == errno.EIO:
                self._warn(previous, str(error))
            self._discard(name, error)
            return False
        return True

    def _warn(self, previous: Previous, problem: str) -> None:
        # The files of a checkpoint that was removed or replaced meanwhile are not damaged.
        if self._stands(previous):
            self.progress.damage.append(problem)
            log.warning(
                "%s. That checkpoint is damaged, as may be older ones that share the file. This "
                "one gets a good file of its own, and they are left as they are. "
                "`ckptmgr verify --all` shows which are affected",
                problem.rstrip("."),
            )

    def _discard(self, name: str, why: Exception) -> None:
        url = self.backend.url_of(self.path(name))
        log.info("Writing %s anew, because its earlier version cannot be reused: %s", url, why)
        # It may be a link, and a write through it would change the previous checkpoint.
        self.backend.remove(self.path(name))


def _with_frames_of(source: Source, record: FileRecord) -> FileRecord:
    """A copy is compressed as its source is. Any other file is not, whatever file it equals."""
    if isinstance(source, CompressedSource):
        return record
    frames = source.record.frames if isinstance(source, StoredSource) else msgspec.UNSET
    return msgspec.structs.replace(record, frames=frames)


class DiskWriter(FileWriter):
    """Writes to a backend whose folder is on a mounted disk."""

    @property
    def _root(self) -> Path:
        return cast(Path, self.backend.local_path)

    def write(self, sources: Sequence[Source], reuse: Reuse) -> list[FileRecord]:
        top = self._root / self.folder
        below = sorted({p for source in sources for p in Path(source.name).parents[:-1]})
        if not self.backend.renames:
            with as_storage_error("create", top):
                top.mkdir(parents=True, exist_ok=True)
        for name in below:
            # Never with its parents: if the claim's folder is gone, the save has lost its claim.
            with as_storage_error("create", top / name):
                (top / name).mkdir(exist_ok=True)
        records = super().write(sources, reuse)
        for folder in [*(top / name for name in reversed(below)), top] if sources else ():
            with as_storage_error("sync", folder):
                sync_folder(str(folder))
        return records

    def has_file(self, path: str, size: int) -> bool:
        with suppress(FileNotFoundError):
            found = (self._root / path).lstat()
            if not stat.S_ISREG(found.st_mode):
                raise OSError(f"{self._root / path} is no regular file")
            return found.st_size == size
        return False

    def has_folder(self) -> bool:
        return (self._root / self.folder).is_dir()

    def stamp(self, path: str) -> Stamp | None:
        with suppress(OSError):
            found = (self._root / path).lstat()
            return found.st_ino, found.st_size, found.st_mtime_ns
        return None

    def unchanged(self, previous: Previous, copied: Mapping[str, FileRecord]) -> set[str]:
        def is_same(name: str, old: FileRecord) -> bool:
            # A link speaks for itself. A backend's true copy is another file, so its source does.
            is_link = (self._root / self.path(name)).lstat().st_nlink > 1
            stamp = self.stamp(self.path(name) if is_link else f"{previous.folder}/{old.name}")
            return stamp is not None and stamp == previous.checks[old.name].stamp

        return {name for name, old in copied.items() if is_same(name, old)}

    def reads_back(self, source: Source) -> bool:
        return True

    def read_back(self, path: str, record: FileRecord, where: str) -> None:
        resources = self.resources

        def check(start: int, stop: int) -> None:
            with resources.chunks.take(stop - start + SLACK) as buffer:
                check_range(record, start, stop, file.read(buffer, start, stop), where)
            self.progress.count("read", stop - start)

        with as_storage_error("read", f"{where}/{record.name}"):
            _drop_from_page_cache(self._root / path)
            with resources.block_io.open(self._root / path) as file:
                if file.size != record.size:
                    raise CorruptCheckpointError(f"{where}/{record.name} has the wrong size")
                ranges = spans(record, 0, record.size, resources.chunk)
                resources.run([partial(check, *span) for span in ranges], resources.depth)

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


def _drop_from_page_cache(path: Path) -> None:
    """Where there is no direct I/O, good bytes in memory would hide bad ones on the disk."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
