"""The files that an import reads, as local paths. Those of a remote store are downloaded."""

from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path

from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.errors import CheckpointNotFoundError, StorageError
from ckptmgr.storage.backends import Backend
from ckptmgr.storage.backends.base import listed_size
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.resources import DRIVER_COPIES, whole_blocks
from ckptmgr.storage.io.sources import steps
from ckptmgr_aio.pool import Pool, run_all


class Inputs:
    """The files in the folder that `backend` is opened on. `stack` owns the downloads."""

    def __init__(
        self, backend: Backend, config: CheckpointConfig, progress: Progress, stack: ExitStack
    ) -> None:
        self.backend = backend
        self.config = config
        self._progress = progress
        self._stack = stack

    @cached_property
    def scratch(self) -> Path:
        """A private local folder that lasts until the import ends."""
        return self._stack.enter_context(self.backend.temporary_folder())

    @cached_property
    def folder(self) -> Path:
        """Where `fetch` leaves the files."""
        return self.backend.local_path or self.scratch / "downloads"

    def fetch(self, name: str) -> Path:
        """The local path of a file."""
        if self.backend.local_path is not None:
            if not (self.folder / name).is_file():
                raise self._missing(name)
            return self.folder / name
        if (size := listed_size(self.backend, name)) is None:
            raise self._missing(name)
        self._download(name, size, self.folder / name)
        return self.folder / name

    def _download(self, name: str, size: int, path: Path) -> None:
        limit = min(self.config.max_requests, 8)
        step = whole_blocks(min(self.config.memory_budget // (DRIVER_COPIES * limit), 16 * MIB))
        url = self.backend.url_of(name)

        def get(start: int, stop: int) -> None:
            data = self.backend.read(name, start, stop)
            if len(data) != stop - start:
                raise StorageError(f"{url} changed while it was downloaded. Import it again")
            with open(path, "r+b") as file:
                file.seek(start)
                file.write(data)
            self._progress.advance(len(data))

        with (
            as_storage_error(f"download {url} to", path),
            closing(Pool(limit, "ckptmgr-import")) as pool,
            self._progress.bar("Downloading", size),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            run_all(pool, [partial(get, *span) for span in steps(0, size, step)], limit=limit)

    def _missing(self, name: str) -> CheckpointNotFoundError:
        url = self.backend.url_of(name)
        return CheckpointNotFoundError(f"There is no file {url}. Check the path, or get it again")
