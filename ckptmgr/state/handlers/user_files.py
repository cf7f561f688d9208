"""Objects that write their own files, with `serialize(dir)` and `deserialize(dir)`."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.files import name_problem
from ckptmgr.state.handler import has_methods
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.deferred import Deferred
from ckptmgr.state.modes import as_caller
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.records import LocalFile, WantedFolder


@register
class FilesHandler(Handler):
    family = "object"
    description = "an object that serializes itself"
    tags = ("files",)
    priority = 15
    levels = 0

    def claims(self, value: Any) -> bool:
        return has_methods(value, "serialize", "deserialize")

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        per_rank, unique = encoder.tensors.per_rank, path
        rank = encoder.rank if per_rank else None
        while (prefix := _folder_prefix(unique, rank)) in encoder.file_prefixes:
            unique += "%"
        encoder.file_prefixes.add(prefix)
        node = ["files", prefix, []]
        encoder.actions.append(partial(_serialize, encoder, value, node, path, per_rank))
        return node

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        folder = _local_folder(decoder, node)
        return Deferred(lambda: _read_folder(folder.get()))

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        if tree.tag_of(node) != "files":
            raise plan.mismatch(path, f"was not saved from {self.description}")

        def deserialize(folder: Path) -> None:
            for name in ("", *node[2]):  # no store keeps empty folders
                (folder / name).mkdir(parents=True, exist_ok=True)
            as_caller(live.deserialize, folder)

        plan.after(_local_folder(plan, node), deserialize)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="ckptmgr-") as folder:
            for name, data in state.items():
                if problem := name_problem(name):
                    raise StateMismatchError(f"{path!r} cannot have a file {name!r}: {problem}.")
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(data)
            as_caller(live.deserialize, Path(folder))


def as_state_dict(plan: RestorePlan, node: Node, view: ModuleView) -> Node:
    """The weights that `save_pretrained` wrote into a files node, under the keys of a module.

    If it has none, the node itself.
    """
    saved = plan.saved.weights_under(node[1], plan.tensors.rank)
    if not saved:
        return node
    found = dict(saved)
    for key in view.state:
        # PEFT leaves the adapter's name out of the keys.
        short = re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", str(key))
        if key not in saved and short in saved and short not in view.state:
            found[key] = saved[short]
            found.pop(short, None)
    # A tied weight is there under one of its names.
    tied = {id(parameter): found[key] for key, parameter in view.parameters.items() if key in found}
    for key, parameter in view.parameters.items():
        if id(parameter) in tied and key in view.state:
            found.setdefault(key, tied[id(parameter)])
    return ["dict", tree.entries_of(list(found.items()))]


def _folder_prefix(path: str, rank: int | None) -> str:
    """Where the files of the object at a key path go: a name that is safe on every store."""
    safe = re.sub(r"[^a-z0-9_-]", "_", path.lower())[:64]
    if safe != path or not safe:
        safe = f"{safe or '_'}.{xxh3_64_hexdigest(path.encode())}"
    return f"files/{safe}/" if rank is None else f"files/{safe}.{rank:05d}/"


def _serialize(encoder: Encoder, value: Any, node: Node, path: str, per_rank: bool) -> None:
    """Let `value` write its files. They go into the result, and empty folders into `node`."""
    folder, (_, prefix, empty) = encoder.scratch(), node
    value.serialize(folder)
    for found in _leaves(folder):
        name = found.relative_to(folder).as_posix()
        problem = name_problem(prefix + name)
        if not problem and not (found.is_file() or found.is_dir()):
            problem = "it is neither a file nor a folder"
        if problem:
            raise UnsupportedTypeError(
                f"Cannot save {name!r}, which the serialize of {path!r} wrote: {problem}. "
                "Write plain files under plain names."
            )
        if found.is_dir():
            empty.append(name)
        else:
            encoder.result.files.append(LocalFile(prefix + name, found, per_rank))


def _leaves(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() and entry.exists():
            _copy_over_link(entry)
        if entry.is_dir() and not entry.is_symlink() and any(entry.iterdir()):
            yield from _leaves(entry)
        else:
            yield entry


def _copy_over_link(link: Path) -> None:
    """Replace a link by a copy: its target could change before a background save reads it."""
    target = link.resolve()
    if target in link.parent.resolve().joinpath(link.name).parents:
        raise UnsupportedTypeError(f"Cannot save {link}: it is a link to a folder that holds it.")
    if target.is_dir() or target.is_file():
        link.unlink()
        (shutil.copytree if target.is_dir() else shutil.copyfile)(target, link)


def _local_folder(decoder: Decoder, node: Node) -> Deferred:
    """The local folder with the verified files of a files node."""
    wanted = WantedFolder(node[1], decoder.tensors.rank)
    if wanted not in decoder.folders:
        decoder.folders.append(wanted)
    return Deferred(lambda: decoder.local_folders[wanted])


def _read_folder(folder: Path) -> dict[str, bytes]:
    """The files under `folder`, by relative name."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
