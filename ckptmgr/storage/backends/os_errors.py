"""Turns an OSError into a StorageError that names the path, the cause and what to do."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ckptmgr.errors import CheckpointError, StorageError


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
