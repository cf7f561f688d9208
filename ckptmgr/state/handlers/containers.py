"""The standard containers. A resume refills the caller's dicts and lists in place."""

from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from ckptmgr._compat import torch as compat
from ckptmgr.format import tree
from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.deferred import combine
from ckptmgr.state.objects import as_mapping, as_sequence, holds_only, live_objects
from ckptmgr.state.save import merge
from ckptmgr.state.save.encode import is_json
from ckptmgr.state.save.merge import NodesByRank, argument, merge_nodes, require_same
from ckptmgr.state.wrappers import PerRank

Walk = Callable[[Node, str, Any], Any]

MAPPING_TAGS: dict[type, str] = {
    dict: "dict",
    OrderedDict: "ordered_dict",
    defaultdict: "default_dict",
    Counter: "counter",
    UserDict: "user_dict",
    Namespace: "namespace",
    SimpleNamespace: "simple_namespace",
}
SEQUENCE_TAGS: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    set: "set",
    frozenset: "frozenset",
    deque: "deque",
    UserList: "user_list",
    ChainMap: "chain_map",
    slice: "slice",
}
TYPES = {tag: cls for cls, tag in (MAPPING_TAGS | SEQUENCE_TAGS).items()} | {"module": OrderedDict}
# The only callables that a tree can name, as the factory of a defaultdict.
FACTORIES: dict[str, type] = {
    cls.__name__: cls
    for group in (
        (bool, int, float, complex, str, bytes),
        (list, tuple, set, frozenset, dict, OrderedDict, defaultdict, Counter, deque),
    )
    for cls in group
}


@register
class ContainerHandler(Handler):
    tags = (*MAPPING_TAGS.values(), *SEQUENCE_TAGS.values(), "object_array")
    types = (*MAPPING_TAGS, *SEQUENCE_TAGS)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        encode = _encode_mapping if type(value) in MAPPING_TAGS else _encode_sequence
        return encoder.within(value, path, lambda: encode(encoder, value, path))

    def merge(self, held: NodesByRank, path: str) -> Node:
        first, inner = held[0][1], argument(held, 1)
        if first[0] in tree.MAPPINGS:
            merged = [first[0], merge.merge_entries(inner, path, union=True)]
            if first[0] == "ordered_dict":
                merged.append(merge.merge_metadata(argument(held, 2)))
            elif len(first) > 2:
                merged.append(merge_nodes(argument(held, 2), path))
            return merge.mark_union(merged, held)
        is_groups = first[0] == "list" and path.endswith("/param_groups")
        if is_groups and (groups := merge.merge_named_groups(held)):
            return groups
        require_same(held, path, [[len(node[1]), node[2:]] for _, node in held])
        items = [merge_nodes(argument(inner, at), f"{path}/{at}") for at in range(len(first[1]))]
        return [first[0], items, *first[2:]]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return decode_with(decoder.value, decoder, node, path, live)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        in_place = _can_refill(live, node[0], is_top=is_top)
        if in_place and id(live) in plan.refilled:
            if tree.same(plan.refilled[id(live)], node):
                return live
            in_place = False
        if in_place:
            plan.refilled[id(live)] = node
        value = decode_with(plan.owned, plan, node, path, live)
        if kept := _unsaved(plan, node, path, live):
            value = combine([value], lambda values: keep(values[0], kept))
        if not in_place:
            return value
        plan.after(value, partial(refill, live))
        return live


def _encode_mapping(encoder: Encoder, value: Any, path: str) -> Node:
    tag = MAPPING_TAGS[type(value)]
    factory = value.default_factory if type(value) is defaultdict else None
    if factory is not None and factory not in FACTORIES.values():
        raise Unsupported(f"it is a defaultdict whose factory is {factory!r}")
    node = [tag, encoder.entries(as_mapping(value), path)]
    if tag == "ordered_dict":
        node.append(encoder.node(compat.metadata(value), f"{path}/_metadata"))
    elif tag == "default_dict":
        node.append(factory and factory.__name__)
    return node


def _encode_sequence(encoder: Encoder, value: Any, path: str) -> Node:
    tag = SEQUENCE_TAGS.get(type(value), "object_array")
    if tag in ("set", "frozenset"):
        # A set's own order follows the process's hash seed.
        return [tag, sorted((encoder.key(item, path) for item in value), key=msgspec.json.encode)]
    items = [
        item if is_json(item) else encoder.node(item, f"{path}/{at}")
        for at, item in enumerate(as_sequence(value))
    ]
    if type(value) is deque:
        return [tag, items, value.maxlen]
    return [tag, items, list(value.shape)] if tag == "object_array" else [tag, items]


