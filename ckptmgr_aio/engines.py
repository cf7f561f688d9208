"""The interface of an I/O engine, and the two engines built on `pread` and `pwrite`."""

import errno
import os
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from ckptmgr_aio.pool import Pool, run_all

EngineName = Literal["auto", "native", "threads"]


@dataclass(frozen=True)
class Knobs:
    """How a transfer is cut into requests and queued."""

    block_size: int
    queue_depth: int
    single_submit: bool
    overlap_events: bool
    intra_op_parallelism: int

    def __post_init__(self) -> None:
        for name in ("block_size", "queue_depth", "intra_op_parallelism"):
            check_int(name, getattr(self, name), minimum=1)
        for name in ("single_submit", "overlap_events"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.block_size % 4096:
            raise ValueError(f"block_size must be a multiple of 4096, not {self.block_size}")

    @property
    def in_flight(self) -> int:
        """The requests that one transfer may have in the disk's queue."""
        return self.queue_depth * self.intra_op_parallelism


def check_int(name: str, value: object, *, minimum: int) -> None:
    """Raise unless the argument `name` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value.__index__() < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


class Engine(Protocol):
    """Moves one range between memory and a file, many blocks at a time."""

    name: EngineName

    def transfer(self, fd: int, view: memoryview, offset: int, *, write: bool) -> None:
        """Move all of `view`, or raise. Either way the kernel is then done with `view`."""


def stalled(write: bool) -> Exception:
    """The error for a request that moved no byte."""
    return OSError(errno.EIO, "The disk accepted no bytes") if write else EOFError()


def transfer_block(fd: int, view: memoryview, offset: int, write: bool) -> None:
    """Move all of `view` on the calling thread, going on after short transfers."""
    while view:
        moved = os.pwrite(fd, view, offset) if write else os.preadv(fd, [view], offset)
        if not moved:
            raise stalled(write)
        view, offset = view[moved:], offset + moved


class BlockingEngine:
    """One blocking call, on the calling thread."""

    name: EngineName = "threads"
    transfer = staticmethod(transfer_block)


class ThreadEngine:
    """One blocking call for each block, on as many threads as requests may be in flight."""

    name: EngineName = "threads"

    def __init__(self, knobs: Knobs, pool: Pool) -> None:
        self._knobs = knobs
        self._pool = pool

    def transfer(self, fd: int, view: memoryview, offset: int, *, write: bool) -> None:
        """See `Engine`."""
        size = self._knobs.block_size
        if len(view) <= size:
            transfer_block(fd, view, offset, write)
            return
        jobs = (
            partial(transfer_block, fd, view[start : start + size], offset + start, write)
            for start in range(0, len(view), size)
        )
        run_all(self._pool, jobs, limit=self._knobs.in_flight)
