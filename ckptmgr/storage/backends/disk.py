"""The `disk` backend: a folder on a local disk or on NFS."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import CheckpointError, ConfigError, StorageError
from ckptmgr.storage.backends import paths, posix
from ckptmgr.storage.backends.base import Backend, BrokenLink, Entry, by_name
from ckptmgr.storage.backends.paths import Options, Parts, exactly, flat

#: Gives a scratch file its final name.
_Place = Callable[[str, str], None]

# NFS says ESTALE of what another machine has removed.
_GONE = frozenset({errno.ENOENT, errno.ESTALE})
_HOLDS_FILES = frozenset({errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR, errno.EBUSY})
_TRIES = 8
_ADVICE = {
    errno.ENOSPC: "Free some space, or keep fewer checkpoints",
    errno.EDQUOT: "Raise the quota, or keep fewer checkpoints",
    errno.EACCES: "Check the folder's owner and mode",
    errno.EPERM: "Check the folder's owner and mode",
    errno.EROFS: "Choose a path on a writable disk",
    errno.ENOTDIR: "A file stands where a folder is needed; move it or choose another path",
    errno.ENAMETOOLONG: "Choose a shorter name",
}


class DiskBackend(Backend):
    """Publishes by `os.rename`. A file is written under a scratch name, synced, then renamed."""

    renames = True

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        # storage_options are for drivers. A script may keep them while only its path changes.
        self.url = paths.normalize_url(url)
        if scheme := paths.scheme_of(self.url):
            raise ConfigError(
                f"The backend 'disk' needs a local path, not a {scheme}:// URL. "
                "Leave `backend` out, and it is chosen from the URL"
            )
        self.local_path = Path(self.url)

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        with self._failing("list", folder):
            entries = by_name(_scan(self._full(folder), "", recursive))
            if not entries:
                self._check_reachable()
            return entries

    def read(self, path: str, start: int, stop: int) -> bytes:
        with (
            self._failing("read", path, FileNotFoundError),
            open(self._full(path), "rb", opener=_open_regular) as file,
        ):
            size = os.fstat(file.fileno()).st_size
            file.seek(min(start, size))
            return file.read(max(0, min(stop, size) - start))

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        self._put_bytes(path, flat(data), os.replace, parents)

    def write_parts(self, path: str, size: int, parts: Parts, *, parents: bool = True) -> None:
        try:
            self._put(path, exactly(size, parts, self.url_of(path)), os.replace, parents)
        except FolderGoneError as error:
            raise self._gone(path, parents) from error.__cause__

    def create(self, path: str, data: bytes) -> None:
        self._put_bytes(path, flat(data), posix.place_if_absent, True)

    def remove(self, path: str) -> None:
        full = self._full(path)
        # Synced, so that a power cut cannot bring back a manifest whose files are gone.
        with suppress(FileNotFoundError), self._failing("delete", path, FileNotFoundError):
            os.unlink(full)
            posix.sync_folder(os.path.dirname(full))

    def remove_folder(self, folder: str) -> None:
        with self._failing("delete", folder):
            _remove_empty(self._full(folder))

    def rename(self, source: str, target: str) -> None:
        old, new = self._full(source), self._full(target)
        with self._failing("rename", source, FileNotFoundError):
            posix.sync_folder(old)
            posix.make_folders(os.path.dirname(new))
        try:
            with self._failing("rename", source, FileNotFoundError):
                os.rename(old, new)
        except StorageError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), new) from None
        with self._failing("sync", target):
            for parent in {os.path.dirname(old), os.path.dirname(new)}:
                posix.sync_folder(parent)

    def copy(self, source: str, target: str) -> bool:
        old, new = self._full(source), self._full(target)
        folder = os.path.dirname(new)
        with self._failing(f"link {old} to", target):
            if not self.renames:
                posix.make_folders(folder)
            try:
                _link_over(old, new)
            except OSError as error:
                if error.errno in posix.NO_LINK:
                    return False
                raise
            posix.sync_folder(folder)
        return True

    def url_of(self, path: str) -> str:
        return os.path.join(self.url, path) if path else self.url

    def _check_reachable(self) -> None:
        """Raise if the folder seems empty only because a link to it or its mount is broken."""
        for path in (self.url, *map(str, Path(self.url).parents)):
            try:
                # A stale NFS mount may still answer `stat` from its cache, but not this.
                os.scandir(path).close() if path == self.url else os.stat(path)
            except FileNotFoundError:
                if os.path.islink(path):
                    raise StorageError(
                        errno.ENXIO,
                        f"Cannot list {self.url}: {path} is a link to {os.readlink(path)}, which "
                        "is not there. Mount its disk, or create that folder if the run is new",
                    ) from None
            else:
                return

    def _full(self, path: str) -> str:
        paths.check_inside(path, self.url)
        return self.url_of(path)

    def _put_bytes(self, path: str, view: memoryview, place: _Place, parents: bool) -> None:
        # A concurrent clean-up may delete the folder, or the scratch file, during the write.
        for _ in range(_TRIES if parents else 1):
            with suppress(FolderGoneError):
                return self._put(path, [view], place, parents)
        raise self._gone(path, parents)

    def _put(self, path: str, parts: Parts, place: _Place, parents: bool) -> None:
        full = self._full(path)
        folder = os.path.dirname(full)
        scratch = os.path.join(folder, paths.scratch_name())
        if parents:
            with self._writing(path):
                posix.make_folders(folder)
        try:
            self._fill(path, scratch, parts)
            with self._writing(path, FileExistsError):
                place(scratch, full)
        finally:
            with suppress(OSError):
                os.unlink(scratch)
        with self._writing(path):
            posix.sync_folder(folder)

    def _fill(self, path: str, full: str, parts: Parts) -> None:
        """Write a new file. Errors of `parts` are the caller's own, and pass unchanged."""
        with self._writing(path, FileExistsError):
            file = open(full, "xb", buffering=0)  # noqa: SIM115
        try:
            for part in parts:
                with self._writing(path):
                    posix.write_all(file, part)
            with self._writing(path):
                posix.sync(file.fileno())
                file.close()
        except BaseException:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                os.unlink(full)
            raise

    def _gone(self, path: str, parents: bool) -> OSError:
        if not parents:
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url_of(path))
        return StorageError(
            errno.ENOENT,
            f"Cannot write {self.url_of(path)}: its folder is gone. "
            "Check for a broken link in the path, or another program that deletes there",
        )

    @contextmanager
    def _writing(self, path: str, *expected: type[OSError]) -> Iterator[None]:
        try:
            with self._failing("write", path, FileNotFoundError, *expected):
                yield
        except FileNotFoundError as error:
            raise FolderGoneError from error

    @contextmanager
    def _failing(self, verb: str, path: str, *expected: type[OSError]) -> Iterator[None]:
        """Turn all but the `expected` errors into a StorageError with the same errno."""
        try:
            yield
        except OSError as error:
            if isinstance(error, (CheckpointError, *expected)):
                raise
            if FileNotFoundError in expected and (
                error.errno in _GONE
                or (verb in ("read", "delete") and error.errno == errno.ENOTDIR)
                or (verb == "read" and error.errno == errno.EISDIR)
            ):
                raise FileNotFoundError(errno.ENOENT, error.strerror, self.url_of(path)) from error
            advice = _ADVICE.get(error.errno or 0, "Check the disk and its mount")
            message = f"Cannot {verb} {self.url_of(path)}: {error.strerror or error}. {advice}"
            raise StorageError(*((error.errno, message) if error.errno else (message,))) from error


