"""How parallel writers share one stream of bytes, and how their parts join again.

Every writer is given the same calls, and keeps one contiguous run of each. Runs are sized so that
the shares never differ by more than a byte. A part is its runs, then a trailer: where each call
ended in the stream, and a footer.
"""

import bisect
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MAGIC = b"ckptmgr_aio part"
# Calls, a fingerprint of the stream, writers, rank.
_FOOTER = struct.Struct("<QIII16s")
_SAMPLE_BYTES = 4096


def _dealt(position: int, writers: int, ranks: int) -> int:
    """How many of the stream's first `position` bytes go to the first `ranks` writers."""
    return position // writers * ranks + min(position % writers, ranks)


def _share(position: int, writers: int, rank: int) -> int:
    return _dealt(position, writers, rank + 1) - _dealt(position, writers, rank)


def _run(start: int, stop: int, writers: int, rank: int) -> tuple[int, int]:
    """The run that `rank` keeps of the call from `start` to `stop`, counted from `start`."""
    first = _dealt(stop, writers, rank) - _dealt(start, writers, rank)
    return first, first + _share(stop, writers, rank) - _share(start, writers, rank)


class Splitter:
    """Tells one writer which bytes of each call are its own."""

    def __init__(self, writers: int, rank: int) -> None:
        self._writers, self._rank = writers, rank
        self._ends: list[int] = []
        self._fingerprint = 0

    def deal(self, size: int, sample: bytes | memoryview = b"") -> tuple[int, int]:
        """This writer's run of the next `size` bytes, of which `sample` is the beginning."""
        start = self._ends[-1] if self._ends else 0
        if size:
            self._ends.append(start + size)
            self._fingerprint = zlib.crc32(sample[:_SAMPLE_BYTES], self._fingerprint)
        return _run(start, start + size, self._writers, self._rank)

    def trailer(self) -> bytes:
        """The bytes that end the part."""
        calls = len(self._ends)
        footer = _FOOTER.pack(calls, self._fingerprint, self._writers, self._rank, _MAGIC)
        return struct.pack(f"<{calls}Q", *self._ends) + footer


@dataclass(frozen=True)
class Part:
    """A part's parsed trailer."""

    path: str
    rank: int
    writers: int
    ends: tuple[int, ...]
    fingerprint: int


def read_part(path: str, size: int, read: Callable[[int, int], bytes]) -> Part | None:
    """The trailer of a file, read with `read(offset, length)`. None if it has none."""
    if size < _FOOTER.size:
        return None
    calls, fingerprint, writers, rank, magic = _FOOTER.unpack(
        read(size - _FOOTER.size, _FOOTER.size)
    )
    if magic != _MAGIC:
        return None
    data_size = size - _FOOTER.size - 8 * calls
    if data_size >= 0 and rank < writers:
        ends = struct.unpack(f"<{calls}Q", read(data_size, 8 * calls))
        in_order = list(ends) == sorted(ends)
        if in_order and data_size == _share(ends[-1] if ends else 0, writers, rank):
            return Part(path, rank, writers, ends, fingerprint)
    raise ValueError(f"{path} is a damaged part: its size does not match its trailer")


class Joiner:
    """Finds each byte of the stream in one of `parts`, which may come in any order."""

    def __init__(self, parts: Sequence[Part]) -> None:
        first = parts[0]
        for part in parts:
            same_stream = (part.ends, part.fingerprint) == (first.ends, first.fingerprint)
            if part.writers != first.writers or not same_stream:
                raise ValueError(
                    f"{first.path} and {part.path} are not parts of one file: "
                    "their writers were not given the same calls and bytes"
                )
        ranks = [part.rank for part in parts]
        if len(ranks) != first.writers or len(set(ranks)) != first.writers:
            raise ValueError(
                f"{first.path} is one of {first.writers} parts, but those of ranks {sorted(ranks)} "
                "were given; pass each part once"
            )
        self._index_of = {rank: index for index, rank in enumerate(ranks)}
        self._ends = first.ends
        self.size = first.ends[-1] if first.ends else 0

    def locate(self, position: int) -> tuple[int, int, int]:
        """For a position below `size`: which of the parts, where in it, and for how many bytes."""
        writers = len(self._index_of)
        call = bisect.bisect_right(self._ends, position)
        start, stop = self._ends[call - 1] if call else 0, self._ends[call]
        within = position - start
        rank = bisect.bisect_right(
            range(writers), within, key=lambda rank: _run(start, stop, writers, rank)[1]
        )
        first, last = _run(start, stop, writers, rank)
        return self._index_of[rank], _share(start, writers, rank) + within - first, last - within
