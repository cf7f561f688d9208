"""Keeps a piece in memory until the ranks that are to get it from this one have taken it."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ckptmgr.distributed.peers import Channel
from ckptmgr.pipeline.load.peers.holdings import NOTHING
from ckptmgr_aio.cancel import POLL_SECONDS, check_cancelled
from ckptmgr_aio.locks import ReleaseOnError

#: The label of a read, the name of a file, and where the piece starts.
Key = tuple[str, str, int]


@dataclass
class _Piece:
    view: memoryview
    takers: set[int]


class Relay:
    """Thread-safe. A piece is first expected, then offered, and then gone.

    A rank that asks for an expected piece waits for it, however long this rank takes: this rank's
    own timeouts bound that. A rank that does not come for a piece is late: nothing is kept for it
    until it has caught up.
    """

    def __init__(self, timeout: float, hung_up: Callable[[int], bool]) -> None:
        self._timeout, self._hung_up = timeout, hung_up
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._expected: set[Key] = set()
        self._offered: dict[Key, _Piece] = {}
        self._announced: set[str] = set()
        self._closed = False
        self._late: set[int] = set()
        self._left: set[int] = set()

    def expect(self, labels: Iterable[str], keys: Iterable[Key]) -> None:
        """Announce all the pieces of these reads that this rank will offer."""
        with ReleaseOnError(self._lock), self._lock:
            self._expected.update(keys)
            self._announced.update(labels)
            self._changed.notify_all()

    def offer(self, key: Key, view: memoryview, ranks: Iterable[int]) -> None:
        """Return when `ranks` have taken `view`, or are late."""
        piece = _Piece(view, set(ranks))

        def taken() -> bool:
            return all(map(self._hung_up, piece.takers - self._late - self._left))

        with ReleaseOnError(self._lock), self._lock:
            self._offered[key] = piece
            self._changed.notify_all()
            try:
                if not self._wait(taken, 1 / 2):
                    self._late |= piece.takers
                    self._changed.notify_all()
            finally:
                # A send that is still under way may now get other bytes, which fail their check.
                self._expected.discard(key)
                del self._offered[key]
                self._changed.notify_all()

    def close(self) -> None:
        """No more pieces will be offered."""
        with ReleaseOnError(self._lock), self._lock:
            self._closed = True
            self._changed.notify_all()

    def serve_piece(self, channel: Channel) -> None:
        """Say True now and then while the piece is yet to come. Then say False, and send it."""
        key = channel.receive(Key)
        with self._lock:
            if key in self._expected:  # It has caught up.
                self._late.discard(channel.rank)

        def settled() -> bool:
            gone = key[0] in self._announced and key not in self._expected
            return key in self._offered or gone or self._closed

        while True:
            with self._lock:
                if self._wait(settled, 1 / 4):
                    piece = self._offered.get(key)
                    break
            channel.send(True)
        try:
            channel.send(False)
            channel.send_bytes(piece.view if piece else NOTHING)
        finally:
            with self._lock:
                if piece:
                    piece.takers.discard(channel.rank)
                self._changed.notify_all()

    def serve_leave(self, channel: Channel) -> None:
        """Note that a rank has given up its reads, so that nothing is kept for it."""
        with self._lock:
            self._left.add(channel.rank)
            self._changed.notify_all()
        channel.send(None)

    def _wait(self, ready: Callable[[], bool], timeouts: float) -> bool:
        """With the lock held: whether `ready()` came true within that share of the timeout."""
        deadline = time.monotonic() + timeouts * self._timeout
        while not ready():
            check_cancelled()
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._changed.wait(min(left, POLL_SECONDS))
        return True
