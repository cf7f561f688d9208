"""Plain values and tensors to a typed tree."""

import base64
import math
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.index import MAX_DEPTH, Node
from ckptmgr.state.handlers import arrays, sparse
from ckptmgr.state.handlers.containers import (
    FACTORIES,
    MAPPING_TAGS,
    SEQUENCE_TAGS,
    as_mapping,
    as_sequence,
)
from ckptmgr.state.handlers.dtensors import is_dtensor
from ckptmgr.state.handlers.scalars import TO_TEXT, Unsupported, dtype_text, text_tag
from ckptmgr.state.kinds import REGISTERED, Kind, kind_of, type_name
from ckptmgr.state.save.tensor_list import TensorList
from ckptmgr.state.tensors import PLAIN, role_of
from ckptmgr.state.wrappers import Sharded

_ONLY_STRINGS = frozenset({str})
_INT64 = range(-(1 << 63), 1 << 63)


def is_json(value: Any) -> bool:
    """Whether `value` is its own node."""
    cls = type(value)
    if cls is str:
        return tree.is_text(value)
    if cls is int:
        return value in _INT64
    return math.isfinite(value) if cls is float else value is None or cls is bool


def is_spelled_plainly(keys: Iterable[Any]) -> bool:
    """Whether all keys are strings that stand as they are in JSON and in a key path."""
    if not _ONLY_STRINGS.issuperset(map(type, keys)):
        return False
    joined = "".join(keys)
    return "/" not in joined and "%" not in joined and (joined.isascii() or tree.is_text(joined))


