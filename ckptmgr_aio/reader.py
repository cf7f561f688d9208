"""A seekable file object that reads ahead with direct I/O, from one file or from parts."""

import errno
import io
import os
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from ckptmgr_aio.buffer_pool import Loan
from ckptmgr_aio.buffers import MIB, copy_bytes
from ckptmgr_aio.engines import check_int
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.handle import AioHandle
from ckptmgr_aio.locks import SafeFuture
from ckptmgr_aio.memory import byte_view
from ckptmgr_aio.parts import Joiner, read_part
from ckptmgr_aio.pool import abandon
from ckptmgr_aio.stats import IOStats, Tally
from ckptmgr_aio.system import StrPath


class _Window(ForkSafe):
    """The block of a file that is being read, and the blocks being read ahead."""

    def __init__(self, handle: AioHandle, path: StrPath, size: int, tally: Tally) -> None:
        self._pool = handle._pool
        self._staging = handle._staging(size)
        self.file = handle._open(path, os.O_RDONLY, tally)
        super().__init__()

    def _reset(self) -> None:
        self._blocks: dict[int, tuple[Loan, Future[None]]] = {}
        self._index = -2
        self._current: memoryview | None = None
        self._reach = 1

    def at(self, offset: int) -> memoryview:
        """The bytes from `offset` to the end of its block, valid until the next call."""
        index, within = divmod(offset, self._staging.block_size)
        if index != self._index or self._current is None:
            self._current = None
            self._current = self._move_to(index)
        return self._current[within:]

    def read(self, offset: int, length: int) -> bytes:
        """A range within the file."""
        data = bytearray()
        while len(data) < length:
            data += self.at(offset + len(data))[: length - len(data)]
        return bytes(data)

    def _move_to(self, index: int) -> memoryview:
        # Sequential reads widen the window. A seek narrows it, so that it costs one block.
        onward = index == self._index + 1 or index in self._blocks
        self._reach = min(4 * self._reach, self._staging.count) if onward else 1
        self._index = index
        size = self._staging.block_size
        wanted = range(index, min(index + self._reach, -(-self.file.size // size)))
        try:
            self._drop([old for old in self._blocks if old not in wanted])
            for new in wanted:
                if new not in self._blocks:
                    self._fetch(new)
            block, done = self._blocks[index]
            done.result()
        except BaseException:
            self._drop(list(self._blocks))  # So that another attempt asks the disk again.
            self._staging._reset()  # A Ctrl-C may have lost a borrowed block.
            raise
        return block.buffer[: self.file.size - index * size]

    def _fetch(self, index: int) -> None:
        offset = index * self._staging.block_size
        block, done = self._blocks[index] = self._staging.take(), SafeFuture()
        view = block.buffer[: self.file.size - offset]
        self._pool.start(
            done, partial(self._staging.transfer, self.file, view, offset, write=False)
        )

    def _drop(self, indexes: list[int]) -> None:
        abandon([self._blocks[index][1] for index in indexes])
        for index in indexes:
            self._staging.give_back(self._blocks.pop(index)[0])

    def close(self) -> None:
        """Close the file once no read is in flight."""
        try:
            self._drop(list(self._blocks))
        finally:
            self._current = None
            self._staging.release()
            self.file.close()


class FastFileReader(io.BufferedIOBase):
    """Reads a file, or the parts that parallel writers made of one. `torch.load` accepts it.

    It reads up to `buffer_size` bytes ahead, and is for one thread at a time.
    """

    def __init__(
        self,
        path: StrPath | Iterable[StrPath],
        *,
        handle: AioHandle | None = None,
        buffer_size: int = 64 * MIB,
    ) -> None:
        self._resources = ExitStack()
        check_int("buffer_size", buffer_size, minimum=1)
        single = isinstance(path, str | bytes | os.PathLike)
        paths: list[Any] = [path] if single else list(path)  # type: ignore[arg-type]
        if not paths:
            raise ValueError("the list of parts to read is empty")
        self.name = os.fspath(paths[0])
        self._position = 0
        self._windows: list[_Window] = []
        with ExitStack() as resources:
            handle = handle or resources.enter_context(AioHandle())
            self._tally = Tally(handle._tally)
            for each in paths:
                self._windows.append(_Window(handle, each, buffer_size // len(paths), self._tally))
                resources.callback(self._windows[-1].close)
            self._joiner = None if single else self._join()
            self._resources = resources.pop_all()
        self.size = self._joiner.size if self._joiner else self._windows[0].file.size

    def _join(self) -> Joiner | None:
        parts = []
        for window in self._windows:
            part = read_part(window.file.path, window.file.size, window.read)
            if part is not None:
                parts.append(part)
            elif len(self._windows) > 1:
                raise ValueError(
                    f"{window.file.path} is not a whole part: it was not made by one of several "
                    "parallel writers, or that writer did not finish"
                )
        return Joiner(parts) if parts else None  # The only writer of a file adds no trailer.

    @property
    def stats(self) -> IOStats:
        """Which path the bytes took, those read ahead included."""
        return IOStats(**self._tally.rates())

    def _available(self) -> memoryview:
        """Some of the bytes at the position; none only at the end."""
        if self.closed:
            raise ValueError(f"{self.name} is closed")
        if self._position >= self.size:
            return memoryview(b"")
        if self._joiner is None:
            return self._windows[0].at(self._position)
        part, offset, length = self._joiner.locate(self._position)
        return self._windows[part].at(offset)[:length]

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer`, or as much of it as the file has left, and return how much that was."""
        view = byte_view(buffer, writable=True)
        done = 0
        while done < len(view) and (piece := self._available()[: len(view) - done]):
            copy_bytes(view[done : done + len(piece)], piece)
            done += len(piece)
            self._position += len(piece)
        return done

    def read(self, size: int | None = -1) -> bytes:
        """The next `size` bytes, or all that are left."""
        wanted = self.size if size is None or size < 0 else size
        pieces = []
        while wanted and (piece := self._available()[:wanted]):
            pieces.append(bytes(piece))
            wanted -= len(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def read1(self, size: int | None = -1) -> bytes:
        """Like `read`, but no further than the current block."""
        at_hand = len(self._available())
        return self.read(at_hand if size is None or size < 0 else min(size, at_hand))

    def peek(self, size: int = 0) -> bytes:
        """Some of the next bytes, without moving on. It spares `readline` a call for each byte."""
        return bytes(self._available()[: max(size, 256)])

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move to `offset` from the start, the position or the end, and return the new position."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        if whence not in origins:
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        if origins[whence] + offset < 0:
            raise OSError(errno.EINVAL, "Cannot seek to before the start", self.name)
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        """The position."""
        return self._position

    def readable(self) -> bool:
        """True."""
        return True

    def seekable(self) -> bool:
        """True."""
        return True

    def close(self) -> None:
        """Release descriptors and memory. A second call does nothing."""
        try:
            self._resources.close()
        finally:
            super().close()
