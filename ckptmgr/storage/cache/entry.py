"""The files of one checkpoint in the cache, as one save or load uses them.

A cached file has the layout of the stored one, with holes where nothing was fetched. No record says
which parts are there: each block is verified when it is read, and a hole fails like any bad block.
That makes a torn write, a killed download and two writers of the same bytes all harmless.
"""

import errno
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from ckptmgr.storage.cache import folders
from ckptmgr.storage.cache.cache import Cache
from ckptmgr_aio.direct import write_private
from ckptmgr_aio.locks import ReleaseOnError


class CachedFiles:
    """The cached files of one checkpoint, for one save or load.

    Thread-safe. After its first failure it warns and stores nothing more; it never raises.
    `expected` is how many bytes the operation may store. With 0, the entry is only read.
    """

    def __init__(self, cache: Cache, checkpoint_id: str, expected: int, *, direct: bool) -> None:
        self._cache = cache
        self._id = checkpoint_id
        self._folder = cache.folder(checkpoint_id)
        self._expected = expected
        self._direct = direct
        self._lock = threading.RLock()
        self._free = self._promised = 0
        self._closed = not expected

    def holders(self, name: str, start: int, stop: int, *, peers: bool) -> Iterator[Path]:
        """The cached files that may hold some of a range: this trainer's first, then its peers'."""
        for folder in self._cache.folders_of(self._id, peers=peers):
            data_at = next_offset(folder / name, start, os.SEEK_DATA)
            if data_at is not None and data_at < stop:
                yield folder / name

    def store(self, name: str, view: memoryview, write: Callable[[Path], None]) -> bool:
        """Keep a whole file, which `write` makes at the path that it is given."""
        with self._tolerant():
            if self._admit(len(view)):
                path = self._fresh(name)
                try:
                    write(path)
                    path.chmod(0o600)
                except FileExistsError:
                    raise
                except OSError:
                    path.unlink(missing_ok=True)
                    raise
                return True
        return False

    def put(self, name: str, offset: int, view: memoryview) -> bool:
        """Keep some bytes of a file, in place of whatever is there."""
        with self._tolerant():
            if self._admit(len(view)):
                self._make_writable(name)
                write_private(self._folder / name, offset, view, direct=self._direct)
                return True
        return False

    def link(self, name: str, checkpoint_id: str, old_name: str, size: int) -> bool:
        """Hard-link the file of an earlier checkpoint, if any trainer here holds all of it."""
        for folder in self._cache.folders_of(checkpoint_id, peers=True):
            old = folder / old_name
            if next_offset(old, 0, os.SEEK_HOLE) == size:
                with suppress(OSError):
                    os.link(old, self._fresh(name), follow_symlinks=False)
                    return True
        return False

    @property
    def usable(self) -> bool:
        """False once the cache has failed or is full, and if the entry is only read."""
        return not self._closed

    @contextmanager
    def turn(self, key: str) -> Iterator[bool]:
        """Try to take the node-wide lock for downloading `key`. False if a peer holds it.

        The OS releases a dead process's locks. A race costs only a second download, so the lock
        file is simply removed, and if it cannot be created the caller goes ahead.
        """
        from filelock import FileLock, Timeout

        name = xxh3_64_hexdigest(f"{self._id}/{key}".encode())
        path = self._cache.run_folder / folders.LOCKS / name
        with ExitStack() as held:
            busy = False
            try:
                if self.usable:
                    self._make_folders("")
                    folders.make_private(path.parent)
                    held.enter_context(FileLock(path, timeout=0, mode=0o600))
                    held.callback(_remove, path)
            except Timeout:
                busy = True
            except (OSError, NotImplementedError):
                pass
            yield not busy

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Transient: another process has cleared the entry, or is writing the same file.
            if error.errno not in (errno.ENOENT, errno.EEXIST) or not self._cache.root.is_dir():
                self._give_up(error)

    def _give_up(self, problem: object) -> None:
        self._closed = True
        self._cache.warn(problem)

    def _admit(self, nbytes: int) -> bool:
        """Count `nbytes` against the size limit. The cache is measured when room runs out."""
        cache = self._cache
        with ReleaseOnError(self._lock), self._lock:
            if self._closed:
                return False
            if self._free < nbytes and self._expected <= cache.limit:
                # Room is made in steps, since much of what is expected may be there already.
                step = min(self._expected - self._promised, cache.limit // 16)
                self._free = cache.make_room(self._id, self._promised, max(nbytes, step))
            if self._free < nbytes:
                self._give_up(f"it or its disk is full (cache_size_limit is {cache.limit} bytes)")
                return False
            self._free -= nbytes
            self._promised += nbytes
            return True

    def _make_folders(self, name: str) -> None:
        """Make the folders that lead to the file `name`."""
        if not (self._cache.is_own() and folders.is_own_folder(self._folder)):
            folders.make_run(self._cache.run_folder, self._cache.run_url)
            folders.make_private(self._cache.trainer_folder)
            folders.make_private(self._folder)
        folder = self._folder
        for part in name.split("/")[:-1]:
            folder /= part
            folders.make_private(folder)

    def _fresh(self, name: str) -> Path:
        """The path for a new file, with nothing at it."""
        self._make_folders(name)
        path = self._folder / name
        path.unlink(missing_ok=True)
        return path

    def _make_writable(self, name: str) -> None:
        """Make sure that `name` is either missing or a regular file with no other hard link."""
        path = self._folder / name
        with ReleaseOnError(self._lock), self._lock:
            self._make_folders(name)
            try:
                found = path.lstat()
            except FileNotFoundError:
                return
            if stat.S_ISDIR(found.st_mode):
                folders.remove_tree(path)
            elif not stat.S_ISREG(found.st_mode):
                path.unlink()
            elif found.st_nlink > 1:
                _unshare(path)


def next_offset(path: Path, offset: int, whence: int) -> int | None:
    """Where the next data or hole of a regular file starts, or None."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        found = os.fstat(file)
        if not stat.S_ISREG(found.st_mode) or offset >= found.st_size:
            return None
        return os.lseek(file, offset, whence)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            return None
        # This file system does not report holes.
        return offset if whence == os.SEEK_DATA else found.st_size
    finally:
        os.close(file)


def _unshare(path: Path) -> None:
    """Replace a hard link with a copy, so that a repair touches no other entry."""
    file, draft = tempfile.mkstemp(dir=path.parent, prefix=".repair-")
    os.close(file)
    try:
        shutil.copyfile(path, draft)
        os.replace(draft, path)
    finally:
        _remove(Path(draft))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
