"""Local folders that last for one operation, and belong to the process that made them."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptmgr.errors import StorageError

logger = logging.getLogger(__name__)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it stays when a forked child exits or collects garbage."""
    from ckptmgr_aio.forks import Creator  # On demand, so that `ls` starts fast.

    creator = Creator()
    try:
        folder = tempfile.mkdtemp(prefix="ckptmgr-")
    except OSError as error:
        raise StorageError(
            error.errno,
            f"Cannot make the temporary folder {error.filename or 'of this process'}: "
            f"{error.strerror}. Set TMPDIR to a folder that can be written, and has room",
        ) from error
    try:
        yield Path(folder)
    finally:
        if not creator.is_other:
            _remove(folder)


def _remove(folder: str) -> None:
    """A failure only warns: by now the save may be committed."""
    shutil.rmtree(folder, ignore_errors=True)
    if not os.path.lexists(folder):
        return
    try:
        _open_up(folder)
        shutil.rmtree(folder)
    except OSError as error:
        logger.warning("Could not remove the temporary folder %s: %s", folder, error)


def _open_up(folder: str) -> None:
    """A user's `serialize` may have copied a read-only tree."""
    if os.path.isdir(folder) and not os.path.islink(folder):
        with suppress(OSError):
            os.chmod(folder, 0o700)
        for name in os.listdir(folder):
            _open_up(os.path.join(folder, name))
