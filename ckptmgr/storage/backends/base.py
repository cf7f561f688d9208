"""What the commit and the transfers need from a store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.backends.paths import Options
from ckptmgr.storage.backends.temporary import temporary_folder

if TYPE_CHECKING:
    from typing_extensions import Self

#: A bucket's driver sends parts of this size as they are, and gathers smaller ones into one.
PART_SIZE = 16 << 20


@dataclass(frozen=True)
class Entry:
    """A file or a folder in a listing. `modified` is in Unix seconds, by the store's clock."""

    name: str
    is_folder: bool = False
    size: int = 0
    modified: float | None = None


@dataclass(frozen=True)
class BrokenLink(Entry):
    """A symbolic link whose `target` is not there, as when its disk is not mounted."""

    target: str = ""


def by_name(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """A listing in the order of its names."""
    return tuple(sorted(entries, key=lambda entry: entry.name))


class Backend(ABC):
    """A store, opened on one folder. Opening it makes no request and writes nothing.

    Paths are literal, relative to that folder and joined by "/"; "" is the folder itself.
    Every method is thread-safe, works after a fork, answers from the store and never from a cache,
    and has done its retries when it returns. It raises `FileNotFoundError` or `FileExistsError`
    where it says so, and `StorageError` for every other failure.
    """

    #: True if a checkpoint is published by `rename`, False if by `create` of its manifest.
    renames: bool = False
    #: The folder, if it is on a mounted disk. Large files then go through direct I/O, not a cache.
    local_path: Path | None = None
    #: The folder as messages and records show it: absolute, without secrets or a trailing slash.
    url: str

    _opened_with: Callable[[], object]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Self":
        backend = super().__new__(cls)
        backend._opened_with = partial(cls, *args, **kwargs)
        return backend

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the call that opened it, since connections cannot be pickled."""
        return self._opened_with, ()

    @abstractmethod
    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None: ...

    @abstractmethod
    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        """What is directly in `folder` or, if `recursive`, every file below it.

        Names are relative to `folder`. An absent folder is empty; an absent bucket raises.
        """

    @abstractmethod
    def read(self, path: str, start: int, stop: int) -> bytes:
        """The bytes `start:stop`, fewer only if the file ends. Raises `FileNotFoundError`."""

    def read_into(self, path: str, start: int, view: memoryview) -> int:
        """Like `read`, into `view`. Returns the count of bytes, and keeps no reference to it."""
        data = memoryview(self.read(path, start, start + len(view)))[: len(view)]
        view[: len(data)] = data
        return len(data)

    @abstractmethod
    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        """Store a file durably, replacing any that is there.

        Where folders are real and `parents` is false, an absent one raises `FileNotFoundError`.
        """

    @abstractmethod
    def write_parts(
        self, path: str, size: int, parts: Iterable[memoryview], *, parents: bool = True
    ) -> None:
        """Like `write`, for a file too large for memory. Each part is valid until the next."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> None:
        """Store a small file durably, with its folders, only if it is absent.

        Raises `FileExistsError`, also when an earlier try of this call succeeded but its response
        was lost.
        """

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete one file. An absent one is fine."""

    def remove_batch(self, paths: Sequence[str]) -> Sequence[str]:
        """Delete many files in few requests, in any order. Returns those left for `remove`."""
        return paths

    def check_writable(self) -> None:  # noqa: B027
        """Raise `ConfigError`, without a request, if this kind of store can only be read."""

    def remove_folder(self, folder: str) -> None:  # noqa: B027
        """Delete `folder` and the folders below it, as far as they hold no file."""

    def rename(self, source: str, target: str) -> None:
        """Move a folder atomically and durably, with all that is in it. Needed if `renames`.

        Raises `FileExistsError` if `target` holds anything, `FileNotFoundError` without `source`.
        """
        raise NotImplementedError

    def copy(self, source: str, target: str) -> bool:
        """Link or copy a file within the store, and wait for it. False if the store cannot.

        If `renames`, it makes no folder: if the folder is gone, the save has lost its claim.
        """
        return False

    def memory_to_read(self, nbytes: int) -> int:
        """The most memory that a `read` of `nbytes` takes, its result included."""
        return 2 * nbytes

    def memory_to_write(self, nbytes: int) -> int:
        """The most memory that it takes to `write` `nbytes`, or one part, beyond the caller's."""
        return 2 * nbytes

    def temporary_folder(self) -> AbstractContextManager[Path]:
        """A private local folder, removed with its content when this process ends the block."""
        return temporary_folder()

    def close(self) -> None:  # noqa: B027
        """Release connections. A later call opens them again."""

    def _report_retries(self, report: Callable[[str], None]) -> None:  # noqa: B027
        """Have `report` told of each request that is tried again. Only remote backends retry."""

    def url_of(self, path: str) -> str:
        """`path` as messages and records show it."""
        return f"{self.url}/{path}" if path else self.url


def listed_size(backend: Backend, path: str) -> int | None:
    """A file's size, or None if it is absent or a folder.

    By a listing of its folder: stores differ in what the read of a folder does, and a directory
    bucket lists no other prefix.
    """
    folder, _, name = path.rpartition("/")
    return next((e.size for e in backend.list(folder) if e.name == name and not e.is_folder), None)
