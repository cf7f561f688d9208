"""Cuts a read into requests, and verifies each block before the sink gets it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ckptmgr.config import MIB
from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.files import FileRecord, check_range, covering, spans
from ckptmgr_aio.locks import Permits
from ckptmgr_aio.system import CORES

Range = tuple[int, int]
ReadRequests = Sequence[tuple[FileRecord, Sequence[Range]]]
#: By file, sorted ranges of whole blocks.
Blocks = dict[FileRecord, list[Range]]
Sink = Callable[[FileRecord, int, memoryview], None]

# What is verified and handed on at once. The sink then finds it in the CPU's last cache. Smaller
# ones would cost more hand-overs of the GIL, and more direct writes to the local cache.
_SLICE = 8 * MIB


class ReadRequest:
    """One job of a read: whole blocks of one file, few enough for one request to a store.

    `offer` is the only way to the sink, so no source can pass on a byte unverified. One thread at
    a time works on a request. Requests with the same `turns` take turns to verify and pass on.
    """

    def __init__(
        self, record: FileRecord, start: int, stop: int, sink: Sink, turns: Permits | None = None
    ) -> None:
        self.record = record
        self.key = f"{record.name}:{start}:{stop}"
        self.missing: list[Range] = [(start, stop)]
        #: Whether it was left to another trainer once. The next try waits for that trainer.
        self.postponed = False
        #: What was wrong with the last bytes that failed their check.
        self.damage: CorruptCheckpointError | None = None
        self._sink, self._turns = sink, turns

    def offer(
        self, start: int, stop: int, view: memoryview, where: str, keep: Sink | None = None
    ) -> int:
        """Verify `view`, which was read for a missing range, and pass on its good blocks.

        `keep` gets them before the sink, which may change them. Returns how many bytes were good.
        The others stay missing.
        """
        if self._turns is None or keep is not None:  # `keep` waits for the disk.
            return self._offer(start, stop, view, where, keep)
        return self._turns.run(self._offer, start, stop, view, where, None)

    def _offer(self, start: int, stop: int, view: memoryview, where: str, keep: Sink | None) -> int:
        taken = 0
        for at, end in spans(self.record, start, stop, _SLICE):
            for first, last in self._good(at, end, view[at - start : end - start], where):
                for sink in filter(None, (keep, self._sink)):
                    sink(self.record, first, view[first - start : last - start])
                self.missing = without(self.missing, [(first, last)])
                taken += last - first
        return taken

    def _good(self, start: int, stop: int, view: memoryview, where: str) -> list[Range]:
        try:
            check_range(self.record, start, stop, view, where)
            return [(start, stop)]
        except CorruptCheckpointError as error:
            # With its traceback, it would keep this frame and the buffer alive.
            self.damage = error.with_traceback(None)
        good = []
        for at, end in spans(self.record, start, stop, self.record.block):
            with suppress(CorruptCheckpointError):
                check_range(self.record, at, end, view[at - start : end - start], where)
                good.append((at, end))
        return merged(good)


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Sort the ranges, and join those that touch or overlap."""
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def without(ranges: Sequence[Range], gaps: Sequence[Range]) -> list[Range]:
    """What `gaps` leave of `ranges`. Each is sorted, and free of overlaps."""
    left, i = [], 0
    for start, stop in ranges:
        while i < len(gaps) and gaps[i][0] < stop:
            left.append((start, gaps[i][0]))
            start = max(start, gaps[i][1])
            if start > stop:
                break
            i += 1
        left.append((start, stop))
    return [(start, stop) for start, stop in left if start < stop]


def whole_block_ranges(wanted: ReadRequests) -> Blocks:
    """For each file, the ranges of whole blocks that cover what is wanted of it."""
    blocks: Blocks = {}
    for record, ranges in wanted:
        found = blocks.setdefault(record, [])
        for start, stop in ranges:
            if not 0 <= start <= stop <= record.size:
                raise ValueError(f"{record.name} has no bytes from {start} to {stop}")
            if start < stop:
                found.append(covering(record, start, stop))
    return {record: merged(ranges) for record, ranges in blocks.items()}


def cut(blocks: Blocks, size: int, sink: Sink, *, on_grid: bool) -> list[ReadRequest]:
    """Cut ranges into requests, as `cut_range` does."""
    # More threads than cores would all finish together, and leave the disk idle until then.
    turns = Permits(CORES)
    return [
        ReadRequest(record, *part, sink, turns)
        for record, ranges in blocks.items()
        for start, stop in ranges
        for part in cut_range(record, start, stop, size, on_grid=on_grid)
    ]


def cut_range(
    record: FileRecord, start: int, stop: int, size: int, *, on_grid: bool
) -> list[Range]:
    """Cut a range of whole blocks into ranges of about `size` at most.

    `on_grid` cuts at multiples of `size`, so that ranks whose ranges differ at the ends still have
    the requests between them in common.
    """
    step = max(size - size % record.block, record.block)
    first = start - start % step if on_grid else start
    return [(max(at, start), min(at + step, stop)) for at in range(first, stop, step)]
