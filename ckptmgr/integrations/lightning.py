"""Checkpoints of a Lightning `Trainer` in a `CheckpointManager`. Provisional.

Importing it also lets `ckpt_path` and `load_from_checkpoint` take a checkpoint's path.
"""

import logging
import math
import time
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

import torch

from ckptmgr.convert.lightning_state import RNG, refuse_unregistered, small_objects
from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.integrations._common import Origin, Saves, needs_extra, numbers_in
from ckptmgr.manager import CheckpointManager
from ckptmgr.state.wrappers import PerRank
from ckptmgr.storage.backends.paths import Location

with needs_extra("lightning"):
    from lightning.pytorch import LightningModule, Trainer

    from ckptmgr._compat import lightning as compat
    from ckptmgr.integrations import _lightning_paths as paths
    from ckptmgr.integrations._lightning_rng import Generators
    from ckptmgr.integrations._lightning_strategies import state_of

__all__ = ["ManagedCheckpoint", "load_checkpoint", "load_module"]

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=LightningModule)

_NAMING = "The manager names its checkpoints: give it the path and the prefix."
_REFUSED = {
    "save_top_k": "The manager owns retention: pass it keep=keep_best(metric, n).",
    "save_weights_only": "Training could not resume from that. Use trainer.save_checkpoint.",
    "dirpath": _NAMING,
    "filename": _NAMING,
    "auto_insert_metric_name": _NAMING,
    "enable_version_counter": _NAMING,
    "verbose": "Set the logger 'ckptmgr' to INFO.",
}


