"""Bytes, NumPy arrays and NumPy scalars. Small ones are inline, and large ones become tensors."""

import base64
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ckptmgr.format import tree
from ckptmgr.state.handler import BY_TAG, Unsupported
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, register
from ckptmgr.state.handlers.scalars import dtype_text, parse_dtype
from ckptmgr_aio.device import wait_for_pinned

Array = np.ndarray[Any, Any]

# Data up to this size is inline. That covers the states of random generators, so they need no file.
MAX_INLINE = 8192
_TORCH_HAS = frozenset(map(np.dtype, "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


@register
class BytesHandler(Handler):
    tags = ("bytes", "bytearray")
    types = (bytes, bytearray)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        # Copied: a view would keep the caller from resizing a bytearray until the save ends.
        data = np.frombuffer(bytes(value), np.uint8)
        return [type(value).__name__, encode_data(encoder, data, path)]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        data, cls = decode_data(decoder, node[1], path), bytes if node[0] == "bytes" else bytearray
        return decoder.once_read(node, lambda: cls(data.data))


@register
class ArrayHandler(Handler):
    tags = ("ndarray", "numpy_scalar")
    types = (np.ndarray,)

    def claims(self, value: Any) -> bool:
        return isinstance(value, np.generic) and type(value) is value.dtype.type

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        array = np.asarray(value)
        if array.dtype == object:
            return BY_TAG["object_array"].encode(encoder, value, path)
        if array.dtype.hasobject:
            raise Unsupported(f"the NumPy dtype {array.dtype} holds Python objects")
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        wait_for_pinned([owner])  # The array may be the `numpy()` of a pinned tensor.
        dtype, data = dtype_text(array.dtype), encode_data(encoder, array, path)
        if type(value) is np.ndarray:
            return ["ndarray", dtype, list(array.shape), data]
        return ["numpy_scalar", dtype, data]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        data = decode_data(decoder, node[-1], path)
        with decoder.parsing(path):
            array = _view_array(data, node[1], node[2] if node[0] == "ndarray" else [])

        def scalar() -> Any:
            with decoder.parsing(path):
                return array[()]

        return array if node[0] == "ndarray" else decoder.once_read(node, scalar)


def encode_data(encoder: Encoder, array: Array, path: str) -> Node:
    """The *data* argument of a node, for the bytes of `array`."""
    if array.nbytes <= MAX_INLINE or encoder.in_key:
        if array.dtype.names:  # a copy by fields would leave stray memory in the padding
            array = np.ascontiguousarray(array.view(f"V{array.itemsize}"))
        return base64.b64encode(array.tobytes()).decode()
    return ["tensor", encoder.tensors.add_data(_as_tensor(array), encoder.owner, path)]


def decode_data(decoder: Decoder, node: Node, path: str) -> Array:
    """The bytes of a *data* argument, writable. Those of a tensor are read later."""
    if type(node) is str:
        return np.frombuffer(bytearray(tree.inline_bytes(node, decoder.where(path))), np.uint8)
    tensor = decoder.tensors.private(node[1])
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _as_tensor(array: Array) -> torch.Tensor:
    """A tensor, only to be read, whose row-major bytes are those of `array`."""
    if array.dtype not in _TORCH_HAS:
        array = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif not array.flags.aligned or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    # Through the array interface: torch warns of read-only arrays, and rejects one alias of int64.
    interface = array.__array_interface__
    interface = interface | {"data": (interface["data"][0], False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=array)))


def _view_array(data: Array, text: str, shape: list[int]) -> Array:
    """An array over the bytes `data`. Raises `ValueError` if they do not fit."""
    dtype = parse_dtype(text)
    if dtype.hasobject:
        raise ValueError("an array of bytes would hold pointers")
    if prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's bytes do not fit its shape")
    return np.ndarray(shape, dtype, data)
