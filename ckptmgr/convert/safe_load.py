"""Finds the values that `torch.load` refuses by default, by asking it about each doubtful one."""

import io
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ckptmgr.state.tensors import PLAIN


def refused_keys(value: Any, path: str = "") -> Iterator[str]:
    """The key paths within `value` that need `weights_only=False` in a fresh process."""
    children: Any = ()
    if type(value) in (dict, OrderedDict):
        children = value.items()
    elif type(value) in (list, tuple):
        children = enumerate(value)
    elif not _is_safe(value):
        yield path
    for key, child in children:
        below = f"{path}/{key}" if path else str(key)
        if any(refused_keys(key, "key")):
            yield below
        else:
            yield from refused_keys(child, below)


def _is_safe(value: Any) -> bool:
    kind = type(value)
    if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 1 << 63):
        return True
    if isinstance(value, torch.Tensor):
        # A subclass loads only where its library has been imported, and has allowed it.
        return kind in PLAIN
    if kind in torch.serialization.get_safe_globals():
        return False
    file = io.BytesIO()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.save(np.empty(0, value.dtype) if kind is np.ndarray else value, file)
            file.seek(0)
            torch.load(file, weights_only=True)
    except Exception:  # torch refuses with several kinds of error
        return False
    return True
