"""What all writers share, and the two simple ones that the fast one is measured against."""

import io
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any

from ckptmgr_aio import system
from ckptmgr_aio.buffers import MIB
from ckptmgr_aio.direct import naming
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.memory import HostMemory, Memory, byte_view, element_count, memory_of
from ckptmgr_aio.parts import Splitter
from ckptmgr_aio.stats import Tally, WriterStats

Run = tuple[Memory, int, int]


class Writer(io.BufferedIOBase, ForkSafe):
    """A binary file object that only appends, for one thread at a time.

    After a call has failed or was interrupted, the bytes have a hole in them. So every later call
    raises that error again, the first `close` included.
    """

    # Until a subclass has its file open, there is nothing to close.
    _ended = True

    def __init__(self, path: system.StrPath, tally: Tally, splitter: Splitter | None = None):
        self.name = os.fspath(path)
        self._tally = tally
        self._splitter = splitter
        self._position = 0
        self._failure: BaseException | None = None
        ForkSafe.__init__(self)
        self._ended = False

    def write(self, data: Any) -> int:
        """Append a bytes-like object, which may be changed as soon as this returns."""
        began = perf_counter()
        self._check_usable()
        memory = HostMemory(byte_view(data))
        start, stop = 0, memory.nbytes
        try:
            if self._splitter:
                start, stop = self._splitter.deal(memory.nbytes, memory.view)
            self._put(memory, start, stop)
        except BaseException as error:
            self._failure = error
            raise
        self._position += memory.nbytes
        self._tally.add("writes", stop - start, perf_counter() - began)
        return memory.nbytes

    def write_tensors(self, values: Iterable[Any], *, save_size: bool = False) -> int:
        """Append the bytes of tensors or storages on any device, and return how many they have.

        With `save_size` each follows its number of elements, as a little-endian int64: the layout
        of storages in the legacy form of `torch.save`.
        """
        began = perf_counter()
        self._check_usable()
        values = list(values)
        memories: list[Memory] = []
        for value in values:
            memory = memory_of(value)
            if save_size:
                memories.append(memory_of(struct.pack("<q", element_count(value))))
            memories.append(memory)
        total = sum(memory.nbytes for memory in memories)
        with self._noting_failure():
            start, stop = self._splitter.deal(total) if self._splitter else (0, total)
            self._put_all(list(_runs(memories, start, stop)))
        self._position += total
        seconds = perf_counter() - began
        self._tally.add("writes", stop - start, seconds)
        self._tally.add("storages", stop - start, seconds, count=len(values))
        return total

    def flush(self) -> None:
        """Let other readers see all bytes so far. Only `close` makes them durable."""
        began = perf_counter()
        self._check_usable()
        with self._noting_failure():
            self._flush()
        self._tally.add("writes", 0, perf_counter() - began, count=0)

    def close(self) -> None:
        """Make the file durable and release all that it holds. A second call does nothing."""
        self._end(complete=True)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.close()
            return
        failure = self._failure
        if isinstance(error, RuntimeError) and isinstance(error.__context__, KeyboardInterrupt):
            failure = error.__context__
        with suppress(Exception, type(failure or error)):
            self._end(complete=False)
        if failure is not None and failure is not error:
            # torch.save turns a failed write into a RuntimeError that names no path and no cause.
            raise failure from None

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._ended

    @property
    def stats(self) -> WriterStats:
        """Counts so far. They are final, and still there, after `close`."""
        return WriterStats(**self._tally.rates())

    def tell(self) -> int:
        """How many bytes were handed in, other writers' shares included."""
        return self._position

    def writable(self) -> bool:
        """True."""
        return True

    def _end(self, *, complete: bool) -> None:
        if self._ended:
            return
        self._ended = True
        if self._creator.is_other:  # The file is the parent's: a forked child only closes its copy.
            self._release()
            return
        began = perf_counter()
        try:
            if self._failure is not None:
                raise self._failure
            if complete and self._splitter:
                trailer = memory_of(self._splitter.trailer())
                self._put(trailer, 0, trailer.nbytes)
            self._flush()
            if complete:
                self._sync()
            # Count this time too, or the rate would measure the buffer and not the disk.
            self._tally.add("writes", 0, perf_counter() - began, count=0)
        finally:
            self._failure = None
            self._release()

    def _check_usable(self) -> None:
        if self._ended:
            raise ValueError(f"{self.name} is closed")
        if self._failure is not None:
            raise self._failure
        if self._creator.is_other:
            raise ValueError(f"{self.name} was opened before a fork; open a writer in this process")

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise

    def _put(self, memory: Memory, start: int, stop: int) -> None:
        raise NotImplementedError

    def _put_all(self, runs: list[Run]) -> None:
        for run in runs:
            self._put(*run)

    def _flush(self) -> None:
        """Hand all bytes so far to the kernel."""

    def _sync(self) -> None:
        """Make the file and its name durable."""

    def _release(self) -> None:
        """Close descriptors and free memory."""


def _runs(memories: list[Memory], start: int, stop: int) -> Iterator[Run]:
    """The pieces of `memories` that lie between `start` and `stop` of their concatenation."""
    for memory in memories:
        if max(start, 0) < min(stop, memory.nbytes):
            yield memory, max(start, 0), min(stop, memory.nbytes)
        start, stop = start - memory.nbytes, stop - memory.nbytes


class PyFileWriter(Writer):
    """Writes through the page cache. `close` makes the file durable."""

    def __init__(self, path: system.StrPath) -> None:
        self._folder = os.path.dirname(os.path.realpath(path))
        self._file = open(path, "wb")  # noqa: SIM115 - closed by _release
        super().__init__(path, Tally())

    def _put(self, memory: Memory, start: int, stop: int) -> None:
        began = perf_counter()
        with naming(self.name):
            if memory.view is not None:
                self._file.write(memory.view[start:stop])
            else:
                for at in range(start, stop, 8 * MIB):
                    chunk = memoryview(bytearray(min(8 * MIB, stop - at)))
                    memory.copy_to(chunk, at)
                    self._file.write(chunk)
        self._tally.add("slow_writes", stop - start, perf_counter() - began)

    def _flush(self) -> None:
        with naming(self.name):
            self._file.flush()

    def _sync(self) -> None:
        with naming(self.name):
            system.sync(self._file.fileno())
            system.sync_folder(self._folder)

    def _release(self) -> None:
        with naming(self.name):
            self._file.raw.close()  # Without a flush: unflushed bytes must be dropped here.


class MockFileWriter(Writer):
    """Counts bytes and discards them, which times serializing alone. It creates no file."""

    def __init__(self, path: system.StrPath = os.devnull) -> None:
        super().__init__(path, Tally())

    def _put(self, memory: Memory, start: int, stop: int) -> None:
        """Discard the bytes."""