def decode_with(child: Walk, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
    """A new container, or a `Deferred`. `child` decodes each item, given the live one there."""
    decode = _decode_mapping if node[0] in tree.MAPPINGS else _decode_sequence
    return decode(child, decoder, node, path, live)


def _decode_mapping(child: Walk, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
    tag, entries, old = node[0], node[1], as_mapping(live)
    if type(entries) is dict:
        keys = list(entries)
        values = [
            child(item, f"{path}/{key}", old.get(key)) if old or type(item) is list else item
            for key, item in entries.items()
        ]
    else:
        keys = [decoder.key(key, path) for key in entries[::2]]
        values = [
            child(item, f"{path}/{tree.label(key_node)}", old.get(key))
            for key, (key_node, item) in zip(keys, tree.pairs(entries), strict=True)
        ]
    if (leaves_alone := decoder.leaves_alone) is not None:
        saved = set(keys)
        kept = [key for key in old if key not in saved and leaves_alone(f"{path}/{key}")]
        keys += kept
        values += [old[key] for key in kept]
    if tag == "dict":
        return combine(values, lambda values: dict(zip(keys, values, strict=True)))
    values.append(decoder.value(node[2], f"{path}/_metadata") if len(node) > 2 else None)

    def build(values: list[Any]) -> Any:
        with decoder.parsing(path):
            return _build_mapping(tag, dict(zip(keys, values, strict=False)), values[-1])

    return combine(values, build)


def _decode_sequence(child: Walk, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
    tag, old = node[0], live if type(live) is list else as_sequence(live)
    if tag in ("set", "frozenset"):
        items = [decoder.key(item, path) for item in node[1]]
    elif decoder.leaves_alone is not None and old:
        items = _with_kept(child, decoder.leaves_alone, node[1], path, old)
    else:
        # A scalar replaces a scalar with no further look, which counts in a long history.
        looked_at = 0 if holds_only(old, tree.SCALARS) else len(old)
        items = [
            child(item, f"{path}/{at}", old[at] if at < len(old) else None)
            if at < looked_at or type(item) is list
            else item
            for at, item in enumerate(node[1])
        ]

    def build(items: list[Any]) -> Any:
        with decoder.parsing(path):
            value = _build_sequence(tag, items, node[2] if len(node) > 2 else None)
            if type(value) is ChainMap and not all(isinstance(m, Mapping) for m in items):
                raise ValueError("a chain_map holds more than mappings")
            return value

    return combine(items, build)


def _with_kept(
    child: Walk, leaves_alone: Callable[[str], bool], nodes: list[Node], path: str, old: Any
) -> list[Any]:
    """The items of a sequence, with the live ones that a `rename` has left alone."""
    items = []
    for at in range(max(len(nodes), len(old))):
        if at < len(old) and nodes[at : at + 1] in ([], [None]) and leaves_alone(f"{path}/{at}"):
            items.append(old[at])
        elif at < len(nodes):
            items.append(child(nodes[at], f"{path}/{at}", old[at] if at < len(old) else None))
        else:
            break
    return items


def _build_mapping(tag: str, items: dict[Any, Any], extra: Any) -> Any:
    """The container of a mapping node. `extra` is the node's last argument, if it has two."""
    if tag == "dict":
        return items
    if tag == "default_dict":
        return defaultdict(None if extra is None else FACTORIES[extra], items)
    if tag in ("namespace", "simple_namespace"):
        namespace: Any = TYPES[tag]()
        vars(namespace).update(items)
        return namespace
    mapping: Any = TYPES[tag](items)
    if extra is not None:
        compat.set_metadata(mapping, extra)
    return mapping


def _build_sequence(tag: str, items: list[Any], extra: Any) -> Any:
    """The container of a sequence node."""
    if tag == "deque":
        return deque(items, extra)
    if tag in ("chain_map", "slice"):
        return TYPES[tag](*items)
    if tag == "object_array":
        return np.fromiter(items, object, len(items)).reshape(extra)
    return TYPES[tag](items)


def _can_refill(live: Any, tag: str, *, is_top: bool) -> bool:
    """Whether `live` takes the saved items in place, rather than being replaced.

    A nested container of another type is replaced, so that the saved type comes back.
    """
    saved = TYPES.get(tag, object)
    for family in (dict, list):
        if isinstance(live, family) and issubclass(saved, family):
            return is_top or type(live) is saved
    return False


def refill(live: Any, new: Any) -> None:
    """Make a dict or a list hold what `new` holds."""
    if isinstance(live, list):
        live[:] = new
        return
    live.clear()
    for key, value in new.items():  # a Counter's update adds
        live[key] = value
    if type(live) is type(new) is defaultdict:
        live.default_factory = new.default_factory
    if isinstance(live, OrderedDict):
        vars(live).pop(compat.METADATA, None)
        vars(live).update(getattr(new, "__dict__", {}))


def _unsaved(plan: RestorePlan, node: Node, path: str, live: Any) -> dict[Any, Any]:
    """The stateful objects in `live` that were not saved. They count as absent, and stay."""
    old, is_mapping = as_mapping(live), node[0] in tree.MAPPINGS
    if holds_only(live, tree.SCALARS):
        return {}
    if is_mapping and old:
        keys = node[1] if type(node[1]) is dict else {plan.key(k, path) for k in node[1][::2]}
        left = {key: value for key, value in old.items() if key not in keys}
    else:
        items = list(old.items() or enumerate(as_sequence(live)))
        left = dict(items if is_mapping or old else items[len(node[1]) :])
    if plan.leaves_alone is not None:
        left = {key: v for key, v in left.items() if not plan.is_left_alone(f"{path}/{key}")}
    # A dict takes the saved keys, but the module behind a state dict keeps all of its own.
    if old and left:
        plan.unloaded.add_dropped(plan.owner, path, left, len(old))
    elif left:
        plan.unloaded.add_replaced(plan.owner, path, left)
    kept = {k: v for k, v in left.items() if holds_object(v)}
    if kept and (is_mapping != bool(old) or node[0] not in (*tree.MAPPINGS, "list", "tuple")):
        raise plan.mismatch(path, f"is a {node[0]}, but the target is a {type(live).__name__}")
    for key in kept:
        plan.absent(f"{path}/{key}")
    return kept


def holds_object(value: Any) -> bool:
    """Whether a resume must not drop `value` from its container."""
    return type(value) is PerRank or any(live_objects(value, ""))


def keep(value: Any, kept: dict[Any, Any]) -> Any:
    """A new container, with the entries of the live one that stay."""
    if type(value) in (list, tuple):
        return type(value)([*value, *kept.values()])
    entries: Any = value if isinstance(value, Mapping) else vars(value)
    for key, item in kept.items():
        entries[key] = item
    return value
