"""Counters for handles and files, and the frozen records that callers see."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Rate:
    """How often something ran, the bytes that it moved, and its seconds summed over threads."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0

    @property
    def gb_per_s(self) -> float:
        """The rate, in units of 10**9 bytes a second."""
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0

    def __str__(self) -> str:
        return f"{self.count} x, {self.bytes} B, {self.seconds:.3f} s, {self.gb_per_s:.2f} GB/s"


@dataclass(frozen=True)
class IOStats:
    """Which path the bytes took. The slow path is the page cache."""

    direct_writes: Rate = Rate()
    slow_writes: Rate = Rate()
    direct_reads: Rate = Rate()
    slow_reads: Rate = Rate()
    fills: Rate = Rate()


@dataclass(frozen=True)
class WriterStats:
    """What a writer was given (`writes`, `storages`), and which path those bytes took."""

    writes: Rate = Rate()
    storages: Rate = Rate()
    direct_writes: Rate = Rate()
    slow_writes: Rate = Rate()
    fills: Rate = Rate()


class Tally:
    """Thread-safe sums by kind. What is added here is added to `parent` too.

    Each thread has sums of its own, so there is no lock for a Ctrl-C or a fork to leave held.
    """

    def __init__(self, parent: "Tally | None" = None) -> None:
        self._parent = parent
        self._sums: dict[tuple[str, int], tuple[int, int, float]] = {}

    def add(self, kind: str, nbytes: int, seconds: float, count: int = 1) -> None:
        """Count `nbytes` under `kind`, the name of a field of the records above."""
        key = kind, threading.get_ident()
        old = self._sums.get(key, (0, 0, 0.0))
        self._sums[key] = (old[0] + count, old[1] + nbytes, old[2] + seconds)
        if self._parent is not None:
            self._parent.add(kind, nbytes, seconds, count)

    def rates(self) -> dict[str, Rate]:
        """The sums so far."""
        rates: dict[str, Rate] = {}
        for (kind, _), (count, nbytes, seconds) in self._sums.copy().items():
            old = rates.get(kind, Rate())
            rates[kind] = Rate(old.count + count, old.bytes + nbytes, old.seconds + seconds)
        return rates
