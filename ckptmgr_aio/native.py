"""Linux's native asynchronous I/O, through its system calls: no libaio, nothing to compile."""

import ctypes
import errno
import logging
import os
import platform
import struct
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from ckptmgr_aio.buffers import address_of, round_up
from ckptmgr_aio.engines import EngineName, Knobs, ThreadEngine, stalled
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.pool import Pool, run_all
from ckptmgr_aio.system import last_error, libc

logger = logging.getLogger(__name__)

# The system calls io_setup, io_destroy, io_submit and io_getevents.
_NUMBERS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
# struct iocb: data, key and flags (unused), opcode, priority, fd, buffer, length, offset, unused.
_IOCB = struct.Struct("=Q8xH2xIQQq16x")
# struct io_event: data, the iocb (unused), result, unused.
_EVENT = struct.Struct("=Q8xq8x")
_MAX_IDLE_CONTEXTS = 64


def _syscall(number: int, *args: int) -> int:
    result: int = libc.syscall(ctypes.c_long(number), *map(ctypes.c_long, args))
    if result < 0:
        raise last_error()
    return result


class Context:
    """One kernel queue of `depth` requests, used by one thread at a time."""

    def __init__(self, depth: int) -> None:
        numbers = _NUMBERS.get(platform.machine())
        if sys.platform != "linux" or numbers is None or sys.maxsize < 1 << 32:
            raise OSError(errno.ENOSYS, "It needs 64-bit Linux on x86-64 or aarch64")
        setup, self._destroy, self._submit, self._getevents = numbers
        identity = ctypes.c_long()
        _syscall(setup, depth, ctypes.addressof(identity))
        self._id = identity.value
        self._iocbs = ctypes.create_string_buffer(depth * _IOCB.size)
        self._events = ctypes.create_string_buffer(depth * _EVENT.size)
        first = ctypes.addressof(self._iocbs)
        self._pointers = (ctypes.c_void_p * depth)(*(first + i * _IOCB.size for i in range(depth)))

    def submit(self, fd: int, write: bool, requests: Sequence[tuple[int, int, int]]) -> int:
        """Queue (address, length, offset) requests in one call. Returns how many were taken."""
        for slot, (address, length, offset) in enumerate(requests):
            _IOCB.pack_into(
                self._iocbs, slot * _IOCB.size, offset, write, fd, address, length, offset
            )
        pointers = ctypes.addressof(self._pointers)
        return _syscall(self._submit, self._id, len(requests), pointers)

    def reap(self, at_least: int, at_most: int) -> list[tuple[int, int]]:
        """Wait for (offset, result) of finished requests. A signal may cut the wait short."""
        events = ctypes.addressof(self._events)
        try:
            count = _syscall(self._getevents, self._id, at_least, at_most, events, 0)
        except InterruptedError:
            return []
        return [_EVENT.unpack_from(self._events, i * _EVENT.size) for i in range(count)]

    def destroy(self) -> None:
        """End the queue. The kernel returns once no request is in flight, whatever signals come."""
        libc.syscall(ctypes.c_long(self._destroy), ctypes.c_long(self._id))


class _Contexts(ForkSafe):
    """Idle contexts by depth. All handles share them, as destroying one takes tens of ms."""

    def _reset(self) -> None:  # A child inherits none of its parent's contexts.
        self.idle: defaultdict[int, list[Context]] = defaultdict(list)

    def take(self, depth: int) -> Context:
        try:
            return self.idle[depth].pop()
        except IndexError:
            return Context(depth)

    def give_back(self, depth: int, context: Context) -> None:
        if len(self.idle[depth]) < _MAX_IDLE_CONTEXTS:
            self.idle[depth].append(context)
        else:
            context.destroy()


_contexts = _Contexts()


class NativeEngine:
    """`intra_op_parallelism` threads, each with a share of the range and a queue of its own.

    Making one raises OSError where the kernel has no such I/O, or refuses it.
    """

    name: EngineName = "native"

    def __init__(self, knobs: Knobs, pool: Pool) -> None:
        self._knobs = knobs
        self._pool = pool
        _contexts.give_back(knobs.queue_depth, _contexts.take(knobs.queue_depth))

    def transfer(self, fd: int, view: memoryview, offset: int, *, write: bool) -> None:
        """See `Engine`."""
        threads = self._knobs.intra_op_parallelism
        share = round_up(-(-len(view) // threads) or 1, self._knobs.block_size)
        jobs = (
            partial(self._transfer_share, fd, view[start : start + share], offset + start, write)
            for start in range(0, len(view), share)
        )
        run_all(self._pool, jobs, limit=threads)

    def _transfer_share(self, fd: int, view: memoryview, offset: int, write: bool) -> None:
        try:
            context = _contexts.take(self._knobs.queue_depth)
        except OSError as error:  # The machine's limit, fs.aio-max-nr, is shared by all processes.
            logger.debug("No further native queue (%s); using threads for this transfer", error)
            ThreadEngine(self._knobs, self._pool).transfer(fd, view, offset, write=write)
            return
        try:
            self._pump(context, fd, view, offset, write)
        except BaseException:
            context.destroy()  # This frame keeps `view` alive until the kernel is done with it.
            raise
        _contexts.give_back(self._knobs.queue_depth, context)

    def _pump(self, context: Context, fd: int, view: memoryview, offset: int, write: bool) -> None:
        knobs = self._knobs
        base, end = address_of(view) - offset, offset + len(view)
        # A stack of (offset, length), so that the rest of a short transfer goes next.
        todo = [
            (at, min(knobs.block_size, end - at)) for at in range(offset, end, knobs.block_size)
        ]
        todo.reverse()
        flying: dict[int, int] = {}
        while todo or flying:
            while todo and len(flying) < knobs.queue_depth:
                room = 1 if knobs.single_submit else knobs.queue_depth - len(flying)
                batch = [(base + at, length, at) for at, length in reversed(todo[-room:])]
                try:
                    taken = context.submit(fd, write, batch)
                except BlockingIOError:
                    if not flying:
                        raise
                    break
                flying.update(todo.pop() for _ in range(taken))
            goal = len(flying) - 1 if knobs.overlap_events else 0
            while len(flying) > goal:
                for at, moved in context.reap(len(flying) - goal, len(flying)):
                    if moved <= 0:
                        raise OSError(-moved, os.strerror(-moved)) if moved else stalled(write)
                    if rest := flying.pop(at) - moved:
                        todo.append((at + moved, rest))
