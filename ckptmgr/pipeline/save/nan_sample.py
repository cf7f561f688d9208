"""Looks for NaN in a sample of each parameter, as its bytes pass through host memory."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ckptmgr.pipeline.save.layout import ShardLayout
from ckptmgr.pipeline.save.packing import Shard
from ckptmgr.state.records import LocalTensor
from ckptmgr.storage.io.sources import Source

# Elements for the whole save, and the least and the most for one piece of a parameter.
_SAMPLES, _LEAST, _MOST = 1 << 15, 8, 1024


class _Bits(NamedTuple):
    """A word of `size` bytes is NaN if, under `mask`, it lies from `low` to `high`."""

    size: int
    mask: int
    low: int
    high: int


def _above(size: int, largest: int) -> _Bits:
    """NaN is all whose magnitude lies above `largest`, which is infinity if the type has one."""
    mask = (1 << 8 * size - 1) - 1
    return _Bits(size, mask, largest + 1, mask)


# By their bits, since NumPy lacks most of these types.
_NAN = {
    "bfloat16": _above(2, 0x7F80),
    **dict.fromkeys(("float16", "complex32"), _above(2, 0x7C00)),
    **dict.fromkeys(("float32", "complex64"), _above(4, 0x7F80_0000)),
    **dict.fromkeys(("float64", "complex128"), _above(8, 0x7FF0 << 48)),
    "float8_e4m3fn": _above(1, 0x7E),
    "float8_e5m2": _above(1, 0x7C),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz"), _Bits(1, 0xFF, 0x80, 0x80)),
}
_PARAMETER_KEYS = (".weight", "/weight", ".bias", "/bias")

_Places = dict[_Bits, NDArray[np.int64]]
"""For each type in a shard, the sampled words' positions within the file, ascending."""


class NanSample:
    """Samples the pieces that this rank writes, so all ranks together cover every parameter.

    It reads the bytes that are stored and never a tensor. So it waits for no device, adds nothing
    to the stall of an async save, and is not misled by what the training does meanwhile. Any
    thread may `read`.
    """

    def __init__(self, layout: ShardLayout) -> None:
        self._layout = layout
        self.saw_nan = False

    def watching(self, sources: Sequence[Source]) -> list[Source]:
        """The shards' sources, each sampled as it gives its bytes."""
        return [_Watched(each, self) if self._places[each.name] else each for each in sources]

    def read_whole(self, sources: Sequence[Source]) -> None:
        """Sample shards that are whole in memory."""
        for source in sources:
            if source.memory is not None:
                self.read(source.name, source.memory, 0)

    def read(self, name: str, view: memoryview, offset: int) -> None:
        """`view` has the bytes of that shard from `offset`."""
        for (size, mask, low, high), places in self._places[name].items():
            first, count = offset // size, len(view) // size
            start, stop = places.searchsorted((first, first + count))
            if start < stop and not self.saw_nan:
                words = np.frombuffer(view, f"u{size}", count)[places[start:stop] - first] & mask
                if ((words >= low) & (words <= high)).any():
                    self.saw_nan = True

    @cached_property
    def _places(self) -> dict[str, _Places]:
        sampled = [t.dtype in _NAN and _is_parameter(t) for t in self._layout.tensors]
        each = min(max(_SAMPLES // max(sum(sampled), 1), _LEAST), _MOST)
        return {shard.name: _places_in(shard, sampled, each) for shard in self._layout.shards}


class _Watched:
    memory: memoryview | None = None

    def __init__(self, source: Source, sample: NanSample) -> None:
        self.name, self.size = source.name, source.size
        self._source, self._sample = source, sample

    def fill(self, view: memoryview, offset: int) -> None:
        self._source.fill(view, offset)
        self._sample.read(self.name, view, offset)


def _is_parameter(tensor: LocalTensor) -> bool:
    """In a plain state dict, or in a wrapper's copies, only their keys tell the parameters."""
    if tensor.is_buffer:
        return False
    return (
        tensor.is_parameter
        or tensor.name.endswith(_PARAMETER_KEYS)
        or isinstance(tensor.live, torch.nn.Parameter)
    )


def _places_in(shard: Shard, sampled: Sequence[bool], each: int) -> _Places:
    """`each` words of every sampled piece, evenly from its first to its last."""
    spans: dict[_Bits, list[tuple[int, int]]] = {}
    for i, item in enumerate(shard.items):
        if sampled[item.tensor]:
            spans.setdefault(_NAN[item.dtype], []).append((shard.bounds[i], shard.bounds[i + 1]))
    places = {}
    for bits, found in spans.items():
        starts, stops = np.array(found, np.int64).T[:, :, None] // bits.size
        places[bits] = (starts + (stops - starts - 1) * np.arange(each) // (each - 1)).ravel()
    return places
