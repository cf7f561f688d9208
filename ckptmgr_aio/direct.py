"""An open file that uses direct I/O wherever it can, and the page cache for the rest."""

import errno
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from time import perf_counter

from ckptmgr_aio import system
from ckptmgr_aio.buffers import PAGE, address_of, round_down, round_up
from ckptmgr_aio.descriptors import Descriptors
from ckptmgr_aio.engines import BlockingEngine, Engine
from ckptmgr_aio.stats import Tally

logger = logging.getLogger(__name__)

_REFUSED = (errno.EINVAL, errno.ENOTSUP)
# Callers of `DirectFile.read` leave this much spare room on each side of a span.
_READ_UNIT = 4096


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Add `path` to errors from calls that know only a descriptor."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            error.filename = path
        raise
    except EOFError:
        raise EOFError(f"{path} ended early: it was cut short while being read") from None


class DirectFile:
    """Thread-safe transfers at offsets.

    It holds two descriptors, because O_DIRECT cannot be switched off for one call while others are
    in flight. Direct I/O that is refused, at open or at any transfer, is not tried again.
    """

    def __init__(
        self,
        path: system.StrPath,
        flags: int,
        engine: Engine,
        cached: Engine,
        tally: Tally,
        *,
        mode: int = 0o666,
        direct: bool = True,
    ) -> None:
        self.path = os.fspath(path)
        self.tally = tally
        # Buffered and direct writes must never meet in one page, whatever the disk would allow.
        self.alignment = PAGE
        self.direct = False
        self._engine, self._cached_engine = engine, cached
        self._read_unit = _READ_UNIT
        self._fd = self._direct_fd = -1
        self._descriptors = Descriptors()
        try:
            self._fd = self._descriptors.open(self.path, flags, mode)
            with naming(self.path):
                status = os.fstat(self._fd)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.path)
            self.size = status.st_size  # When it was opened.
            if direct and stat.S_ISREG(status.st_mode):
                self._open_direct(flags & (os.O_ACCMODE | os.O_NOFOLLOW), status)
        except BaseException:
            self.close()
            raise

    def _open_direct(self, flags: int, status: os.stat_result) -> None:
        needed = system.reported_alignment(self._fd)
        if needed == 0 or not hasattr(os, "O_DIRECT"):
            return
        try:
            self._direct_fd = self._descriptors.open(self.path, flags | os.O_DIRECT)
        except OSError as error:
            self._give_up_direct(error)
            return
        if needed is None:
            folder = os.path.dirname(self.path) or "."
            writes = flags & (os.O_WRONLY | os.O_RDWR)
            needed = system.probed_alignment(folder) if writes else _READ_UNIT
        self.alignment, self._read_unit = max(needed, PAGE), max(needed, _READ_UNIT)
        # The file may have been replaced between the two opens.
        self.direct = os.path.samestat(status, os.fstat(self._direct_fd))

    def _give_up_direct(self, error: OSError) -> None:
        self.direct = False
        logger.debug("No direct I/O for %s (%s); using the page cache", self.path, error.strerror)

    def lines_up(self, view: memoryview, offset: int) -> bool:
        """Whether `view` can go to `transfer` as it is, with no gain from an aligned copy."""
        return not self.direct or (address_of(view) - offset) % self.alignment == 0

    def transfer(self, view: memoryview, offset: int, *, write: bool) -> None:
        """Move `view`: the aligned middle directly, the unaligned ends via the page cache."""
        start = round_up(offset, self.alignment) - offset
        stop = round_down(offset + len(view), self.alignment) - offset
        with naming(self.path):
            if self.direct and start < stop and self.lines_up(view, offset):
                try:
                    self._move(view[start:stop], offset + start, write, direct=True)
                except OSError as error:
                    if error.errno not in _REFUSED:
                        raise
                    self._give_up_direct(error)
                else:
                    self._move(view[:start], offset, write)
                    view, offset = view[stop:], offset + stop
            self._move(view, offset, write)

    def _move(self, view: memoryview, offset: int, write: bool, *, direct: bool = False) -> None:
        if view:
            began = perf_counter()
            engine = self._engine if direct else self._cached_engine
            engine.transfer(self._direct_fd if direct else self._fd, view, offset, write=write)
            kind = ("direct_" if direct else "slow_") + ("writes" if write else "reads")
            self.tally.add(kind, len(view), perf_counter() - began)

    def read(self, buffer: memoryview, start: int, stop: int) -> memoryview:
        """The bytes from `start` to `stop`, fewer only at the file's end, somewhere in `buffer`.

        This is one call on the calling thread. It is direct if `buffer` is aligned and has room for
        the span widened to whole blocks, for which 8 KiB more than the span is enough.
        """
        if start < 0 or len(buffer) < stop - start:
            raise ValueError(f"{self.path}: {len(buffer)} bytes cannot hold {start} to {stop}")
        stop = min(stop, self.size)
        if stop <= start:
            return buffer[:0]
        skip = start % self._read_unit
        width = round_up(skip + stop - start, self._read_unit)
        began = perf_counter()
        direct = self.direct and width <= len(buffer)
        try:
            if direct:
                end = _read_up_to(self._direct_fd, buffer[:width], start - skip, stop)
                found = buffer[skip : skip + max(end - start, 0)]
            else:
                found = buffer[: _read_up_to(self._fd, buffer[: stop - start], start, stop) - start]
        except OSError as error:
            if direct and error.errno in _REFUSED:
                self._give_up_direct(error)
                return self.read(buffer, start, stop)
            error.filename = self.path
            raise
        kind = "direct_reads" if direct else "slow_reads"
        self.tally.add(kind, len(found), perf_counter() - began)
        return found

    def reserve(self, offset: int, length: int) -> None:
        """Preallocate a range. Writes that extend a file would otherwise run one at a time."""
        if self.direct and length:
            with naming(self.path):
                system.preallocate(self._fd, offset, length)

    def truncate(self, size: int) -> None:
        """Set the file's size."""
        with naming(self.path):
            os.ftruncate(self._fd, size)

    def sync(self) -> None:
        """Make the file's bytes and size durable."""
        with naming(self.path):
            system.sync(self._fd)

    def close(self) -> None:
        """Close both descriptors, even if the first one fails. No transfer may be running."""
        self._fd = self._direct_fd = -1
        with naming(self.path):
            self._descriptors.close()

    def __enter__(self) -> "DirectFile":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(OSError) if kind else nullcontext():  # An earlier error is the cause.
            self.close()


def write_private(path: system.StrPath, offset: int, view: memoryview, *, direct: bool) -> None:
    """Write `view` at `offset` on this thread. It follows no link, and a new file has mode 0600."""
    engine, flags = BlockingEngine(), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
    with DirectFile(path, flags, engine, engine, Tally(), mode=0o600, direct=direct) as file:
        file.transfer(view, offset, write=True)


def _read_up_to(fd: int, view: memoryview, offset: int, stop: int) -> int:
    """Fill `view` from `offset` until `stop` is covered or the file ends. Returns the end."""
    done = 0
    while offset + done < stop and (moved := os.preadv(fd, [view[done:]], offset + done)):
        done += moved
    return min(offset + done, stop)
