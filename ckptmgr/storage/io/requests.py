"""The blocks that a read still lacks, and the check that every byte passes on its way out."""

from collections.abc import Callable, Iterable, Sequence

from ckptmgr.config import MIB
from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.files import DIGEST_SIZE, FileRecord, block_sums, check_range, covering, spans

Range = tuple[int, int]
ReadRequests = Sequence[tuple[FileRecord, Sequence[Range]]]
Sink = Callable[[FileRecord, int, memoryview], None]

# What is verified and handed on at once. The sink then finds it in the CPU's cache.
_SLICE = 2 * MIB


class ReadRequest:
    """One job of a read: whole blocks of one file, which one request could bring."""

    def __init__(self, record: FileRecord, start: int, stop: int) -> None:
        self.record = record
        self.key = f"{record.name}:{start}:{stop}"
        self.missing: list[Range] = [(start, stop)]
        #: What was wrong with the last bytes that failed their check.
        self.damage: CorruptCheckpointError | None = None

    def offer(self, start: int, stop: int, view: memoryview, sink: Sink, where: str) -> int:
        """Hand `sink` the good blocks in `view`, which was read for a range that is missing.

        Returns how many bytes were good. The others stay missing.
        """
        taken = 0
        for at, end in spans(self.record, start, stop, _SLICE):
            for first, last in self._good(at, end, view[at - start : end - start], where):
                sink(self.record, first, view[first - start : last - start])
                self.missing = _without(self.missing, first, last)
                taken += last - first
        return taken

    def _good(self, start: int, stop: int, view: memoryview, where: str) -> list[Range]:
        try:
            check_range(self.record, start, stop, view, where)
        except CorruptCheckpointError as error:
            # With its traceback, it would keep this frame and the buffer alive.
            self.damage = error.with_traceback(None)
        else:
            return [(start, stop)]
        return merged(
            (at, end)
            for at, end in spans(self.record, start, stop, self.record.block)
            if block_is(self.record, at, view[at - start : end - start])
        )


def block_is(record: FileRecord, offset: int, view: memoryview) -> bool:
    """Whether `view` is the block of the file that starts at `offset`."""
    first = offset // record.block * DIGEST_SIZE
    return (
        len(view) == min(record.block, record.size - offset)
        and block_sums(view, record.block) == record.sums[first : first + DIGEST_SIZE]
    )


def merged(ranges: Iterable[Range]) -> list[Range]:
    """The same bytes as ranges in order, of which none touches another."""
    joined: list[Range] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _without(ranges: list[Range], start: int, stop: int) -> list[Range]:
    sides = (side for a, b in ranges for side in ((a, min(b, start)), (max(a, stop), b)))
    return [(a, b) for a, b in sides if a < b]


def whole_block_ranges(wanted: ReadRequests) -> dict[FileRecord, list[Range]]:
    """For each file, the ranges of whole blocks that cover what is wanted of it."""
    blocks: dict[FileRecord, list[Range]] = {}
    for record, ranges in wanted:
        found = blocks.setdefault(record, [])
        for start, stop in ranges:
            if not 0 <= start <= stop <= record.size:
                raise ValueError(f"{record.name} has no bytes from {start} to {stop}")
            if start < stop:
                found.append(covering(record, start, stop))
    return {record: merged(ranges) for record, ranges in blocks.items()}


def cut(blocks: dict[FileRecord, list[Range]], size: int, *, on_grid: bool) -> list[ReadRequest]:
    """Cut ranges into jobs of about `size` at most.

    `on_grid` cuts at multiples of `size`, so that ranks whose ranges differ at the ends still have
    the jobs between them in common.
    """
    requests = []
    for record, ranges in blocks.items():
        step = max(size - size % record.block, record.block)
        for start, stop in ranges:
            for at in range(start - start % step if on_grid else start, stop, step):
                requests.append(ReadRequest(record, max(at, start), min(at + step, stop)))
    return requests
