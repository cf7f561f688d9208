"""The union of the ranks' shared trees."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import Node

NodesByRank = list[tuple[Sequence[int], Node]]
"""The node that each set of ranks has at one key path."""


def merge_trees(variants: Sequence[tuple[Sequence[int], dict[str, Node]]]) -> dict[str, Node]:
    """Join what sets of ranks hold: objects, module keys, and optimizer state and groups.

    Raises `StateMismatchError` where ranks differ in anything else.
    """
    ordered = sorted(variants, key=lambda variant: min(variant[0], default=0))
    by_name = _by_key((ranks, objects.items()) for ranks, objects in ordered)
    return {name: _merge(held, tree.escape(name)) for name, held in by_name}


def _by_key(
    mappings: Iterable[tuple[Sequence[int], Iterable[Any]]],
) -> list[tuple[Node, NodesByRank]]:
    found: dict[Any, tuple[Node, NodesByRank]] = {}
    for ranks, items in mappings:
        for key, node in items:
            identity = key if type(key) is str else msgspec.json.encode(key)
            found.setdefault(identity, (key, []))[1].append((ranks, node))
    return list(found.values())


def _part(held: NodesByRank, index: int) -> NodesByRank:
    return [(ranks, node[index]) for ranks, node in held]


def _merge(held: NodesByRank, path: str) -> Node:
    first = held[0][1]
    if all(tree.same(first, node) for _, node in held[1:]):
        return first
    tag = tree.tag_of(first)
    _require(held, path, [tree.tag_of(node) for _, node in held])
    if tag == "module":
        return [tag, _entries(_part(held, 1), path, union=True), _metadata(_part(held, 2), path)]
    if tag == "optimizer":
        state = _entries(_part(held, 2), f"{path}/state", union=True)
        return [tag, _groups(_part(held, 1), path), state, _entries(_part(held, 3), path)]
    if tag in ("state", "custom"):
        _require(held, path, [node[:-1] for _, node in held])
        return [*first[:-1], _merge(_part(held, -1), path)]
    if tag in tree.MAPPINGS:
        entries = _entries(_part(held, 1), path)
        return [tag, entries, *([_merge(_part(held, 2), path)] if len(first) > 2 else [])]
    if tag in tree.SEQUENCES:
        _require(held, path, [[len(node[1]), node[2:]] for _, node in held])
        lists = _part(held, 1)
        items = [_merge(_part(lists, at), f"{path}/{at}") for at in range(len(first[1]))]
        return [tag, items, *first[2:]]
    _require(held, path, [node for _, node in held])
    return first


def _entries(held: NodesByRank, path: str, *, union: bool = False) -> Any:
    items = []
    for key, nodes in _by_key((ranks, tree.pairs(entries)) for ranks, entries in held):
        at = f"{path}/{tree.label(key)}"
        if not union and len(nodes) < len(held):
            have = [ranks for ranks, _ in nodes]
            lack = next(ranks for ranks, _ in held if ranks not in have)
            raise _differ(at, (have[0], "a value"), (lack, "no such key"))
        items.append((key, _merge(nodes, at)))
    return tree.entries_of(items)


def _metadata(held: NodesByRank, path: str) -> Node:
    """Where a stage has replaced a part by a stand-in, the highest version is the real part's."""
    held = [(ranks, node) for ranks, node in held if tree.tag_of(node) in tree.MAPPINGS]
    by_key = _by_key((ranks, tree.pairs(node[1])) for ranks, node in held)
    items = [(key, max((node for _, node in nodes), key=_version)) for key, nodes in by_key]
    return ["ordered_dict", tree.entries_of(items), None] if held else None


def _version(node: Node) -> int:
    fields = node[1] if tree.tag_of(node) == "dict" else None
    version = fields.get("version") if type(fields) is dict else None
    return version if type(version) is int else 0


def _groups(held: NodesByRank, path: str) -> list[Any]:
    """Groups join if they share a parameter, or have the same place and the same options."""
    merged: list[Any] = []
    makers: list[Sequence[int]] = []
    homes: dict[str, int] = {}
    for ranks, groups in held:
        known = len(merged)
        for index, (records, options) in enumerate(groups):
            shared = sorted({homes[name] for name in records if name in homes})
            for home in shared:
                both = [(makers[home], merged[home][1]), (ranks, options)]
                _entries(both, f"{path}/param_groups/{index}")
            if shared or (index < known and tree.same(merged[index][1], options)):
                home = shared[0] if shared else index
            else:
                home = len(merged)
                merged.append([{}, options])
                makers.append(ranks)
            for name, record in records.items():
                at = homes.setdefault(name, home)
                first = merged[at][0].setdefault(name, record)
                if first[:2] != record[:2]:
                    what = [
                        (makers[at], f"{first[0]} {first[1]}"),
                        (ranks, f"{record[0]} {record[1]}"),
                    ]
                    raise _differ(f"{path}/parameters/{name}", *what)
    return merged


def _require(held: NodesByRank, path: str, traits: list[Any]) -> None:
    for (ranks, node), trait in zip(held, traits, strict=True):
        if not tree.same(trait, traits[0]):
            raise _differ(path, (held[0][0], _brief(held[0][1])), (ranks, _brief(node)))


def _brief(node: Node) -> str:
    text = msgspec.json.encode(node).decode()
    return text if len(text) <= 60 else text[:57] + "..."


def _differ(path: str, *sides: tuple[Sequence[int], str]) -> StateMismatchError:
    told = ", but ".join(f"{_ranks(ranks)} {what}" for ranks, what in sides)
    return StateMismatchError(
        f"{path!r} differs between ranks: {told}. What several ranks hold is saved once. "
        "Wrap the object in PerRank if each rank has its own."
    )


def _ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"rank {listed} has" if len(ranks) == 1 else f"ranks {listed} have"
