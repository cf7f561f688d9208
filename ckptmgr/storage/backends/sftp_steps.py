"""Steps on an open SFTP channel. Each is one try, and raises what paramiko raises."""

import errno
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ckptmgr._compat.paramiko import fsync
from ckptmgr.storage.backends.base import BrokenLink, Entry
from ckptmgr.storage.backends.paths import scratch_name
from ckptmgr.storage.backends.retry import Failure, FailureKind

_PACKET = 32 << 10
_WINDOW = 128 * _PACKET


def beside(full: str) -> str:
    return posixpath.join(posixpath.dirname(full), scratch_name())


def _is_refusal(error: OSError) -> bool:
    """SFTP has one answer, "failure", for a name in use, a full disk and much else."""
    return type(error) is OSError and error.errno is None and "Socket is closed" not in str(error)


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not _is_refusal(error) and not isinstance(error, PermissionError):
            raise


def _exists(ftp: Any, full: str) -> bool:
    try:
        ftp.stat(full)
    except FileNotFoundError:
        return False
    return True


def scan(ftp: Any, folder: str, prefix: str, recursive: bool) -> Iterator[Entry]:
    for item in _items(ftp, folder):
        name, full = prefix + item.filename, posixpath.join(folder, item.filename)
        status, is_link = item, stat.S_ISLNK(item.st_mode)
        if is_link:
            with suppress(FileNotFoundError):
                status = ftp.stat(full)
        if stat.S_ISLNK(status.st_mode):
            yield BrokenLink(name, False, status.st_size, status.st_mtime, _target(ftp, full))
        elif not stat.S_ISDIR(status.st_mode):
            yield Entry(name, False, status.st_size, status.st_mtime)
        elif not recursive:
            yield Entry(name, True, 0, status.st_mtime)
        elif not is_link:
            yield from scan(ftp, full, f"{name}/", True)


def check_reachable(ftp: Any, folder: str) -> None:
    """Raise if `folder` seems absent only because a link on the way to it leads nowhere."""
    while folder != "/" and not _exists(ftp, folder):
        with suppress(FileNotFoundError):
            if stat.S_ISLNK(ftp.lstat(folder).st_mode):
                cause = f"{folder} is a link to {_target(ftp, folder)}, which is not there"
                raise Failure(FailureKind.FATAL, cause, errno.ENXIO)
        folder = posixpath.dirname(folder)


def _target(ftp: Any, link: str) -> str:
    """A server that confines its users may refuse to tell."""
    with suppress(FileNotFoundError), _unless_refused():
        return str(ftp.readlink(link))
    return "another place"


def _items(ftp: Any, folder: str) -> Any:
    """Some servers say that a folder is absent when only a name in it has vanished."""
    for _ in range(20):
        try:
            return ftp.listdir_attr(folder)
        except FileNotFoundError:
            try:
                if not stat.S_ISDIR(ftp.stat(folder).st_mode):
                    raise NotADirectoryError("a file stands where a folder is needed") from None
            except FileNotFoundError:
                return []
    raise Failure(FailureKind.TRANSIENT, "the folder kept changing")


def _make_folders(ftp: Any, folder: str) -> None:
    if folder == "/" or _exists(ftp, folder):
        return
    _make_folders(ftp, posixpath.dirname(folder))
    try:
        ftp.mkdir(folder)
    except OSError:
        if not _exists(ftp, folder):
            raise


def fill(ftp: Any, full: str, view: memoryview, parents: bool) -> None:
    with open_at(ftp, full, 0, parents) as file:
        write(ftp, file, view, durable=True)


def open_at(ftp: Any, full: str, offset: int, parents: bool) -> Any:
    """A new file or, after a broken connection, the one whose first `offset` bytes were sent."""
    if offset:
        with suppress(FileNotFoundError), _unless_refused():
            if ftp.stat(full).st_size >= offset:
                file = ftp.open(full, "r+b")
                file.seek(offset)
                return file
        raise Failure(FailureKind.FATAL, "the server cannot continue the upload", errno.ESTALE)
    try:
        return ftp.open(full, "wb")
    except FileNotFoundError:
        if not parents:
            raise
    _make_folders(ftp, posixpath.dirname(full))
    return ftp.open(full, "wb")


def write(ftp: Any, file: Any, view: memoryview, *, durable: bool) -> None:
    for start in range(0, len(view), _PACKET):
        stop = start + _PACKET
        # paramiko looks at the answers to pipelined writes only at a write that is not.
        file.set_pipelined(stop < len(view) and stop % _WINDOW != 0)
        file.write(view[start:stop].tobytes())
    if durable:
        _sync(ftp, file)


def _sync(ftp: Any, file: Any) -> None:
    try:
        fsync(ftp, file)
    except OSError as error:
        if not _is_unsupported(error):
            raise


def _is_unsupported(error: OSError) -> bool:
    return _is_refusal(error) and "support" in str(error).lower()


def rename(ftp: Any, old: str, new: str) -> None:
    try:
        ftp.posix_rename(old, new)
    except OSError as error:
        if not _is_unsupported(error):
            raise
        # The protocol's own rename is as atomic, but replaces nothing.
        with suppress(FileNotFoundError), _unless_refused():
            (ftp.rmdir if stat.S_ISDIR(ftp.stat(old).st_mode) else ftp.remove)(new)
        ftp.rename(old, new)


def place_if_absent(ftp: Any, scratch: str, full: str) -> None:
    if _exists(ftp, full):  # Some servers' rename replaces, against the protocol.
        raise FileExistsError(full)
    try:
        ftp.rename(scratch, full)
    except OSError as error:
        if not _is_refusal(error):
            raise
        if _exists(ftp, full):
            raise FileExistsError(full) from None
        ftp.rename(scratch, full)  # What was in the way has gone again.


def remove_empty(ftp: Any, folder: str) -> None:
    for item in _items(ftp, folder):
        if stat.S_ISDIR(item.st_mode):
            remove_empty(ftp, posixpath.join(folder, item.filename))
    try:
        ftp.rmdir(folder)
    except OSError as error:
        if not _is_refusal(error) and not isinstance(error, FileNotFoundError):
            raise


def read(ftp: Any, full: str, start: int, stop: int) -> bytes:
    with ftp.open(full, "rb") as file:
        end = min(stop, file.stat().st_size)
        packets = [(at, min(_PACKET, end - at)) for at in range(start, end, _PACKET)]
        if len(packets) > 1:
            content = b"".join(file.readv(packets))
        else:
            file.seek(start)
            content = file.read(end - start) if packets else b""
        # paramiko takes a lost connection for the end of the file.
        if len(content) < end - start:
            raise Failure(FailureKind.TRANSIENT, "the file ended early")
        return content


def move_folder(ftp: Any, old: str, new: str) -> None:
    ftp.stat(old)
    if _exists(ftp, new) and any(scan(ftp, new, "", False)):  # Some servers would merge the two.
        raise FileExistsError(new)
    _make_folders(ftp, posixpath.dirname(new))
    try:
        rename(ftp, old, new)
    except OSError as error:
        if _is_refusal(error) and any(scan(ftp, new, "", False)):
            raise FileExistsError(new) from None
        raise
    # OpenSSH can sync a folder that is opened as a file. Other servers refuse to open it.
    with _unless_refused(), ftp.open(posixpath.dirname(new), "rb") as parent:
        _sync(ftp, parent)
