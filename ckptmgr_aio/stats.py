"""Counters for handles and files, and the frozen records that callers see."""

import threading
from dataclasses import dataclass

from ckptmgr_aio.forks import ForkSafe


@dataclass(frozen=True)
class Rate:
    """How often something ran, the bytes that it moved, and its seconds summed over threads."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0

    @property
    def gb_per_s(self) -> float:
        """Bytes by seconds, in units of 10**9."""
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


class Tally(ForkSafe):
    """Thread-safe sums by kind. What is added here is added to `parent` too."""

    def __init__(self, parent: "Tally | None" = None) -> None:
        self._parent = parent
        self._sums: dict[str, tuple[int, int, float]] = {}
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()

    def add(self, kind: str, nbytes: int, seconds: float, count: int = 1) -> None:
        """Count `nbytes` under `kind`, the name of a field of the records above."""
        with self._lock:
            old = self._sums.get(kind, (0, 0, 0.0))
            self._sums[kind] = (old[0] + count, old[1] + nbytes, old[2] + seconds)
        if self._parent is not None:
            self._parent.add(kind, nbytes, seconds, count)

    def rates(self) -> dict[str, Rate]:
        """The sums so far."""
        with self._lock:
            return {kind: Rate(*sums) for kind, sums in self._sums.items()}
