"""The local folders of a Transformers `Trainer`: the adapter's copies, and the Trainer's own."""

import os
import shutil
import socket
import tempfile
from collections.abc import Collection, Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object  # type: ignore[import-untyped,unused-ignore]

from ckptmgr.convert.trainer_folder import (
    INCOMPLETE,
    MARKER,
    STATE_FILE,
    STEP_FOLDER,
    TORCH_FILES,
    has_optimizer,
    link_or_copy,
)
from ckptmgr.errors import CheckpointNotFoundError

_DOWNLOAD = "ckptmgr-download-"
# Takes the folders of those steps for which `output_dir` has one that the adapter did not make.
_ASIDE = "ckptmgr-local"
# No resume reads training_args.bin, a pickle that can hold a token.
_LEFT_OUT = (*TORCH_FILES, MARKER, INCOMPLETE, "rng_state*.pth", "training_args.bin")


def place(output_dir: Path, step: int, *, is_new: bool) -> Path:
    """Collective. The folder for a step's local copy, clear of any of someone else's."""
    parent = output_dir
    while is_foreign(parent / f"checkpoint-{step}"):
        parent /= _ASIDE
    folder = parent / f"checkpoint-{step}"
    # What an earlier job left there would be stored too, and a resume may prefer it.
    if is_new and not on_every_rank(not (folder / MARKER).exists()):
        for entry in folder.glob("*"):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name not in (MARKER, INCOMPLETE):
                entry.unlink(missing_ok=True)
        barrier()
    mark(folder)
    return folder


def mark(folder: Path) -> None:
    """Create `folder`, as a local copy that `sweep` may delete."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()


def is_foreign(folder: Path) -> bool:
    """Whether something lies there that the adapter did not make."""
    # One listing: another rank may be making the folder, and writes the marker first.
    try:
        names = set(os.listdir(folder))
    except FileNotFoundError:
        return os.path.islink(folder)
    except NotADirectoryError:
        return True
    return os.path.islink(folder) or (MARKER not in names and bool(names - {INCOMPLETE}))


def sweep(output_dir: Path, keep: Collection[Path] = (), only_downloads: bool = False) -> None:
    """Delete the other local copies. Ranks that share a disk may do so at the same time."""
    for folder in [*output_dir.glob("*"), *output_dir.glob(f"{_ASIDE}/*")]:
        # By the name too: a user's copy of a local folder has the marker as well.
        is_copy = not only_downloads and STEP_FOLDER.fullmatch(folder.name)
        is_named = is_copy or folder.name.startswith(_DOWNLOAD)
        if is_named and folder not in keep and os.path.exists(folder / MARKER):
            shutil.rmtree(folder, ignore_errors=True)


def newest_first(names: Iterable[str]) -> list[str]:
    """Those names that the Trainer gives its checkpoints."""
    steps = {name: int(match[1]) for name in names if (match := STEP_FOLDER.fullmatch(name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def is_whole(names: Collection[str]) -> bool:
    """Whether the Trainer has finished a folder with these files. It writes its state last."""
    return STATE_FILE in names and INCOMPLETE not in names and not is_hollow(names)


def is_hollow(names: Collection[str]) -> bool:
    """Whether it is a local copy under FSDP2 or DeepSpeed, whose tensors went to the run alone."""
    return MARKER in names and not has_optimizer(names)


def trainers_own(output_dir: Path) -> Path | None:
    """Collective. The newest whole checkpoint that the Trainer alone wrote, as rank 0 sees it."""
    folders = [output_dir / name for name in newest_first(f.name for f in output_dir.glob("*"))]
    whole = (f.name for f in folders if f.is_dir() and is_foreign(f) and is_whole(os.listdir(f)))
    name = gather_object([next(whole, None)])[0]
    return None if name is None else output_dir / name


def require_on_every_rank(folder: Path) -> None:
    """Collective."""
    if not on_every_rank((folder / STATE_FILE).exists()):
        raise CheckpointNotFoundError(
            f"Not every rank has {folder}. Copy it to each machine, or `ckptmgr import` it."
        )


def on_every_rank(fact: bool) -> bool:
    """Collective. Whether `fact` is true on all ranks."""
    return all(gather_object([fact]))


def is_same_on_every_rank(value: Any) -> bool:
    """Collective."""
    return all(each == value for each in gather_object([value]))


def barrier() -> None:
    """Wait for every rank."""
    on_every_rank(True)


def shared_folder(output_dir: Path) -> tuple[Path, bool]:
    """A new folder, and whether this rank is the first of those that got the same one."""
    output_dir.mkdir(parents=True, exist_ok=True)
    sweep(output_dir, only_downloads=True)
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


class Files:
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
    shutil.copytree(source, target, ignore=ignore, copy_function=link_or_copy, dirs_exist_ok=True)
