"""Private names of Transformers' `Trainer`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ckptmgr.errors import ConfigError

METHODS = {
    "train": "train",
    "run_epoch": "_run_epoch",
    "end_step": "_maybe_log_save_evaluate",
    "write": "_save_checkpoint",
    "finalize": "_finalize_training",
    "count_steps": "set_initial_training_values",
    "init_state": "_init_training_state",
    "prepare": "_prepare_for_training",
    "write_model": "save_model",
    "write_optimizer": "_save_optimizer_and_scheduler",
    "load_model": "_load_from_checkpoint",
    "load_best": "_load_best_model",
}


def wrap_methods(trainer: Any, **wrappers: Callable[..., Any]) -> None:
    """Replace methods of this trainer, by their keys in `METHODS`. Each wrapper gets the original.

    If one is missing, it raises and replaces none.
    """
    if missing := [METHODS[key] for key in wrappers if not hasattr(trainer, METHODS[key])]:
        raise ConfigError(
            f"This version of Transformers has no Trainer.{missing[0]}, which ckptmgr builds on. "
            'Install the version that the extra "transformers" asks for.'
        )
    for key, wrapper in wrappers.items():
        setattr(trainer, METHODS[key], partial(wrapper, getattr(trainer, METHODS[key])))


def method(trainer: Any, key: str) -> Any:
    """A method of a trainer or of its class, by its key in `METHODS`."""
    return getattr(trainer, METHODS[key])


def is_overridden(trainer: Any, key: str) -> bool:
    """Whether a subclass of `Trainer` defines that method anew."""
    return sum(METHODS[key] in vars(cls) for cls in type(trainer).__mro__) > 1
