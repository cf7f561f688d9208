"""`load(keys=)` with key paths: cuts the trees down to what is asked for, and decodes those."""

from collections.abc import Iterable
from typing import Any, Literal

from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.pipeline.load import key_paths
from ckptmgr.pipeline.load.contents import Contents, rank_key
from ckptmgr.pipeline.load.key_paths import KeyPath
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.handlers.optimizers.nodes import positional_node
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.load.new_values import Load, plan_load
from ckptmgr.state.load.strict import names_in

Choice = Literal[True] | dict[str, "Choice"]
"""All of a tree, or what is chosen under each of some of its keys."""


def plan_keys(saved: SavedCheckpoint, keys: Iterable[str] | None, allow_pickle: bool) -> Load:
    """Plan to load all objects, or the objects and key paths in `keys`, in their nesting."""
    contents = Contents(saved)
    names = None if keys is None else names_in(keys)
    if names is None or all(name in contents.objects for name in names):
        return plan_load(saved, keys=keys, allow_pickle=allow_pickle)
    chosen: dict[str, Choice] = {}
    for key in names:
        for path in _paths(contents, key):
            _choose(chosen, path)

    def decode(decoder: Decoder) -> dict[str, Any]:
        values = {}
        for name, choice in chosen.items():
            node = decoder.checked(contents.objects[name], name)
            values[name] = decoder.value(_Cutter(saved, decoder).cut(node, choice, name), name)
        return values

    return Load(saved, allow_pickle, decode)


def _paths(contents: Contents, key: str) -> list[KeyPath]:
    if key in contents.objects:
        return [(key,)]
    routes = {value.path: value.route for value in contents.candidates(key)}
    if not (depths := key_paths.match(key, routes)):
        raise contents.nothing_under(key)
    return [routes[path][:depth] for path, depth in depths.items()]


def _choose(chosen: dict[str, Choice], path: KeyPath) -> None:
    for part in path[:-1]:
        below = chosen.setdefault(part, {})
        if below is True:
            return
        chosen = below
    chosen[path[-1]] = True


class _Cutter:
    """Makes the node of a part of a tree, in which each value has the index that it has in all.

    So a part of a sequence is a dict by position, and a part of an instance is its encoded form.
    What needs another section or a file is decoded here. It stands in the node as a `Deferred`,
    which a decoder passes on as it is.
    """

    def __init__(self, saved: SavedCheckpoint, decoder: Decoder) -> None:
        self._saved, self._decoder = saved, decoder

    def cut(self, node: Node, choice: Choice, path: str) -> Node:
        if choice is True:
            return node
        node = tree.unwrapped(node)
        if node[0] == "files":
            return self._files(node[1], choice, path)
        if node[0] == "per_rank":
            return self._ranks(node[1], choice, path)
        if node[0] == "optimizer":
            plain = positional_node(node, self._decoder.where(path))
            return self.cut(plain, _by_position(node, choice), path)
        children = tree.children(node)
        is_sequence = node[0] in tree.SEQUENCES
        keys = range(len(children)) if is_sequence else [key for key, _ in tree.pairs(node[1])]
        kept = [
            (key, self.cut(child, choice[label], f"{path}/{label}"))
            for key, ((label,), child) in zip(keys, children, strict=True)
            if label in choice
        ]
        if node[0] in ("list", "tuple") and len(kept) == len(children):
            return [node[0], [child for _, child in kept]]
        entries = tree.entries_of(kept)
        return [node[0], entries, *node[2:]] if node[0] in tree.MAPPINGS else ["dict", entries]

    def _files(self, prefix: str, choice: dict[str, Choice], path: str) -> Node:
        # Read at once, while the plan is made: damage that is found then makes the load fall back.
        files = {
            name: self._saved.reader.read_bytes(record)
            for record in self._saved.files_under(prefix, self._decoder.tensors.rank)
            if (name := record.name.removeprefix(prefix)) in choice
        }
        weights = {
            key: self._decoder.value(node, f"{path}/{key}")
            for key, node in self._saved.weights_under(prefix, self._decoder.tensors.rank).items()
            if tree.label(key) in choice
        }
        return Deferred(lambda: {key: now(value) for key, value in weights.items()} | files)

    def _ranks(self, key: str, choice: dict[str, Choice], path: str) -> Node:
        values: dict[int, Any] = {}
        for rank in range(self._saved.world_size):
            if own := choice.get(rank_key(rank)):
                with self._decoder.scope(rank):
                    node = self.cut(self._saved.objects(rank)[key], own, path)
                    values[rank] = self._decoder.value(node, path)
        if len(values) == self._saved.world_size:
            return Deferred(lambda: [now(value) for value in values.values()])
        return Deferred(lambda: {rank: now(value) for rank, value in values.items()})


def _by_position(optimizer: Node, choice: dict[str, Choice]) -> Choice:
    """A key path names a parameter, where torch's state dict numbers it."""
    state = choice.get("state", True)
    if state is True:
        return choice
    names = [name for parameters, _ in optimizer[1] for name in parameters]
    numbers = {name: str(number) for number, name in enumerate(names)}
    return choice | {"state": {numbers.get(name, name): own for name, own in state.items()}}
