"""Takes trees apart into the items that a `rename` can move, and builds trees from such items."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ckptmgr.errors import ConfigError
from ckptmgr.format import tree
from ckptmgr.format.index import Node

Key = str | tuple[str]
"""A string, or the JSON of any other key or of a position, in a tuple."""
Keys = tuple[Key, ...]


@dataclass(frozen=True)
class Branch:
    """A saved mapping, list or tuple. `is_state` says that it was an object's state dict."""

    node: Node
    is_state: bool = False


@dataclass(frozen=True)
class Item:
    """A value that moves as a whole. `branches` are the containers above it, from the top."""

    keys: Keys
    branches: tuple[Branch, ...]
    node: Node
    #: For each branch, whether some ranks lacked the key that leads on from it.
    is_partial: tuple[bool, ...] = ()
    #: Whether `node` is the fingerprint of a parameter that a `Trainable` did not store.
    is_base: bool = False


def text_of(key: Key) -> str:
    """A key as a key path spells it."""
    return key if isinstance(key, str) else key[0]


def path_of(keys: Keys) -> str:
    """The key path."""
    return "/".join(map(text_of, keys))


def key_of(node: Node) -> Key:
    """The key that a mapping node holds as `node`."""
    return node if type(node) is str else (tree.label(node),)


def flatten(item: Item) -> Iterator[Item]:
    """The items within the checked tree of `item`, in order."""
    node, is_state, partial = item.node, False, set[Key]()
    base: dict[str, Any] = {}
    while (tag := tree.tag_of(node)) in ("state", "union", "trainable"):
        is_state |= tag == "state"
        partial |= set(map(key_of, node[2])) if tag == "union" else set()
        base = node[2] if tag == "trainable" else base
        node = node[1]
    below: Iterable[tuple[Node, Node]]
    if tag in tree.MAPPINGS and (node[1] or base):
        below = tree.pairs(node[1])
    elif tag in ("list", "tuple") and list in map(type, node[1]):
        below = enumerate(node[1])
    else:
        yield item
        return
    branches = (*item.branches, Branch(node, is_state))
    for key_node, child in below:
        key = key_of(key_node)
        flags = (*item.is_partial, key in partial)
        yield from flatten(Item((*item.keys, key), branches, child, flags))
    for key, fingerprint in base.items():
        yield Item((*item.keys, key), branches, fingerprint, (*item.is_partial, False), True)


@dataclass
class _Container:
    """One container of a new tree. It has the kind of `like`, or else is a dict."""

    like: Branch | None = None
    is_in_place: bool = False
    children: dict[Key, "_Container | Item"] = field(default_factory=dict)
    partial: set[Key] = field(default_factory=set)
    #: The entries of `_metadata` that came along with moved keys.
    versions: dict[str, Node] = field(default_factory=dict)


def build(placed: Iterable[tuple[Keys, Item]], may_lack: Callable[[str], bool]) -> dict[str, Node]:
    """The tree of each object, from items and their new keys. `may_lack` allows gaps in lists."""
    root = _Container()
    for keys, item in placed:
        parent = root
        for depth in range(1, len(keys)):
            child = parent.children.setdefault(keys[depth - 1], _Container())
            if isinstance(child, Item):
                raise _clash(keys[:depth])
            _take_kind(child, item, keys, depth)
            parent = child
        if parent.children.setdefault(keys[-1], item) is not item:
            raise _clash(keys)
        if keys != item.keys and item.branches:
            parent.versions.update(_moved_versions(item, keys[-1]))
    return {text_of(key): _node(each, (key,), may_lack) for key, each in root.children.items()}


def _clash(keys: Keys) -> ConfigError:
    return ConfigError(f"rename makes {path_of(keys)!r} both a value and a container of values.")


def _take_kind(container: _Container, item: Item, keys: Keys, depth: int) -> None:
    """The kind that was saved at this place, or else the one as far above the item as this is."""
    is_in_place = depth < len(item.keys) and item.keys[:depth] == keys[:depth]
    at = depth - 1 if is_in_place else len(item.keys) - len(keys) + depth - 1
    if at < 0:
        return
    if container.like is None or (is_in_place and not container.is_in_place):
        container.like, container.is_in_place = item.branches[at], is_in_place
    if item.is_partial[at]:
        container.partial.add(keys[depth])


def _versions(node: Node) -> dict[str, Node]:
    if node[0] not in ("module", "ordered_dict") or tree.tag_of(node[2]) not in tree.MAPPINGS:
        return {}
    return node[2][1] if type(node[2][1]) is dict else {}


def _moved_versions(item: Item, key: Key) -> Iterator[tuple[str, Node]]:
    """A module that finds no version for itself takes its state for one of an old layout."""
    versions = _versions(item.branches[-1].node)
    old, new = text_of(item.keys[-1]).split("."), text_of(key).split(".")
    while old and new and old.pop() == new.pop():
        if (prefix := ".".join(old)) in versions:
            yield ".".join(new), versions[prefix]


def _node(value: _Container | Item, keys: Keys, may_lack: Callable[[str], bool]) -> Node:
    if isinstance(value, Item):
        return value.node
    like = value.like or Branch(["dict", {}])
    nodes: dict[Key, Node] = {}
    base: dict[str, Any] = {}
    for key, child in value.children.items():
        if isinstance(child, Item) and child.is_base:
            base[text_of(key)] = child.node
        else:
            nodes[key] = _node(child, (*keys, key), may_lack)
    if like.node[0] in tree.SEQUENCES and all(text_of(key).isdecimal() for key in nodes):
        node = [like.node[0], _in_order(nodes, keys, may_lack)]
    else:
        node = _mapping(like.node, nodes, value)
    if base:
        return ["trainable", node, base]
    return ["state", node] if like.is_state else node


def _in_order(nodes: dict[Key, Node], keys: Keys, may_lack: Callable[[str], bool]) -> list[Node]:
    by_position = {int(text_of(key)): node for key, node in nodes.items()}
    positions = range(max(by_position, default=-1) + 1)
    for at in positions:
        if at not in by_position and not may_lack(f"{path_of(keys)}/{at}"):
            raise ConfigError(f"rename leaves the list {path_of(keys)!r} without its item {at}.")
    return [by_position.get(at) for at in positions]


def _mapping(like: Node, nodes: dict[Key, Node], value: _Container) -> Node:
    entries = tree.entries_of([(_key_node(key), node) for key, node in nodes.items()])
    node = [like[0], entries, *like[2:]] if like[0] in tree.MAPPINGS else ["dict", entries]
    if value.versions and node[0] in ("module", "ordered_dict"):
        node[2] = ["ordered_dict", _versions(node) | value.versions, None]
    partial = [_key_node(key) for key in nodes if key in value.partial]
    return ["union", node, partial] if partial else node


def _key_node(key: Key) -> Node:
    return tree.text_node(key) if isinstance(key, str) else msgspec.json.decode(key[0])
