"""Objects that write their own files, with `serialize(dir)` and `deserialize(dir)`."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format.files import name_problem
from ckptmgr.state.records import LocalFile


def folder_prefix(path: str, rank: int | None) -> str:
    """Where the files of the object at a key path go: a name that is safe on every store."""
    safe = re.sub(r"[^a-z0-9_-]", "_", path.lower())[:64]
    if safe != path or not safe:
        safe = f"{safe or '_'}.{xxh3_64_hexdigest(path.encode())}"
    return f"files/{safe}/" if rank is None else f"files/{safe}.{rank:05d}/"


def serialize(
    value: Any, folder: Path, prefix: str, path: str, per_rank: bool
) -> tuple[list[LocalFile], list[str]]:
    """Let `value` write into `folder`. Returns its files, and its empty sub-folders."""
    value.serialize(folder)
    files, empty = [], []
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
            files.append(LocalFile(prefix + name, found, per_rank))
    return files, empty


def _leaves(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() and entry.exists():
            _copy_over_link(entry)
        if entry.is_dir() and not entry.is_symlink() and any(entry.iterdir()):
            yield from _leaves(entry)
        else:
            yield entry


def _copy_over_link(link: Path) -> None:
    """What a link leads to could change before a background save has read it."""
    target = link.resolve()
    if target in link.parent.resolve().joinpath(link.name).parents:
        raise UnsupportedTypeError(f"Cannot save {link}: it is a link to a folder that holds it.")
    if target.is_dir() or target.is_file():
        link.unlink()
        (shutil.copytree if target.is_dir() else shutil.copyfile)(target, link)


def deserialize(value: Any, folder: Path, empty: list[str]) -> None:
    """Hand `value` its verified files, and the empty folders that no store keeps."""
    for name in ("", *empty):
        (folder / name).mkdir(parents=True, exist_ok=True)
    value.deserialize(folder)


def read_folder(folder: Path) -> dict[str, bytes]:
    """The files under `folder`, by relative name."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def deserialize_bytes(value: Any, files: Mapping[str, bytes], path: str) -> None:
    """As `deserialize`, from what `read_folder` gives."""
    with tempfile.TemporaryDirectory(prefix="ckptmgr-") as folder:
        for name, data in files.items():
            if problem := name_problem(name):
                raise StateMismatchError(f"{path!r} cannot have a file {name!r}: {problem}.")
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        value.deserialize(Path(folder))
