"""The state of a Transformers `Trainer` to the manager's objects, and back.

| Layout | Written by | Objects |
|---|---|---|
| folder | one device, DDP | `model` (files), `training`, `rng` |
| live | FSDP2, DeepSpeed | `model`, `optimizer`, `scheduler`, `scaler`, `trainer` (files), `rng` |
| imported | `import_checkpoint` | `model` (a state dict), `training`, `trainer` (files) |
| other | anything else | of which only `model` is of use |
"""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils.deepspeed import (  # type: ignore[import-untyped,unused-ignore]
    DeepSpeedSchedulerWrapper,
)
from safetensors.torch import save_file
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import safe_globals

from ckptmgr._compat.transformers import is_overridden
from ckptmgr.convert.trainer_folder import FILES, TORCH_FILES, TRAINING, has_optimizer, needs_pickle
from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.integrations import _transformers_folders as folders
from ckptmgr.pipeline.load.resume import ObjectsByLayout
from ckptmgr.state.wrappers import PerRank

Layout = Literal["folder", "live", "imported", "other"]
Resume = Callable[[Any], Checkpoint | None]
"""Collective: loads a checkpoint into `objs`. None if the run is empty."""


def is_sharded(trainer: Trainer) -> bool:
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def to_objects(trainer: Trainer, folder: Path) -> dict[str, Any]:
    """This rank's part of the checkpoint whose files the trainer has written into `folder`."""
    args = trainer.args
    objs: dict[str, Any] = {"rng": PerRank(_read(folder / _rng_name(args)))}
    if is_sharded(trainer):
        objs = _live_objects(trainer) | objs
        if args.process_index == 0:
            objs[FILES] = folders.Files(folder)
    elif args.process_index == 0:
        names = [name for name in TORCH_FILES if (folder / name).exists()]
        objs[TRAINING] = {name: _read(folder / name) for name in names}
        objs["model"] = folders.Files(folder)
    return objs


def live_model(trainer: Trainer) -> Any:
    """What holds the weights of a trainer that is prepared."""
    if trainer.is_deepspeed_enabled:
        return trainer.model_wrapped
    # After an evaluation, some modules still have their gathered parameters.
    model: Any = trainer.model
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return model


@dataclass(frozen=True)
class Download:
    """A checkpoint as a local folder of the trainer, once for the ranks that share a disk.

    The folder of a live layout has no weights: `load_live` reads them into a prepared trainer.
    """

    checkpoint: Checkpoint
    layout: Layout
    folder: Path
    resume: Resume
    #: Whether this rank fills the folder.
    is_mine: bool

    def load_live(self, trainer: Trainer) -> Checkpoint | None:
        """Collective. It reads the files again, since damage may lead it to an older checkpoint."""
        rng = PerRank(None, on_resize="keep")

        def choose(names: Collection[str], metadata: Mapping[str, Any]) -> dict[str, Any]:
            if _layout(names, metadata) != "live":
                raise StateMismatchError(
                    f"{self.checkpoint.path} is damaged, and an older checkpoint is laid out in "
                    "another way. Pass its number as resume_from_checkpoint."
                )
            objs = _live_objects(trainer) | {"rng": rng}
            if ("optimizer" in names) != ("optimizer" in objs):
                raise _other_strategy(self.checkpoint.path)
            if "scaler" not in names:
                objs.pop("scaler", None)
            return objs | ({FILES: folders.Files(self.folder)} if self.is_mine else {})

        checkpoint = self.resume(ObjectsByLayout(choose))
        _write_rng(rng, self.folder, trainer.args)
        folders.barrier()
        return checkpoint


def download(
    trainer: Trainer,
    resume: Resume,
    *,
    allow_pickle: bool,
    model_only: bool = False,
    of_any_run: bool = False,
) -> Download | None:
    """Collective. Without `of_any_run`, a checkpoint that no trainer made raises."""
    folder, is_mine = folders.shared_folder(Path(trainer.args.output_dir or "."))
    rng = PerRank(None, on_resize="keep")
    objs: dict[str, Any] = {}
    layout: Layout = "folder"

    def choose(names: Collection[str], metadata: Mapping[str, Any]) -> dict[str, Any]:
        nonlocal layout, objs
        layout = _layout(names, metadata)
        if layout == "other" and not of_any_run:
            layout = "folder"  # The resume then says which objects are missing.
        objs = {"rng": rng} if layout == "folder" else {}
        if is_mine and layout != "other":
            objs["model" if layout == "folder" else FILES] = folders.Files(folder)
            if layout == "imported" and "model" in names:
                objs["model"] = None
            if layout != "live" and not model_only:
                objs[TRAINING] = None
        return objs

    try:
        checkpoint = resume(ObjectsByLayout(choose))
        if checkpoint is not None:
            _write_values(objs, folder, checkpoint.path)
            _write_rng(objs.get("rng"), folder, trainer.args)
            folders.barrier()
            _check_usable(trainer, checkpoint.path, layout, folder, allow_pickle, model_only)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    folders.barrier()
    if checkpoint is None:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return Download(checkpoint, layout, folder, resume, is_mine)


