"""The `Handler` interface, and the table that finds the handler of a value or of a node."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ckptmgr.format.index import Node

if TYPE_CHECKING:
    from ckptmgr.state.load.decode import Decoder
    from ckptmgr.state.load.plan import RestorePlan
    from ckptmgr.state.objects import Objects
    from ckptmgr.state.records import Block
    from ckptmgr.state.save.encode import Encoder

#: The tag of `[GIVEN, state]`, a node that no checkpoint holds: a state that `on_resize` returned.
GIVEN = "given"


class Unsupported(Exception):
    """A value that a tree cannot hold. The message says why, and the catcher adds the key path."""


class Handler:
    """Saves and loads one kind of value. It keeps no state, so any thread may call it.

    A method is found either by the live value (`handler_of`) or by the tag of the saved node
    (`handler_for`). A resume calls the handlers before any byte is read, and they must not change
    the caller's objects then: they add actions to the plan, which run once all checks have passed.
    """

    #: A resume replaces a "plain" value, fills a "tensor", and hands an "object" its state.
    family: Literal["plain", "tensor", "object"] = "plain"
    #: How an error message names such a value.
    description = "a plain value"
    #: The tags of the nodes that it decodes.
    tags: Collection[str] = ()
    #: The exact types that it saves. `register_type` refuses these, so a new handler uses `claims`.
    types: Collection[type] = ()
    #: `claims` is asked from the highest priority down. The general handlers are below 50.
    priority = 50
    #: For an object: whether each rank saves its own, and how many levels its node may take.
    is_per_rank = False
    levels = 5
    #: Whether `allow_pickle` pickles such a value, if that loads again. A pickle names its class,
    #: so `load` gives the value itself, and format 1 can hold it.
    prefers_pickle = False

    def claims(self, value: Any) -> bool:
        """Whether it saves `value`, whose type is in no handler's `types`."""
        return False

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        """By value: its node. For a plain value it may raise `Unsupported`."""
        raise NotImplementedError

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        """By value: the node of an `Unsupported` value, such as a tensor that is not dense."""
        return BY_TAG["pickle"].encode_fallback(encoder, value, path, why)

    def in_own_section(self, encoder: Encoder, value: Any) -> bool:
        """By value: whether each rank saves its own of this object."""
        return self.is_per_rank and not encoder.is_keyed

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        """By value: the state of the object `live` before a resume, or None if that needs none.

        `is_divided` says that ranks saved different keys within `node`.
        """

    def contents(self, value: Any) -> Any:
        """By value: where to look for the objects within it, or None to count it as one itself."""
        return value if self.family == "plain" else None

    def merge(self, held: list[Any], path: str) -> Node:
        """By tag: one node for those that differ between ranks, or None if they must be equal."""

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        """By tag: a new value, or a `Deferred`. It may reuse the tensors within `live`."""
        raise NotImplementedError

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        """By tag: what replaces the caller's plain value `live`, or `live` itself if refilled."""
        return plan.replacement(node, path, live)

    def fill(self, plan: RestorePlan, node: Node, path: str, live: Any, must: bool) -> Any:
        """By tag: plan to fill `live`, and return it. Without `must`, it may give a new one."""
        raise NotImplementedError

    def filled(self, live: Any) -> None:
        """By value: the local part of the tensor `live` has got new values."""

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        """By value: check that the object `live` fits `node`, and plan to load it."""
        raise NotImplementedError

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        """By value: give a tensor or an object a state of the form that `load` returns, at once."""
        raise NotImplementedError

    def local_part(self, value: Any) -> Any:
        """By value: the tensor that this rank holds of a distributed one. Else `value` itself."""
        return value

    def placement(self, value: Any) -> str | None:
        """By value: which part of a distributed tensor this rank holds, as text that is stored."""

    def blocks(self, value: Any, local: Any) -> list[Block]:
        """By value: where in a distributed tensor its local part lies. May raise `Unsupported`."""
        raise NotImplementedError


BY_TAG: dict[str, Handler] = {}
BY_TYPE: dict[type, Handler] = {}
_BY_PRIORITY: list[Handler] = []
H = TypeVar("H", bound=Handler)


def register(cls: type[H]) -> type[H]:
    """A class decorator that enters a handler in the table. Tags and types are not inherited."""
    handler, own = cls(), vars(cls)
    BY_TAG.update(dict.fromkeys(own.get("tags", ()), handler))
    BY_TYPE.update(dict.fromkeys(own.get("types", ()), handler))
    _BY_PRIORITY.append(handler)
    _BY_PRIORITY.sort(key=lambda each: -each.priority)
    return cls


def handler_of(value: Any) -> Handler:
    """The handler of a live value."""
    return BY_TYPE.get(type(value)) or claimant(value)


def claimant(value: Any) -> Handler:
    """The first handler that claims `value`, or else the one that pickles or refuses it."""
    for handler in _BY_PRIORITY:
        if handler.claims(value):
            return handler
    return BY_TAG["pickle"]


def handler_for(node: Node) -> Handler:
    """The handler of a checked node."""
    return BY_TAG[node[0] if type(node) is list else "str"]


def is_tensor(value: Any) -> bool:
    """Whether `value` is a tensor of any kind, `Sharded` included."""
    return handler_of(value).family == "tensor"


def has_methods(value: Any, save: str, load: str) -> bool:
    """Whether `value` is an instance, not a class, with both these methods."""
    try:
        found = callable(getattr(value, save, None)) and callable(getattr(value, load, None))
    except KeyError:  # a dict whose __getattr__ is its __getitem__
        return False
    return found and not isinstance(value, type)


def type_name(cls: type) -> str:
    """A class's full name, the same in a script and in the processes that it spawns."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"
