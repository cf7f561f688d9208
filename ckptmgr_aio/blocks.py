"""Whole files of known size, written and read in blocks: what the checkpoint manager runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ckptmgr_aio.buffers import KIB
from ckptmgr_aio.direct import DirectFile
from ckptmgr_aio.engines import check_int
from ckptmgr_aio.handle import AioHandle
from ckptmgr_aio.memory import HostMemory, byte_view
from ckptmgr_aio.staging import BlockCall
from ckptmgr_aio.system import StrPath

# Every block but a file's last is a multiple of this, so that `fill` can hash whole ranges.
UNIT = 64 * KIB


class BlockIO:
    """Long-lived and thread-safe. All writes share one staging buffer of `buffer_size` bytes.

    A write that fails leaves its file for the caller to remove, and nothing running.
    """

    def __init__(self, handle: AioHandle, *, buffer_size: int, double_buffer: bool) -> None:
        check_int("buffer_size", buffer_size, minimum=1)
        self.handle = handle
        self._staging = handle._staging(buffer_size, double=double_buffer, unit=UNIT)

    def write(self, path: StrPath, size: int, fill: BlockCall, *, durable: bool = True) -> None:
        """Create a file of `size` bytes, which `fill(view, offset)` provides block by block.

        `fill` is called from several threads and in any order. It must not itself write through
        this object, which could have no block left to lend.
        """
        with self._create(path, size, durable) as file:
            if size > UNIT:
                self._staging.write(file, 0, size, fill)
            elif size:
                view = memoryview(bytearray(size))
                fill(view, 0)
                file.transfer(view, 0, write=True)

    def write_memory(self, path: StrPath, view: memoryview, *, durable: bool = True) -> None:
        """Create a file from `view`, with no copy if that is aligned."""
        memory = HostMemory(byte_view(view))
        with self._create(path, memory.nbytes, durable) as file:
            if memory.nbytes <= UNIT or file.lines_up(memory.view, 0):
                file.transfer(memory.view, 0, write=True)
            else:
                self._staging.write(file, 0, memory.nbytes, memory.copy_to)

    def open(self, path: StrPath) -> DirectFile:
        """A thread-safe context manager with `size` and `read(buffer, start, stop)`."""
        return self.handle._open(path, os.O_RDONLY)

    def close(self) -> None:
        """Release the staging buffer and the handle's threads. The object stays usable."""
        self._staging.release()
        self.handle.close()

    @contextmanager
    def _create(self, path: StrPath, size: int, durable: bool) -> Iterator[DirectFile]:
        with self.handle._open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            if size > UNIT:
                file.reserve(0, size)
            yield file
            if durable:
                file.sync()
