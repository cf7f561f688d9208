"""Dataclasses, enums, named tuples and pydantic models that were never registered.

A checkpoint only names the class, and nothing is imported for it. So a resume takes the class from
the live objects or from `register_type`, and `load` may have to give the encoded form.
"""

import typing
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from ckptmgr._compat import pydantic
from ckptmgr.state.handler import handler_of, type_name
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.custom import CustomHandler, decode_as
from ckptmgr.state.objects import as_mapping, as_sequence, live_objects
from ckptmgr.state.registry import BY_NAME, REGISTERED, default_codec, kind_of
from ckptmgr.state.tensors import LEAVES


@register
class InstanceHandler(CustomHandler):
    tags = ("instance",)
    priority = 5  # a dataclass that has a state dict is an object
    prefers_pickle = True

    def claims(self, value: Any) -> bool:
        kind = kind_of(type(value))
        # The others hold more than their fields, such as the items of a dict.
        if kind == "dataclass":
            return not any("__new__" in vars(base) for base in type(value).__mro__[:-1])
        return kind is not None and not (kind == "named_tuple" and getattr(value, "__dict__", None))

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        codec = default_codec(type(value))
        inner = encoder.within(value, path, lambda: encoder.node(codec.encode(value), path))
        return ["instance", kind_of(type(value)), codec.name, inner]

    def contents(self, value: Any) -> Any:
        return () if kind_of(type(value)) == "enum" else default_codec(type(value)).encode(value)

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        cls = _class_of(decoder, node[1], node[2], live)
        return decode_as(default_codec(cls) if cls else None, decoder, node, path, live)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        if _class_of(plan, node[1], node[2], live) is not type(live):
            if found := next(live_objects(live, path), None):
                raise plan.mismatch(
                    path, f"is a {node[2][:200]}, but the target holds {found[0]!r}"
                )
            return self.decode(plan, node, path, None)
        value = self.decode(plan, node, path, live)
        gap = plan.gap(node, path, None, live)
        gap.unexpected.clear()  # its containers take the saved keys
        plan.unloaded.add(gap)
        if not _is_mutable(live) or id(live) in plan.refilled:
            return value
        plan.refilled[id(live)] = node
        plan.after(value, partial(_overwrite, live))
        return live


def _class_of(decoder: Decoder, kind: str, name: str, live: Any) -> type | None:
    """The live value's class also counts if it has moved to another module."""

    def candidates() -> Iterable[type | None]:
        yield type(live) if type_name(type(live)) == name else None
        yield BY_NAME[name].cls if name in BY_NAME else None
        yield next((cls for cls in REGISTERED if type_name(cls) == name), None)
        if decoder.classes is None and isinstance(decoder, RestorePlan):
            decoder.classes = classes_in(decoder.objects.values)
        yield (decoder.classes or {}).get(name)
        yield type(live) if name.endswith(f".{type(live).__qualname__}") else None

    return next((cls for cls in candidates() if cls and kind_of(cls) == kind), None)


def classes_in(root: Any) -> dict[str, type]:
    """By name, the classes of the instances within `root`, and those that their fields declare."""
    classes: dict[str, type] = {}
    seen: dict[int, Any] = {}
    stack = [root]
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        _declare(type(value), classes)
        handler = handler_of(value)
        contents = None if handler.family == "tensor" else handler.contents(value)
        if contents is not value:
            is_open = contents is None and handler.family == "object"
            stack.append(getattr(value, "__dict__", None) if is_open else contents)
            continue
        entries = as_mapping(value)
        items = value if isinstance(value, set | frozenset) else as_sequence(value)
        stack += [v for v in (*entries, *entries.values(), *items) if type(v) not in LEAVES]
    return classes


def _declare(annotation: Any, classes: dict[str, type]) -> None:
    inner: Iterable[Any] = typing.get_args(annotation)
    if not inner and isinstance(annotation, type) and kind_of(annotation):
        if type_name(annotation) in classes:
            return
        classes[type_name(annotation)] = annotation
        inner = getattr(annotation, "__annotations__", {}).values()
        with suppress(Exception):  # an annotation may name what only a type checker imports
            inner = typing.get_type_hints(annotation).values()
    for each in inner:
        _declare(each, classes)


def _is_mutable(value: Any) -> bool:
    kind = kind_of(type(value))
    if kind == "dataclass":
        return not value.__dataclass_params__.frozen
    return kind == "pydantic" and not value.model_config.get("frozen")


def _overwrite(live: Any, new: Any) -> None:
    if kind_of(type(live)) == "pydantic":
        pydantic.overwrite(live, new)
        return
    getattr(live, "__dict__", {}).clear()  # a cached property would be stale
    for name, item in default_codec(type(new)).encode(new).items():
        object.__setattr__(live, name, item)
