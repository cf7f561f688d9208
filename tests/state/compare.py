"""Equality that also minds types, order, signs of zero and every bit of a tensor."""

import dataclasses
from argparse import Namespace
from collections import ChainMap, UserList, deque
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    whole = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.itemsize)
    return (
        torch.view_as_real(tensor).view(torch.int64) if whole is None else tensor.view(whole)
    ).tolist()


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    for attribute in ("dtype", "shape", "requires_grad", "maxlen", "default_factory"):
        if not isinstance(wanted, type):
            assert getattr(found, attribute, None) == getattr(wanted, attribute, None)
    if isinstance(wanted, torch.Tensor):
        assert bits(found) == bits(wanted)
    elif isinstance(wanted, np.ndarray | np.generic):
        if wanted.dtype == object or wanted.dtype.names:
            assert_same(found.tolist(), wanted.tolist())
        else:
            assert found.tobytes() == wanted.tobytes()
    elif isinstance(wanted, ChainMap):
        assert_same(found.maps, wanted.maps)
    elif isinstance(wanted, Mapping):
        assert_same(list(found.items()), list(wanted.items()))
        assert_same(getattr(found, "_metadata", None), getattr(wanted, "_metadata", None))
    elif isinstance(wanted, list | tuple | deque | UserList):
        assert len(found) == len(wanted)
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, Namespace | SimpleNamespace) or dataclasses.is_dataclass(wanted):
        assert_same(vars(found), vars(wanted))
    elif isinstance(wanted, set | frozenset):
        assert found == wanted
        assert {type(item) for item in found} == {type(item) for item in wanted}
    elif type(wanted) is int or isinstance(wanted, np.dtype):
        assert found == wanted
    else:
        assert repr(found) == repr(wanted)
