"""The `object` and `rename` backends: a way to publish, over the driver that the URL calls for."""

from collections.abc import Iterable, Mapping
from typing import Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.backends.base import Backend, Entry
from ckptmgr.storage.backends.drivers import open_driver
from ckptmgr.storage.backends.paths import normalize_url


class _DrivenBackend(Backend):
    def __init__(
        self, url: str, storage_options: Mapping[str, Any], config: CheckpointConfig
    ) -> None:
        self._driver = open_driver(normalize_url(url), storage_options, config, self.renames)
        self.url = self._driver.url

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        entries = self._driver.list(folder, recursive=recursive)
        return tuple(sorted(entries, key=lambda entry: entry.name))

    def read(self, path: str, start: int, stop: int) -> bytes:
        if stop <= start:  # HTTP has no empty range, and an absent file must still raise.
            return self._driver.read(path, 0, 1)[:0]
        return self._driver.read(path, start, stop)

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        self._driver.write(path, data, parents=parents or not self.renames)

    def write_parts(
        self, path: str, size: int, parts: Iterable[memoryview], *, parents: bool = True
    ) -> None:
        self._driver.write_parts(path, size, parts, parents=parents or not self.renames)

    def create(self, path: str, data: bytes) -> None:
        self._driver.create(path, data)

    def remove(self, path: str) -> None:
        self._driver.remove(path)

    def remove_folder(self, folder: str) -> None:
        self._driver.remove_folder(folder)

    def copy(self, source: str, target: str) -> bool:
        return self._driver.copy(source, target)

    def memory_to_read(self, nbytes: int) -> int:
        return self._driver.memory_to_read(nbytes)

    def memory_to_write(self, nbytes: int) -> int:
        return self._driver.memory_to_write(nbytes)

    def close(self) -> None:
        self._driver.close()

    def url_of(self, path: str) -> str:
        return self._driver.url_of(path)


class ObjectBackend(_DrivenBackend):
    """S3, GCS, Azure, a bucket mount or any other URL. Publishes by creating the manifest."""


class RenameBackend(_DrivenBackend):
    """A remote store with a true rename, such as SFTP or HDFS. Publishes by that rename."""

    renames = True

    def rename(self, source: str, target: str) -> None:
        self._driver.rename(source, target)
