"""A checkpoint manager for torchtitan's trainer. Provisional; see docs/torchtitan.md."""

import logging
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist

from ckptmgr.convert.exporting import export_checkpoint
from ckptmgr.errors import CheckpointNotFoundError, ConfigError, StateMismatchError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.integrations._common import Origin, Saves, needs_extra
from ckptmgr.manager import CheckpointManager
from ckptmgr.retention import Rule, keep_last

with needs_extra("torchtitan"):
    import tyro
    from torchtitan.components import checkpointer as titan
    from torchtitan.tools import filesystem
    from torchtitan.tools.utils import GarbageCollection

    from ckptmgr.integrations._torchtitan_state import Model, Objects

__all__ = ["Checkpointer"]

logger = logging.getLogger(__name__)

#: The key of a checkpoint's metadata that says it holds the model alone.
_MODEL_ONLY = "model_only"
_ASYNC_MODES = ("disabled", "async", "async_with_pinned_mem")
#: The options of torchtitan 0.3. One that a later version adds is refused if it is set.
_HONOURED = {
    "create_seed_checkpoint",
    "enable",
    "enable_first_step_checkpoint",
    "exclude_from_loading",
    "export_dtype",
    "folder",
    "initial_load_in_hf",
    "initial_load_in_hf_quantized",
    "initial_load_model_only",
    "initial_load_path",
    "interval",
    "keep_latest_k",
    "last_save_in_hf",
    "last_save_model_only",
    "load_only",
    "load_step",
}


