"""A file object that fills one block while the earlier ones go to the disk."""

import os
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from ckptmgr_aio import system
from ckptmgr_aio.buffer_pool import Loan
from ckptmgr_aio.buffers import MIB, PAGE, address_of, round_down
from ckptmgr_aio.direct import naming
from ckptmgr_aio.engines import check_int
from ckptmgr_aio.handle import AioHandle
from ckptmgr_aio.locks import SafeFuture
from ckptmgr_aio.memory import Memory, memory_of
from ckptmgr_aio.parts import Splitter
from ckptmgr_aio.pool import abandon, settle
from ckptmgr_aio.stats import Tally
from ckptmgr_aio.writers import Run, Writer

if TYPE_CHECKING:
    import torch

# The final size is unknown, so the file is preallocated to twice its size, within these bounds.
_MIN_AHEAD, _MAX_AHEAD = 64 * MIB, 512 * MIB
# Smaller tensors are copied even if aligned, because together they make larger requests.
_NO_COPY_FROM = MIB


@dataclass(frozen=True, kw_only=True)
class FastFileWriterConfig:
    """How a `FastFileWriter` works. Without a `handle`, each writer has its own.

    `pinned_tensor` takes the place of a buffer of `buffer_size`, for one open writer at a time.
    With `num_parallel_writers`, all make the same calls, and each writes its share to its own path.
    """

    handle: AioHandle | None = None
    buffer_size: int = 64 * MIB
    pinned_tensor: "torch.Tensor | None" = None
    double_buffer: bool = True
    num_parallel_writers: int = 1
    writer_rank: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.handle, AioHandle | None):
            raise TypeError(f"handle must be an AioHandle or None, not {self.handle!r}")
        if not isinstance(self.double_buffer, bool):
            raise TypeError(f"double_buffer must be True or False, not {self.double_buffer!r}")
        check_int("buffer_size", self.buffer_size, minimum=1)
        check_int("num_parallel_writers", self.num_parallel_writers, minimum=1)
        check_int("writer_rank", self.writer_rank, minimum=0)
        if self.writer_rank >= self.num_parallel_writers:
            raise ValueError(
                f"writer_rank must be below num_parallel_writers ({self.num_parallel_writers}), "
                f"not {self.writer_rank}"
            )


def _aligned_part(tensor: "torch.Tensor") -> memoryview:
    view = memory_of(tensor, writable=True).view
    if view is None:
        raise ValueError("pinned_tensor must be on the CPU")
    view = view[-address_of(view) % PAGE :]
    if len(view) < 2 * PAGE:
        raise ValueError(f"pinned_tensor must hold at least two aligned pages of {PAGE} bytes")
    return view


class FastFileWriter(Writer):
    """Writes `path` with direct I/O, replacing what is there. `torch.save` accepts it."""

    def __init__(self, path: system.StrPath, config: FastFileWriterConfig | None = None) -> None:
        config = FastFileWriterConfig() if config is None else config
        if not isinstance(config, FastFileWriterConfig):
            raise TypeError(f"config must be a FastFileWriterConfig or None, not {config!r}")
        memory = None if config.pinned_tensor is None else _aligned_part(config.pinned_tensor)
        self._config = config
        self._handle = config.handle or AioHandle()
        self._staging = self._handle._staging(
            config.buffer_size if memory is None else len(memory),
            double=config.double_buffer,
            memory=memory,
        )
        self._block: Loan | None = None
        self._block_at = 0  # Where in the file the block, or the next one, begins.
        self._filled = 0
        self._flushed = 0  # The block's first bytes that are in the file already.
        self._reserved = 0
        self._draining: deque[Future[None]] = deque()
        self._folder = os.path.dirname(os.path.realpath(path))
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        self._file = self._handle._open(path, flags, Tally(self._handle._tally))
        writers = config.num_parallel_writers
        splitter = Splitter(writers, config.writer_rank) if writers > 1 else None
        super().__init__(path, self._file.tally, splitter)

    def _put(self, memory: Memory, start: int, stop: int) -> None:
        while start < stop:
            if self._block is None:
                self._block = self._staging.take()
            size = min(stop - start, self._block.size - self._filled)
            began = perf_counter()
            memory.copy_to(self._block.buffer[self._filled : self._filled + size], start)
            self._tally.add("fills", size, perf_counter() - began)
            self._filled += size
            start += size
            if self._filled == self._block.size:
                self._drain_block()

    def _put_all(self, runs: list[Run]) -> None:
        lent = False
        try:
            for memory, start, stop in runs:
                if memory.view is not None and self._needs_no_copy(memory.view[start:stop]):
                    lent = True
                    start += self._drain_memory(memory.view[start:stop])
                self._put(memory, start, stop)
        except BaseException:
            abandon(self._draining)
            raise
        if lent:  # The caller may change its tensors once this call returns.
            settle(self._draining)
            self._collect()

    def _needs_no_copy(self, view: memoryview) -> bool:
        unit = self._file.alignment
        return len(view) >= _NO_COPY_FROM and not (self._filled % unit or address_of(view) % unit)

    def _drain_memory(self, view: memoryview) -> int:
        """Send the whole pages of `view` to the disk without a copy. Returns their size."""
        self._drain_block()
        size = round_down(len(view), self._file.alignment)
        step = self._staging.block_size
        for start in range(0, size, step):
            self._drain(view[start : min(start + step, size)], self._block_at + start, None)
        self._block_at += size
        return size

    def _drain_block(self) -> None:
        if self._block is not None:
            block, self._block = self._block, None
            view = block.buffer[self._flushed : self._filled]
            self._drain(view, self._block_at + self._flushed, block)
            self._block_at += self._filled
            self._filled = self._flushed = 0

    def _drain(self, view: memoryview, offset: int, block: Loan | None) -> None:
        self._collect()
        end = offset + len(view)
        if end > self._reserved and self._file.direct:
            self._reserved = end + min(max(end, _MIN_AHEAD), _MAX_AHEAD)
            with suppress(OSError):  # The size is a guess, so the real file may still fit.
                self._file.reserve(offset, self._reserved - offset)
        # Recorded before it starts, so that a Ctrl-C cannot leave a write that nobody waits for.
        done: Future[None] = SafeFuture()
        self._draining.append(done)
        self._handle._pool.start(done, partial(self._write, view, offset, block))

    def _write(self, view: memoryview, offset: int, block: Loan | None) -> None:
        try:
            self._staging.transfer(self._file, view, offset, write=True)
        finally:
            if block is not None:
                self._staging.give_back(block)

    def _collect(self) -> None:
        """Raise the error of an earlier block, if it had one."""
        while self._draining and self._draining[0].done():
            self._draining.popleft().result()

    def _flush(self) -> None:
        if self._block is not None:
            rest = self._block.buffer[self._flushed : self._filled]
            self._staging.transfer(self._file, rest, self._block_at + self._flushed, write=True)
            # An unaligned end stays in the block, and is written again with what follows it.
            self._flushed = round_down(self._filled, self._file.alignment)
        settle(self._draining)
        self._collect()
        self._trim()

    def _trim(self) -> None:
        if self._reserved:
            self._reserved = 0
            self._file.truncate(self._block_at + self._filled)

    def _sync(self) -> None:
        self._file.sync()
        with naming(self._folder):
            system.sync_folder(self._folder)

    def _release(self) -> None:
        try:
            if not self._creator.is_other:
                abandon(self._draining)
                with suppress(OSError):  # Only after a failure is anything left to trim.
                    self._trim()
        finally:
            self._block = None
            self._draining.clear()
            self._staging.release()
            if self._config.handle is None:
                self._handle.close()
            self._file.close()
