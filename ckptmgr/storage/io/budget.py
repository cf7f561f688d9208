"""Working memory: a limit on the bytes in use, and aligned buffers that are used again."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptmgr.format.files import BLOCK
from ckptmgr_aio.buffers import aligned_buffer
from ckptmgr_aio.cancel import POLL_SECONDS, is_cancelled
from ckptmgr_aio.locks import Condition

_NO_BUFFER = memoryview(bytearray())


def capacity_for(nbytes: int) -> int:
    """The size of the buffer that is made for `nbytes`. Few sizes exist, so most are reused."""
    step = max(BLOCK, 1 << max(nbytes.bit_length() - 5, 0))
    return nbytes + -nbytes % step


class Budget:
    """Lends at most `total` bytes at a time; idle buffers count too.

    Fresh pages are ten times slower to fill than used ones, which is why buffers are kept. One
    loan that is larger than the whole budget is made when no other is out.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._lent = 0
        self._idle: list[memoryview] = []
        self._changed = Condition()

    @contextmanager
    def take(self, nbytes: int, *, extra: int = 0) -> Iterator[memoryview]:
        """Lend an aligned buffer of `nbytes`, and set `extra` aside for others' copies."""
        buffer, cost = self._borrow(nbytes, extra)
        try:
            if buffer is None:
                buffer = aligned_buffer(cost - extra)
            yield buffer[:nbytes]
        finally:
            with self._changed:
                self._lent -= cost
                if buffer:
                    self._idle.append(buffer)
                self._changed.notify_all()

    def trim(self, most: int) -> None:
        """Free idle buffers until they and the loans take `most` bytes, or none is left."""
        with self._changed:
            while self._idle and self._lent + sum(map(len, self._idle)) > most:
                del self._idle[0]

    def _borrow(self, nbytes: int, extra: int) -> tuple[memoryview | None, int]:
        capacity = capacity_for(nbytes)
        with self._changed:
            while self._lent and self._lent + capacity + extra > self.total:
                # Ctrl-C can lose a loan. A job that is cancelled stops before it uses its own.
                if not self._changed.wait(POLL_SECONDS) and is_cancelled():
                    break
            room = max(self.total - self._lent - extra, capacity)
            buffer = self._best_idle(capacity, room) if nbytes else _NO_BUFFER
            cost = (capacity if buffer is None else len(buffer)) + extra
            self._lent += cost
            self.trim(self.total)
            return buffer, cost

    def _best_idle(self, least: int, most: int) -> memoryview | None:
        """The smallest idle buffer that fits; of equal ones, the last that was used."""
        fitting = [(len(idle), -at) for at, idle in enumerate(self._idle)]
        fitting = [pair for pair in fitting if least <= pair[0] <= most]
        if fitting:
            return self._idle.pop(-min(fitting)[1])
        # The new buffer takes the place of one that did not fit, so their number stays small.
        del self._idle[:1]
        return None
