"""Durable and atomic steps on a mounted file system, out of its system calls."""

import errno
import os
import sys
from contextlib import suppress
from io import FileIO

#: How a file system says that it has no such call.
UNSUPPORTED = frozenset({errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL})
NO_LINK = UNSUPPORTED | {errno.EPERM, errno.EMLINK, errno.EXDEV}

_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "weka", "fuse.")

_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


def is_on_network(path: "os.PathLike[str]") -> bool:
    """Whether `path` is on a network file system. False where the system does not say."""
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        device = os.stat(path).st_dev
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith(_NETWORK_TYPES)
    return False


def write_all(file: FileIO, view: memoryview) -> None:
    while view:
        view = view[os.write(file.fileno(), view) :]


def sync(descriptor: int) -> None:
    """Make a file durable."""
    from ckptmgr_aio import system  # On demand: `ckptmgr ls` starts faster without the package.

    system.sync(descriptor)


def sync_folder(folder: str) -> None:
    """Make the names in `folder` durable, if the file system supports that."""
    from ckptmgr_aio import system

    system.sync_folder(folder)


def make_folders(folder: str) -> None:
    """Make `folder` and its parents, each durably."""
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    if parent != folder:
        make_folders(parent)
    with suppress(FileExistsError):  # A racer's folder; a file in the way fails the next step.
        os.mkdir(folder)
    sync_folder(parent)


def place_if_absent(source: str, target: str) -> None:
    """Give the file `source` the name `target`, or raise FileExistsError. `source` may remain."""
    try:
        os.link(source, target)
    except FileExistsError:
        # NFS repeats a request whose answer was lost, and then finds its own link.
        if not os.path.samefile(source, target):
            raise
    except OSError as error:
        if error.errno not in NO_LINK:
            raise
        if not _rename_without_replacing(source, target):
            _rename_under_lock(source, target)


def _rename_without_replacing(source: str, target: str) -> bool:
    """False if the system or the file system has no such rename."""
    if sys.platform != "linux":
        return False
    import ctypes

    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if call(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), _RENAME_NOREPLACE) == 0:
        return True
    code = ctypes.get_errno()
    if code not in NO_LINK:
        raise OSError(code, os.strerror(code), target)
    return False


def _rename_under_lock(source: str, target: str) -> None:
    """Exclude other threads and processes, as far as the file system's locks reach."""
    import fcntl

    descriptor = os.open(os.path.dirname(target), os.O_RDONLY)
    try:
        with suppress(OSError):  # With no locks either, it serves one writing job at a time.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            os.lstat(target)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        os.rename(source, target)
    finally:
        with suppress(OSError):  # Closing alone would leave the lock with a forked child.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
