"""Reads and writes of tensors and buffers at file offsets, blocking or in the background."""

import atexit
import errno
import logging
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, get_args

from ckptmgr_aio.buffers import MIB, PAGE
from ckptmgr_aio.direct import DirectFile
from ckptmgr_aio.engines import Engine, EngineName, Knobs, ThreadEngine, check_int
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.memory import Memory, memory_of
from ckptmgr_aio.native import NativeEngine
from ckptmgr_aio.pool import Pool, settle
from ckptmgr_aio.staging import Staging
from ckptmgr_aio.stats import IOStats, Tally
from ckptmgr_aio.system import StrPath, sync_folder

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

# `auto` takes the native engine for blocks below this size, and threads from it on. A thread costs
# the same for each block whatever its size. `benchmarks/aio.py` measures both engines at both ends.
NATIVE_BELOW = 4 * MIB
_MAX_BOUNCE = 256 * MIB


class AioHandle(ForkSafe):
    """Direct I/O with several blocks in flight. Thread-safe, and a context manager.

    A transfer is cut into requests of `block_size` bytes, shared among `intra_op_parallelism`
    queues of `queue_depth` requests. On the native engine, `single_submit` makes one system call
    for each request instead of each batch, and `overlap_events` refills a queue as requests
    complete instead of once it is empty.
    """

    def __init__(
        self,
        block_size: int = 8 * MIB,
        queue_depth: int = 8,
        single_submit: bool = False,
        overlap_events: bool = True,
        intra_op_parallelism: int = 1,
        engine: EngineName = "auto",
    ) -> None:
        knobs = Knobs(block_size, queue_depth, single_submit, overlap_events, intra_op_parallelism)
        self.knobs = knobs
        self._pool = Pool(2 * knobs.in_flight, "ckptmgr-aio")
        self._background = Pool(queue_depth, "ckptmgr-aio-request")
        self._threads = ThreadEngine(knobs, self._pool)
        self._engine = self._choose_engine(engine)
        self._bounce = self._staging(min(knobs.in_flight * block_size, _MAX_BOUNCE))
        self._tally = Tally()
        self._alignment = PAGE
        self._locked: dict[int, Callable[[], None]] = {}
        super().__init__()
        _handles.add(self)

    def _reset(self) -> None:
        self._pending: dict[Future[int], None] = {}  # An ordered set, which needs no lock.

    def _choose_engine(self, name: EngineName) -> Engine:
        if name not in get_args(EngineName):
            raise ValueError(f"engine must be 'auto', 'native' or 'threads', not {name!r}")
        if name == "threads" or (name == "auto" and self.knobs.block_size >= NATIVE_BELOW):
            return self._threads
        try:
            return NativeEngine(self.knobs, self._pool)
        except OSError as error:
            if name == "native":
                reason = f"No native I/O here ({error.strerror}); use engine 'auto' or 'threads'"
                raise OSError(error.errno, reason) from None
            logger.info("No native I/O here (%s); using threads", error.strerror)
            return self._threads

    @property
    def engine(self) -> EngineName:
        """The engine in use: "native" or "threads"."""
        return self._engine.name

    @property
    def alignment(self) -> int:
        """Addresses, offsets and lengths that are multiples of this move with no copy.

        It is a page, or more once a file was opened whose disk asks for more.
        """
        return self._alignment

    @property
    def stats(self) -> IOStats:
        """All that went through this handle, by the path that it took."""
        return IOStats(**self._tally.rates())

    def pread(self, buffer: Any, path: StrPath, offset: int = 0, *, validate: bool = False) -> int:
        """Fill `buffer` from `offset` of the file, and return its size in bytes.

        Raises EOFError, with `buffer` unchanged, if the file is too short. With `validate`, the
        range is read a second time and compared.
        """
        return self._request(buffer, path, offset, validate, False, write=False)()

    def pwrite(
        self,
        buffer: Any,
        path: StrPath,
        offset: int = 0,
        *,
        validate: bool = False,
        durable: bool = False,
    ) -> int:
        """Write `buffer` at `offset`, creating the file if need be, and return its size in bytes.

        The rest of the file stays. With `validate`, the range is read back and compared. With
        `durable`, the file and its name are synced.
        """
        return self._request(buffer, path, offset, validate, durable, write=True)()

    def async_pread(
        self, buffer: Any, path: StrPath, offset: int = 0, *, validate: bool = False
    ) -> "Future[int]":
        """Start a `pread`. Leave `buffer` alone until `wait` returns or the future is done."""
        return self._start(self._request(buffer, path, offset, validate, False, write=False))

    def async_pwrite(
        self,
        buffer: Any,
        path: StrPath,
        offset: int = 0,
        *,
        validate: bool = False,
        durable: bool = False,
    ) -> "Future[int]":
        """Start a `pwrite`. Leave `buffer` alone until `wait` returns or the future is done."""
        return self._start(self._request(buffer, path, offset, validate, durable, write=True))

    def wait(self) -> int:
        """Wait for the requests started since the last `wait`, and return how many there were.

        The first error among them is raised once all have ended, and so is a Ctrl-C.
        """
        pending = self._pending.copy()
        settle(pending)
        for future in pending:
            self._pending.pop(future, None)
        return len([future.result() for future in pending if not future.cancelled()])

    def new_cpu_locked_tensor(
        self, numel: int, dtype: "torch.dtype | torch.Tensor | None" = None
    ) -> "torch.Tensor":
        """A zeroed, aligned, page-locked tensor of `dtype` (or a tensor's dtype; default uint8).

        If the limit on locked memory is too low, the tensor is not locked but still works.
        """
        import torch

        from ckptmgr_aio.tensors import locked_tensor

        check_int("numel", numel, minimum=1)
        kind = dtype.dtype if isinstance(dtype, torch.Tensor) else dtype or torch.uint8
        tensor, unlock = locked_tensor(numel, kind)
        self._locked[tensor.data_ptr()] = unlock
        return tensor

    def free_cpu_locked_tensor(self, tensor: "torch.Tensor") -> None:
        """Unlock a tensor from `new_cpu_locked_tensor`. Its memory goes with its last reference."""
        unlock = self._locked.pop(tensor.data_ptr(), None)
        if unlock is None:
            raise ValueError("this tensor is not from this handle, or was freed already")
        settle(self._pending.copy())
        unlock()

    def close(self) -> None:
        """`wait`, then release threads, buffers and locked pages. The handle stays usable."""
        try:
            self.wait()
        finally:
            self._background.close()
            self._pool.close()
            self._bounce.release()
            while self._locked:
                self._locked.popitem()[1]()

    def __enter__(self) -> "AioHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # This package's writers and readers use `_open`, `_staging`, `_pool` and `_tally`.

    def _open(self, path: StrPath, flags: int, tally: Tally | None = None) -> DirectFile:
        # Native requests on the page cache would run one by one, inside the submitting call.
        file = DirectFile(path, flags, self._engine, self._threads, tally or self._tally)
        self._alignment = max(self._alignment, file.alignment)
        return file

    def _staging(self, size: int, **options: Any) -> Staging:
        return Staging(self.knobs, self._pool, size, **options)

    def _start(self, request: Callable[[], int]) -> "Future[int]":
        future = self._background.submit(request)
        self._pending[future] = None
        return future

    def _request(
        self, data: Any, path: StrPath, offset: int, check: bool, sync: bool, *, write: bool
    ) -> Callable[[], int]:
        """Check the arguments on the caller's thread, and return the call that does the I/O."""
        check_int("offset", offset, minimum=0)
        memory, name = memory_of(data, writable=not write), _full(path)
        flags = os.O_CREAT | (os.O_RDWR if check else os.O_WRONLY) if write else os.O_RDONLY
        size = memory.nbytes

        def run() -> int:
            with self._open(name, flags) as file:
                if offset + size > file.size:
                    if not write:
                        raise EOFError(
                            f"{name} has {file.size} bytes, too few to read {size} at {offset}"
                        )
                    file.reserve(offset, size)
                if memory.view is not None and file.lines_up(memory.view, offset):
                    file.transfer(memory.view, offset, write=write)
                elif write:
                    self._bounce.write(file, offset, size, memory.copy_to)
                else:
                    self._bounce.read(file, offset, size, memory.copy_from)
                if sync:
                    file.sync()
                    sync_folder(os.path.dirname(name))
                if check:
                    self._compare(file, memory, offset)
            return size

        return run

    def _compare(self, file: DirectFile, memory: Memory, offset: int) -> None:
        def compare(found: memoryview, start: int) -> None:
            expected = bytearray(len(found))
            memory.copy_to(memoryview(expected), start)
            if expected != found:
                reason = f"File and memory differ in the {len(found)} bytes at {offset + start}"
                raise OSError(errno.EIO, reason, file.path)

        self._bounce.read(file, offset, memory.nbytes, compare)


def _full(path: StrPath) -> str:
    """`path` made absolute, since the working folder may change before a request runs."""
    name = os.fsdecode(path)
    return name if os.path.isabs(name) else os.path.join(os.getcwd(), name)


_handles: weakref.WeakSet[AioHandle] = weakref.WeakSet()


@atexit.register
def _finish_requests() -> None:
    """Requests run on daemon threads, which the exit would otherwise cut off halfway."""
    for handle in list(_handles):
        try:
            handle.wait()
        except (OSError, EOFError) as error:
            logger.error("An async request failed, and wait() was never called: %s", error)
