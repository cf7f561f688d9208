"""memory://, on the store of fsspec's own memory file system, so that other code sees the files."""

import errno
import os

from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.base import Backend, Entry, by_name
from ckptmgr.storage.backends.paths import Options, Parts, check_inside, exactly, join


class MemoryBackend(Backend):
    """Each step is one operation on a dict, so it is atomic with no lock that a fork could hold."""

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        self._root = url.partition("://")[2].strip("/")
        self._fs = MemoryFileSystem()
        self.url = f"memory://{self._root}"

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        prefix = self._key(folder).rstrip("/") + "/"
        entries = set()
        for key, file in self._fs.store.copy().items():
            if key.startswith(prefix):
                name = key.removeprefix(prefix)
                if "/" in name and not recursive:
                    entries.add(Entry(name.partition("/")[0], is_folder=True))
                else:
                    entries.add(Entry(name, False, len(file.getvalue()), file.modified.timestamp()))
        return by_name(entries)

    def read(self, path: str, start: int, stop: int) -> bytes:
        file = self._fs.store.get(self._key(path))
        if file is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url_of(path))
        content: bytes = file.getvalue()
        return content[start:stop]

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        key = self._key(path)
        self._fs.store[key] = MemoryFile(self._fs, key, bytes(data))

    def write_parts(self, path: str, size: int, parts: Parts, *, parents: bool = True) -> None:
        self.write(path, b"".join(bytes(part) for part in exactly(size, parts, self.url_of(path))))

    def create(self, path: str, data: bytes) -> None:
        key = self._key(path)
        file = MemoryFile(self._fs, key, data)
        if self._fs.store.setdefault(key, file) is not file:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.url_of(path))

    def remove(self, path: str) -> None:
        self._fs.store.pop(self._key(path), None)

    def copy(self, source: str, target: str) -> bool:
        file = self._fs.store.get(self._key(source))
        if file is None:
            raise StorageError(errno.ENOENT, f"Cannot copy {self.url_of(source)}: it is gone")
        self.write(target, file.getvalue())
        return True

    def url_of(self, path: str) -> str:
        return f"memory://{join(self._root, path)}"

    def _key(self, path: str) -> str:
        check_inside(path, self.url)
        return f"/{join(self._root, path)}"
