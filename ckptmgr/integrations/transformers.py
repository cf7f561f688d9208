"""Checkpoints of a Transformers `Trainer` in a `CheckpointManager`. Provisional."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptmgr._compat.transformers import wrap_methods
from ckptmgr.errors import CheckpointNotFoundError, ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.integrations._common import Saves, best_is_gone, needs_extra, numbers_in
from ckptmgr.manager import CheckpointManager

with needs_extra("transformers"):
    from transformers import Trainer
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

    from ckptmgr.integrations import _transformers_folders as folders

__all__ = ["attach"]

logger = logging.getLogger(__name__)

Method = Callable[..., Any]


def attach(trainer: Trainer, manager: CheckpointManager) -> None:
    """Make `trainer` store its checkpoints in `manager`, and `trainer.train()` resume from there.

    `trainer` may be of any subclass. It saves when its arguments say, and uploads run in the
    background. The manager's `keep` alone decides which checkpoints stay.

    `train(resume_from_checkpoint=...)` then takes None for the newest intact checkpoint if there is
    one, True to require one, False to start afresh, a number or a `Checkpoint` for that one, or
    the path of a folder that Transformers wrote.
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"attach takes a transformers.Trainer first, not {trainer!r}.")
    if "_ckptmgr" in vars(trainer):
        raise ConfigError("This Trainer has a manager already. For a second copy, use mirrors.")
    _check(trainer)
    hooks = _TrainerHooks(trainer, Saves(manager))
    # A callback can neither choose where to resume, nor see a save that a signal asked for.
    wrap_methods(
        trainer,
        train=hooks.train,
        run_epoch=hooks.run_epoch,
        end_step=hooks.end_step,
        write=hooks.write,
        finalize=hooks.finalize,
    )
    vars(trainer)["_ckptmgr"] = hooks


def _check(trainer: Trainer) -> None:
    args = trainer.args
    sharded = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "a model that Transformers has sharded": trainer.is_distributed_loading_by_transformers,
        "parallelism_config": getattr(trainer.accelerator, "parallelism_config", None),
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        "XLA": is_torch_xla_available(),
    }
    for name, used in sharded.items():
        if used:
            raise ConfigError(
                f"ckptmgr's adapter for the Trainer does not support {name}, whose checkpoints are "
                "laid out in their own way. Use one device or DDP, or the Trainer's own saves."
            )
    if args.save_only_model:
        raise ConfigError(
            "With save_only_model, a resume would go on with a fresh optimizer. Switch it off, and "
            "export the weights with trainer.save_model."
        )
    if args.enable_jit_checkpoint and args.world_size > 1:
        raise ConfigError(
            "enable_jit_checkpoint works on one process only: a save needs every rank at the same "
            "step, and each has its own timer. Switch it off."
        )


