"""Fills target tensors from a checkpoint, reading only the ranges that they need."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from operator import attrgetter

import msgspec
import torch

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.boxes import Box, Shape, byte_ranges, slices, whole
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.files import BLOCK, FileRecord
from ckptmgr.format.index import Piece, TensorEntry
from ckptmgr.pipeline.load.decompressing import Decompressor
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.pipeline.memory import address, copy_in, devices_of, move
from ckptmgr.state.records import Target
from ckptmgr.state.tensors import torch_dtype
from ckptmgr.storage.io.requests import ReadRequests
from ckptmgr_aio.buffers import address_of
from ckptmgr_aio.device import DeviceCopier, wait_for_pinned


class _Move(msgspec.Struct, gc=False):
    """The bytes `start:stop` of a file are an array of `shape`, whose `box` goes to `target`.

    `box` is None for all of it. If `address` is not 0, the bytes go there as they are.
    """

    start: int
    stop: int
    address: int
    dtype: torch.dtype
    shape: Shape
    box: Box | None
    target: torch.Tensor


class ReadPlan:
    """Making one checks the pieces of all targets and changes nothing. `run` changes them."""

    def __init__(self, saved: SavedCheckpoint, targets: Sequence[Target]) -> None:
        self._saved, self._targets = saved, targets
        self._records: dict[str, FileRecord] = {}
        self._moves: dict[str, list[_Move]] = {}
        #: Whether any target may have changed.
        self.started = False
        entries = [saved.tensor(target.name, target.rank) for target in targets]
        saved.reader.sections(sections_for(saved, targets, entries))
        for target, entry in zip(targets, entries, strict=True):
            dtype = torch_dtype(entry.dtype, target.name, saved)
            for offset, block in target.blocks:
                box = offset, tuple(block.shape)
                for record, piece, part in saved.locate(target.name, target.rank, entry, box):
                    view = block if part == box else block.detach()[slices(part, offset)]
                    known = self._records.setdefault(record.name, record)
                    if known is not record and known != record:
                        raise CorruptCheckpointError(
                            f"{saved.path} lists two different files as {record.name!r}"
                        )
                    moves = self._moves.setdefault(record.name, [])
                    moves.append(_plan_move(piece, part, dtype, ITEMSIZE[entry.dtype], view))
        for moves in self._moves.values():
            moves.sort(key=attrgetter("start"))
        # Moves of one file may overlap, where one saved tensor fills several targets.
        self._reach = {
            name: list(accumulate([m.stop for m in moves], max))
            for name, moves in self._moves.items()
        }
        plain = [(self._records[name], list(_ranges(moves))) for name, moves in self._moves.items()]
        self._decompressor = Decompressor(plain, saved.path)

    def wanted(self) -> ReadRequests:
        """The ranges to read of each file, as it is stored."""
        return self._decompressor.stored

    def run(self) -> None:
        """Read, verify, decompress and copy."""
        blocks = [block for target in self._targets for _, block in target.blocks]
        wait_for_pinned(blocks)
        copier = DeviceCopier(devices_of(blocks))
        try:
            with copier.uploads(sum(r.plain.size for r in self._records.values())) as upload:
                take = partial(self._decompressor.take, partial(self._take, upload))
                self._saved.reader.read(self.wanted(), take)
        finally:
            # Copies by address bypass autograd, which must still learn that the values changed.
            live = [block for t in self._targets if t.is_live for _, block in t.blocks]
            torch.autograd.graph.increment_version(live)

    def _take(
        self,
        upload: Callable[[torch.Tensor, torch.Tensor], None],
        record: FileRecord,
        offset: int,
        view: memoryview,
    ) -> None:
        self.started = True
        moves = self._moves[record.name]
        end, base = offset + len(view), address_of(view) - offset
        for i in range(bisect_right(self._reach[record.name], offset), len(moves)):
            m = moves[i]
            if m.start >= end:
                break
            start, stop = max(m.start, offset), min(m.stop, end)
            if start >= stop:
                continue
            if m.address:
                move(m.address + start - m.start, base + start, stop - start)
            else:
                box = m.box or whole(m.shape)
                part = view[start - offset : stop - offset]
                copy_in(part, start - m.start, m.dtype, m.shape, box, m.target, upload)


def sections_for(
    saved: SavedCheckpoint, targets: Sequence[Target], entries: Sequence[TensorEntry] = ()
) -> list[int]:
    """The ranks whose sections have the pieces of `targets`, whose `entries` may be at hand."""
    entries = entries or [saved.tensor(target.name, target.rank) for target in targets]
    return saved.holders(
        (entry, (offset, tuple(block.shape)))
        for target, entry in zip(targets, entries, strict=True)
        if entry.tiling is not None
        for offset, block in target.blocks
    )


def _plan_move(
    piece: Piece, part: Box, dtype: torch.dtype, itemsize: int, target: torch.Tensor
) -> _Move:
    nbytes, start = prod(part[1]) * itemsize, piece.start
    if part[1] != piece.shape:
        box = tuple(a - b for a, b in zip(part[0], piece.offset, strict=True)), part[1]
        first, last = next(byte_ranges(piece.shape, box, itemsize, gap=1 << 63))
        if last - first != nbytes:
            stop = start + prod(piece.shape) * itemsize
            return _Move(start, stop, 0, dtype, piece.shape, box, target)
        start += first
    direct = address(target) if target.dtype is dtype else 0
    return _Move(start, start + nbytes, direct, dtype, part[1], None, target)


def _ranges(moves: Sequence[_Move]) -> Iterator[tuple[int, int]]:
    """What sorted moves need of their file, with neighbours joined."""
    first = last = moves[0].start
    for m in moves:
        if m.box is not None:
            for start, stop in byte_ranges(m.shape, m.box, m.dtype.itemsize, gap=BLOCK):
                yield m.start + start, m.start + stop
        elif m.start <= last:
            last = max(last, m.stop)
        else:
            if first < last:
                yield first, last
            first, last = m.start, m.stop
    if first < last:
        yield first, last