class Checkpointer(titan.BaseCheckpointManager):  # type: ignore[misc]
    """Takes the place of torchtitan's manager: `config.checkpoint = Checkpointer.Config(...)`.

    The trainer builds it, and every rank makes the same calls on the training's thread. `manager`
    is the `CheckpointManager` of the run. torchtitan's own `step-N` folders are only ever read.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan.BaseCheckpointManager.Config):  # type: ignore[misc]
        """torchtitan's checkpoint options, and two of ckptmgr's."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
        """Whether to write in the background. With pinned memory, the copy overlaps too."""

        allow_pickle: bool = False
        """Whether to load pickles, which can run code. torchtitan's DCP folders need it."""

        manager_options: Annotated[dict[str, Any], tyro.conf.Suppress] = field(default_factory=dict)
        """Further arguments of `CheckpointManager`, such as `storage_options` and `mirrors`."""

        def to_dict(self) -> dict[str, Any]:
            """For logs, which must not get the credentials in `manager_options`."""
            values = {each.name: getattr(self, each.name) for each in fields(self)}
            return values | {"manager_options": sorted(self.manager_options)}

    def __init__(
        self,
        config: Config,
        *,
        dataloader: Any,
        model_parts: list[torch.nn.Module],
        optimizers: Any,
        lr_schedulers: Any,
        states: Mapping[str, Any],
        sd_adapter: Any,
        base_folder: str = "",
    ) -> None:
        self.enable = False  # until there is something for `close` to close
        self.save_future: Future[Checkpoint] | None = None
        if not config.enable:
            return
        _check(config, sd_adapter)
        self._config = config
        self._adapter = sd_adapter
        self._parts = {
            "dataloader": dataloader,
            "model_parts": model_parts,
            "optimizers": optimizers,
            "lr_schedulers": lr_schedulers,
            "states": dict(states),
        }
        self._model = Model(model_parts)
        containers = {
            titan.MODEL: self._model,
            titan.OPTIMIZER: optimizers,
            titan.LR_SCHEDULER: lr_schedulers,
            titan.DATALOADER: dataloader,
        }
        self._objects = Objects({**states, **containers}, config.allow_pickle)
        if unknown := set(config.exclude_from_loading).difference(self._objects.names):
            raise ConfigError(
                f"checkpoint.exclude_from_loading names {min(unknown)!r}, but the states are "
                f"{', '.join(self._objects.names)}."
            )
        self.folder = filesystem.join(base_folder, config.folder)
        options: dict[str, Any] = config.manager_options | {"keep": _retention(config)}
        self.manager = CheckpointManager(self.folder, allow_pickle=config.allow_pickle, **options)
        Saves(self.manager).check_ranks(dist.get_world_size() if dist.is_initialized() else 1)
        self.enable = True

    @torch.no_grad()
    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        config = self._config
        is_first = curr_step == 1 and config.enable_first_step_checkpoint
        if config.load_only or not (last_step or is_first or curr_step % config.interval == 0):
            return False
        if last_step and config.last_save_model_only:
            self._save_final_model(curr_step)
        elif curr_step == 0:
            # A seed. Asking the optimizers for their state would make them take a step.
            self.manager.save({titan.MODEL: self._model}, step=0, metadata={_MODEL_ONLY: True})
        elif last_step or config.async_mode == "disabled":
            self.manager.save(self._objects.to_save(), step=curr_step)
        else:
            self.save_future = self.manager.save_async(
                self._objects.to_save(), step=curr_step, overlap=config.async_mode != "async"
            )
        # The trainer turns automatic collection off.
        GarbageCollection.collect("After a save")
        return True

    def _save_final_model(self, step: int) -> None:
        config = self._config
        weights = self._model.cast(getattr(torch, config.export_dtype))
        if config.last_save_in_hf:
            weights = self._adapter.to_hf(weights)
        saved = self.manager.save({titan.MODEL: weights}, step=step, metadata={_MODEL_ONLY: True})
        if config.last_save_in_hf and not (dist.is_initialized() and dist.get_rank()):
            self._export(saved, filesystem.join(self.folder, f"step-{step}"))

    def _export(self, saved: Checkpoint, target: str) -> None:
        if Origin(self.manager, target).names():
            raise ConfigError(
                f"checkpoint.last_save_in_hf would write into {target}, which is not empty. The "
                f"model is saved: run `ckptmgr export {saved.path} NEW_FOLDER`."
            )
        options = self._config.manager_options
        export_checkpoint(
            saved.path,
            target,
            key=titan.MODEL,
            source_options=options.get("storage_options"),
            target_options=options.get("storage_options"),
            source_backend=options.get("backend"),
            config=options.get("config"),
            allow_pickle=self._config.allow_pickle,
        )

    @torch.no_grad()
    def _load(self, step: int = -1) -> bool:
        self.maybe_wait_for_saving()
        newest = self.manager.latest()
        if newest is None:
            loaded = self._start_elsewhere(step)
        else:
            self._resume(newest if step == -1 else self._saved_at(step), is_exact=step != -1)
            loaded = True
        GarbageCollection.collect("After a load")
        return loaded

    def _saved_at(self, step: int) -> Checkpoint:
        """Of several, a whole one comes before one of the model alone, and then the later."""
        whole = [each for each in self.manager.list() if each.step == step and _is_whole(each)]
        return whole[-1] if whole else self.manager.find(step=step)

    def _resume(self, checkpoint: Checkpoint, is_exact: bool) -> None:
        objs = self._to_load(model_only=checkpoint.step == 0)
        required = self._objects.required(objs)
        if not _is_whole(checkpoint) and required != [titan.MODEL]:
            whole = [each.step for each in self.manager.list() if _is_whole(each)]
            go_on = f"set checkpoint.load_step={whole[-1]} for one start, or " if whole else ""
            raise StateMismatchError(
                f"{checkpoint.path}, of step {checkpoint.step}, ended its training and holds only "
                f"the model, as last_save_model_only asks. To train on, {go_on}start from it in a "
                "new folder with checkpoint.initial_load_path."
            )
        number = checkpoint if is_exact else None  # None falls back past a damaged checkpoint
        self.manager.resume(objs, number, missing_ok=False, strict=required)

    def _start_elsewhere(self, step: int) -> bool:
        """While the run is empty: from torchtitan's own steps in the folder, or the initial one."""
        config = self._config
        if own := self._own_step(step):
            path = filesystem.join(self.folder, own)
            self._load_with_titan(Origin(self.manager, path), model_only=own == "step-0")
        elif step != -1:
            raise CheckpointNotFoundError(
                f"checkpoint.load_step is {step}, but {self.manager!r} has no such checkpoint."
            )
        elif config.initial_load_in_hf:
            path = config.initial_load_path or self._adapter.hf_assets_path
            self._load_with_titan(Origin(self.manager, path), model_only=True, in_hf=True)
        elif config.initial_load_path:
            origin = Origin(self.manager, config.initial_load_path)
            if ".metadata" in origin.names():
                self._load_with_titan(origin, model_only=config.initial_load_model_only)
            else:
                objs = self._to_load(config.initial_load_model_only)
                origin.resume(objs, strict=self._objects.required(objs))
        else:
            logger.info("%r is empty, so training starts afresh.", self.manager)
            return False
        return True

    def _own_step(self, step: int) -> str | None:
        """The name of torchtitan's finished folder for `step`, or for -1 of its newest."""
        folder = Origin(self.manager, self.folder)
        steps = [int(name[5:]) for name in folder.names() if re.fullmatch(r"step-\d+", name)]
        for each in sorted(steps, reverse=True):
            if step in (-1, each) and ".metadata" in folder.names(f"step-{each}"):
                return f"step-{each}"
        return None

    def _load_with_titan(self, origin: Origin, model_only: bool, in_hf: bool = False) -> None:
        """torchtitan's manager reads its own formats, each rank its part."""
        config = self._config
        if not in_hf and not config.allow_pickle:
            raise ConfigError(
                f"Training would go on from {origin.url}, which torchtitan's manager wrote. "
                "That format holds pickles, which can run code. If you trust it, set "
                "checkpoint.allow_pickle."
            )
        # Its manager cannot be given storage options, and would ask another store.
        downloads = config.manager_options.get("storage_options")
        source = origin.local() if downloads else nullcontext(origin.url)
        with source as path, tempfile.TemporaryDirectory() as empty:
            known = {*self._parts["states"], titan.OPTIMIZER, titan.LR_SCHEDULER, titan.DATALOADER}
            reader = titan.CheckpointManager.Config(
                enable=True,
                folder=empty,
                load_only=True,
                keep_latest_k=0,
                initial_load_path=str(path),
                initial_load_model_only=model_only,
                initial_load_in_hf=in_hf,
                initial_load_in_hf_quantized=in_hf and config.initial_load_in_hf_quantized,
                exclude_from_loading=sorted(known.intersection(config.exclude_from_loading)),
            ).build(**self._parts, sd_adapter=self._adapter)
            try:
                reader.load()
            finally:
                reader.close()

    def _to_load(self, model_only: bool) -> dict[str, Any]:
        if model_only:
            return {titan.MODEL: self._model}
        return self._objects.to_load(self._config.exclude_from_loading)

    def _maybe_wait_for_staging(self) -> None:
        """Nothing is left to do: an overlapped save holds back the optimizers' step by itself."""

    def _wait_for_saving(self) -> None:
        if self.save_future is not None:
            self.save_future.exception()  # It stays pending if this wait is interrupted.
            pending, self.save_future = self.save_future, None
            pending.result()

    def _close(self) -> None:
        # The trainer also closes while it handles an error, which must stay the one raised.
        self.manager.__exit__(*sys.exc_info())


