"""Gives an imported checkpoint back the integer keys that DCP turned into text.

DCP keeps no note of them, and "0" may always have been text. So the live value decides.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handler import handler_of
from ckptmgr.state.objects import Objects, as_mapping, as_sequence

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def as_integer(key: Any) -> int | None:
    """The integer of which `key` is the `str`, or None."""
    return int(key) if type(key) is str and _INTEGER.fullmatch(key) else None


def with_integer_keys(node: Node, live: Any, objects: Objects) -> Node:
    """`node`, with integers for the keys of each dict whose live counterpart has integers."""
    tag = tree.tag_of(node)
    if tag not in ("dict", "list") or not any(map(_has_digits, tree.nodes(node))):
        return node
    live = _state_of(live, node, objects)
    if tag == "list":
        items = dict(enumerate(as_sequence(live)))
        return [tag, [with_integer_keys(n, items.get(at), objects) for at, n in enumerate(node[1])]]
    if type(node[1]) is not dict:  # it has a key that is not text, so DCP did not write it
        return node
    known = dict(as_mapping(live))
    if "param_groups" in node[1] and not known.get("state"):
        # A fresh optimizer has no state, but its groups show how its parameters are named.
        groups = map(as_mapping, as_sequence(known.get("param_groups")))
        names = (name for group in groups for name in as_sequence(group.get("params")))
        known["state"] = dict.fromkeys(name for name in names if type(name) is int)
    entries = []
    has_integers = _has_integers(known)
    for text, item in node[1].items():
        number = as_integer(text) if has_integers else None
        key = text if number is None else number
        entries.append((key, with_integer_keys(item, known.get(key), objects)))
    return [tag, tree.entries_of(entries)]


def _has_digits(node: Node) -> bool:
    is_text = node[0] == "dict" and type(node[1]) is dict
    return is_text and any(as_integer(key) is not None for key in node[1])


def _has_integers(live: Mapping[Any, Any]) -> bool:
    return int in map(type, live) and all(as_integer(key) is None for key in live)


def _state_of(live: Any, node: Node, objects: Objects) -> Any:
    """What `node` is compared with. Modules and optimizers match their keys by themselves."""
    handler = handler_of(live)
    if handler.family != "object":
        return live
    if isinstance(live, nn.Module | Optimizer):
        return None
    state = handler.held_state(objects, node, live, True)
    return None if state is None else _state_of(state, node, objects)
