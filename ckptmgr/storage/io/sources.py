"""The files of a save, before they are stored. Each can give its bytes at any offset."""

import os
from collections.abc import Callable, Iterator
from mmap import PAGESIZE
from typing import Protocol

from ckptmgr.errors import StorageError
from ckptmgr.format.files import BLOCK, DIGEST_SIZE, Buffer, FileRecord, block_sums
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.io.requests import ReadRequests, Sink
from ckptmgr_aio.buffers import address_of, copy_bytes


class Source(Protocol):
    """One file of a checkpoint. `name` is its path within the checkpoint's folder."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def memory(self) -> memoryview | None:
        """The whole file, if it lies in page-aligned memory. It is then stored with no copy."""

    def fill(self, view: memoryview, offset: int) -> None:
        """Fill `view` with the bytes from `offset`, a multiple of 64 KiB.

        It is called from several threads, in any order, and more than once for the same bytes.
        """


class MemorySource:
    """A file that is whole in memory."""

    def __init__(self, name: str, data: Buffer) -> None:
        self._data = memoryview(data).cast("B")
        self.name = name
        self.size = len(self._data)
        aligned = self.size > 0 and address_of(self._data) % PAGESIZE == 0
        self.memory = self._data if aligned else None

    def fill(self, view: memoryview, offset: int) -> None:
        copy_bytes(view, self._data[offset : offset + len(view)])


class FileSource:
    """A local file, which must keep its size until it is stored."""

    memory: memoryview | None = None

    def __init__(self, name: str, path: str | os.PathLike[str]) -> None:
        self.name = name
        self._path = os.fspath(path)
        with as_storage_error("read", self._path):
            self.size = os.stat(self._path).st_size

    def fill(self, view: memoryview, offset: int) -> None:
        with as_storage_error("read", self._path), open(self._path, "rb", buffering=0) as file:
            file.seek(offset)
            while view and (count := file.readinto(view)):
                view = view[count:]
            size = os.fstat(file.fileno()).st_size
        if view or size != self.size:
            raise StorageError(
                f"{self._path} changed from {self.size} to {size} bytes while it was being saved. "
                "Finish writing it, and close it, before the save takes it."
            )


class StoredSource:
    """A file of another checkpoint. `read` is that of its `Reader`, which verifies the blocks."""

    memory: memoryview | None = None

    def __init__(
        self, record: FileRecord, read: Callable[[ReadRequests, Sink], None], is_remote: bool
    ) -> None:
        self.name = record.name
        self.size = record.size
        self.record = record
        self.is_remote = is_remote
        self._read = read

    def fill(self, view: memoryview, offset: int) -> None:
        def place(record: FileRecord, at: int, blocks: memoryview) -> None:
            start, stop = max(at, offset), min(at + len(blocks), offset + len(view))
            copy_bytes(view[start - offset : stop - offset], blocks[start - at : stop - at])

        self._read([(self.record, [(offset, offset + len(view))])], place)


class Digests:
    """Collects the checksums of one file, from several threads and in any order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._sums = bytearray(-(-source.size // BLOCK) * DIGEST_SIZE)

    def add(self, view: memoryview, offset: int) -> None:
        """Hash the file's bytes from `offset`, a block boundary."""
        sums = block_sums(view)
        first = offset // BLOCK * DIGEST_SIZE
        self._sums[first : first + len(sums)] = sums

    def record(self) -> FileRecord:
        """The file's record, once every byte was added."""
        return FileRecord(self._source.name, self._source.size, bytes(self._sums))


def bytes_of(source: Source, start: int, stop: int, buffer: memoryview) -> memoryview:
    """A range of a source: in its own memory if it has that, else filled into `buffer`."""
    if source.memory is not None:
        return source.memory[start:stop]
    source.fill(buffer[: stop - start], start)
    return buffer[: stop - start]


def steps(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut a range into ranges of `size`; the last may be short."""
    return ((at, min(at + size, stop)) for at in range(start, stop, size))
