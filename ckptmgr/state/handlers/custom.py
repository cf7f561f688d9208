"""Instances of the types passed to `register_type`, which are saved in their encoded form."""

from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.handlers.containers import holds_object
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.modes import as_caller
from ckptmgr.state.registry import BY_NAME, REGISTERED, Codec
from ckptmgr.state.save.merge import NodesByRank, merge_inner


@register
class CustomHandler(Handler):
    tags = ("custom",)
    priority = 100  # a registered type is saved as registered, whatever else it is

    def claims(self, value: Any) -> bool:
        return type(value) in REGISTERED

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        codec = REGISTERED[type(value)]
        inner = encoder.within(
            value, path, lambda: encoder.node(as_caller(codec.encode, value), path)
        )
        return ["custom", codec.name, inner]

    def contents(self, value: Any) -> Any:
        if is_dataclass(value):
            return {field.name: getattr(value, field.name, None) for field in fields(value)}
        return value._asdict() if hasattr(value, "_asdict") else value

    def merge(self, held: NodesByRank, path: str) -> Node:
        return merge_inner(held, path)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        return plan.value(node, path, live)  # `decode` restores the objects within `live`

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return decode_as(BY_NAME.get(node[1]), decoder, node, path, live)


def _unsaved(decoder: Decoder, node: Node, path: str, present: Any) -> dict[str, Any]:
    """The fields that hold stateful objects and were not saved. They count as absent, and stay."""
    is_fields = type(present) is dict and tree.tag_of(node) == "dict" and type(node[1]) is dict
    if not (is_fields and isinstance(decoder, RestorePlan)):
        return {}
    kept = {k: v for k, v in present.items() if k not in node[1] and holds_object(v)}
    for key in kept:
        decoder.absent(f"{path}/{key}")
    return kept


def decode_as(codec: Codec | None, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
    """The value of a node that ends in a class's name and an encoded form."""
    if codec is None and decoder.needs_types:
        raise decoder.unregistered(node[-2], path)
    if codec is None:
        return decoder.value(node[-1], path)
    present = None
    if type(live) is codec.cls:
        with suppress(Exception):  # a fresh one may have nothing to encode yet
            present = as_caller(codec.encode, live)
    encoded = decoder.value(node[-1], path, present)
    kept = _unsaved(decoder, node[-1], path, present)

    def build() -> Any:
        plain = now(encoded) | kept if kept else now(encoded)
        try:
            return as_caller(codec.decode, plain)
        except Exception as error:
            advice = (
                "Register a decode function that takes the saved form."
                if node[0] == "custom"
                else "Let the class take the saved fields, with a default for each new one."
            )
            raise StateMismatchError(
                f"{decoder.where(path)} does not fit the type {codec.name}: {error!r}. {advice}"
            ) from error

    return Deferred(build) if type(encoded) is Deferred else decoder.once_read(node, build)
