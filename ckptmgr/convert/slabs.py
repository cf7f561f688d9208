"""Reads tensors of any size and layout through one buffer, in row-major runs of elements."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch

from ckptmgr.config import MIB
from ckptmgr.format.boxes import flat_boxes
from ckptmgr.pipeline.load.contents import SavedTensor
from ckptmgr.pipeline.load.read_plan import ReadPlan
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.records import Target
from ckptmgr.state.tensors import torch_dtype
from ckptmgr_aio.buffers import aligned_buffer, round_up

# The largest element. A slab may start this much past the end of the last one.
_ALIGN = 16


class Slab(NamedTuple):
    """The elements `start:stop` of the flattened tensor at position `at`."""

    at: int
    start: int
    stop: int


def buffer_size(share: int) -> int:
    """The size of a buffer that may take `share` bytes. Beyond the cap, nothing gets faster."""
    return max(min(share, 128 * MIB), 4096)


def batches(sizes: Iterable[tuple[int, int]], limit: int) -> Iterator[list[Slab]]:
    """Cut tensors of (elements, bytes for each) into slabs, and group those to `limit` bytes."""
    batch: list[Slab] = []
    room = limit
    for at, (count, itemsize) in enumerate(sizes):
        start = 0
        while start < count:
            # Multiples of 16 elements, so that a slab of bytes can be seen as any wider type.
            fits = (room - _ALIGN) // itemsize // _ALIGN * _ALIGN
            if fits <= 0:
                yield batch
                batch, room = [], limit
                continue
            stop = min(start + fits, count)
            batch.append(Slab(at, start, stop))
            room -= (stop - start) * itemsize + _ALIGN
            start = stop
    if batch:
        yield batch


class SlabReader:
    """What one `read` gives is valid until the next."""

    def __init__(self, saved: SavedCheckpoint, size: int) -> None:
        self._saved = saved
        self.size = size
        self._bytes = torch.frombuffer(aligned_buffer(size), dtype=torch.uint8)

    def read(
        self, wanted: Sequence[tuple[SavedTensor, int, int]], other: SavedCheckpoint | None = None
    ) -> list[torch.Tensor]:
        """Each run of elements as a flat tensor, from its own checkpoint or from `other`."""
        saved = other or self._saved
        flats, targets, end = [], [], 0
        for tensor, start, stop in wanted:
            first = round_up(end, tensor.itemsize)
            end = first + (stop - start) * tensor.itemsize
            flat = self._bytes[first:end].view(torch_dtype(tensor.dtype, tensor.name, saved))
            blocks, at = [], 0
            for offset, shape in flat_boxes(tensor.shape, start, stop):
                blocks.append((offset, flat[at : at + prod(shape)].view(shape)))
                at += prod(shape)
            flats.append(flat)
            targets.append(Target(tensor.name, tensor.rank, blocks, False))
        if targets:
            ReadPlan(saved, targets).run()
        return flats
