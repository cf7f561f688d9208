"""A fingerprint of all the bits of a tensor that does not depend on how the tensor is divided.

It is a sum, modulo 2^63, of each element's bits times an odd number that follows from the element's
place in the whole. So the sums of the ranks' boxes add up. docs/format-tree.md defines it.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ckptmgr.format.boxes import Shape, flat_boxes, shifted, slices
from ckptmgr.state.handler import Unsupported, type_name
from ckptmgr.state.load.bases import MODULUS, Fingerprint
from ckptmgr.state.tensors import DTYPE_NAMES, has_lost_values, local_blocks, local_part

# The elements that are widened to 64 bits at a time.
_CHUNK = 1 << 21
_WORDS = {1: torch.int8, 2: torch.int16}


def fingerprint(value: Any, *, per_rank: bool) -> Fingerprint | None:
    """That of this rank's boxes. None for a tensor that has no values, or is of another kind."""
    if torch.nn.parameter.is_lazy(value) or has_lost_values(value):
        return None
    try:
        local, shape, blocks = local_blocks(value, per_rank=per_rank)
    except Unsupported:
        return _of_subclass(value) if local_part(value) is value else None
    if local.is_meta:
        return None
    parts = [[[*offset], [*block.shape], _sum(offset, block)] for offset, block in blocks]
    return [DTYPE_NAMES[local.dtype], [*shape], parts]


def _of_subclass(value: Any) -> Fingerprint | None:
    if not hasattr(value, "__tensor_flatten__"):
        return None
    total = 0
    for at, name in enumerate(sorted(value.__tensor_flatten__()[0])):
        if (inner := fingerprint(getattr(value, name), per_rank=True)) is None:
            return None
        total += (2 * at + 1) * sum(part[2] for part in inner[2])
    shape = [*value.shape]
    return [type_name(type(value)), shape, [[[0] * len(shape), shape, total % MODULUS]]]


def _sum(offset: Shape, block: torch.Tensor) -> int:
    block, origin = block.detach().resolve_conj().resolve_neg(), (0,) * block.dim()
    total = torch.zeros((), dtype=torch.int64, device=block.device)
    for start in range(0, block.numel(), _CHUNK):
        for box in flat_boxes(tuple(block.shape), start, min(start + _CHUNK, block.numel())):
            total += _weighted(block[slices(box, origin)], shifted(box[0], offset))
    return int(total) % MODULUS


def _weighted(chunk: torch.Tensor, offset: Shape) -> torch.Tensor:
    flat = torch.empty(chunk.numel(), dtype=chunk.dtype, device=chunk.device)
    flat.view(chunk.shape).copy_(chunk)
    words = flat.view(_WORDS.get(chunk.itemsize, torch.int32))
    # Wider elements count as several words: in a sum of 64 bits, two flipped signs would cancel.
    values = words.view(*chunk.shape, -1) if chunk.itemsize > 4 else words.view(chunk.shape)
    values = values.to(torch.int64)
    for dim in reversed(range(values.dim())):
        factors = _factors(dim, (*offset, 0)[dim], values.shape[dim], values.device)
        values = values.mul_(factors).sum(-1)
    return values


def _factors(dim: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    mix = _small_mix if count <= 1 << 14 else _mix
    return torch.from_numpy(mix(dim, start, count)).to(device)


def _mix(dim: int, start: int, count: int) -> np.ndarray[Any, Any]:
    """The outputs of SplitMix64 for these indices of one dimension, made odd."""
    x = np.arange(start + 1, start + count + 1, dtype=np.uint64) + np.uint64(dim << 56)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) | np.uint64(1)).view(np.int64)  # type: ignore[no-any-return]


_small_mix = lru_cache(maxsize=64)(_mix)
