"""A bucket that is mounted as a local folder."""

import os
from contextlib import suppress

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends import posix
from ckptmgr.storage.backends.disk import DiskBackend, FolderGoneError
from ckptmgr.storage.backends.paths import Options, Parts, exactly, flat

_SMALL = 1 << 20


class MountBackend(DiskBackend):
    """On such a mount a rename copies or fails, and a file appears only once it is closed.

    So large files are written under their final names, as are small ones if renames fail.
    """

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        super().__init__(url, storage_options, config)
        self.local_path = None  # Direct I/O is for real disks.

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        parents = parents or not self.renames
        view = flat(data)
        if len(view) <= _SMALL:
            try:
                return super().write(path, view, parents=parents)
            except StorageError as error:
                if error.errno not in posix.UNSUPPORTED:
                    raise
        return self.write_parts(path, len(view), [view], parents=parents)

    def write_parts(self, path: str, size: int, parts: Parts, *, parents: bool = True) -> None:
        parents = parents or not self.renames
        # Not truncated, since it may be a link to a file of another checkpoint.
        with suppress(FileNotFoundError), self._failing("replace", path, FileNotFoundError):
            os.unlink(self._full(path))
        self._put_in_place(path, exactly(size, parts, self.url_of(path)), parents)

    def create(self, path: str, data: bytes) -> None:
        try:
            super().create(path, data)
        except StorageError as error:
            if error.errno not in posix.UNSUPPORTED:
                raise
            self._put_in_place(path, [flat(data)], True)

    def _put_in_place(self, path: str, parts: Parts, parents: bool) -> None:
        full = self._full(path)
        try:
            with self._writing(path):
                if parents:
                    posix.make_folders(os.path.dirname(full))
            self._fill(path, full, parts)
            with self._writing(path):
                posix.sync_folder(os.path.dirname(full))
        except FolderGoneError as error:
            raise self._gone(path, parents) from error.__cause__