class Encoder:
    """Turns values into nodes, and lists their tensors. A subclass handles stateful objects."""

    def __init__(self, tensors: TensorList, *, allow_pickle: bool) -> None:
        self.tensors = tensors
        self.owner = ""
        self._allow_pickle = allow_pickle
        self._open: dict[int, str] = {}
        self._in_key = False

    def stateful(self, value: Any, kind: Kind, path: str) -> Node:
        """The node of what is neither a plain value nor a tensor."""
        raise NotImplementedError

    def node(self, value: Any, path: str) -> Node:
        """The node of any value at that key path."""
        if type(value) is torch.Tensor and not (self._in_key or value.requires_grad):
            return self.values_of(value, path, False, False)
        if is_json(value):
            return value
        kind = kind_of(value)
        if kind is Kind.PLAIN:
            try:
                return self._plain(value, path)
            except Unsupported as problem:
                return self._pickled(value, path, problem)
        if self._in_key:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it has {kind.value} as a key or in a set, where only its "
                "identity counts. Use a name or a position."
            )
        return self.tensor(value, path) if kind is Kind.TENSOR else self.stateful(value, kind, path)

    def tensor(self, value: Any, path: str) -> Node:
        """The node of a tensor, with what it is to autograd."""
        role = None if type(value) is Sharded else role_of(value)
        node = self.values_of(value, path, False, role == "frozen_parameter")
        if role and node[0] == "tensor":
            node.append(role)
        return node

    def values_of(self, value: Any, path: str, is_buffer: bool, frozen: bool) -> Node:
        """The node of a tensor's values alone."""
        try:
            return ["tensor", self.tensors.add(value, self.owner, path, is_buffer, frozen)]
        except Unsupported as problem:
            if is_dtensor(value) or "Sharded" in type(value).__name__:
                # A pickle of one rank's part would pass for the whole.
                raise UnsupportedTypeError(f"Cannot save {path!r}: {problem}.") from None
            if type(value) not in PLAIN or value.layout not in sparse.LAYOUT_NAMES:
                return self._pickled(value, path, problem)
        parts = self.within(value, path, lambda: self.entries(sparse.take_apart(value), path))
        return ["sparse", sparse.LAYOUT_NAMES[value.layout], list(value.shape), parts]

    def within(self, value: Any, path: str, encode: Callable[[], Any], room: int = 1) -> Any:
        """Run `encode` one level deeper, inside `value`, whose node takes `room` levels."""
        if id(value) in self._open:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it is {self._open[id(value)]!r}, which holds it. "
                "Break the cycle."
            )
        if len(self._open) + room > MAX_DEPTH:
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
        if is_spelled_plainly(mapping):
            return {key: node(value, f"{path}/{key}") for key, value in mapping.items()}
        keys = [self.key(key, path) for key in mapping]
        return tree.entries_of(
            [
                (key, node(value, f"{path}/{tree.escape(tree.label(key))}"))
                for key, value in zip(keys, mapping.values(), strict=True)
            ]
        )

    def key(self, value: Any, path: str) -> Node:
        """The node of a key, or of a member of a set. It stands in the tree whole."""
        before, self._in_key = self._in_key, True
        try:
            return self.node(value, path)
        finally:
            self._in_key = before

    def _plain(self, value: Any, path: str) -> Node:
        cls = type(value)
        if cls in MAPPING_TAGS:
            return self._mapping(value, path)
        if cls in SEQUENCE_TAGS or (cls is np.ndarray and value.dtype == object):
            return self.within(value, path, lambda: self._sequence(value, path))
        if cls in REGISTERED:
            codec = REGISTERED[cls]
            inner = self.within(value, path, lambda: self.node(codec.encode(value), path))
            return ["custom", codec.name, inner]
        if cls is str:
            return tree.text_node(value)
        if cls is bytes or cls is bytearray:
            # A view of a bytearray would keep its owner from resizing it until the save ends.
            return [cls.__name__, self._data(np.frombuffer(bytes(value), np.uint8), path)]
        if tag := text_tag(value):
            return [tag, tree.text_node(TO_TEXT[tag](value))]
        if cls is np.ndarray or (isinstance(value, np.generic) and cls is value.dtype.type):
            return self._array(value, path)
        if isinstance(value, type):
            raise Unsupported(f"it is the class {type_name(value)}")
        raise Unsupported(f"{type_name(cls)} is not a type that is saved as it is")

    def _mapping(self, value: Any, path: str) -> Node:
        tag = MAPPING_TAGS[type(value)]
        factory = value.default_factory if type(value) is defaultdict else None
        if factory is not None and factory not in FACTORIES.values():
            raise Unsupported(f"it is a defaultdict whose factory is {factory!r}")

        def encode() -> Node:
            node = [tag, self.entries(as_mapping(value), path)]
            if tag == "ordered_dict":
                node.append(self.node(getattr(value, "_metadata", None), f"{path}/_metadata"))
            elif tag == "default_dict":
                node.append(factory and factory.__name__)
            return node

        return self.within(value, path, encode)

    def _sequence(self, value: Any, path: str) -> Node:
        tag = SEQUENCE_TAGS.get(type(value), "object_array")
        if tag in ("set", "frozenset"):
            # A set's own order follows the process's hash seed.
            return [tag, sorted((self.key(item, path) for item in value), key=msgspec.json.encode)]
        items = [
            item if is_json(item) else self.node(item, f"{path}/{at}")
            for at, item in enumerate(as_sequence(value))
        ]
        if type(value) is deque:
            return [tag, items, value.maxlen]
        return [tag, items, list(value.shape)] if tag == "object_array" else [tag, items]

    def _array(self, value: Any, path: str) -> Node:
        array = np.asarray(value)
        if array.dtype.hasobject:
            raise Unsupported(f"the NumPy dtype {array.dtype} holds Python objects")
        if type(value) is np.ndarray:
            return ["ndarray", dtype_text(array.dtype), list(array.shape), self._data(array, path)]
        return ["numpy_scalar", dtype_text(array.dtype), self._data(array, path)]

    def _data(self, array: arrays.Array, path: str) -> Node:
        if array.nbytes <= arrays.MAX_INLINE or self._in_key:
            if array.dtype.names:  # a copy by fields would leave stray memory in the padding
                array = np.ascontiguousarray(array.view(f"V{array.itemsize}"))
            return base64.b64encode(array.tobytes()).decode()
        return ["tensor", self.tensors.add_data(arrays.as_tensor(array), self.owner, path)]

    def _pickled(self, value: Any, path: str, problem: Unsupported) -> Node:
        if not self._allow_pickle:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: {problem}. Convert it to plain values, teach its type to "
                "ckptmgr.register_type, or pass allow_pickle=True."
            ) from None
        try:
            data = pickle.dumps(value, protocol=5)
        except Exception as error:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: {problem}, and pickle fails on it too: {error}"
            ) from error
        name = tree.escape(type_name(type(value)))
        return ["pickle", name, self._data(np.frombuffer(data, np.uint8), path)]