class ManagedCheckpoint(compat.CheckpointCallback):
    """In place of `ModelCheckpoint`: saves in the background, and resumes `fit` by itself.

    The manager's `keep` alone decides which checkpoints stay.

    Args:
        manager: Where the checkpoints go. It may be older than the process group.
        monitor: The metric that `ckpt_path="best"` goes by. A validation that improves it is saved
            whatever the schedule says.
        mode: Whether the lowest or the highest `monitor` is best.
        every_n_train_steps, train_time_interval, every_n_epochs, save_on_train_epoch_end: When to
            save, as in `ModelCheckpoint`. By default after each epoch.
        save_last: Also save the step at which training ends, unless it is saved already.
        save_on_exception: Also save when training raises. For one process only.
        resume: Whether a `fit` without `ckpt_path` resumes from the newest intact checkpoint.
        init_from: What such a `fit` resumes from while the run is empty: a run, one of its
            checkpoints, or one of Lightning's own.
        save_rng: Also save each rank's generators and its place in the epoch, so that a resumed
            run has the losses of one that was never stopped.
    """

    def __init__(
        self,
        manager: CheckpointManager,
        *,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        save_last: bool | None = False,
        save_on_exception: bool = False,
        resume: bool = True,
        init_from: Location | Checkpoint | None = None,
        save_rng: bool = False,
        **refused: Any,
    ) -> None:
        for name in refused:
            if name not in _REFUSED:
                raise TypeError(f"ManagedCheckpoint got an unexpected keyword argument {name!r}")
            raise ConfigError(f"ManagedCheckpoint takes no {name}. {_REFUSED[name]}")
        if not isinstance(save_last, bool | None):
            raise ConfigError(f"save_last must be True or False, not {save_last!r}.")
        if not isinstance(save_rng, bool):
            raise ConfigError(f"save_rng must be True or False, not {save_rng!r}.")
        self._saves = Saves(manager)
        self._init_from = None if init_from is None else Origin(manager, init_from)
        paths.MANAGERS.add(manager)
        super().__init__(
            monitor=monitor,
            mode=mode,
            every_n_train_steps=every_n_train_steps,
            train_time_interval=train_time_interval,
            every_n_epochs=every_n_epochs,
            save_on_train_epoch_end=save_on_train_epoch_end,
            save_last=save_last,
            save_on_exception=save_on_exception,
        )
        self._resume, self._save_rng = resume, save_rng
        self._generators: Generators | None = None
        self._due = self._postponed = self._validated = self._training = False
        self._step_seen = 0
        self._saved_at = 0.0
        self._best: tuple[int, float] | None = None
        self._logged_at: dict[str, tuple[Any, int]] = {}
        self._loaded: dict[str, Any] | None = None

    @property
    def best_model_path(self) -> str:
        """The path of the best stored checkpoint, or without `monitor` the newest; else ""."""
        manager, mode = self._saves.manager, self.mode
        best = manager.best(self.monitor, mode) if self.monitor else manager.latest()  # type: ignore[arg-type]
        return best.path if best else ""

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Lightning assigns to this, but only the store knows which checkpoints exist."""

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_best(state_dict["best"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        compat.check_names(trainer)
        self._check(trainer)
        # No hook can give a run its checkpoint, so this replaces the one call that loads it.
        vars(compat.connector(trainer))["resume_start"] = partial(self._resume_start, trainer)
        if self._save_rng and stage == "fit":
            self._generators = Generators(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop_following()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A learning rate finder has just restored its own file, and dropped the resumed optimizer.
        if self._loaded is not None:
            compat.set_loaded_checkpoint(trainer, self._loaded)
            self._loaded = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        self._step_seen = self._saved_step = trainer.global_step
        self._due, self._validated, self._training = False, False, True
        if self._generators is not None:
            self._generators.start()

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        before, self._step_seen = self._step_seen, trainer.global_step
        if before == trainer.global_step and not self._postponed:
            return
        # With several optimizers the global step can jump over a multiple.
        every, _, interval = self._schedule()
        self._due |= every > 0 and trainer.global_step // every > before // every
        if interval is not None:
            waited = time.monotonic() - self._saved_at
            self._due |= trainer.strategy.broadcast(waited >= interval.total_seconds())
        if self._due and compat.validates_next(trainer):
            vars(compat.val_loop(trainer))["run"] = partial(
                self._validate_and_save, trainer, _position(trainer)
            )
        elif self._due:
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._validated = True
        at_epoch_end = self._saves_at_epoch_end(trainer)
        if not self._due and not (self._schedule()[1] and at_epoch_end):
            self._after_metrics(trainer, counts_epochs=not at_epoch_end)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._after_metrics(trainer, counts_epochs=self._saves_at_epoch_end(trainer))
        if self.monitor and self._validated and self.monitor not in trainer.callback_metrics:
            raise ConfigError(
                f"monitor is {self.monitor!r}, but only {sorted(trainer.callback_metrics)} were "
                f"logged. Call self.log({self.monitor!r}, value) in the module."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False
        if self.save_last or self._due:
            self._save(trainer)
        if self._postponed:
            self._postponed = False
            logger.warning("The last step is not saved: it ends within a gradient accumulation.")
        self._saves.finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        vars(compat.connector(trainer)).pop("resume_start", None)
        training, self._training, self._loaded = self._training, False, None
        vars(compat.val_loop(trainer)).pop("run", None)
        saves = training and self.save_on_exception
        self._saves.finish_after_error(partial(self._save, trainer) if saves else None)
        self._stop_following()

    def _stop_following(self) -> None:
        if self._generators is not None:
            self._generators.detach()
        self._generators = self._loaded = None

    def _check(self, trainer: Trainer) -> None:
        state_of(trainer)
        self._saves.check_ranks(trainer.world_size)
        if self.save_on_exception and trainer.world_size > 1:
            raise ConfigError(
                "save_on_exception works on one process only: a save needs every rank, and an "
                "exception may reach just one. Use train_time_interval."
            )
        if sum(isinstance(each, ManagedCheckpoint) for each in trainer.checkpoint_callbacks) > 1:
            raise ConfigError(
                "A Trainer takes one ManagedCheckpoint. Join retention rules with |, and use the "
                "manager's mirrors for a second copy."
            )

    def _resume_start(self, trainer: Trainer, path: Any = None, weights_only: Any = None) -> None:
        del vars(compat.connector(trainer))["resume_start"]
        manager, fitting = self._saves.manager, trainer.state.fn == "fit"
        wants_last, self._wants_last = self._wants_last, False
        resume = paths.Resume(trainer, manager._context.allow_pickle, self._generators is not None)
        # A second `fit` of one trainer continues from its own state, not from a checkpoint.
        is_fresh = fitting and trainer.global_step == 0 and not _is_trial_run(trainer)
        start = self._init_from if is_fresh else None
        if wants_last or (not path and self._resume and is_fresh):
            objs: Any = resume  # It stands for them, once the checkpoint is known.
            if resumed := manager.resume(objs, missing_ok=fitting, strict=resume.strict):
                return self._hand_over(trainer, resume, resumed.path)
            # For "last", a `ModelCheckpoint` beside this callback may have a file.
            path = None if path == compat.LAST else path
        elif start and not path and trainer.strategy.broadcast(manager.latest() is not None):
            start = None
        start = None if path else start
        origin = Origin(manager, path) if paths.may_be_ours(path) else start
        if origin is not None and (origin.own or paths.is_ours(origin)):
            resumed = origin.resume(resume, resume.strict)
            self._hand_over(trainer, resume, resumed.path if resumed else origin.url)
        elif start is None:
            return paths.start_as_lightning_does(trainer, path, weights_only)
        else:
            paths.require_lightnings_own(start)
            with start.local() as local:
                paths.start_as_lightning_does(trainer, str(local), weights_only)
            self._keep_loaded(trainer)
        if origin is not None and origin.own is None:
            # The best checkpoint of another run is not in this one.
            compat.loaded_checkpoint(trainer).get("callbacks", {}).pop(self.state_key, None)
        return None

    def _hand_over(self, trainer: Trainer, resume: paths.Resume, path: str) -> None:
        checkpoint = resume.hand_over(path)
        if self._generators is not None and resume.rng is not None:
            self._generators.resume(resume.rng, checkpoint)
        elif self._generators is not None:
            logger.warning("%s has no generators for these ranks: the resume is not exact.", path)
        self._keep_loaded(trainer)

    def _keep_loaded(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit" and not trainer.strategy.restore_checkpoint_after_setup:
            self._loaded = compat.loaded_checkpoint(trainer)

    def _validate_and_save(self, trainer: Trainer, position: dict[str, Any]) -> Any:
        """A step's save waits for that step's validation, to get its metrics.

        No callback's hook is late enough: a module may swap its weights until its own last one.
        """
        loop = compat.val_loop(trainer)
        results = type(loop).run(loop)
        self._save(trainer, position)
        return results

    def _after_metrics(self, trainer: Trainer, *, counts_epochs: bool) -> None:
        _, every, _ = self._schedule()
        self._due |= counts_epochs and every > 0 and (trainer.current_epoch + 1) % every == 0
        metrics = self._metrics(trainer)
        if self.monitor and not self._due:
            self._due = trainer.strategy.broadcast(self._improves(metrics))
        if self._due:
            self._save(trainer)

    def _metrics(self, trainer: Trainer) -> dict[str, float]:
        """The metrics logged in this step. `callback_metrics` also keeps those of earlier steps."""
        step, current = trainer.global_step, trainer.callback_metrics
        for name, value in current.items():
            if name not in self._logged_at or self._logged_at[name][0] is not value:
                self._logged_at[name] = value, step
        return numbers_in({k: v for k, v in current.items() if self._logged_at[k][1] == step})

    def _improves(self, metrics: dict[str, float]) -> bool:
        value = metrics.get(self.monitor or "", math.nan)
        if self._best is None:
            return not math.isnan(value)
        return value < self._best[1] if self.mode == "min" else value > self._best[1]

    def _set_best(self, best: tuple[int, float] | None) -> None:
        self._best = best
        self.best_model_score = None if best is None else torch.tensor(best[1])

    def _save(self, trainer: Trainer, position: dict[str, Any] | None = None) -> None:
        step, self._due = trainer.global_step, False
        vars(compat.val_loop(trainer)).pop("run", None)
        if _is_trial_run(trainer) or step == self._saved_step:
            return
        state = state_of(trainer)
        self._due = self._postponed = not state.can_save()
        if self._postponed:
            return
        metrics = self._metrics(trainer)
        if self.monitor and self._improves(metrics):
            self._set_best((step, metrics[self.monitor]))
        checkpoint, objs = state.dump()
        checkpoint.update(position or {})
        checkpoint["callbacks"][self.state_key] = self.state_dict()
        small = small_objects(checkpoint)
        if not self._saves.manager._context.allow_pickle:
            refuse_unregistered(objs | small)
        objs |= small if trainer.is_global_zero else {}
        if self._generators is not None:
            objs[RNG] = PerRank(self._generators.state(checkpoint))
        metadata = {"epoch": trainer.current_epoch}
        self._saves.start(objs, step=step, metrics=metrics, metadata=metadata)
        self._saved_step, self._saved_at = step, time.monotonic()
        if self.monitor and self._best is not None and trainer.is_global_zero:
            self._saves.watch_best(self._best[0], self.monitor, self.mode)


def load_checkpoint(
    manager: CheckpointManager, number: int | Checkpoint | None = None
) -> dict[str, Any]:
    """The newest intact checkpoint, or `number`, as the dictionary in a Lightning `.ckpt` file.

    After `torch.save`, `LightningModule.load_from_checkpoint` reads it.
    """
    return paths.read(manager, number)


def load_module(
    cls: type[Module],
    source: CheckpointManager | Location | Checkpoint,
    number: int | Checkpoint | None = None,
    /,
    **options: Any,
) -> Module:
    """The module of a run's newest intact checkpoint, or of `number`. It reads no optimizer.

    `source` is a manager, or the path or URL of a run or of one checkpoint. `options` are those of
    `load_from_checkpoint`: `map_location`, `strict`, and arguments for `cls`.
    """
    if isinstance(source, CheckpointManager):
        checkpoint = paths.read(source, number, options, weights_only=True)
    elif number is not None:
        raise ConfigError("A number needs a manager. Pass one, or the checkpoint's own path.")
    else:
        with paths.origin_of(source) as origin:
            checkpoint = paths.read(origin, None, options, weights_only=True)
    return cls.load_from_checkpoint(paths.Read(checkpoint), **options)  # type: ignore[arg-type]


def _is_trial_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def _position(trainer: Any) -> dict[str, Any]:
    """What decides where a resume enters the loops, and so whether it repeats the validation."""
    states = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
    return {
        "loops": compat.loops_state(trainer),
        "callbacks": {key: state for key, state in states.items() if state},
    }
