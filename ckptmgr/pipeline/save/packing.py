"""Lays a rank's pieces out in shards. Pure, and it needs no torch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import prod

import msgspec

from ckptmgr.format.boxes import Box, Shape, cut_box
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.frames import widths_for
from ckptmgr.format.shard import encode_header, piece_label, shard_name

# Keeps a header far below the size that safetensors readers accept.
MAX_PIECES = 16384


class Scope(IntEnum):
    """Whose a piece is, which decides where the index lists it."""

    EVERYWHERE = 0
    SHARDED = 1
    PER_RANK = 2


class WriteItem(msgspec.Struct, gc=False):
    """A box to write. `tensor` is the position of its tensor among those that the rank captured."""

    tensor: int
    name: str
    dtype: str
    shape: Shape
    box: Box


ShardGroup = tuple[str, Scope, bool, bool]
"""Items share a shard only if they are of one kind: owner, scope, frozen, buffer.

The last two keep what seldom changes apart from the rest, so that its shards can be reused.
"""


@dataclass(frozen=True)
class Shard:
    """One file: its header, then each item's bytes, from `bounds[i]` to `bounds[i + 1]`.

    If it is to be compressed, `widths` has the element size for each of its frames.
    """

    name: str
    scope: Scope
    header: bytes
    items: Sequence[WriteItem]
    bounds: Sequence[int]
    widths: bytes = b""

    @property
    def size(self) -> int:
        return self.bounds[-1]


def pack(
    kinds: dict[ShardGroup, list[WriteItem]],
    rank: int,
    shard_size: int,
    numbers: Counter[str],
    compress: bool = False,
) -> list[Shard]:
    """Shards with at most `shard_size` bytes of data each. `numbers` counts each owner's shards."""
    shards = []
    for (owner, scope, _, _), items in kinds.items():
        for batch in _batches(items, shard_size):
            # Wide elements first: then each is aligned, with no gap, which the format forbids.
            batch.sort(key=lambda item: -ITEMSIZE[item.dtype])
            header, bounds = encode_header(
                [(_label(item, owner), item.dtype, item.box[1]) for item in batch]
            )
            name = shard_name(owner, rank, numbers[owner], compress)
            numbers[owner] += 1
            widths = widths_for([item.dtype for item in batch], bounds) if compress else b""
            shards.append(Shard(name, scope, header, batch, bounds, widths))
    return shards


def _label(item: WriteItem, owner: str) -> str:
    key = item.name.removeprefix(f"{owner}/") or owner
    return key if item.box[1] == item.shape else piece_label(key, *item.box)


def _batches(items: Iterable[WriteItem], shard_size: int) -> Iterator[list[WriteItem]]:
    batch: list[WriteItem] = []
    room = shard_size
    for item in items:
        nbytes = prod(item.box[1]) * ITEMSIZE[item.dtype]
        for part, size in [(item, nbytes)] if nbytes <= shard_size else _cut(item, shard_size):
            if batch and (size > room or len(batch) == MAX_PIECES):
                yield batch
                batch, room = [], shard_size
            batch.append(part)
            room -= size
    if batch:
        yield batch


def _cut(item: WriteItem, shard_size: int) -> Iterator[tuple[WriteItem, int]]:
    """Cut an item that no shard can hold, along as few dimensions as will do."""
    itemsize, shape = ITEMSIZE[item.dtype], item.box[1]
    room = max(shard_size // itemsize, 1)
    unit = next(size for d in range(len(shape) + 1) if (size := prod(shape[d:])) <= room)
    total, stride = prod(shape), room - room % unit
    for at in range(0, total, stride):
        for box in cut_box(item.box, at, min(at + stride, total)):
            yield (
                WriteItem(item.tensor, item.name, item.dtype, item.shape, box),
                prod(box[1]) * itemsize,
            )
