"""Notices that this rank is alive but stuck, and says where. The other ranks cannot see that."""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ckptmgr.distributed.world import machine
from ckptmgr.storage.io.progress import Progress

_FRAMES = 20


class StallClock:
    """The time since this rank last moved bytes, changed its phase, or waited for another rank.

    The watcher's thread calls `tick` and `describe`, and the call's own thread the rest.
    """

    def __init__(self, rank: int, verb: str) -> None:
        #: Without it, nothing is known of this rank's work, and the clock stands still.
        self.progress: Progress | None = None
        self._rank, self._verb = rank, verb
        self._thread = threading.get_ident()
        self._waits, self._is_waiting = 0, False
        self._seen: object = None
        self._seconds = 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Within the block, it is another rank that holds this one up."""
        self._thread, self._is_waiting = threading.get_ident(), True
        try:
            yield
        finally:
            self._waits, self._is_waiting = self._waits + 1, False

    def tick(self, seconds: float) -> float:
        """Let `seconds` pass, and give the time without progress."""
        if self.progress is None:
            return 0.0
        seen, self._seen = self._seen, (self._waits, self.progress.moves)
        self._seconds = 0.0 if self._is_waiting or seen != self._seen else self._seconds + seconds
        return self._seconds

    def describe(self, seconds: float, outcome: str) -> str:
        """The rank, its host, its phase and its Python stack."""
        phase, thread = (self.progress and self.progress.current) or (None, self._thread)
        stacks = {
            ident: traceback.format_stack(frame) for ident, frame in sys._current_frames().items()
        }
        own = stacks.get(thread, [])
        text = (
            f"rank {self._rank} on {machine()} has made no progress for {seconds:g} s in "
            f"{self._verb}{f', phase {phase}' if phase else ''}. {outcome} Its stack:\n"
            f"{''.join(own[-_FRAMES:])}"
        )
        # That thread may only be waiting for these. An idle one has a short stack.
        workers = [t.ident for t in threading.enumerate() if t.name.startswith("ckptmgr-transfer")]
        busiest = max((stacks.get(ident or 0, []) for ident in workers), key=len, default=[])
        if any("in _unless_cancelled" in frame for frame in busiest):
            text += f"A thread that moves its bytes:\n{''.join(busiest[-_FRAMES:])}"
        return text.rstrip()
