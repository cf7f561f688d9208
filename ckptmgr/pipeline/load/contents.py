"""What a checkpoint holds, by key path, from its index and its weight files' headers. No torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeVar

from ckptmgr.errors import StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.format.boxes import Shape
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import Node
from ckptmgr.pipeline.load import key_paths
from ckptmgr.pipeline.load.key_paths import KeyPath
from ckptmgr.pipeline.load.saved import SavedCheckpoint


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


@dataclass(frozen=True)
class SavedValue:
    """What one key path leads to: a tensor of any kind, a plain value, or a user file.

    It has one leaf, unless it is a tensor that is stored in parts, as a sparse one is.
    """

    path: KeyPath
    #: The path as the tree has it. It differs where two keys, such as 0 and "0", are spelled alike.
    route: KeyPath
    #: What to decode, in the section of `rank`. A file has no node.
    node: Node
    rank: int | None
    leaves: Sequence[SavedLeaf]

    @property
    def file(self) -> FileRecord | None:
        return self.leaves[0].file

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)


class Contents:
    """The values of a checkpoint, in order. A per-rank object has a key for each rank.

    An object is listed when it is first asked for, since that may open every rank's section.
    """

    def __init__(self, saved: SavedCheckpoint) -> None:
        self.saved = saved
        #: The tree of each object, by its name.
        self.objects = {tree.object_name(key): node for key, node in saved.objects(None).items()}
        self._listed: dict[str, list[SavedValue]] = {}

    def values_of(self, name: str) -> list[SavedValue]:
        """The values of one object."""
        if name not in self._listed:
            found: dict[KeyPath, SavedValue] = {}
            for value in self._walk((name,), self.objects[name], None):
                while value.path in found:
                    value = _marked(value)
                found[value.path] = value
            self._listed[name] = list(found.values())
        return self._listed[name]

    def base_size(self, name: str) -> int:
        """How many tensors of an object a `Trainable` has left out."""
        tree.check(self.objects[name], f"{name[:300]!r} in {self.saved.path}")
        return sum(
            len(node[2]) for node in tree.nodes(self.objects[name]) if node[0] == "trainable"
        )

    def candidates(self, key: str | None) -> list[SavedValue]:
        """The values of the objects in which `key` may find something. None means all."""
        names = self.objects if key is None else key_paths.objects_for(key, self.objects)
        return [value for name in names for value in self.values_of(name)]

    def leaves(self, key: str | None = None) -> list[SavedLeaf]:
        """The leaves that `key` means, or all. Raises if a key means none."""
        leaves = [leaf for value in self.candidates(key) for leaf in value.leaves]
        if key is None:
            return leaves
        if not (chosen := key_paths.match(key, [leaf.path for leaf in leaves])):
            raise self.nothing_under(key)
        return [leaf for leaf in leaves if leaf.path in chosen]

    def nothing_under(self, key: str) -> StateMismatchError:
        """The error for a key that leads nowhere."""
        name = key.partition("/")[0]
        if "*" in name or any(f"{key}/".startswith(f"{each}/") for each in self.objects):
            problem = f"has nothing under {key!r}. `ckptmgr show` lists its keys"
        else:
            problem = f"has no object named {name!r}. It has {listed(list(self.objects))}"
        return StateMismatchError(f"{self.saved.path} {problem}")

    def _walk(self, top: KeyPath, root: Node, rank: int | None) -> Iterator[SavedValue]:
        where = f"{'/'.join(top)[:300]!r} in {self.saved.path}"
        tree.check(root, where)
        stack = [(top, root)]
        while stack:
            path, node = stack.pop()
            inner = tree.unwrapped(node)
            tag = tree.tag_of(inner)
            if tag == "files":
                yield from self._files(path, inner[1], rank)
            elif tag == "per_rank":
                if rank is not None:
                    raise tree.malformed(self.saved.path, "a rank's own tree refers to another")
                sections = self.saved.reader.sections(range(self.saved.world_size))
                for own, section in sections.items():
                    if inner[1] in section.objects:
                        below = (*path, rank_key(own))
                        yield from self._walk(below, section.objects[inner[1]], own)
            elif tag not in tree.TENSORS and (children := tree.children(inner)):
                stack += [((*path, *keys), child) for keys, child in reversed(children)]
            else:
                leaves = list(self._leaves(path, inner, rank, where))
                yield SavedValue(path, path, node, rank, leaves)

    def _files(self, path: KeyPath, prefix: str, rank: int | None) -> Iterator[SavedValue]:
        weights = self.saved.weights_under(prefix, rank)
        for key, node in weights.items():
            at = (*path, tree.label(key))
            yield SavedValue(at, at, node, rank, list(self._leaves(at, node, rank, prefix)))
        records = self.saved.other_files_under(prefix, rank)
        for record in records:
            at = (*path, record.name[len(prefix) :])
            yield SavedValue(at, at, None, rank, [SavedLeaf(at, "file", file=record)])
        if not records and not weights:
            yield SavedValue(path, path, ["dict", {}], rank, [SavedLeaf(path, "files", "empty")])

    def _leaves(
        self, top: KeyPath, node: Node, rank: int | None, where: str
    ) -> Iterator[SavedLeaf]:
        holders = _holders(node)
        for leaf in tree.walk(node, where):
            path = (*top, *leaf.path)
            if leaf.kind == "tensor":
                entry = self.saved.tensor(leaf.value, rank)
                kind, value = holders.get(leaf.value, ("tensor", None))
                tensor = SavedTensor(leaf.value, rank, entry.dtype, entry.shape)
                yield SavedLeaf(path, kind, value, tensor)
            else:
                yield SavedLeaf(path, leaf.kind, leaf.value)


def rank_key(rank: int) -> str:
    """The key of one rank's value within a per-rank object."""
    return f"rank {rank}"


_Sized = TypeVar("_Sized", SavedTensor, SavedValue)


def grouped(items: Mapping[str, _Sized], limit: int) -> list[dict[str, _Sized]]:
    """In order, in groups of at most `limit` bytes. A larger item is a group of its own."""
    groups: list[dict[str, _Sized]] = []
    used = 0
    for key, item in items.items():
        if not groups or used + item.nbytes > limit:
            groups.append({})
            used = 0
        groups[-1][key] = item
        used += item.nbytes
    return groups


def _marked(value: SavedValue) -> SavedValue:
    """`value` under a path that ends in one more apostrophe."""
    path = (*value.path[:-1], f"{value.path[-1]}'")
    leaves = [replace(leaf, path=(*path, *leaf.path[len(path) :])) for leaf in value.leaves]
    return replace(value, path=path, leaves=leaves)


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
