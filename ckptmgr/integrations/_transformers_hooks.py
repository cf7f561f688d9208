"""What `attach` puts around the methods of a Transformers `Trainer`."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer

from ckptmgr._compat.transformers import is_overridden, method
from ckptmgr.convert.trainer_folder import STATE_FILE, STEP_FOLDER, has_optimizer
from ckptmgr.errors import CheckpointNotFoundError, ConfigError, StateMismatchError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.integrations import _transformers_folders as folders
from ckptmgr.integrations._common import Origin, Saves, best_is_gone, numbers_in
from ckptmgr.integrations._transformers_pretrained import write_files
from ckptmgr.integrations._transformers_renamed import load_renamed
from ckptmgr.integrations._transformers_setup import check_setup
from ckptmgr.integrations._transformers_state import (
    Download,
    Resume,
    check_folder,
    download,
    is_sharded,
    live_model,
    to_objects,
)

logger = logging.getLogger("ckptmgr.integrations.transformers")

Method = Callable[..., Any]


class TrainerHooks:
    """Each public method wraps a method of the trainer, which it gets as `inner`.

    The trainer writes its usual local folder, and `_store` saves that once the step's metrics are
    known. Under FSDP2 and DeepSpeed the folder gets no weights and no optimizer: each rank saves
    its part of the live ones. All of it runs on the training thread, and every rank makes the same
    calls.
    """

    def __init__(self, trainer: Trainer, saves: Saves, init_from: Origin | None) -> None:
        self._trainer, self._saves, self._init_from = trainer, saves, init_from
        self._reset()

    def _reset(self) -> None:
        self._unstored: int | None = None
        self._last_stored: int | None = None
        self._best_step: int | None = None
        #: By step, the local folders that this training wrote and still has.
        self._local: dict[int, Path] = {}
        self._download: Download | None = None
        self._best: Download | None = None
        self._loader: Any = None
        self._prepared: Any = None
        self._omits_tensors = False
        #: The user's `output_dir`, while the arguments name the folder that stands in for it.
        self._diverted_from: str | None = None

    def train(
        self, inner: Method, resume_from_checkpoint: Any = None, *rest: Any, **options: Any
    ) -> Any:
        args = self._trainer.args
        if (rest[0] if rest else options.get("trial")) is not None:
            raise ConfigError(
                "The trials of a hyperparameter_search would resume from each other's checkpoints. "
                "Search with a Trainer that has no manager attached."
            )
        check_setup(self._trainer)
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
            with ExitStack() as stack:
                return inner(self._start(resume_from_checkpoint, stack), *rest, **options)
        except BaseException:
            self._saves.finish_after_error(self._store if args.world_size == 1 else None)
            raise
        finally:
            args.save_total_limit = limit
            self._end_diversion()
            if self._download is not None:
                shutil.rmtree(self._download.folder, ignore_errors=True)
            self._download = self._best = self._loader = self._prepared = None

    def load_model(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        if self._download is None or self._download.layout != "live":
            inner(*args, **kwargs)
            self._load_renamed([*args, *kwargs.values()][0], "load_model")

    def count_steps(self, inner: Method, args: Any, dataloader: Any) -> Any:
        self._loader = dataloader
        return inner(args, dataloader)

    def init_state(self, inner: Method, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        """Prepares the trainer early, for a load that decides which step it goes on from."""
        trainer, found = self._trainer, self._download
        if found is not None and found.layout == "live":
            self._prepared = method(trainer, "prepare")(max_steps, self._loader, None)
            if checkpoint := found.load_live(trainer):
                self._best_step = self._best_step_of(checkpoint)
        elif found is not None and found.layout == "other":
            # FSDP may have left the weights on rank 0 alone, and DeepSpeed copies them.
            if trainer.is_fsdp_enabled:
                self._prepared = method(trainer, "prepare")(max_steps, self._loader, None)
            found.resume({"model": trainer.model})
        return inner(max_steps, *args, **kwargs)

    def prepare(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        prepared, self._prepared = self._prepared, None
        return prepared or inner(*args, **kwargs)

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
        self._end_diversion()
        state, control = self._trainer.state, self._trainer.control
        ends_epoch = (
            control.should_training_stop or control.should_epoch_stop or not (state.epoch or 0) % 1
        )
        if not (ends_epoch and self._trainer.args.eval_strategy == "epoch"):
            self._store()

    def write(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        state = self._trainer.state
        step, best = state.global_step, state.best_model_checkpoint
        self._end_diversion()
        if step == self._last_stored:
            # The upload reads the very files that are about to be written again.
            self._saves.join()
        elif step != self._unstored:
            self._store()
        folder = folders.place(self._output_dir(), step, is_new=step not in self._local)
        self._local[step] = folder
        if folder.parent != self._output_dir():
            # Until the step ends, because callbacks find the folder by the arguments too.
            self._diverted_from = self._trainer.args.output_dir
            self._trainer.args.output_dir = str(folder.parent)
        self._omits_tensors = is_sharded(self._trainer)
        try:
            inner(*args, **kwargs)
        finally:
            self._omits_tensors = False
        # The trainer takes any folder with the best step's name for the best.
        if state.best_global_step in self._local:
            state.best_model_checkpoint = str(self._local[state.best_global_step])
        elif state.best_model_checkpoint and folders.is_foreign(Path(state.best_model_checkpoint)):
            state.best_model_checkpoint = best
        self._unstored = None if step == self._last_stored else step
        if self._trainer.args.enable_jit_checkpoint and self._trainer.control.should_training_stop:
            self._store()

    def write_model(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if not self._omits_tensors:
            inner(*args, **kwargs)
            return
        live_model(trainer)  # All ranks reshard alike, and not only the one that writes.
        if trainer.args.process_index == 0:
            tokenizer = trainer.processing_class
            if tokenizer is None:
                tokenizer = getattr(trainer.data_collator, "tokenizer", None)
            write_files(trainer.model, tokenizer, self._local[trainer.state.global_step])

    def write_optimizer(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        if not self._omits_tensors:
            inner(*args, **kwargs)

    def finalize(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        self._end_diversion()
        self._store()
        self._saves.finish()
        # No rank may delete the download while another still reads it.
        folders.barrier()
        if self._trainer.args.load_best_model_at_end:
            self._trainer.state.best_model_checkpoint = self._best_folder()
        return inner(*args, **kwargs)

    def load_best(self, inner: Method) -> None:
        if self._best is not None and self._best.layout == "live":
            self._best.resume({"model": live_model(self._trainer)})
        else:
            inner()
            self._load_renamed(self._trainer.state.best_model_checkpoint, "load_best")

    def _load_renamed(self, folder: Any, loaded_by: str) -> None:
        try:
            if not is_sharded(self._trainer):
                load_renamed(self._trainer.model, Path(folder))
        except StateMismatchError as problem:
            if not is_overridden(self._trainer, loaded_by):
                raise
            logger.warning("Unless the Trainer's subclass has loaded them: %s", problem)

    def _start(self, wanted: Any, stack: ExitStack) -> str | None:
        """What to pass to the trainer as `resume_from_checkpoint`. `stack` owns downloads."""
        manager = self._saves.manager
        if wanted is False:
            return None
        if not (wanted is None or isinstance(wanted, int | Checkpoint)):
            origin = Origin(manager, wanted)
            if not (is_sharded(self._trainer) and folders.is_hollow(origin.names())):
                return self._start_from(origin, stack)
            wanted = self._stored_for(origin)
        number = None if wanted is True else wanted
        if self._fetch(lambda objs: manager.resume(objs, number)):
            return self._fetched()
        if self._init_from is not None:
            return self._start_from(self._init_from, stack)
        own = folders.trainers_own(self._output_dir())
        if wanted is True and own is None:
            raise CheckpointNotFoundError(
                f"resume_from_checkpoint is True, but neither {manager!r} nor "
                f"{self._output_dir()} has a checkpoint. Leave it out to start afresh."
            )
        if wanted is True and own is not None:
            folders.require_on_every_rank(own)
            check_folder(self._trainer, str(own), own)
            logger.info("%r is empty. Resuming from the Trainer's own %s", manager, own)
            return str(own)
        if own is not None and self._trainer.args.process_index == 0:
            logger.warning(
                "%r is empty, so the training starts afresh, at step 0. The Trainer's own "
                "checkpoints stay as they are. To go on from the newest, stop now and pass "
                "init_from=%r to attach.",
                *(manager, str(own)),
            )
        return None

    def _start_from(self, origin: Origin, stack: ExitStack) -> str | None:
        names = origin.names()
        own = self._trainers_own_at(origin, names)
        if not folders.is_same_on_every_rank(own and os.path.basename(own.url)):
            raise CheckpointNotFoundError(
                f"The ranks do not find the same checkpoint at {origin.url}. Copy it to each "
                "machine, or `ckptmgr import` it."
            )
        if own is not None:
            folder = stack.enter_context(own.local())
            try:
                check_folder(self._trainer, own.url, folder)
            except StateMismatchError as problem:
                if origin is self._init_from or own is not origin:
                    raise
                # The Trainer alone takes this argument too.
                logger.warning("The optimizer may start afresh. %s", problem)
            return str(folder)
        if "config.json" in names or "adapter_config.json" in names:
            raise ConfigError(
                f"{origin.url} holds a model, but no {STATE_FILE}. To start from its weights, "
                "build the model with from_pretrained."
            )
        self._fetch(origin.resume, of_any_run=origin is self._init_from)
        return self._fetched()

    def _trainers_own_at(self, origin: Origin, names: list[str]) -> Origin | None:
        """The Trainer's folder that `origin` is, or the newest whole one that it holds."""
        # `save_state` writes the state into `output_dir` itself, beside the checkpoints.
        if STATE_FILE in names and (origin is not self._init_from or has_optimizer(names)):
            return origin
        for name in folders.newest_first(names):
            if folders.is_whole(origin.names(name)):
                return Origin(self._saves.manager, f"{origin.url}/{name}")
        return origin if STATE_FILE in names else None

    def _stored_for(self, copy: Origin) -> Checkpoint | bool:
        """The checkpoint that a local copy without tensors stands for. True for the newest."""
        manager, named = self._saves.manager, STEP_FOLDER.fullmatch(os.path.basename(copy.url))
        if named is None or (newest := manager.latest()) is None:
            raise CheckpointNotFoundError(
                f"{copy.url} has no weights: under FSDP2 and DeepSpeed they are in the run alone. "
                "Leave resume_from_checkpoint out, or pass the path of one of a run's checkpoints."
            )
        if int(named[1]) < (newest.step or 0):
            return manager.find(step=int(named[1]))
        if int(named[1]) != newest.step:
            logger.warning("%s was never stored. Resuming from an earlier step.", copy.url)
        return True

    def _fetch(self, resume: Resume, of_any_run: bool = False) -> bool:
        allowed = self._saves.manager._context.allow_pickle
        self._download = download(
            self._trainer, resume, allow_pickle=allowed, of_any_run=of_any_run
        )
        return self._download is not None

    def _fetched(self) -> str | None:
        if (found := self._download) is None:
            return None
        if found.layout == "other":
            logger.info("Starting at step 0, with the weights of %s", found.checkpoint.path)
            return None
        self._best_step = self._best_step_of(found.checkpoint)
        logger.info("Resuming from %s (step %s)", found.checkpoint.path, found.checkpoint.step)
        return str(found.folder)

    def _best_step_of(self, checkpoint: Checkpoint) -> int | None:
        """None for a checkpoint of another run, since this one does not hold that run's best."""
        step = checkpoint.metadata.get("best_step")
        is_own = step and any(each.id == checkpoint.id for each in self._saves.manager.list())
        return step if is_own else None

    def _store(self) -> None:
        step, self._unstored = self._unstored, None
        if step is None:
            return
        args, state = self._trainer.args, self._trainer.state
        if step != state.global_step and is_sharded(self._trainer):
            logger.warning("Step %d is not saved: the live state has moved on from it.", step)
            return
        if state.best_global_step == step:
            self._best_step = step
        logs = [entry for entry in state.log_history if entry.get("step") == step]
        self._saves.start(
            to_objects(self._trainer, self._local[step]),
            step=step,
            metrics=numbers_in({k: v for log in logs for k, v in log.items() if k != "step"}),
            metadata={"epoch": state.epoch, "best_step": self._best_step},
        )
        self._last_stored = step
        if args.load_best_model_at_end and self._best_step is not None and args.process_index == 0:
            self._saves.watch_best(self._best_step, *self._ranking())
        self._local = {at: f for at, f in self._local.items() if at in (step, self._best_step)}
        keep = [*self._local.values(), Path(state.best_model_checkpoint or "")]
        if args.auto_find_batch_size and self._download is not None:
            # Each new try reads it again, and would start at step 0 without it.
            keep.append(self._download.folder)
        folders.sweep(self._output_dir(), keep)

    def _best_folder(self) -> str | None:
        """Collective. A local folder from which `load_best` gets the best weights on every rank."""
        trainer, manager, step = self._trainer, self._saves.manager, self._best_step
        named = trainer.state.best_model_checkpoint
        if step is None:
            # The best is older than this run: an imported checkpoint, or a folder on this disk.
            step = trainer.state.best_global_step
            if not any(c.step == step and "imported_from" in c.metadata for c in manager.list()):
                has_weights = named and (not is_sharded(trainer) or folders.is_foreign(Path(named)))
                return named if has_weights else None
        local = self._local.get(step) if step and not is_sharded(trainer) else None
        if folders.on_every_rank(local is not None and (local / STATE_FILE).exists()):
            return str(local)
        if held := [checkpoint for checkpoint in manager.list() if checkpoint.step == step]:
            self._best = download(
                trainer,
                lambda objs: manager.resume(objs, held[-1]),
                allow_pickle=manager._context.allow_pickle,
                model_only=True,
            )
        if self._best is None:
            raise CheckpointNotFoundError(
                "Training is complete and stored, but load_best_model_at_end has nothing to load. "
                + best_is_gone(manager, step or 0, *self._ranking())
            )
        return str(self._best.folder)

    def _ranking(self) -> tuple[str, str]:
        args = self._trainer.args
        metric = (args.metric_for_best_model or "loss").removeprefix("eval_")
        return f"eval_{metric}", "max" if args.greater_is_better else "min"

    def _output_dir(self) -> Path:
        return Path(self._diverted_from or self._trainer.args.output_dir or ".")

    def _end_diversion(self) -> None:
        if self._diverted_from is not None:
            self._trainer.args.output_dir, self._diverted_from = self._diverted_from, None
