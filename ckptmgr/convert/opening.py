"""Finds what a path and a number mean: a run, a checkpoint's own folder, or a foreign file."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import CheckpointNotFoundError, ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.retention import as_number
from ckptmgr.storage.backends import Backend, open_backend
from ckptmgr.storage.backends.paths import normalize_url, scheme_of
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.finding import number_in_name
from ckptmgr.storage.run.run import Run

Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None


@contextmanager
def open_run(
    path: Location, prefix: str, options: Options, backend: str | None, config: CheckpointConfig
) -> Iterator[Run]:
    """The run at `path`, closed when the block ends."""
    opened = open_backend(path, storage_options=options, backend=backend, config=config)
    with closing(Run(opened, prefix, config)) as run:
        yield run


def choose(run: Run, number: int | Checkpoint | None) -> CatalogEntry:
    """The checkpoint that is meant, damaged or not. Without a number it is the newest."""
    if slot := run.own_folder():
        if number is not None and as_number(number) != number_in_name(slot.path):
            raise ConfigError(f"{slot.path} is one checkpoint's folder. Leave the number out")
        slot.check_is(number)
        return slot
    if number is None:
        if found := next(run.candidates(), None):
            return found.best
        raise nothing_in(run)
    return run.existing(number)


def nothing_in(run: Run) -> CheckpointNotFoundError:
    """The error for a run that holds no checkpoint."""
    return CheckpointNotFoundError(
        f"There is no checkpoint named {run.prefix}.<number> in {run.backend.url}. "
        "Check the path and the prefix"
    )


def split(path: Location) -> tuple[str, str]:
    """The folder of a path or URL, and its name there. That is "" for a bucket or the root."""
    url = normalize_url(path)
    if scheme_of(url) is None:
        return os.path.split(url)
    scheme, _, rest = url.partition("://")
    folder, slash, name = rest.rstrip("/").rpartition("/")
    # Elsewhere the first part names a bucket or a host.
    return (f"{scheme}://{folder}", name) if slash or scheme == "memory" else (url, "")


def has_file(backend: Backend, name: str) -> bool:
    """Whether `name` is a file."""
    if backend.local_path is not None:
        return os.path.isfile(backend.local_path / name)
    # By a listing, since stores differ in what the read of a folder does.
    folder, _, own = name.rpartition("/")
    return any(entry.name == own and not entry.is_folder for entry in backend.list(folder))


def check_flags(**flags: object) -> None:
    """A string such as "false" is true, and must neither run a pickle nor replace a file."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{name} must be True or False, not {value!r}")
