"""The values that an export writes: as they are saved, cast, or averaged over checkpoints."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ckptmgr.convert.slabs import Slab, SlabReader, batches, buffer_size
from ckptmgr.errors import (
    ConfigError,
    StateMismatchError,
    UnsupportedTypeError,
    listed,
)
from ckptmgr.format import tree
from ckptmgr.format.dtypes import is_number
from ckptmgr.pipeline.load.contents import Contents, SavedLeaf, SavedTensor
from ckptmgr.state.tensors import DTYPE_NAMES, TORCH_DTYPES

logger = logging.getLogger(__name__)

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_IN_PARTS = tree.TENSORS - {"tensor"}
# Elements for each step of arithmetic, which bounds the temporary tensors that torch makes.
_CHUNK = 1 << 17


def float_dtype(given: Any) -> str | None:
    """The name of the `dtype` argument, which is a torch dtype or its name."""
    if given is None:
        return None
    name = str(given).removeprefix("torch.")
    dtype = getattr(torch, _SHORT_NAMES.get(name, name), None)
    name = DTYPE_NAMES.get(dtype, "") if isinstance(dtype, torch.dtype) else ""
    if not _is_float(name) or not TORCH_DTYPES[name].is_signed:
        raise ConfigError(
            f"dtype must be a floating-point type, such as bfloat16 or float32, not {given!r}"
        )
    return name


class Weights:
    """Gives the tensors of `leaves`, which are those of `last`, as an export writes them.

    Floating-point tensors are averaged with those at the same key paths in `earlier`, in double
    precision, and rounded once. Other tensors, and an optimizer's count of steps, are those of
    `last`. Making one checks that the checkpoints fit together, and reads no tensor.
    """

    def __init__(
        self,
        last: Contents,
        leaves: Sequence[SavedLeaf],
        earlier: Sequence[Contents],
        dtype: str | None,
    ) -> None:
        self._last, self._earlier, self._dtype = last, earlier, dtype
        #: Each tensor that is cast or averaged: its key, and its counterparts in `earlier`.
        self._converted: dict[SavedTensor, tuple[str, list[SavedTensor]]] = {}
        self._overflowed: dict[str, None] = {}
        names = dict.fromkeys(leaf.path[0] for leaf in leaves)
        others = [
            {leaf.path: leaf for name in names if name in c.objects for leaf in c.leaves(name)}
            for c in earlier
        ]
        for leaf in leaves:
            if leaf.tensor and (earlier or dtype) and self._converts(leaf, leaf.tensor):
                found = [
                    self._counterpart(leaf, leaf.tensor, contents, other.get(leaf.path))
                    for contents, other in zip(earlier, others, strict=True)
                ]
                first, known = self._converted.setdefault(leaf.tensor, (leaf.key, found))
                if known != found:
                    raise StateMismatchError(
                        f"Cannot average: {leaf.key!r} is tied to {first!r} in {last.saved.path}, "
                        "but not in all checkpoints before it. Average fewer"
                    )
        if earlier and not self._converted:
            raise UnsupportedTypeError(
                f"There is nothing to average in {listed([leaf.key for leaf in leaves], 3)} of "
                f"{last.saved.path}: only torch's floating-point tensors are averaged. Export one "
                "checkpoint, or choose another key"
            )
        packed = [leaf.key for leaf in leaves if leaf.kind in _IN_PARTS - {"sparse"}]
        if dtype and packed:
            logger.warning("Quantized tensors and subclasses are not cast: %s", listed(packed, 3))

    @property
    def converted(self) -> list[SavedTensor]:
        """The tensors whose values differ from the saved ones."""
        return list(self._converted)

    def written(self, tensor: SavedTensor) -> SavedTensor:
        """`tensor` with the dtype that it gets."""
        if self._dtype and tensor in self._converted and _is_float(tensor.dtype):
            return replace(tensor, dtype=self._dtype)
        return tensor

    def buffer(self, tensors: Sequence[SavedTensor], share: int) -> SlabReader:
        """What `read` needs to work on `tensors` within `share` bytes."""
        total = sum(tensor.count * self._cost(tensor) for tensor in tensors)
        return SlabReader(self._last.saved, buffer_size(min(share, total + 4096)))

    def read(
        self, tensors: Sequence[SavedTensor], reader: SlabReader
    ) -> Iterator[tuple[Slab, torch.Tensor]]:
        """The elements of `tensors`, in order, as flat runs. Each is valid until the next."""
        for batch in batches([(t.count, self._cost(t)) for t in tensors], reader.size):
            sums = self._earlier_sums(tensors, batch, reader)
            flats = reader.read([(tensors[at], start, stop) for at, start, stop in batch])
            for slab, flat in zip(batch, flats, strict=True):
                if (tensor := tensors[slab.at]) in self._converted:
                    flat = self._convert(tensor, flat, sums.pop(slab, None))
                yield slab, flat

    def warn_of_overflow(self) -> None:
        if self._overflowed:
            keys = listed(list(self._overflowed), 3)
            logger.warning("%s cannot hold the largest values of %s", self._dtype, keys)

    def _converts(self, leaf: SavedLeaf, tensor: SavedTensor) -> bool:
        if self._earlier and leaf.kind in _IN_PARTS:
            raise UnsupportedTypeError(
                f"Cannot average {leaf.key!r} of {self._last.saved.path}: it belongs to a "
                f"{leaf.kind} tensor. Export one checkpoint, or choose another key"
            )
        is_counter = leaf.path[-1] == "step" and "state" in leaf.path[1:] and tensor.count == 1
        if leaf.kind not in ("tensor", "sparse") or is_counter:
            return False
        if self._earlier:
            return _is_float(tensor.dtype) or tensor.dtype.startswith("complex")
        return _is_float(tensor.dtype) and tensor.dtype != self._dtype

    def _counterpart(
        self, leaf: SavedLeaf, own: SavedTensor, contents: Contents, other: SavedLeaf | None
    ) -> SavedTensor:
        found = other.tensor if other and other.kind == "tensor" else None
        if found and found.shape == own.shape and _family(found) == _family(own):
            return found
        there = f"{found.dtype} {list(found.shape)}" if found else "no dense tensor"
        raise StateMismatchError(
            f"Cannot average {leaf.key!r}: it is {own.dtype} {list(own.shape)} in "
            f"{self._last.saved.path}, but {contents.saved.path} has {there} there. Average "
            "fewer checkpoints, or choose another key"
        )

    def _cost(self, tensor: SavedTensor) -> int:
        """The bytes that one element takes while it is read, summed and rounded."""
        if tensor not in self._converted:
            return tensor.itemsize
        widest = max(t.itemsize for t in (tensor, *self._converted[tensor][1]))
        summed = _wide(tensor).itemsize if self._earlier else 0
        return widest + summed + self.written(tensor).itemsize

    def _earlier_sums(
        self, tensors: Sequence[SavedTensor], batch: list[Slab], reader: SlabReader
    ) -> dict[Slab, torch.Tensor]:
        sums: dict[Slab, torch.Tensor] = {}
        slabs = [slab for slab in batch if tensors[slab.at] in self._converted]
        for number, contents in enumerate(self._earlier):
            wanted = [(self._converted[tensors[at]][1][number], a, b) for at, a, b in slabs]
            for slab, flat in zip(slabs, reader.read(wanted, contents.saved), strict=True):
                if slab in sums:
                    _add(sums[slab], flat)
                else:
                    sums[slab] = flat.to(_wide(tensors[slab.at]), copy=True)
        return sums

    def _convert(
        self, tensor: SavedTensor, flat: torch.Tensor, total: torch.Tensor | None
    ) -> torch.Tensor:
        dtype = TORCH_DTYPES[self.written(tensor).dtype]
        if total is not None:
            _add(total, flat)
            flat = total.div_(len(self._earlier) + 1)
        if self._dtype and dtype.is_floating_point and _overflows(flat, dtype):
            self._overflowed[self._converted[tensor][0]] = None
        return flat.to(dtype)


def _is_float(dtype: str) -> bool:
    """False for packed floats too, which torch cannot convert."""
    return "float" in dtype and is_number(dtype)


def _family(tensor: SavedTensor) -> str:
    return "float" if _is_float(tensor.dtype) else tensor.dtype


def _wide(tensor: SavedTensor) -> torch.dtype:
    return torch.float64 if _is_float(tensor.dtype) else torch.complex128


def _add(total: torch.Tensor, flat: torch.Tensor) -> None:
    for part, more in zip(total.split(_CHUNK), flat.split(_CHUNK), strict=True):
        part.add_(more.to(total.dtype))


def _overflows(flat: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a finite value lies beyond the range of `dtype`."""
    largest = torch.finfo(dtype).max
    if torch.finfo(flat.dtype).max <= largest:
        return False
    for part in flat.split(_CHUNK):
        part = part if part.itemsize > 2 else part.float()
        low, high = part.aminmax()
        fits = -largest <= low and high <= largest  # not if there is a NaN or an inf
        if not fits and ((part.abs() > largest) & part.isfinite()).any():
            return True
    return False