class _NewestWhole(Rule):
    """Checkpoints of the model alone must not push out the last one that training resumes from."""

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        return set([each.number for each in checkpoints if _is_whole(each)][-1:])


def _is_whole(checkpoint: Checkpoint) -> bool:
    return not checkpoint.metadata.get(_MODEL_ONLY)


def _retention(config: Checkpointer.Config) -> Rule | None:
    more = config.manager_options.get("keep")
    if not config.keep_latest_k:
        if more is not None:
            raise ConfigError(
                "checkpoint.keep_latest_k is 0, which keeps all, so the keep in manager_options "
                "would do nothing. It adds to keep_latest_k: set that to 2 or more."
            )
        return None
    rule = keep_last(config.keep_latest_k)
    if config.last_save_model_only:
        rule |= _NewestWhole()
    return rule if more is None else rule | more


def _check(config: Checkpointer.Config, adapter: Any) -> None:
    """Refuse, by name and before any training, each option that would not be honoured."""
    defaults = titan.BaseCheckpointManager.Config(initial_load_model_only=False)
    for name in {each.name for each in fields(defaults)} - _HONOURED:
        if getattr(config, name) != getattr(defaults, name):
            raise ConfigError(f"ckptmgr does not support checkpoint.{name}. Leave it unset.")
    if config.async_mode not in _ASYNC_MODES:
        raise ConfigError(
            f"checkpoint.async_mode is {config.async_mode!r}, not one of {', '.join(_ASYNC_MODES)}."
        )
    for name, option in (("path", "folder"), ("allow_pickle", "allow_pickle")):
        if name in config.manager_options:
            raise ConfigError(f"Set checkpoint.{option}, and not {name} in manager_options.")
    for name in ("last_save_in_hf", "initial_load_in_hf"):
        if getattr(config, name) and adapter is None:
            raise ConfigError(f"checkpoint.{name} needs a model with a state_dict_adapter.")
    if config.initial_load_in_hf and not (config.initial_load_path or adapter.hf_assets_path):
        raise ConfigError(
            "checkpoint.initial_load_in_hf needs initial_load_path or hf_assets_path."
        )
