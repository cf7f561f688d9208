"""What a checkpoint holds, leaf by leaf, from its index alone. Needs no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.boxes import Shape
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import Node
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.storage.catalog.selection import Selection
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.transfer import Transfer

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class SavedTensor:
    """A tensor of the index. Tied ones are equal. `rank` is None for what is shared."""

    name: str
    rank: int | None
    dtype: str
    shape: Shape

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize


@dataclass(frozen=True)
class SavedLeaf:
    """One leaf. Its bytes lie in `tensor`, or in `file`, or else `value` stands for them.

    Beside a `tensor`, `value` is what else the tree says of it: an array's dtype and shape.
    """

    path: KeyPath
    kind: str
    value: Any = None
    tensor: SavedTensor | None = None
    file: FileRecord | None = None

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes if self.tensor else self.file.size if self.file else 0


def open_saved(selection: Selection, transfer: Transfer) -> tuple[Checkpoint, SavedCheckpoint]:
    """The selected checkpoint and its index. Damage raises: this never falls back."""
    checkpoint, replicas = selection.choose().open()
    return checkpoint, SavedCheckpoint(transfer.reader(replicas, Progress()))


def objects_of(saved: SavedCheckpoint) -> dict[str, Node]:
    """The tree of each object, by its name."""
    return {tree.object_name(key): node for key, node in saved.objects(None).items()}


def path_of(saved: SavedCheckpoint, key: str) -> KeyPath:
    """The object that `key` names, or else the object and the keys below it that "/" joins."""
    names = objects_of(saved)
    path = (key,) if key in names else tuple(key.split("/"))
    if path[0] not in names:
        raise StateMismatchError(
            f"{saved.path} has no object named {path[0]!r}. It has {listed(list(names))}"
        )
    return path


def items_of(saved: SavedCheckpoint, under: KeyPath = ()) -> list[SavedLeaf]:
    """The leaves at or below a key path, in order. A per-rank object has a key for each rank."""
    items: dict[KeyPath, SavedLeaf] = {}
    for name, node in objects_of(saved).items():
        if under[:1] not in ((), (name,)):
            continue
        for item in _items(saved, (name,), node, None):
            while item.path in items:  # Keys such as 0 and "0" are spelled alike.
                item = replace(item, path=(*item.path[:-1], f"{item.path[-1]}'"))
            items[item.path] = item
    return [item for item in items.values() if item.path[: len(under)] == under]


def nothing_under(saved: SavedCheckpoint, path: KeyPath) -> StateMismatchError:
    """The error for a key path that leads nowhere."""
    return StateMismatchError(
        f"{saved.path} has nothing under {'/'.join(path)!r}. `ckptmgr show` lists its keys"
    )


def listed(names: list[str], limit: int = 8) -> str:
    """Names for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(repr(name[:200]) for name in names[:limit]) + more or "none"


def _items(
    saved: SavedCheckpoint, top: KeyPath, node: Node, rank: int | None
) -> Iterator[SavedLeaf]:
    leaves = list(tree.walk(node, f"{'/'.join(top)[:300]!r} in {saved.path}"))
    holders = _holders(node)
    for leaf in leaves:
        path = (*top, *leaf.path)
        if leaf.kind == "tensor":
            entry = saved.tensor(leaf.value, rank)
            kind, value = holders.get(leaf.value, ("tensor", None))
            yield SavedLeaf(
                path, kind, value, SavedTensor(leaf.value, rank, entry.dtype, entry.shape)
            )
        elif leaf.kind == "files":
            records = saved.files_under(leaf.value, rank)
            yield from (
                SavedLeaf((*path, r.name[len(leaf.value) :]), "file", file=r) for r in records
            )
            if not records:
                yield SavedLeaf(path, "files", "empty")
        elif leaf.kind == "per_rank":
            if rank is not None:
                raise tree.malformed(saved.path, "a rank's own tree refers to another")
            for own, section in saved.reader.sections(range(saved.world_size)).items():
                if leaf.value in section.objects:
                    below = (*path, f"rank {own}")
                    yield from _items(saved, below, section.objects[leaf.value], own)
        else:
            yield SavedLeaf(path, leaf.kind, leaf.value)


def _holders(top: Node) -> dict[str, tuple[str, Any]]:
    """For each tensor that only holds the bytes of another value, the kind of that value."""
    holders: dict[str, tuple[str, Any]] = {}
    for node in tree.nodes(top):
        if node[0] in tree.BINARY and type(node[-1]) is list:
            holders[node[-1][1]] = node[0], node[1:-1]
        elif node[0] != "tensor" and node[0] in tree.TENSORS:
            parts = [part for part in node[3].values() if tree.tag_of(part) == "tensor"]
            holders.update((part[1], (node[0], node[1:3] + node[4:])) for part in parts)
    return holders
