"""Checkpoints of a Transformers `Trainer` in a `CheckpointManager`. Provisional."""

from ckptmgr._compat.transformers import METHODS, wrap_methods
from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.integrations._common import Origin, Saves, needs_extra
from ckptmgr.manager import CheckpointManager
from ckptmgr.storage.backends.paths import Location

with needs_extra("transformers"):
    from transformers import Trainer

    from ckptmgr.integrations._transformers_hooks import TrainerHooks
    from ckptmgr.integrations._transformers_pretrained import Pretrained
    from ckptmgr.integrations._transformers_setup import check_setup

__all__ = ["Pretrained", "attach"]


def attach(
    trainer: Trainer, manager: CheckpointManager, *, init_from: Location | Checkpoint | None = None
) -> None:
    """Make `trainer` store its checkpoints in `manager`, and `trainer.train()` resume from there.

    `trainer` may be of any subclass. It saves when its arguments say, and uploads run in the
    background. The manager's `keep` alone decides which checkpoints stay.

    `train(resume_from_checkpoint=...)` then takes None for the newest intact checkpoint if there is
    one, True to require one, False to start afresh, a number, a `Checkpoint` or its path for that
    one, or the path of a folder that Transformers wrote.

    While the run is empty, the training starts from `init_from`: another run, one of its
    checkpoints, or the Trainer's own. Of a run that no Trainer made, it takes the weights alone.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"attach takes a transformers.Trainer first, not {trainer!r}.")
    if "_ckptmgr" in vars(trainer):
        raise ConfigError("This Trainer has a manager already. For a second copy, use mirrors.")
    check_setup(trainer)
    saves = Saves(manager)
    hooks = TrainerHooks(trainer, saves, None if init_from is None else Origin(manager, init_from))
    # A callback can neither choose where to resume, nor see a save that a signal asked for.
    wrap_methods(trainer, **{key: getattr(hooks, key) for key in METHODS})
    vars(trainer)["_ckptmgr"] = hooks
