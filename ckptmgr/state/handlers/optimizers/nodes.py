"""Converts between torch's state dict, keyed by position, and the node, keyed by name."""

from collections.abc import Sequence
from typing import Any

import torch

from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.save.encode import Encoder, are_plain_keys
from ckptmgr.state.save.merge import NodesByRank, merge_entries, ranks_differ
from ckptmgr.state.tensors import DTYPE_NAMES
from ckptmgr.state.wrappers import Sharded

UNNAMED = "#"
_ONLY_TENSORS = frozenset({torch.Tensor})


def is_unnamed(name: str) -> bool:
    """Whether a parameter is known by position alone. A name has its module's path in it."""
    return "/" not in name


def is_standard(state_dict: Any, parameters: list[list[torch.Tensor]]) -> bool:
    """Whether a state dict has torch's form, and numbers exactly these parameters."""
    if type(state_dict) is not dict or not are_plain_keys(state_dict):
        return False
    groups = state_dict.get("param_groups")
    if not isinstance(state_dict.get("state"), dict) or type(groups) is not list:
        return False
    start = 0
    for group, live in zip(groups, parameters, strict=False):
        if type(group) is not dict or not are_plain_keys(group):
            return False
        numbers = group.get("params")
        if type(numbers) is not list or set(map(type, numbers)) - {int}:
            return False
        if numbers != list(range(start, start + len(live))):
            return False
        start += len(live)
    return len(groups) == len(parameters)


def optimizer_node(
    encoder: Encoder, state_dict: dict[str, Any], parameters: list[list[torch.Tensor]], path: str
) -> Node:
    """The node of a state dict for which `is_standard` holds."""
    known = encoder.objects.parameter_names
    flat = [parameter for group in parameters for parameter in group]
    names = [known[id(p)][0] if id(p) in known else f"{UNNAMED}{at}" for at, p in enumerate(flat)]
    state, others, by_hand = {}, {}, False
    for key, value in state_dict["state"].items():
        if type(key) is not int or not 0 <= key < len(names):
            others[key] = value
            continue
        at = f"{path}/state/{names[key]}"
        if type(value) is dict and _ONLY_TENSORS.issuperset(map(type, value.values())):
            state[names[key]] = ["dict", encoder.entries(value, at)]
            continue
        state[names[key]] = encoder.node(value, at)
        # The parameters of an optimizer that shards by hand have other shapes on each rank.
        by_hand |= type(value) is dict and Sharded in map(type, value.values())
    groups = []
    for index, group in enumerate(state_dict["param_groups"]):
        options = dict(group)
        numbers, labels = options.pop("params"), _take_labels(options, len(group["params"]))
        records = {
            names[at]: [DTYPE_NAMES.get(flat[at].dtype, ""), _shape(flat[at], by_hand), label]
            for at, label in zip(numbers, labels, strict=True)
        }
        groups.append([records, encoder.entries(options, f"{path}/param_groups/{index}")])
    rest = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
    if others:
        rest["state"] = others
    return ["optimizer", groups, state, encoder.entries(rest, path)]


def _shape(parameter: torch.Tensor, by_hand: bool) -> list[int] | None:
    is_lazy = type(parameter) is torch.nn.UninitializedParameter
    return None if by_hand or is_lazy else [*parameter.shape]


def _take_labels(options: dict[str, Any], count: int) -> list[Node]:
    """torch's `param_names` go with the parameters, so that the groups of stages can merge."""
    labels = options.get("param_names")
    if type(labels) is not list or len(labels) != count or set(map(type, labels)) != {str}:
        return [None] * count
    return [tree.text_node(label) for label in options.pop("param_names")]


def positional_node(node: Node, where: str) -> Node:
    """An optimizer node as the node of the state dict that torch would give."""
    _, groups, state, rest = node
    numbers: dict[str, int] = {}
    packed = []
    for records, options in groups:
        own = [numbers.setdefault(name, len(numbers)) for name in records]
        group = options | {"params": ["list", own]}
        labels = [label for _, _, label in records.values()]
        if labels and None not in labels:
            group["param_names"] = ["list", labels]
        packed.append(["dict", group])
    others = rest.get("state", ["dict", []])
    if tree.tag_of(others) != "dict":
        raise tree.malformed(where, "an optimizer's state is not a dict")
    items = [(numbers[name], value) for name, value in state.items()]
    entries = {
        "state": ["dict", tree.entries_of([*items, *tree.pairs(others[1])])],
        "param_groups": ["list", packed],
    }
    return ["dict", entries | {key: value for key, value in rest.items() if key not in entries}]


def named_node(node: Node) -> Node | None:
    """A plain dict of torch's form as an optimizer node with unnamed parameters, or else None."""
    top = _fields(node)
    if top is None or tree.tag_of(top.get("state")) not in tree.MAPPINGS:
        return None
    if tree.tag_of(top.get("param_groups")) != "list":
        return None
    groups = []
    names: dict[str, str] = {}
    for group in map(_fields, top.pop("param_groups")[1]):
        if group is None or tree.tag_of(group.get("params")) != "list":
            return None
        keys = [tree.label(key) for key in group.pop("params")[1]]
        group.pop("param_names", None)
        names |= {key: f"{UNNAMED}{len(names) + at}" for at, key in enumerate(keys)}
        groups.append([{names[key]: ["", None, None] for key in keys}, group])
    items = list(tree.pairs(top.pop("state")[1]))
    state = {names[tree.label(key)]: value for key, value in items if tree.label(key) in names}
    if others := [(key, value) for key, value in items if tree.label(key) not in names]:
        top["state"] = ["dict", tree.entries_of(others)]
    return ["optimizer", groups, state, top]


def _fields(node: Node) -> dict[str, Node] | None:
    is_mapping = tree.tag_of(node) in tree.MAPPINGS and type(node[1]) is dict
    return dict(node[1]) if is_mapping else None


def merge_groups(held: NodesByRank, path: str) -> list[Any]:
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
                merge_entries(both, f"{path}/param_groups/{index}")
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
                    raise ranks_differ(f"{path}/parameters/{name}", *what)
    return merged
