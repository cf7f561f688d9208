"""The union of the ranks' shared trees."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ckptmgr.errors import CorruptCheckpointError, StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handler import handler_for

NodesByRank = list[tuple[Sequence[int], Node]]
"""The node that each set of ranks has at one key path."""

_MEMBERS = ("params", "param_names")


def merge_trees(variants: Sequence[tuple[Sequence[int], dict[str, Node]]]) -> dict[str, Node]:
    """Join what sets of ranks hold: objects, the keys of mappings, and parameter groups.

    Raises `StateMismatchError` where ranks differ in anything else.
    """
    ordered = sorted(variants, key=lambda variant: min(variant[0], default=0))
    by_name = by_key((ranks, objects.items()) for ranks, objects in ordered)
    return {name: _merge_object(held, tree.escape(name)) for name, held in by_name}


def _merge_object(held: NodesByRank, path: str) -> Node:
    merged = merge_nodes(held, path)
    if merged is not held[0][1]:
        try:
            tree.check(merged, path)  # each union adds a level
        except CorruptCheckpointError:
            raise StateMismatchError(
                f"{path!r} is nested too deep for keys that differ between ranks. Flatten it."
            ) from None
    return merged


def by_key(
    mappings: Iterable[tuple[Sequence[int], Iterable[Any]]],
) -> list[tuple[Node, NodesByRank]]:
    """Each key of the ranks' mappings, with the nodes that they have under it."""
    found: dict[Any, tuple[Node, NodesByRank]] = {}
    for ranks, items in mappings:
        for key, node in items:
            identity = key if type(key) is str else msgspec.json.encode(key)
            found.setdefault(identity, (key, []))[1].append((ranks, node))
    return list(found.values())


def argument(held: NodesByRank, index: int) -> NodesByRank:
    """The item at `index` of each node."""
    return [(ranks, node[index]) for ranks, node in held]


def merge_nodes(held: NodesByRank, path: str) -> Node:
    """One node for all ranks. Where they differ, the handler of their tag decides."""
    first = held[0][1]
    if all(tree.same(first, node) for _, node in held[1:]):
        return first
    require_same(held, path, [tree.tag_of(node) for _, node in held])
    merged = handler_for(first).merge(held, path)
    if merged is None:
        require_same(held, path, [node for _, node in held])
    return merged


def merge_inner(held: NodesByRank, path: str) -> Node:
    """Merge nodes that wrap another node, which is their last argument."""
    require_same(held, path, [node[:-1] for _, node in held])
    return [*held[0][1][:-1], merge_nodes(argument(held, -1), path)]


def merge_entries(held: NodesByRank, path: str, *, union: bool = False) -> Any:
    """Merge the entries of mappings. Only with `union` may a rank lack a key."""
    items = []
    for key, nodes in by_key((ranks, tree.pairs(entries)) for ranks, entries in held):
        at = f"{path}/{tree.label(key)}"
        if not union and len(nodes) < len(held):
            have = [ranks for ranks, _ in nodes]
            lack = next(ranks for ranks, _ in held if ranks not in have)
            raise ranks_differ(at, (have[0], "a value"), (lack, "no such key"))
        items.append((key, merge_nodes(nodes, at)))
    return tree.entries_of(items)


def mark_union(node: Node, held: NodesByRank) -> Node:
    """Wrap the merged mapping `node`, if some ranks lacked some of its keys."""
    found = by_key((ranks, tree.pairs(own[1])) for ranks, own in held)
    partial = [key for key, nodes in found if len(nodes) < len(held)]
    return ["union", node, partial] if partial else node


def merge_metadata(held: NodesByRank) -> Node:
    """The highest version wins: other pipeline stages may have a placeholder for that module."""
    held = [(ranks, node) for ranks, node in held if tree.tag_of(node) in tree.MAPPINGS]
    found = by_key((ranks, tree.pairs(node[1])) for ranks, node in held)
    items = [(key, max((node for _, node in nodes), key=_version)) for key, nodes in found]
    return ["ordered_dict", tree.entries_of(items), None] if held else None


def _version(node: Node) -> int:
    version = _fields(node).get("version")
    return version if type(version) is int else 0


def _fields(node: Node) -> dict[str, Node]:
    return node[1] if tree.tag_of(node) == "dict" and type(node[1]) is dict else {}


def merge_named_groups(held: NodesByRank) -> Node:
    """Join lists of `param_groups` that name different parameters, as pipeline stages have them.

    That is the form of `get_optimizer_state_dict`, whose counterpart takes what it needs from the
    union. Groups join if they have the same place and options. Returns None for any other lists.
    """
    groups: dict[tuple[int, bytes], tuple[dict[str, Node], dict[str, None]]] = {}
    options_of: dict[str, bytes] = {}
    for _, node in held:
        for at, group in enumerate(map(_fields, node[1])):
            names = group.get("params")
            if tree.tag_of(names) != "list" or set(map(type, group["params"][1])) - {str}:
                return None
            # Without `param_names`, which would not fit any stage, torch keeps the live ones.
            options = {key: item for key, item in group.items() if key not in _MEMBERS}
            text = msgspec.json.encode(options, order="sorted")
            for name in group["params"][1]:
                if options_of.setdefault(name, text) != text:
                    return None
                groups.setdefault((at, text), (options, {}))[1][name] = None
    merged = [options | {"params": ["list", list(names)]} for options, names in groups.values()]
    return ["list", [["dict", group] for group in merged]] if merged else None


def require_same(held: NodesByRank, path: str, traits: list[Any]) -> None:
    """Raise unless `traits`, one for each node, are all equal."""
    for (ranks, node), trait in zip(held, traits, strict=True):
        if not tree.same(trait, traits[0]):
            raise ranks_differ(path, (held[0][0], _brief(held[0][1])), (ranks, _brief(node)))


def _brief(node: Node) -> str:
    text = msgspec.json.encode(node).decode()
    return text if len(text) <= 60 else text[:57] + "..."


def ranks_differ(path: str, *sides: tuple[Sequence[int], str]) -> StateMismatchError:
    """The error for a value that differs. Each side is some ranks, and what they have."""
    told = ", but ".join(f"{_ranks(ranks)} {what}" for ranks, what in sides)
    return StateMismatchError(
        f"{path!r} differs between ranks: {told}. What several ranks hold is saved once. "
        "Wrap the object in PerRank if each rank has its own."
    )


def _ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"rank {listed} has" if len(ranks) == 1 else f"ranks {listed} have"
