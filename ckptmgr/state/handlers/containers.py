"""The standard containers: how to take one apart, build one, and refill one in place."""

from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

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


def as_mapping(value: Any) -> Mapping[Any, Any]:
    """The entries of a mapping or a namespace; none for anything else."""
    if isinstance(value, Mapping):
        return value
    return vars(value) if type(value) in (Namespace, SimpleNamespace) else {}


def as_sequence(value: Any) -> Sequence[Any]:
    """The items of a sequence, in order; none for anything else, or for a set."""
    if type(value) is ChainMap:
        return value.maps
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) is np.ndarray and value.dtype == object:
        return list(value.flat)
    return list(value) if isinstance(value, list | tuple | deque | UserList) else ()


def build_mapping(tag: str, items: dict[Any, Any], extra: Any) -> Any:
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
        mapping._metadata = extra
    return mapping


def build_sequence(tag: str, items: list[Any], extra: Any) -> Any:
    """The container of a sequence node."""
    if tag == "deque":
        return deque(items, extra)
    if tag in ("chain_map", "slice"):
        return TYPES[tag](*items)
    if tag == "object_array":
        return np.fromiter(items, object, len(items)).reshape(extra)
    return TYPES[tag](items)


def can_refill(live: Any, tag: str, *, is_top: bool) -> bool:
    """Whether `live` takes the saved items in place, rather than being replaced.

    Nothing else may refer to a nested container of another type, so there the saved type wins.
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
        vars(live).pop("_metadata", None)
        vars(live).update(getattr(new, "__dict__", {}))
