"""What the `os` module lacks: direct I/O alignment, preallocation, full syncs, locked pages."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys
from contextlib import closing, suppress

from ckptmgr_aio.buffers import PAGE, address_of, aligned_buffer
from ckptmgr_aio.descriptors import Descriptors

StrPath = str | os.PathLike[str]

libc = ctypes.CDLL(None, use_errno=True)

_AT_EMPTY_PATH = 0x1000
_STATX_DIOALIGN = 0x2000
_STATX_SIZE = 256
_STATX_DIO_FIELDS = 152
_PROBED_SIZES = [512 << shift for shift in range(8)]
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_probed: dict[int, int] = {}

#: The cores that this process may run on.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def last_error() -> OSError:
    """The error of this thread's last failed C call."""
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def reported_alignment(fd: int) -> int | None:
    """The kernel's alignment for direct I/O on `fd`: 0 if unsupported, None if not reported."""
    answer = ctypes.create_string_buffer(_STATX_SIZE)
    if not hasattr(libc, "statx") or libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, answer):
        return None
    if not struct.unpack_from("I", answer)[0] & _STATX_DIOALIGN:
        return None
    return int(max(struct.unpack_from("II", answer, _STATX_DIO_FIELDS)))


def probed_alignment(folder: str) -> int:
    """The smallest direct write that `folder` accepts, or a page if that cannot be tried."""
    try:
        device = os.stat(folder).st_dev
        if device not in _probed:
            _probed[device] = _probe(folder)
    except (OSError, AttributeError):
        return PAGE
    return _probed[device]


def _probe(folder: str) -> int:
    with closing(Descriptors()) as descriptors:
        # A file with no name: no listing ever shows it, and no crash leaves it behind.
        fd = descriptors.open(folder, os.O_TMPFILE | os.O_WRONLY | os.O_DIRECT, 0o600)
        buffer = aligned_buffer(2 * _PROBED_SIZES[-1])
        for size in _PROBED_SIZES:
            try:
                os.pwrite(fd, buffer[size : 2 * size], size)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            else:
                return size
        return PAGE


def preallocate(fd: int, offset: int, length: int) -> None:
    """Allocate disk blocks for a range, if the file system can do that without writing.

    `os.posix_fallocate` would not do: without support it writes to every block instead.
    """
    call = getattr(libc, "fallocate64", None) or getattr(libc, "fallocate", None)
    if call is not None and call(fd, 0, ctypes.c_int64(offset), ctypes.c_int64(length)):
        error = last_error()
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise error


def sync(fd: int) -> None:
    """Make a file or a folder durable."""
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(fd)
    except OSError as error:
        # Devices, and folders on some mounts, do not support fsync.
        if error.errno not in _UNSUPPORTED or stat.S_ISREG(os.fstat(fd).st_mode):
            raise


def sync_folder(folder: str) -> None:
    """Make the names in `folder` durable. A folder without read permission is skipped."""
    with closing(Descriptors()) as descriptors:
        try:
            fd = descriptors.open(folder, os.O_RDONLY)
        except PermissionError:
            return
        sync(fd)


def lock_pages(view: memoryview) -> bool:
    """Keep `view` out of swap. False if the limit on locked memory forbids it."""
    return not libc.mlock(ctypes.c_void_p(address_of(view)), ctypes.c_size_t(len(view)))


def unlock_pages(view: memoryview) -> None:
    """Undo `lock_pages`."""
    libc.munlock(ctypes.c_void_p(address_of(view)), ctypes.c_size_t(len(view)))
