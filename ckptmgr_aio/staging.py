"""The aligned blocks through which all unaligned memory passes on its way to or from a disk."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from ckptmgr_aio.buffer_pool import BufferPool, Loan
from ckptmgr_aio.buffers import PAGE, round_down
from ckptmgr_aio.direct import DirectFile
from ckptmgr_aio.engines import Knobs
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import Permits
from ckptmgr_aio.pool import Pool, run_all

# Called with a block and its position within the range being moved.
BlockCall = Callable[[memoryview, int], object]


class Staging(ForkSafe):
    """`size` bytes, cut into blocks that are lent out, and allocated only when first needed.

    With `double`, a block is one request and there are at least two, so some fill while others
    drain. Without it there is one block, which is filled whole and then drained whole.
    Blocks are multiples of `unit`. They are cut from `memory`, if that is given.
    """

    def __init__(
        self,
        knobs: Knobs,
        pool: Pool,
        size: int,
        *,
        double: bool = True,
        unit: int = PAGE,
        memory: memoryview | None = None,
    ) -> None:
        wanted = min(knobs.block_size, size // 2) if double else size
        self.block_size = max(round_down(wanted, unit), unit)
        self.count = max(size // self.block_size, 2) if double else 1
        self._in_flight = knobs.in_flight
        # More threads than requests, so that a filled block is ready whenever one completes.
        self._lanes = min(self.count, 2 * knobs.in_flight)
        self._pool = pool
        self._memory = memory
        super().__init__()

    def _reset(self) -> None:
        size, memory = self.block_size, self._memory
        given = [memory[i * size : (i + 1) * size] for i in range(self.count)] if memory else []
        self._buffers = BufferPool(self.count * size, reversed(given))
        self._permits = Permits(self._in_flight)

    def take(self, loan: Loan | None = None) -> Loan:
        """Borrow a block, waiting until one is free."""
        loan = loan or Loan(self.block_size)
        self._buffers.request(loan)
        self._buffers.receive(loan)
        return loan

    def give_back(self, loan: Loan) -> None:
        """Return a block that the kernel is done with."""
        self._buffers.give_back(loan)

    def release(self) -> None:
        """Free the idle blocks that were allocated here."""
        if self._memory is None:
            self._buffers.trim(0)

    def transfer(self, file: DirectFile, view: memoryview, offset: int, *, write: bool) -> None:
        """Move a block, or part of one, once the disk's queue has room for it."""
        self._permits.run(file.transfer, view, offset, write=write)

    def write(self, file: DirectFile, offset: int, size: int, fill: BlockCall) -> None:
        """Write `size` bytes at `offset`, as `fill` provides them, from several threads.

        The thread that fills a block also writes it: no hand-off, and the block is still in cache.
        """

        def write_block(view: memoryview, at: int) -> None:
            began = perf_counter()
            fill(view, at - offset)
            file.tally.add("fills", len(view), perf_counter() - began)
            self.transfer(file, view, at, write=True)

        self._each_block(file, offset, size, write_block)

    def read(self, file: DirectFile, offset: int, size: int, use: BlockCall) -> None:
        """Read `size` bytes at `offset`, and pass each block to `use`, from several threads."""

        def read_block(view: memoryview, at: int) -> None:
            self.transfer(file, view, at, write=False)
            use(view, at - offset)

        self._each_block(file, offset, size, read_block)

    def _each_block(self, file: DirectFile, offset: int, size: int, call: BlockCall) -> None:
        end = offset + size

        def run(start: int) -> None:
            first, stop = max(start, offset), min(start + self.block_size, end)
            loan = Loan(self.block_size)
            try:
                call(self.take(loan).buffer[first - start : stop - start], first)
                self.give_back(loan)
            except BaseException:  # Not `finally`, since `give_back` can be interrupted too.
                self.give_back(loan)
                raise

        # Blocks start at aligned places in the file, so that memory and file line up.
        starts = range(round_down(offset, file.alignment), end, self.block_size) if size else ()
        jobs = (partial(run, start) for start in starts if start + self.block_size > offset)
        run_all(self._pool, jobs, limit=self._lanes)
