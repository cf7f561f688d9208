"""Which row of the table of objects a value falls in."""

import enum
import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ckptmgr.format.tree import SCALARS
from ckptmgr.state.handlers.containers import MAPPING_TAGS, SEQUENCE_TAGS
from ckptmgr.state.handlers.scalars import TEXT_TAGS
from ckptmgr.state.wrappers import PerRank, RNGState, Sharded

if TYPE_CHECKING:
    from ckptmgr.state.registry import Codec

BUILT_IN = frozenset(
    {*SCALARS, *TEXT_TAGS, *MAPPING_TAGS, *SEQUENCE_TAGS, bytes, bytearray, np.ndarray}
    | {torch.Tensor, torch.nn.Parameter, PerRank, RNGState, Sharded}
)
REGISTERED: "dict[type, Codec]" = {}


class Kind(enum.Enum):
    """The values say it in an error message."""

    PLAIN = "a plain value"
    TENSOR = "a tensor"
    MODULE = "a module"
    STATEFUL = "an object with a state_dict"
    FILES = "an object that serializes itself"
    GENERATOR = "a random generator"
    RNG = "RNGState"
    PER_RANK = "a PerRank"


_BY_TYPE = dict.fromkeys(BUILT_IN, Kind.PLAIN) | {
    torch.Tensor: Kind.TENSOR,
    torch.nn.Parameter: Kind.TENSOR,
    Sharded: Kind.TENSOR,
    PerRank: Kind.PER_RANK,
    RNGState: Kind.RNG,
}


def kind_of(value: Any) -> Kind:
    """How `value` is saved and restored. What is `PLAIN` may still be refused."""
    kind = _BY_TYPE.get(type(value))
    if kind is not None:
        return kind
    if type(value) in REGISTERED or isinstance(value, type):
        return Kind.PLAIN
    if isinstance(value, torch.Tensor):
        return Kind.TENSOR
    if isinstance(value, torch.nn.Module):
        return Kind.MODULE
    if _has(value, "state_dict") and _has(value, "load_state_dict"):
        return Kind.STATEFUL
    if _has(value, "serialize") and _has(value, "deserialize"):
        return Kind.FILES
    numpy = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    if isinstance(value, (torch.Generator, random.Random, *numpy)):
        return Kind.PLAIN if isinstance(value, random.SystemRandom) else Kind.GENERATOR
    return Kind.PLAIN


def _has(value: Any, method: str) -> bool:
    try:
        return callable(getattr(value, method, None))
    except KeyError:  # a dict whose __getattr__ is its __getitem__
        return False


def type_name(cls: type) -> str:
    """A class's full name, the same in a script and in the processes that it spawns."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"
