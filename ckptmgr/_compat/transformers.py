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
