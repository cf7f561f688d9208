"""Private names of Lightning's `Trainer` and `ModelCheckpoint`."""

from datetime import timedelta
from operator import attrgetter
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptmgr.errors import ConfigError

TRAINER_NAMES = (
    "_checkpoint_connector.resume_start",
    "_checkpoint_connector.dump_checkpoint",
    "_checkpoint_connector._loaded_checkpoint",
    "_checkpoint_connector._get_loops_state_dict",
    "fit_loop._data_fetcher",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop.val_loop.run",
)
CALLBACK_NAMES = (
    "_every_n_train_steps",
    "_every_n_epochs",
    "_train_time_interval",
    "_last_global_step_saved",
    "_should_save_on_train_epoch_end",
    "_find_last_checkpoints",
)


def check_names(trainer: Trainer) -> None:
    """Raise before training starts if a name is gone. Set or overridden, it would fail silently."""
    for owner, names in ((trainer, TRAINER_NAMES), (ModelCheckpoint(), CALLBACK_NAMES)):
        for name in names:
            try:
                attrgetter(name)(owner)
            except AttributeError:
                raise ConfigError(
                    f"This version of Lightning has no {type(owner).__name__}.{name}, which "
                    'ckptmgr builds on. Install the version that the extra "lightning" asks for.'
                ) from None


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
