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

from ckptmgr.storage.io.sources import MemorySource
from ckptmgr_aio.buffers import aligned_buffer

if TYPE_CHECKING:
    import torch

_MADV_WIPEONFORK = 18


class Extent(NamedTuple):
    """One file within the staging buffer, and the block of its checksums."""

    name: str
    start: int
    size: int
    block: int

    def source(self, memory: memoryview) -> MemorySource:
        return MemorySource(self.name, memory[self.start : self.start + self.size], self.block)


class StagingBuffer:
    """Page-aligned memory that only grows. If `shared`, another process can map `descriptor`."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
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

    def reserve(self, nbytes: int, pin_for: "torch.device | None") -> memoryview:
        """At least `nbytes`, pinned if a device is given. Earlier views must be out of use."""
        if nbytes > len(self._view):
            self._release()
            # Untouched pages are free, so a state that grows a little costs no new mapping.
            self._view = self._allocate(nbytes + nbytes // 64 + (1 << 20))
        if pin_for is not None and self._unpin is None:
            from ckptmgr_aio.device import pin

            self._unpin = self._at_the_latest(pin(self._view, pin_for))
        return self._view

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

    def _allocate(self, nbytes: int) -> memoryview:
        if self._shared:
            os.ftruncate(self.descriptor, nbytes)
            return memoryview(mmap.mmap(self.descriptor, nbytes))
        view = aligned_buffer(nbytes)
        if sys.platform == "linux" and isinstance(view.obj, mmap.mmap):
            # Or each fork of a data loader's worker would make the next snapshot copy every page.
            with suppress(OSError):
                view.obj.madvise(_MADV_WIPEONFORK)
        return view

    def _release(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._view, self._unpin = memoryview(b""), None
