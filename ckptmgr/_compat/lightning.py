"""Private names of Lightning's `Trainer` and `ModelCheckpoint`."""

from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from operator import attrgetter
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.trainer.connectors import checkpoint_connector

from ckptmgr.errors import ConfigError

TRAINER_NAMES = (
    "_checkpoint_connector.resume_start",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._get_loops_state_dict",
    "fit_loop._data_fetcher",
    "fit_loop._combined_loader",
    "fit_loop._load_combined_loader_states",
    "fit_loop.on_advance_start",
    "fit_loop.restarted_mid_epoch",
    "fit_loop.reset_restart_stage",
    "fit_loop.epoch_loop.batch_progress.reset_on_run",
    "fit_loop.epoch_loop.on_run_start",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop.run",
    "fit_loop.epoch_loop.val_loop.increment_progress_to_evaluation_end",
)
CALLBACK_NAMES = (
    "_every_n_train_steps",
    "_every_n_epochs",
    "_train_time_interval",
    "_last_global_step_saved",
    "_should_save_on_train_epoch_end",
    "_find_last_checkpoints",
)
MODULE_NAMES = {
    saving: ("pl_load", "_default_map_location"),
    checkpoint_connector: ("_CheckpointConnector.resume_start",),
}


def check_names(trainer: Trainer) -> None:
    """Raise before training starts if a name is gone. Set or overridden, it would fail silently."""
    _require(trainer, TRAINER_NAMES)
    _require(ModelCheckpoint(), CALLBACK_NAMES)


def _require(owner: Any, names: tuple[str, ...]) -> None:
    for name in names:
        try:
            attrgetter(name)(owner)
        except AttributeError:
            label = getattr(owner, "__name__", type(owner).__name__)
            raise ConfigError(
                f"This version of Lightning has no {label}.{name}, which ckptmgr builds on. "
                'Install the version that the extra "lightning" asks for.'
            ) from None


def wrap_readers(load: Callable[..., Any], resume: Callable[..., None]) -> None:
    """Route the two calls by which Lightning reads a path. Each gets the original first.

    `load` serves `load_from_checkpoint`, and `resume` the `ckpt_path` of every trainer.
    """
    for module, names in MODULE_NAMES.items():
        _require(module, names)
    _wrap(saving, "pl_load", load)
    _wrap(checkpoint_connector._CheckpointConnector, "resume_start", resume)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def keeps_devices(map_location: Any) -> bool:
    """Whether `load_from_checkpoint` would leave a tensor of the CPU where it is."""
    return map_location is saving._default_map_location or str(map_location) in ("None", "cpu")


class CheckpointCallback(ModelCheckpoint):
    """A `ModelCheckpoint` that shows its schedule, and notes when `ckpt_path="last"` is used."""

    #: Whether Lightning has asked for the last checkpoint. It was told `LAST`.
    _wants_last = False

    @property
    def _saved_step(self) -> int:
        """The step of the last save. Lightning's own logger reads it too."""
        return self._last_global_step_saved

    @_saved_step.setter
    def _saved_step(self, step: int) -> None:
        self._last_global_step_saved = step

    def _schedule(self) -> tuple[int, int, timedelta | None]:
        """After how many steps, epochs and how much time it saves. 0 and None mean never."""
        return self._every_n_train_steps, self._every_n_epochs, self._train_time_interval

    def _saves_at_epoch_end(self, trainer: Trainer) -> bool:
        return self._should_save_on_train_epoch_end(trainer)

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        self._wants_last = True
        return {LAST}


# Lightning wants a file that exists for "last". Nothing opens this one.
LAST = __file__


def connector(trainer: Trainer) -> Any:
    """The object whose `resume_start` loads a checkpoint, and whose `dump_checkpoint` makes one."""
    return trainer._checkpoint_connector


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint


def set_loaded_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint


def loops_state(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._get_loops_state_dict()


def val_loop(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop


def validates_next(trainer: Trainer) -> bool:
    """Whether a validation follows the training batch that has just ended."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


#: Methods of the fit loop: the first call of an epoch, and the last before new loaders are opened.
EPOCH_START, NEW_LOADERS = "on_advance_start", "_load_combined_loader_states"
#: The method of the epoch loop that opens the loaders again, unless it is the first epoch of a fit.
OPEN_LOADERS = "on_run_start"
#: The method of the validation loop by which a resume passes over a validation.
SKIP_VALIDATION = "increment_progress_to_evaluation_end"


def train_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def batches_taken(trainer: Trainer) -> int:
    """How many batches of this epoch the training has had."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def starts_next_epoch(trainer: Trainer) -> bool:
    """Whether a resume from an epoch's last batch has moved on, and still takes it for that epoch.

    Lightning would skip the next one's start, and so save positions that resume too early.
    """
    done: Any = trainer.fit_loop.epoch_progress.total
    return trainer.fit_loop.restarted_mid_epoch and done.processed == done.started


def loader_states(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The dict whose "combined_loader" has the states of the stateful training loaders."""
    return checkpoint["loops"]["fit_loop"]["state_dict"]  # type: ignore[no-any-return]
