"""An optimizer's state dict by parameter name, where torch has it by position."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.save.encode import Encoder, is_spelled_plainly
from ckptmgr.state.tensors import DTYPE_NAMES
from ckptmgr.state.wrappers import Sharded

UNNAMED = "#"
_ONLY_TENSORS = frozenset({torch.Tensor})


def is_unnamed(name: str) -> bool:
    """Whether a parameter is known by position alone. A name has its module's path in it."""
    return "/" not in name


def stepper(value: Any) -> torch.optim.Optimizer | None:
    """The optimizer that runs step hooks. Accelerate's and Lightning's wrappers keep it inside."""
    for _ in range(8):
        if not isinstance(value, torch.optim.Optimizer):
            break
        own = vars(value)
        if "_optimizer_step_pre_hooks" in own:
            return value
        value = own.get("optimizer", own.get("_optimizer"))
    return None


def live_groups(optimizer: Any) -> list[list[torch.Tensor]] | None:
    """The parameters of each group, for an optimizer or anything that wraps one as its own."""
    groups = getattr(optimizer, "param_groups", None)
    if not isinstance(groups, list) or not all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    ):
        return None
    parameters = [group["params"] for group in groups]
    types = {type(parameter) for group in parameters for parameter in group}
    return parameters if all(issubclass(cls, torch.Tensor) for cls in types) else None


def is_flattened(parameters: list[list[torch.Tensor]]) -> bool:
    """Whether FSDP1 has made any of these a rank's part, with no trace of the whole."""
    return any(hasattr(p, "_fsdp_flattened") for group in parameters for p in group)


def is_standard(state_dict: Any, parameters: list[list[torch.Tensor]]) -> bool:
    """Whether a state dict has torch's form, and numbers exactly these parameters."""
    if type(state_dict) is not dict or not is_spelled_plainly(state_dict):
        return False
    groups = state_dict.get("param_groups")
    if not isinstance(state_dict.get("state"), dict) or type(groups) is not list:
        return False
    start = 0
    for group, live in zip(groups, parameters, strict=False):
        if type(group) is not dict or not is_spelled_plainly(group):
            return False
        numbers = group.get("params")
        if type(numbers) is not list or set(map(type, numbers)) - {int}:
            return False
        if numbers != list(range(start, start + len(live))):
            return False
        start += len(live)
    return len(groups) == len(parameters)


def optimizer_node(
    encoder: Encoder,
    state_dict: dict[str, Any],
    parameters: list[list[torch.Tensor]],
    known: Mapping[int, list[str]],
    path: str,
) -> Node:
    """The node of a standard state dict. `known` has the names of parameters, by their id."""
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
        raise tree.malformed(where, "an optimizer's state is no dict")
    items = [(numbers[name], value) for name, value in state.items()]
    entries = {
        "state": ["dict", tree.entries_of([*items, *tree.pairs(others[1])])],
        "param_groups": ["list", packed],
    }
    return ["dict", entries | {key: value for key, value in rest.items() if key not in entries}]


def named_node(node: Node) -> Node | None:
    """The node of a state dict of torch's form as an optimizer node, with no names. Else None."""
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