class FolderGoneError(Exception):
    """The folder, or the file that was being written in it, is not there."""


def _open_regular(path: str, flags: int) -> int:
    """Open without waiting, since a pipe or a device in a file's place would never answer."""
    descriptor = os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise IsADirectoryError(errno.EISDIR, "Not a regular file", path)
    return descriptor


def _scan(folder: str, prefix: str, recursive: bool) -> Iterator[Entry]:
    try:
        with os.scandir(folder) as scan:
            items = tuple(scan)
    except OSError as error:
        if error.errno in _GONE:
            return
        raise
    for item in items:
        # A folder is not looked at again: renamed meanwhile, it would be missed under both names.
        if item.is_dir(follow_symlinks=not recursive):
            if recursive:
                yield from _scan(item.path, f"{prefix}{item.name}/", True)
            else:
                yield Entry(item.name, is_folder=True, modified=_modified(item))
        elif status := _status(item):
            fields = prefix + item.name, False, status.st_size, status.st_mtime
            if not stat.S_ISLNK(status.st_mode):
                yield Entry(*fields)
                continue
            with suppress(FileNotFoundError):
                yield BrokenLink(*fields, os.readlink(item.path))


def _status(item: os.DirEntry[str]) -> os.stat_result | None:
    """That of the file, or of the link itself if it leads nowhere. None if it has vanished."""
    for follow in (True, False):
        try:
            return item.stat(follow_symlinks=follow)
        except OSError as error:
            if error.errno not in _GONE and error.errno != errno.ELOOP:
                raise
    return None


def _modified(item: os.DirEntry[str]) -> float | None:
    status = _status(item)
    return status.st_mtime if status else None


def _remove_empty(folder: str) -> None:
    try:
        if os.path.islink(folder):
            return
        with os.scandir(folder) as scan:
            below = [item.path for item in scan if item.is_dir(follow_symlinks=False)]
        for path in below:
            _remove_empty(path)
        os.rmdir(folder)
    except OSError as error:
        if error.errno not in _GONE | _HOLDS_FILES:
            raise


def _link_over(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        if not os.path.samefile(source, target):
            os.unlink(target)
            os.link(source, target)
