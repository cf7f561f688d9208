"""The local folders of a Transformers `Trainer` to the manager's objects, and back."""

import os
import shutil
import socket
import tempfile
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object  # type: ignore[import-untyped,unused-ignore]
from transformers import TrainingArguments
from transformers.trainer_pt_utils import safe_globals

from ckptmgr.errors import StateMismatchError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.manager import CheckpointManager
from ckptmgr.state.wrappers import PerRank

# Only a folder that holds this file is ever deleted.
_MARKER = ".ckptmgr-local-copy"
_DOWNLOAD = "ckptmgr-download-"
# Files of torch.save, which are pickles. Their values are stored instead.
_TORCH_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt")
# No resume reads training_args.bin, a pickle that can hold a token.
_LEFT_OUT = (
    *_TORCH_FILES,
    _MARKER,
    "rng_state*.pth",
    "training_args.bin",
    "checkpoint-is-incomplete.txt",
)


def mark(folder: Path) -> None:
    """Create `folder`, as a local copy that `sweep` may delete."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()


def sweep(output_dir: Path, keep: Collection[Path] = (), prefix: str = "") -> None:
    """Delete the other local copies. Ranks that share a disk may do so at the same time."""
    for folder in list(output_dir.glob(f"{prefix}*")):
        if folder not in keep and os.path.exists(folder / _MARKER):
            shutil.rmtree(folder, ignore_errors=True)


def to_objects(folder: Path, args: TrainingArguments) -> dict[str, Any]:
    """This rank's part of the checkpoint that the trainer has written into `folder`."""
    objs: dict[str, Any] = {"rng": PerRank(_read(folder / _rng_name(args)))}
    if args.process_index == 0:
        names = [name for name in _TORCH_FILES if (folder / name).exists()]
        objs["training"] = {name: _read(folder / name) for name in names}
        objs["model"] = _Files(folder)
    return objs


def download(
    manager: CheckpointManager,
    args: TrainingArguments,
    number: int | Checkpoint | None = None,
    *,
    missing_ok: bool = False,
    model_only: bool = False,
) -> tuple[Checkpoint, Path] | None:
    """Collective. A checkpoint as a folder of the trainer, once for the ranks that share a disk."""
    folder, is_mine = _shared_folder(Path(args.output_dir or "."))
    rng = PerRank(None, on_resize="keep")
    objs: dict[str, Any] = {"rng": rng}
    if is_mine:
        objs["model"] = _Files(folder)
        if not model_only:
            objs["training"] = None
    try:
        checkpoint = manager.resume(objs, number, missing_ok=missing_ok)
        for name, state in (objs.get("training") or {}).items():
            if name not in _TORCH_FILES:
                raise StateMismatchError(f"{manager!r} holds an unknown file of state, {name!r}.")
            torch.save(state, folder / name)
        if rng.value is not None:
            torch.save(rng.value, folder / _rng_name(args))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    barrier()
    if checkpoint is None:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return checkpoint, folder


def on_every_rank(fact: bool) -> bool:
    """Collective. Whether `fact` is true on all ranks."""
    return all(gather_object([fact]))


def barrier() -> None:
    """Wait for every rank."""
    on_every_rank(True)


def _shared_folder(output_dir: Path) -> tuple[Path, bool]:
    """A new folder, and whether this rank is the first of those that got the same one."""
    output_dir.mkdir(parents=True, exist_ok=True)
    sweep(output_dir, prefix=_DOWNLOAD)
    barrier()
    own = Path(tempfile.mkdtemp(prefix=_DOWNLOAD, dir=output_dir))
    mark(own)
    # Ranks cannot tell from their numbers who shares a disk, so they look for each other's folder.
    # Another host's does not count: a network file system may show its files late.
    host = socket.gethostname()
    offers = gather_object([(host, own.name)])
    first = next(name for at, name in offers if at == host and (output_dir / name).exists())
    if first != own.name:
        shutil.rmtree(own)
    return output_dir / first, first == own.name


def _rng_name(args: TrainingArguments) -> str:
    return f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"


def _read(path: Path) -> Any:
    with safe_globals():
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class _Files:
    """The weights, configuration, tokenizer and trainer's state, and what callbacks add."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def serialize(self, target: Path) -> None:
        def left_out(parent: str, names: list[str]) -> list[str]:
            patterns = _LEFT_OUT if Path(parent) == self._folder else ()
            return [name for name in names if any(fnmatch(name, each) for each in patterns)]

        # With links of its own, the upload outlasts any deletion of the folder.
        _link_tree(self._folder, target, left_out)

    def deserialize(self, source: Path) -> None:
        _link_tree(source, self._folder)


def _link_tree(source: Path, target: Path, ignore: Any = None) -> None:
    def link(file: str, copy: str) -> None:
        try:
            os.link(os.path.realpath(file), copy)
        except OSError:  # Another file system, or one without links.
            shutil.copyfile(file, copy)

    shutil.copytree(source, target, ignore=ignore, copy_function=link, dirs_exist_ok=True)
