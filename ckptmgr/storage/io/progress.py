"""Counts the bytes and seconds of one save or load, and drives its bar."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from ckptmgr.format.checkpoint import Stats

ByteCounter = Literal[
    "written",
    "uploaded",
    "reused",
    "read",
    "downloaded",
    "from_cache",
    "saved_by_compression",
    "from_peers",
]


class Progress:
    """The counters of one operation. All its threads share them.

    Each thread counts under keys of its own, so there is no lock for a Ctrl-C to leave held. One
    thread at a time is in a phase, or opens the bar.
    """

    def __init__(self, show_bar: bool = False) -> None:
        #: What a save found damaged among the files that it meant to reuse.
        self.damage: list[str] = []
        #: The phase under way, and the thread that is in it.
        self.current: tuple[str, int] | None = None
        #: It changes whenever bytes move or a phase starts or ends. A lost update does no harm.
        self.moves = 0
        self._show_bar = show_bar
        self._bytes: Counter[tuple[ByteCounter, int]] = Counter()
        self._seconds: dict[str, float] = {}
        self._bar: Any = None

    def count(self, kind: ByteCounter, nbytes: int) -> None:
        """Note where bytes went. The same bytes may count as written and as uploaded."""
        self._bytes[kind, threading.get_ident()] += nbytes
        self.moves += 1

    def advance(self, nbytes: int) -> None:
        """Move the bar, once for each byte that is done."""
        self.moves += 1
        if (bar := self._bar) is not None:
            bar.update(nbytes)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the time of the block to the phase `name`."""
        start, outer = time.perf_counter(), self.current
        self.current, self.moves = (name, threading.get_ident()), self.moves + 1
        try:
            yield
        finally:
            self.current, self.moves = outer, self.moves + 1
            self.spent(name, time.perf_counter() - start)

    def spent(self, name: str, seconds: float) -> None:
        """Add `seconds` to the phase `name`."""
        self._seconds[name] = self._seconds.get(name, 0.0) + seconds

    @contextmanager
    def bar(self, label: str, total: int) -> Iterator[None]:
        """Show a bar on stderr if the block takes long. Within another bar it shows nothing."""
        if not self._show_bar or self._bar is not None:
            yield
            return
        from tqdm import tqdm

        self._bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=0.5, leave=False)
        try:
            yield
        finally:
            self._bar.close()
            self._bar = None

    def stats(self) -> Stats:
        """The counts so far."""
        totals: Counter[str] = Counter()
        for (kind, _), nbytes in list(self._bytes.items()):
            totals[f"bytes_{kind}"] += nbytes
        return Stats(seconds=dict(self._seconds), **totals)
