"""Aligned memory, and copies that leave the GIL to other threads."""

import ctypes
import mmap
from contextlib import suppress

KIB = 1 << 10
MIB = 1 << 20
PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * MIB
# Below this, finding two addresses costs more than the copy.
_SHORT_COPY = 64 * KIB


class _PyBuffer(ctypes.Structure):
    """CPython's Py_buffer, of which only the first field matters here."""

    _fields_ = (("buf", ctypes.c_void_p), ("rest", ctypes.c_void_p * 15))


_get_buffer = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.py_object, ctypes.POINTER(_PyBuffer), ctypes.c_int
)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_PyBuffer))(
    ("PyBuffer_Release", ctypes.pythonapi)
)


def aligned_buffer(nbytes: int) -> memoryview:
    """Zeroed, page-aligned memory. It costs nothing until touched, and goes with its last view."""
    if nbytes < 0:
        raise ValueError(f"a buffer cannot have {nbytes} bytes")
    huge = nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
    # Private, or a forked child would write into its parent's buffers.
    region = mmap.mmap(-1, nbytes + (_HUGE_PAGE if huge else 1), flags=mmap.MAP_PRIVATE)
    view = memoryview(region)
    if not huge:
        return view[:nbytes]
    with suppress(OSError):  # A kernel built without huge pages.
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -address_of(view) % _HUGE_PAGE
    return view[start : start + nbytes]


def address_of(view: memoryview) -> int:
    """Where a contiguous view starts in memory. It may be read-only."""
    info = _PyBuffer()
    _get_buffer(view, info, 0)
    _release_buffer(info)
    return info.buf or 0


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy between two byte views of one length."""
    size = len(source)
    if size < _SHORT_COPY or size != len(target) or target.readonly:
        target[:] = source  # This also raises for a target that does not fit.
    else:
        ctypes.memmove(address_of(target), address_of(source), size)


def round_down(value: int, unit: int) -> int:
    """The largest multiple of `unit` that is at most `value`."""
    return value - value % unit


def round_up(value: int, unit: int) -> int:
    """The smallest multiple of `unit` that is at least `value`."""
    return value + -value % unit
