"""The staging buffer: host memory that holds a snapshot, reused between saves. Needs no torch."""

import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ckptmgr.storage.io.sources import MemorySource, steps
from ckptmgr_aio.buffers import address_of, aligned_buffer, copy_bytes

if TYPE_CHECKING:
    import torch

_MADV_WIPEONFORK = 18
_MOVED_AT_ONCE = 32 << 20


class Extent(NamedTuple):
    """One file within the staging buffer, with the `widths` of its `Shard`."""

    name: str
    start: int
    size: int
    widths: bytes

    def source(self, memory: memoryview) -> MemorySource:
        return MemorySource(self.name, memory[self.start : self.start + self.size])


class StagingBuffer:
    """Page-aligned memory that only grows. After `share`, another process can map `descriptor`."""

    def __init__(self) -> None:
        self._shared: mmap.mmap | None = None
        self._descriptor: int | None = None
        self._view = memoryview(b"")
        self._unpin: Callable[[], object] | None = None
        self._close_descriptor: Callable[[], object] = lambda: None

    @property
    def descriptor(self) -> int:
        """A file with no name, so that it is not bound by the size of /dev/shm and never leaks."""
        if self._descriptor is None:
            if hasattr(os, "memfd_create"):
                self._descriptor = os.memfd_create("ckptmgr-snapshot")
            else:
                with tempfile.TemporaryFile() as file:
                    self._descriptor = os.dup(file.fileno())
            self._close_descriptor = self._at_the_latest(partial(os.close, self._descriptor))
        return self._descriptor

    @property
    def view(self) -> memoryview:
        return self._view

    def reserve(self, nbytes: int, pin_for: "torch.device | None") -> memoryview:
        """At least `nbytes`, pinned if a device is given. Earlier views must be out of use."""
        if nbytes > len(self._view):
            self._release()
            self._view = _private(_with_room(nbytes))
        if pin_for is not None and self._unpin is None:
            from ckptmgr_aio.device import pin

            self._unpin = self._at_the_latest(pin(self._view, pin_for))
        return self._view

    def share(self, nbytes: int, *, keep: bool, moved: Callable[[], object] = lambda: None) -> None:
        """Have at least `nbytes` in shared memory, with their content if `keep`.

        It calls `moved` as the content moves. Earlier views are void afterwards. If it raises
        `OSError`, nothing has changed.
        """
        if self._shared is not None and nbytes <= len(self._view):
            return
        size = max(_with_room(nbytes), os.fstat(self.descriptor).st_size)
        os.ftruncate(self.descriptor, size)
        shared = mmap.mmap(self.descriptor, size)
        old, new = self._view, memoryview(shared)
        self._release()
        self._view, self._shared = new, shared
        for start, stop in steps(0, nbytes if keep else 0, _MOVED_AT_ONCE):
            copy_bytes(new[start:stop], old[start:stop])
            _free(old[start:stop])
            moved()

    def close(self) -> None:
        self._release()
        self._descriptor = None
        self._close_descriptor()

    def _at_the_latest(self, undo: Callable[[], None]) -> Callable[[], object]:
        """`undo`, to be called once: by `close`, or else when the buffer is dropped.

        Memory that is unmapped while pinned stays registered, and CUDA would send the copies for
        whatever gets its address next to the old pages.
        """
        finalizer = weakref.finalize(self, undo)
        finalizer.atexit = False
        return finalizer

    def _release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        if self._shared is not None and hasattr(mmap, "MADV_REMOVE"):
            # A data loader's forked workers map it too, and would keep its pages in use.
            with suppress(OSError):
                self._shared.madvise(mmap.MADV_REMOVE)
        self._view, self._shared, self._unpin = memoryview(b""), None, None


def _with_room(nbytes: int) -> int:
    """Untouched pages are free, so a state that grows a little costs no new mapping."""
    return nbytes + nbytes // 64 + (1 << 20)


def _private(nbytes: int) -> memoryview:
    view = aligned_buffer(nbytes)
    if sys.platform == "linux" and isinstance(view.obj, mmap.mmap):
        # Or each fork of a data loader's worker would make the next snapshot copy every page.
        with suppress(OSError):
            view.obj.madvise(_MADV_WIPEONFORK)
    return view


def _free(part: memoryview) -> None:
    """Give the pages of a part of private memory back, so that a move takes no more memory."""
    if isinstance(region := part.obj, mmap.mmap):
        with suppress(OSError):
            start = address_of(part) - address_of(memoryview(region))
            region.madvise(mmap.MADV_DONTNEED, start, len(part))
