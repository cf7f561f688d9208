"""Bytes and NumPy arrays as tensors, and back, without a copy."""

from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ckptmgr.state.handlers.scalars import parse_dtype

Array = np.ndarray[Any, Any]

# Up to here bytes stand in the tree. The states of the random generators do, and so need no file.
MAX_INLINE = 8192
_TORCH_HAS = frozenset(map(np.dtype, "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor, only to be read, whose row-major bytes are those of `array`."""
    if array.dtype not in _TORCH_HAS:
        array = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif not array.flags.aligned or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.copy()
    # By its interface, because torch warns of read-only memory and knows one of two names of int64.
    interface = array.__array_interface__
    interface = interface | {"data": (interface["data"][0], False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=array)))


def bytes_of(tensor: torch.Tensor) -> Array:
    """A view of the bytes of a contiguous tensor on the CPU."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    return tensor.reshape(-1).view(torch.uint8).numpy()


def view_array(data: Array, dtype_text: str, shape: list[int]) -> Array:
    """An array over the bytes `data`. Raises `ValueError` if they do not fit."""
    dtype = parse_dtype(dtype_text)
    if dtype.hasobject:
        raise ValueError("an array of bytes would hold pointers")
    if prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's bytes do not fit its shape")
    return np.ndarray(shape, dtype, data)
