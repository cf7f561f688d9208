"""Errors by errno: a StorageError with advice for each, and restarts of a dropped upload."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptmgr.errors import CheckpointError, StorageError

logger = logging.getLogger(__name__)


def restart_if_dropped(upload: Callable[[], None]) -> None:
    """Call `upload` again, at most twice, if the server has dropped its earlier parts (ESTALE).

    A backend cannot do that within `write_parts`, whose parts are gone once they are sent.
    """
    for _ in range(2):
        try:
            return upload()
        except StorageError as error:
            if error.errno != errno.ESTALE:
                raise
            logger.warning("Starting an upload again after this error: %s", error)
    return upload()


def is_full(error: OSError) -> bool:
    """Whether the disk, or the user's quota on it, has no room left."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def as_storage_error(verb: str, path: object) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the path and the cause, with its errno."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise storage_error(verb, path, error) from error


def storage_error(verb: str, path: object, error: OSError) -> StorageError:
    """The StorageError that stands for `error`."""
    cause = os.strerror(error.errno) if error.errno else str(error) or type(error).__name__
    message = f"Cannot {verb} {path}: {cause}. {_ADVICE.get(error.errno, '')}".strip()
    return StorageError(error.errno, message) if error.errno else StorageError(message)


_ADVICE: dict[int | None, str] = {
    errno.ENOSPC: "Free some space, or keep fewer checkpoints.",
    errno.EDQUOT: "Free some space, or keep fewer checkpoints.",
    errno.EACCES: "Check the permissions of it and of its folders.",
    errno.EROFS: "Choose a folder on a disk that can be written.",
    errno.ENOENT: "Something removed it, or its folder, while it was in use.",
}