def _layout(names: Collection[str], metadata: Mapping[str, Any]) -> Layout:
    if FILES in names and TRAINING in names and "imported_from" in metadata:
        return "imported"
    if "best_step" not in metadata:
        return "other"
    return "live" if FILES in names else "folder" if TRAINING in names else "other"


def _live_objects(trainer: Trainer) -> dict[str, Any]:
    """DeepSpeed's engine holds the optimizer and the loss scale, and a scheduler that it made."""
    objs = {"model": live_model(trainer)}
    if not trainer.is_deepspeed_enabled:
        objs["optimizer"] = trainer.optimizer
    if not isinstance(trainer.lr_scheduler, DeepSpeedSchedulerWrapper):
        objs["scheduler"] = trainer.lr_scheduler
    if (scaler := getattr(trainer.accelerator, "scaler", None)) is not None:
        objs["scaler"] = scaler
    return objs


def check_folder(trainer: Trainer, path: str, folder: Path, needs_optimizer: bool = True) -> None:
    """Raise where the Trainer would go on from `folder` with a fresh optimizer, in silence."""
    entries = list(folder.iterdir())
    names = [entry.name for entry in entries]
    is_of_fsdp = any(name.startswith("pytorch_model_fsdp") for name in names)
    is_of_deepspeed = any(e.name.startswith("global_step") and e.is_dir() for e in entries)
    is_whole = is_of_deepspeed or (has_optimizer(names) and "scheduler.pt" in names)
    if needs_optimizer and not is_whole and not is_overridden(trainer, "write_optimizer"):
        raise StateMismatchError(
            f"{path} lacks the optimizer or the scheduler, as after save_only_model, so the "
            "training cannot go on from it. Name a whole checkpoint, or build the model from these "
            "weights with from_pretrained, and train it from step 0 in a new run."
        )
    live = bool(trainer.is_fsdp_enabled), bool(trainer.is_deepspeed_enabled)
    if (is_of_fsdp, is_of_deepspeed) != live:
        raise _other_strategy(path)


def _check_usable(
    trainer: Trainer, path: str, layout: Layout, folder: Path, allow_pickle: bool, model_only: bool
) -> None:
    """Raise where the Trainer would unpickle a file, or go on with a fresh optimizer."""
    if layout not in ("folder", "imported"):
        return
    check_folder(trainer, path, folder, needs_optimizer=layout == "imported" and not model_only)
    names = [file.name for file in folder.rglob("*")]
    if layout == "imported" and needs_pickle(names) and not allow_pickle:
        raise UnsupportedTypeError(
            f"{path} was imported with files of DeepSpeed or DCP, which the Trainer unpickles, and "
            "that can run any code. If you trust it, resume once with a manager that has "
            "allow_pickle=True."
        )


def _other_strategy(path: str) -> StateMismatchError:
    return StateMismatchError(
        f"{path} was saved under another strategy (FSDP, DeepSpeed or neither), whose optimizer "
        "state this one cannot take. Train with that strategy, or export the weights and start a "
        "new run from them."
    )


def _write_values(objs: Mapping[str, Any], folder: Path, path: str) -> None:
    for name, state in (objs.get(TRAINING) or {}).items():
        if name not in TORCH_FILES:
            raise StateMismatchError(f"{path} holds an unknown file of state, {name!r}.")
        torch.save(state, folder / name)
    if isinstance(weights := objs.get("model"), Mapping):
        # Safetensors takes no two names for one tensor.
        first = {id(tensor): key for key, tensor in reversed(list(weights.items()))}
        apart = {key: t if first[id(t)] == key else t.clone() for key, t in weights.items()}
        stem = "adapter_model" if (folder / "adapter_config.json").exists() else "model"
        save_file(apart, folder / f"{stem}.safetensors", metadata={"format": "pt"})


def _write_rng(rng: PerRank[Any] | None, folder: Path, args: TrainingArguments) -> None:
    if rng is not None and rng.value is not None:
        torch.save(rng.value, folder / _rng_name(args))


def _rng_name(args: TrainingArguments) -> str:
    return f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"


def _read(path: Path) -> Any:
    with safe_globals():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
