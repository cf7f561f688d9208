"""What transfers keep between operations: threads, buffers, and the handle for direct I/O."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TypeVar

from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.format.files import BLOCK
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.io.budget import Budget, capacity_for
from ckptmgr_aio import AioHandle
from ckptmgr_aio.blocks import BlockIO
from ckptmgr_aio.cancel import check_cancelled
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError
from ckptmgr_aio.pool import Pool, run_all
from ckptmgr_aio.system import CORES, sync

T = TypeVar("T")

# What a direct read needs beyond its own bytes, to start and end on a boundary of the disk.
SLACK = 8192
# Requests are sized for a backend that holds each body twice. The budget is charged what the
# backend itself says that it takes.
DRIVER_COPIES = 2


def whole_blocks(nbytes: int) -> int:
    """`nbytes` rounded down to whole blocks, and one block at least."""
    return max(nbytes - nbytes % BLOCK, BLOCK)


class IOResources(ForkSafe):
    """The threads and the memory of one Transfer. Each is made when it is first used.

    To rule out deadlock, a job borrows from the budgets in this order only: `compressed`, `coders`,
    `uploads`, `downloads`, `chunks`. It may also wait for the `cache_writers`, which borrow
    nothing.
    """

    def __init__(self, config: CheckpointConfig) -> None:
        self.config = config
        self._local = min(config.memory_budget // 4, 128 * MIB)
        #: The bytes of one read from the local disk, and how many of those are in flight.
        self.chunk = whole_blocks(min(config.aio.block_size, self._local // 2))
        in_flight = config.aio.queue_depth * config.aio.intra_op_parallelism
        self.depth = max(min(in_flight, self._local // self.chunk, 64), 1)
        self.cores = min(CORES, 8)
        #: The plain bytes that are compressed at once. That takes three times as much memory.
        self.coding_step = whole_blocks(min(2 * MIB, config.memory_budget // 16))
        # An upper bound only: each operation has its own limit, and threads start on demand.
        most = config.max_requests + 2 * config.writer.io_multiplier + self.depth + self.cores
        self.pool = Pool(4 * most, "ckptmgr-transfer")
        self.cache_writers = Pool(config.max_requests, "ckptmgr-cache")
        self._block_io: BlockIO | None = None
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self.renew_budgets()

    def renew_budgets(self) -> None:
        """Forget all loans and idle buffers. Loans that are out go back to their old budget."""
        total = self.config.memory_budget
        # A shard for each request, and scratch for each core, which also bounds the busy threads.
        self.compressed = Budget(total // 3)
        self.coders = Budget(min(self.cores * 3 * self.coding_step, total // 4))
        reserved = self.compressed.total + self.coders.total if self.config.compression else 0
        self.uploads = Budget(total - reserved)
        self.downloads = Budget(self.config.memory_budget - self._local)
        self.chunks = Budget(self.depth * capacity_for(self.chunk + SLACK))

    @property
    def block_io(self) -> BlockIO:
        """Direct I/O, as `config.aio` and `config.writer` describe it."""
        with ReleaseOnError(self._lock), self._lock:
            if self._block_io is None:
                writer = self.config.writer
                size = min(writer.io_buffer_size, whole_blocks(self.config.memory_budget // 2))
                with as_storage_error("set up", "direct I/O"):
                    handle = AioHandle(**asdict(self.config.aio))
                self._block_io = BlockIO(
                    handle, buffer_size=size, double_buffer=writer.io_buffer_double
                )
            return self._block_io

    def write_memory(self, path: Path, view: memoryview, *, durable: bool) -> None:
        """Write a new local file from aligned memory, with the configured writer."""
        if self.config.writer.type != "python":
            self.block_io.write_memory(path, view, durable=durable)
            return
        with open(path, "xb") as file:
            file.write(view)
            file.flush()
            if durable:
                sync(file.fileno())

    def run(self, jobs: Sequence[Callable[[], T]], limit: int) -> list[T]:
        """The results of `jobs`, `limit` at a time. None is running when this returns or raises.

        After a failure or a Ctrl-C the others stop at their next block, and retry no request.
        """
        try:
            return run_all(self.pool, [partial(_unless_cancelled, j) for j in jobs], limit=limit)
        except BaseException as error:
            if not isinstance(error, Exception):
                # Ctrl-C can strike between a loan and the code that would give it back.
                self.renew_budgets()
            raise

    def close(self) -> None:
        """End the threads and free the buffers. Later work takes them up again."""
        self.pool.close()
        self.cache_writers.close()
        self.renew_budgets()
        if self._block_io is not None:
            self._block_io.close()


def _unless_cancelled(job: Callable[[], T]) -> T:
    check_cancelled()
    return job()
