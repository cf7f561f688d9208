"""The one step that restores compressed shards, between the reader and the read plan."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.files import FileRecord
from ckptmgr.format.frames import FRAME, Frames, starts_of
from ckptmgr.pipeline import codec
from ckptmgr.storage.io.requests import Range, ReadRequests, Sink, merged

# The frames of one call of the codec. Zeros make a few stored bytes a great many plain ones.
_BATCH = 32


class Decompressor:
    """Turns a read of plain ranges into one of stored ranges, and what that brings back again.

    It serves one read. Files that are not compressed pass through. It gets only verified bytes,
    from several threads and in any order.
    """

    def __init__(self, plain: ReadRequests, where: str) -> None:
        self._files = {
            record.name: _File(record, record.frames, ranges, where)
            for record, ranges in plain
            if isinstance(record.frames, Frames)
        }
        if self._files:
            codec.require_zstandard(f"{where} is compressed, and loading it")
        #: What to ask the reader for.
        self.stored: ReadRequests = [
            (record, file.stored if (file := self._files.get(record.name)) else ranges)
            for record, ranges in plain
        ]

    def take(self, sink: Sink, record: FileRecord, offset: int, view: memoryview) -> None:
        """A sink for the reader. It calls `sink` with plain bytes, at their plain offsets."""
        if (file := self._files.get(record.name)) is None:
            sink(record, offset, view)
        else:
            file.take(sink, offset, view)


class _File:
    """One compressed file. A frame that the end of a read cuts waits for its other parts."""

    def __init__(
        self, record: FileRecord, frames: Frames, ranges: Sequence[Range], where: str
    ) -> None:
        self._record, self._frames, self._where = record, frames, where
        self._starts = starts = starts_of(frames)
        numbers = merged((a // FRAME, -(-b // FRAME)) for a, b in ranges if a < b)
        self.stored = [(starts[first], starts[last]) for first, last in numbers]
        self._wanted = bytearray(len(frames.widths))
        for first, last in numbers:
            self._wanted[first:last] = b"\1" * (last - first)
        self._parts: dict[int, list[tuple[int, bytes]]] = {}

    def take(self, sink: Sink, offset: int, view: memoryview) -> None:
        starts, end = self._starts, offset + len(view)
        # The frames that lie wholly within the view, and the one or two that it has a part of.
        first, last = bisect_left(starts, offset), bisect_right(starts, end) - 1
        cut = {first - 1} if starts[first] > offset else set()
        for number in cut | ({last} if starts[last] < end else set()):
            if self._wanted[number]:
                at = max(starts[number], offset)
                self._add_part(sink, number, at, view[at - offset : starts[number + 1] - offset])
        for is_wanted, run in groupby(range(first, last), self._wanted.__getitem__):
            numbers = list(run) if is_wanted else []
            for a in numbers[::_BATCH]:
                b = min(a + _BATCH, numbers[-1] + 1)
                self._decode(sink, a, b, view[starts[a] - offset : starts[b] - offset])

    def _add_part(self, sink: Sink, number: int, at: int, view: memoryview) -> None:
        parts = self._parts.setdefault(number, [])
        parts.append((at, bytes(view)))
        start, stop = self._starts[number : number + 2]
        covered = merged([(at, at + len(part)) for at, part in parts])
        # Two threads may both see it complete. Only one of them gets it from `pop`.
        if covered == [(start, stop)] and self._parts.pop(number, None) is not None:
            whole = bytearray(stop - start)
            for at, part in parts:
                whole[at - start : at - start + len(part)] = part
            self._decode(sink, number, number + 1, memoryview(whole))

    def _decode(self, sink: Sink, first: int, last: int, stored: memoryview) -> None:
        lengths = [b - a for a, b in pairwise(self._starts[first : last + 1])]
        size = min(last * FRAME, self._frames.size) - first * FRAME
        try:
            plain = codec.decode(stored, lengths, self._frames.widths[first:last], size)
        except codec.BadFrame as error:
            raise CorruptCheckpointError(
                f"{self._where}/{self._record.name} has a malformed frame at or after byte "
                f"{self._starts[first]}: {error}"
            ) from None
        sink(self._record, first * FRAME, plain)
