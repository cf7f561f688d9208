"""Compares a saved tree with a live state dict, and lists the tensors that have no counterpart."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ckptmgr._compat import torch as compat
from ckptmgr.format import tree
from ckptmgr.format.index import MAX_DEPTH, Node
from ckptmgr.state.handler import handler_of, is_tensor
from ckptmgr.state.objects import as_mapping, as_sequence, holds_only, live_objects
from ckptmgr.state.reachable import Weight, dense_part
from ckptmgr.state.tensors import is_on_meta


@dataclass
class Entry:
    """A tensor of a live state dict. `weight` is the module's own, which it shows or copies."""

    path: str
    key: Any
    tensor: Any
    weight: Weight | None = None
    is_near: bool = False
    is_required: bool = False
    #: Something else was saved in its place. That matters only if it is a module's own memory.
    is_replaced: bool = False

    def current(self) -> Any:
        if self.weight is None:
            return self.tensor
        own = compat.parameters if self.weight.is_parameter else compat.buffers
        return own(self.weight.module).get(self.weight.name)


@dataclass
class Gap:
    """How one live state differs from the saved one. `holder` is the object that gave it."""

    owner: str
    path: str
    holder: Any
    missing: list[Entry] = field(default_factory=list)
    matched: list[Entry] = field(default_factory=list)
    has_matches: bool = False
    has_leftovers: bool = False
    #: The key paths of the saved tensors that are left over beside tensors that match.
    unexpected: list[str] = field(default_factory=list)
    #: By the key path of an optimizer's state dict, the names that only the saved groups have.
    ungrouped: dict[str, list[str]] = field(default_factory=dict)
    #: By the id of a mapping node, the keys that are not left over, since other ranks hold them.
    held_elsewhere: Mapping[int, set[str]] = field(default_factory=dict)
    #: Whether the live value at a key path is meant to stay as it is.
    is_left_alone: Callable[[str], bool] = lambda path: False

    def compare(self, node: Node, live: Any, path: str, key_of: Callable[[Node], Any]) -> None:
        """Walk a saved node and a live value together. `path` leads there from the object."""
        while tree.tag_of(node) in ("state", "trainable", "instance"):
            node = node[-1] if node[0] == "instance" else node[1]
        live = _contents(live)
        items: Mapping[Any, Any]
        if tree.tag_of(node) in tree.MAPPINGS:
            saved = {key_of(key): item for key, item in tree.pairs(node[1])}
            items = as_mapping(live)
            if names := _grouped(items.get("param_groups")):
                extra = [
                    name for name in _saved_names(saved.get("param_groups")) if name not in names
                ]
                self.ungrouped[f"{self.path}/{path}".rstrip("/")] = extra
        elif tree.tag_of(node) in ("list", "tuple") and _may_hold_tensors(live):
            saved, items = dict(enumerate(node[1])), dict(enumerate(live))
        else:
            return
        elsewhere = self.held_elsewhere.get(id(node), ())
        left = [key for key in saved if key not in items and key not in elsewhere]
        self.has_leftovers |= bool(left)
        if left and any(map(is_tensor, items.values())):
            tensors = (key for key in left if tree.tag_of(saved[key]) in tree.TENSORS)
            self.unexpected += [f"{self.path}/{path}{key}" for key in tensors]
        for key, item in items.items():
            if key not in saved:
                if self.is_left_alone(f"{self.path}/{path}{key}"):
                    continue
                self.missing += tensors_in(item, f"{path}{key}", key)
                for at, found in live_objects(item, f"{path}{key}"):
                    weights = found.named_parameters() if isinstance(found, nn.Module) else ()
                    self.missing += tensors_in(dict(weights), at, key)
            elif type(item) in tree.SCALARS or handler_of(item).family == "object":
                continue  # an object's own handler checks it
            elif tree.tag_of(saved[key]) is None:
                if not self.is_left_alone(f"{self.path}/{path}{key}"):
                    self.missing += replaced(item, f"{path}{key}")
            elif is_tensor(item):
                self.matched.append(Entry(f"{path}{key}", key, item))
                self.has_matches = True
            else:
                self.compare(saved[key], item, f"{path}{key}/", key_of)


def _contents(value: Any) -> Any:
    """The fields of a dataclass or the like. Reading a config's own items would call resolvers."""
    handler = handler_of(value)
    return handler.contents(value) if handler.family == "plain" else value


def _grouped(groups: Any) -> set[str]:
    """The names in `param_groups` of the form that `get_optimizer_state_dict` gives."""
    lists = (as_mapping(group).get("params") for group in as_sequence(groups))
    return {name for names in lists for name in as_sequence(names) if type(name) is str}


def _saved_names(groups: Node) -> Iterator[str]:
    for group in groups[1] if tree.tag_of(groups) == "list" else ():
        for key, names in tree.pairs(group[1]) if tree.tag_of(group) == "dict" else ():
            if key == "params" and tree.tag_of(names) == "list":
                yield from (name for name in names[1] if type(name) is str)


def _may_hold_tensors(live: Any) -> bool:
    return isinstance(live, list | tuple) and not tree.SCALARS.issuperset(map(type, live))


def replaced(value: Any, path: str) -> list[Entry]:
    """The tensors within a live value in whose place something else was saved."""
    return [replace(entry, is_replaced=True) for entry in tensors_in(value, path, None)]


def tensors_in(value: Any, path: str, key: Any, depth: int = 0) -> Iterator[Entry]:
    """The tensors that have something to load, at any depth."""
    if is_tensor(value):
        # An empty shard has nothing to load, and the ranks that hold the rest will judge.
        if nn.parameter.is_lazy(value) or is_on_meta(value) or dense_part(value).numel():
            yield Entry(path, key, value)
    elif depth < MAX_DEPTH and not holds_only(value := _contents(value), tree.SCALARS):
        for inner, item in as_mapping(value).items() or enumerate(as_sequence(value)):
            if type(item) not in tree.SCALARS:
                yield from tensors_in(item, f"{path}/{inner}".lstrip("/"), inner, depth + 1)
