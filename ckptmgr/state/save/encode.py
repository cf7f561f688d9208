"""The walk that turns values into nodes, by calling their handlers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.index import MAX_DEPTH, Node
from ckptmgr.state.handler import BY_TAG, Handler, Unsupported, claimant, handler_of
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Captured
from ckptmgr.state.save.tensor_list import TensorList
from ckptmgr.state.tensors import PLAIN

_ONLY_STRINGS = frozenset({str})
_LEAVES = tree.SCALARS | {torch.Tensor, torch.nn.Parameter}
_INT64 = range(-(1 << 63), 1 << 63)


def is_json(value: Any) -> bool:
    """Whether `value` is its own node."""
    cls = type(value)
    if cls is str:
        return tree.is_text(value)
    if cls is int:
        return value in _INT64
    return math.isfinite(value) if cls is float else value is None or cls is bool


def are_plain_keys(keys: Iterable[Any]) -> bool:
    """Whether all keys are strings that need no escaping in JSON or in a key path."""
    if not _ONLY_STRINGS.issuperset(map(type, keys)):
        return False
    joined = "".join(keys)
    return "/" not in joined and "%" not in joined and (joined.isascii() or tree.is_text(joined))


def call_order(keys: Sequence[Node], values: Sequence[Any]) -> list[int]:
    """The positions of a mapping's entries, in an order that does not depend on the rank's own.

    A `state_dict` may hold a collective. Modules come first, so that tied tensors get their names.
    """

    def place(at: int) -> tuple[int, str]:
        if isinstance(values[at], torch.Tensor) or type(values[at]) in tree.SCALARS:
            return 2, ""
        return not isinstance(values[at], torch.nn.Module), tree.label(keys[at])

    return sorted(range(len(values)), key=place)


class Encoder:
    """The walk of one save over the caller's values, on the caller's thread.

    Handlers call it back for whatever lies within their value. It collects `result`.
    """

    def __init__(
        self,
        objects: Objects,
        allow_pickle: bool,
        rank: int,
        world_size: int,
        scratch: Callable[[], Path],
    ) -> None:
        self.objects, self.allow_pickle, self.scratch = objects, allow_pickle, scratch
        self.rank, self.world_size = rank, world_size
        self.result = Captured(is_list=objects.is_list)
        names: set[str] = set()
        self.tensors = TensorList(self.result.tensors, names, per_rank=False)
        self._own_tensors = TensorList(self.result.tensors, names, per_rank=True)
        #: The key of the object in `objs` that the walk is in.
        self.owner = ""
        #: Whether the walk is in a key or a set member, which may not refer to a tensor.
        self.in_key = False
        #: Whether the walk is in a `PerRank` with a key.
        self.is_keyed = False
        #: The objects whose state dicts had tensors. Modules may be behind them.
        self.wrappers: list[Any] = []
        self.file_prefixes: set[str] = set()
        #: These run once every value is known to be savable, and may run the caller's code.
        self.actions: list[Callable[[], None]] = []
        #: These read the global generators, from which the caller's code may draw.
        self.last_actions: list[Callable[[], None]] = []
        self._open: dict[int, str] = {}

    def finish(self) -> Captured:
        """Run the actions, and drop them: they refer to this encoder, and so form a cycle."""
        actions, self.actions, self.last_actions = self.actions + self.last_actions, [], []
        for action in actions:
            action()
        return self.result

    def node(self, value: Any, path: str) -> Node:
        """The node of any value at that key path."""
        if type(value) is torch.Tensor and not (self.in_key or value.requires_grad):
            return self.tensor(value, path, False, False)
        if is_json(value):
            return value
        handler = handler_of(value)
        if handler.family == "plain":
            try:
                return self._pickled(handler, value, path) or handler.encode(self, value, path)
            except Unsupported as why:
                return handler.encode_fallback(self, value, path, why)
        if self.in_key:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it has {handler.description} as a key or in a set, where "
                "only its identity counts. Use a name or a position."
            )
        if handler.family == "tensor":
            return handler.encode(self, value, path)
        if handler.in_own_section(self, value) and not self.tensors.per_rank:
            return self._own_tree(value, path)
        return self.within(value, path, lambda: handler.encode(self, value, path), handler.levels)

    def tensor(self, value: Any, path: str, is_buffer: bool, frozen: bool) -> Node:
        """The node of a tensor's values, without `requires_grad`."""
        # The pickles of equal tensors differ between processes, and would pass for a mismatch.
        may_pickle = self.allow_pickle and (self.world_size == 1 or self.tensors.per_rank)
        if may_pickle and (type(value) not in PLAIN or value.is_quantized):  # noqa: SIM102
            if node := self._pickled(claimant(value), value, path):
                return node
        try:
            return ["tensor", self.tensors.add(value, self.owner, path, is_buffer, frozen)]
        except Unsupported as why:
            return claimant(value).encode_fallback(self, value, path, why)

    def _pickled(self, handler: Handler, value: Any, path: str) -> Node:
        """A pickle of `value` if its handler prefers one and it loads again, or else None."""
        if handler.prefers_pickle and self.allow_pickle:
            with suppress(UnsupportedTypeError):
                return BY_TAG["pickle"].encode_fallback(self, value, path, Unsupported())
        return None

    def _own_tree(self, value: Any, path: str) -> Node:
        """Put the tree of `value` in this rank's section, and return a reference to it."""
        key = path
        while key in self.result.per_rank:
            key += "%"
        shared, self.tensors = self.tensors, self._own_tensors
        self.result.per_rank[key] = self.node(value, path)
        self.tensors = shared
        return ["per_rank", key]

    def within(self, value: Any, path: str, encode: Callable[[], Any], levels: int = 1) -> Any:
        """Run `encode` one level deeper, inside `value`, whose node takes that many levels."""
        if id(value) in self._open:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it is {self._open[id(value)]!r}, which holds it. "
                "Break the cycle."
            )
        if len(self._open) + levels > MAX_DEPTH:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it is nested more than {MAX_DEPTH} deep. Flatten it."
            )
        self._open[id(value)] = path
        try:
            return encode()
        finally:
            del self._open[id(value)]

    def entries(self, mapping: Mapping[Any, Any], path: str) -> Any:
        """The entries of a mapping node."""
        node = self.node
        is_plain = are_plain_keys(mapping)
        if is_plain and (self.world_size == 1 or _LEAVES.issuperset(map(type, mapping.values()))):
            return {key: node(value, f"{path}/{key}") for key, value in mapping.items()}
        keys = list(mapping) if is_plain else [self.key(key, path) for key in mapping]
        values = list(mapping.values())
        nodes = {
            at: node(values[at], f"{path}/{tree.escape(tree.label(keys[at]))}")
            for at in self.order(keys, values)
        }
        return tree.entries_of([(key, nodes[at]) for at, key in enumerate(keys)])

    def order(self, keys: Sequence[Node], values: Sequence[Any]) -> Iterable[int]:
        """The order in which to walk a mapping's entries. One process keeps the caller's."""
        return range(len(keys)) if self.world_size == 1 else call_order(keys, values)

    def key(self, value: Any, path: str) -> Node:
        """The node of a key, or of a member of a set. All its bytes are inline."""
        before, self.in_key = self.in_key, True
        try:
            return self.node(value, path)
        finally:
            self.in_key = before
