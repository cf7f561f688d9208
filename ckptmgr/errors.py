"""The errors of ckptmgr: one flat family, each member also the builtin that fits it."""

from collections.abc import Sequence
from typing import Any


class CheckpointError(Exception):
    """The base of every error that ckptmgr raises on purpose."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """Storage answered, and does not hold the checkpoint that was asked for."""


class CorruptCheckpointError(CheckpointError, ValueError):
    """A checkpoint is damaged: a file is missing, cut short, malformed or fails its checksum."""


class UnsupportedFormatError(CheckpointError, ValueError):
    """A checkpoint was written in a newer format than this version reads."""


class StateMismatchError(CheckpointError, ValueError):
    """The objects do not fit the checkpoint, or differ between ranks that should agree."""


class UnsupportedTypeError(CheckpointError, TypeError):
    """A value cannot be saved, or cannot be loaded safely."""


class StorageError(CheckpointError, OSError):
    """A store or a disk failed, refused, or gave no answer in time."""


class CoordinationError(CheckpointError, RuntimeError):
    """Another rank raised, died, never called, or disagrees."""


class ConfigError(CheckpointError, ValueError):
    """An argument or a configuration value is wrong."""


def listed(names: Sequence[Any], limit: int = 8) -> str:
    """Names for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(repr(name)[:200] for name in names[:limit]) + more or "none"