class _TrainerHooks:
    """Each public method wraps a method of the trainer, which it gets as `inner`.

    The trainer writes its usual local folder, and `_store` saves that once the step's metrics are
    known. All of it runs on the training thread, and every rank makes the same calls.
    """

    def __init__(self, trainer: Trainer, saves: Saves) -> None:
        self._trainer, self._saves = trainer, saves
        self._reset()

    def _reset(self) -> None:
        self._unstored: int | None = None
        self._last_stored: int | None = None
        self._best_step: int | None = None
        #: The steps whose local folders this training wrote and still has.
        self._local: set[int] = set()
        self._download: Path | None = None

    def train(
        self, inner: Method, resume_from_checkpoint: Any = None, *rest: Any, **options: Any
    ) -> Any:
        args = self._trainer.args
        if (rest[0] if rest else options.get("trial")) is not None:
            raise ConfigError(
                "The trials of a hyperparameter_search would resume from each other's checkpoints. "
                "Search with a Trainer that has no manager attached."
            )
        _check(self._trainer)
        self._saves.check_ranks(args.world_size)
        if args.save_strategy == "no":
            logger.warning('save_strategy is "no": %r gets no checkpoint.', self._saves.manager)
        limit, args.save_total_limit = args.save_total_limit, None
        if limit:
            logger.warning(
                "save_total_limit is ignored, because the manager owns retention. For the same "
                "effect, pass it keep=%d.",
                limit,
            )
        self._reset()
        try:
            return inner(self._resume(resume_from_checkpoint), *rest, **options)
        except BaseException:
            self._saves.finish_after_error(self._store if args.world_size == 1 else None)
            raise
        finally:
            args.save_total_limit = limit
            if self._download is not None:
                shutil.rmtree(self._download, ignore_errors=True)

    def run_epoch(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        state = self._trainer.state
        # The trainer would take one more step each time that a finished job is run again.
        if 0 < state.max_steps <= state.global_step:
            self._trainer.control.should_training_stop = True
            return
        inner(*args, **kwargs)
        self._store()

    def end_step(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        """The save waits for `on_save`, whose callbacks may add files, and for the evaluation."""
        inner(*args, **kwargs)
        state, control = self._trainer.state, self._trainer.control
        ends_epoch = (
            control.should_training_stop or control.should_epoch_stop or not (state.epoch or 0) % 1
        )
        if not (ends_epoch and self._trainer.args.eval_strategy == "epoch"):
            self._store()

    def write(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        step = self._trainer.state.global_step
        if step == self._last_stored:
            # The upload reads the very files that are about to be written again.
            self._saves.join()
        elif step != self._unstored:
            self._store()
        folders.mark(self._folder(step))
        inner(*args, **kwargs)
        self._local.add(step)
        self._unstored = None if step == self._last_stored else step
        if self._trainer.args.enable_jit_checkpoint and self._trainer.control.should_training_stop:
            self._store()

    def finalize(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        self._store()
        self._saves.finish()
        # No rank may delete the download while another still reads it.
        folders.barrier()
        if self._trainer.args.load_best_model_at_end and self._best_step is not None:
            self._trainer.state.best_model_checkpoint = str(self._best_folder(self._best_step))
        return inner(*args, **kwargs)

    def _resume(self, wanted: Any) -> Any:
        """What to pass to the trainer as `resume_from_checkpoint`."""
        if not (wanted is None or isinstance(wanted, int | Checkpoint)) or wanted is False:
            return wanted
        number = None if wanted is True else wanted
        manager, args = self._saves.manager, self._trainer.args
        found = folders.download(manager, args, number, missing_ok=wanted is None)
        if found is None:
            return None
        checkpoint, self._download = found
        self._best_step = checkpoint.metadata.get("best_step")
        logger.info("Resuming from %s (step %s)", checkpoint.path, checkpoint.step)
        return str(self._download)

    def _store(self) -> None:
        step, self._unstored = self._unstored, None
        if step is None:
            return
        args, state = self._trainer.args, self._trainer.state
        if state.best_global_step == step:
            self._best_step = step
        logs = [entry for entry in state.log_history if entry.get("step") == step]
        self._saves.start(
            folders.to_objects(self._folder(step), args),
            step=step,
            metrics=numbers_in({k: v for log in logs for k, v in log.items() if k != "step"}),
            metadata={"epoch": state.epoch, "best_step": self._best_step},
        )
        self._last_stored = step
        if args.load_best_model_at_end and self._best_step is not None and args.process_index == 0:
            self._saves.watch_best(self._best_step, *self._ranking())
        self._local &= {step, self._best_step}
        keep = [*map(self._folder, self._local), Path(state.best_model_checkpoint or "")]
        if args.auto_find_batch_size and self._download is not None:
            # Each new try reads it again, and would start at step 0 without it.
            keep.append(self._download)
        folders.sweep(self._folder(step).parent, keep)

    def _best_folder(self, step: int) -> Path:
        """Collective. A local folder with the best weights, on every rank."""
        folder, manager = self._folder(step), self._saves.manager
        if folders.on_every_rank(step in self._local and (folder / TRAINER_STATE_NAME).exists()):
            return folder
        held = [checkpoint for checkpoint in manager.list() if checkpoint.step == step]
        found = held and folders.download(manager, self._trainer.args, held[-1], model_only=True)
        if not found:
            raise CheckpointNotFoundError(
                "Training is complete and stored, but load_best_model_at_end has nothing to load. "
                + best_is_gone(manager, step, *self._ranking())
            )
        return found[1]

    def _ranking(self) -> tuple[str, str]:
        args = self._trainer.args
        metric = (args.metric_for_best_model or "loss").removeprefix("eval_")
        return f"eval_{metric}", "max" if args.greater_is_better else "min"

    def _folder(self, step: int) -> Path:
        return Path(self._trainer.args.output_dir or ".", f"checkpoint-{step}")
