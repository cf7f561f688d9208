"""Fast, atomic, verified PyTorch checkpoints on a local disk, S3, GCS or Azure.

The names in `__all__` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CoordinationError,
    CorruptCheckpointError,
    StateMismatchError,
    StorageError,
    UnsupportedFormatError,
    UnsupportedTypeError,
)

if TYPE_CHECKING:
    from ckptmgr.config import AioConfig, CheckpointConfig, WriterConfig
    from ckptmgr.convert import copy_checkpoints, export_checkpoint, import_checkpoint
    from ckptmgr.distributed.schedule import SaveSchedule
    from ckptmgr.format.checkpoint import Checkpoint, Stats
    from ckptmgr.format.event import CheckpointEvent
    from ckptmgr.format.report import ResumeReport
    from ckptmgr.manager import CheckpointManager, load, open_checkpoint, restore
    from ckptmgr.pipeline.load.checkpoint_reader import CheckpointReader
    from ckptmgr.retention import (
        Rule,
        keep_best,
        keep_every,
        keep_last,
        keep_numbers,
        keep_unscored,
        keep_within,
    )
    from ckptmgr.state.handlers.trainable import Trainable
    from ckptmgr.state.registry import register_type
    from ckptmgr.state.wrappers import PerRank, RNGState, Sharded
    from ckptmgr.storage.backends import Backend, Entry, get_backend, register_backend

__version__ = "0.2.0"

__all__ = [
    "AioConfig",
    "Backend",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointError",
    "CheckpointEvent",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointReader",
    "ConfigError",
    "CoordinationError",
    "CorruptCheckpointError",
    "Entry",
    "PerRank",
    "RNGState",
    "ResumeReport",
    "Rule",
    "SaveSchedule",
    "Sharded",
    "StateMismatchError",
    "Stats",
    "StorageError",
    "Trainable",
    "UnsupportedFormatError",
    "UnsupportedTypeError",
    "WriterConfig",
    "copy_checkpoints",
    "export_checkpoint",
    "get_backend",
    "import_checkpoint",
    "keep_best",
    "keep_every",
    "keep_last",
    "keep_numbers",
    "keep_unscored",
    "keep_within",
    "load",
    "open_checkpoint",
    "register_backend",
    "register_type",
    "restore",
]

# Imported at first use, so that the command line starts at once, and without torch.
_MODULES = {
    "config": ("AioConfig", "CheckpointConfig", "WriterConfig"),
    "convert.exporting": ("export_checkpoint",),
    "convert.importing": ("import_checkpoint",),
    "distributed.schedule": ("SaveSchedule",),
    "format.checkpoint": ("Checkpoint", "Stats"),
    "format.event": ("CheckpointEvent",),
    "format.report": ("ResumeReport",),
    "manager": ("CheckpointManager", "load", "open_checkpoint", "restore"),
    "pipeline.load.checkpoint_reader": ("CheckpointReader",),
    "retention": (
        "Rule",
        "keep_best",
        "keep_every",
        "keep_last",
        "keep_numbers",
        "keep_unscored",
        "keep_within",
    ),
    "state.handlers.trainable": ("Trainable",),
    "state.wrappers": ("PerRank", "RNGState", "Sharded"),
    "state.registry": ("register_type",),
    "storage.backends": ("Backend", "Entry", "get_backend", "register_backend"),
    "storage.replication.copy": ("copy_checkpoints",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"ckptmgr.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'ckptmgr' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
