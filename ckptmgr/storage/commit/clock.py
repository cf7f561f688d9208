"""The store's clock, by which claims grow stale. This machine's may be hours off."""

import math
import os
import time

from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.os_errors import as_storage_error, is_full
from ckptmgr.storage.catalog.catalog import Catalog


class StoreClock:
    """Tells the store's time from the time stamp of a file that was just written."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._offset: float | None = None

    def learn(self, modified: float | None) -> None:
        """Take the stamp of a file as the present. It lags, so claims seem younger, not older."""
        if modified is not None:
            self._offset = modified - time.monotonic()

    def forget(self) -> None:
        self._offset = None

    def now(self, *, may_write: bool = True) -> float:
        """Unix seconds. If the store's time is unknown, write a probe file, or use local time."""
        if self._offset is None:
            if not may_write:
                return time.time()
            self._probe()
        offset = self._offset
        # If the store would not tell, no claim counts as old.
        return -math.inf if offset is None else offset + time.monotonic()

    def remove_probe(self) -> None:
        backend, folder = self._catalog.backend, self._catalog.layout.clock
        for entry in backend.list(folder):
            backend.remove(f"{folder}/{entry.name}")
        backend.remove_folder(folder)

    def _probe(self) -> None:
        backend, folder = self._catalog.backend, self._catalog.layout.clock
        # Another collector may take the file away before it is listed.
        for _ in range(5):
            try:
                backend.write(f"{folder}/now", b"")
            except StorageError as error:
                if not is_full(error) or backend.local_path is None:
                    raise
                # Touching the run's folder takes no space.
                with as_storage_error("touch", backend.local_path):
                    os.utime(backend.local_path)
                    self.learn(backend.local_path.stat().st_mtime)
                break
            if entries := backend.list(folder):
                self.learn(entries[-1].modified)
                break
        self.remove_probe()
