"""Keeps an export out of checkpoints' folders, where it could replace or add files."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ckptmgr.config import CheckpointConfig
from ckptmgr.convert.arguments import split
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.format.index import INDEX
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.paths import Location, Options, normalize_url, scheme_of
from ckptmgr.storage.run.run import Run, open_run


def refuse_checkpoint_folder(
    target: Location, is_folder: bool, source: Run, options: Options | None
) -> None:
    """Raise if `target` is, or lies within, a checkpoint's folder.

    That is a folder of any name with a checkpoint's files, or one whose name belongs to the run
    `source`: a save under way, or a checkpoint yet to come.
    """
    own = re.compile(rf"{re.escape(source.prefix)}\.\d+(\.tmp)?")
    run = _resolved(source.backend.url)
    nearest = _resolved(target if is_folder else split(target)[0])
    for folder in _upwards(nearest):
        parent, name = split(folder)
        is_runs = parent == run and own.fullmatch(name)
        if is_runs or _holds_checkpoint(folder, options, source.config, folder == nearest):
            raise ConfigError(
                f"{name or 'The target'} is a checkpoint's folder, and an export never writes into "
                "one. Choose a path outside it"
            )


def _resolved(path: Location) -> str:
    url = normalize_url(path)
    return os.path.realpath(url) if scheme_of(url) is None else url.rstrip("/") or url


def _upwards(folder: str) -> Iterator[str]:
    while True:
        yield folder
        folder, name = split(folder)
        if not name:
            return


def _holds_checkpoint(
    folder: str, options: Options | None, config: CheckpointConfig, is_nearest: bool
) -> bool:
    try:
        with open_run(folder, "checkpoint", options, None, config) as run:
            # A folder far above may be huge, so it is listed only if it has one of these files.
            for name in (MANIFEST, INDEX):
                with suppress(FileNotFoundError):
                    run.backend.read(name, 0, 1)
                    return run.catalog.names(run_only=False).is_checkpoint
    except StorageError as error:
        # A store may serve nothing above the target, and credentials may allow no reads. But an
        # outage must not pass for the answer about the folder that is about to be written.
        if is_nearest and error.errno not in (errno.EACCES, errno.ENOTDIR, errno.EISDIR):
            raise
    return False
