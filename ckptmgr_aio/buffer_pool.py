"""Aligned buffers that are reused, within a limit on the bytes in use."""

import threading
from collections.abc import Iterable
from queue import SimpleQueue

from ckptmgr_aio.buffers import aligned_buffer
from ckptmgr_aio.locks import ReleaseOnError

_EMPTY = memoryview(bytearray())


class Loan:
    """A request for a buffer of at least `size` bytes. `extra` bytes count against the limit too.

    The borrower makes it first, so it can be given back wherever a Ctrl-C stops the borrowing.
    """

    def __init__(self, size: int, extra: int = 0) -> None:
        self.size = size
        self.extra = extra
        self.buffer = _EMPTY
        self.granted: SimpleQueue[None] = SimpleQueue()


class BufferPool:
    """Lends at most `total` bytes at a time; idle buffers count too. Thread-safe.

    Buffers are kept because fresh pages are ten times slower to fill than used ones. A loan that
    is larger than `total` is granted when no other is out.
    """

    def __init__(self, total: int, idle: Iterable[memoryview] = ()) -> None:
        self.total = total
        self._idle = list(idle)  # The most recently used is last.
        self._waiting: dict[Loan, None] = {}
        self._lent: dict[Loan, int] = {}
        self._lock = threading.RLock()

    def request(self, loan: Loan) -> None:
        """Queue `loan`. It is granted as soon as it fits."""
        with ReleaseOnError(self._lock), self._lock:
            self._waiting[loan] = None
            self._grant_waiting()

    def receive(self, loan: Loan, timeout: float | None = None) -> memoryview:
        """Wait for the buffer of a requested loan. Raises `queue.Empty` after `timeout`."""
        loan.granted.get(timeout=timeout)
        if len(loan.buffer) < loan.size:
            loan.buffer = aligned_buffer(loan.size)
        return loan.buffer

    def give_back(self, loan: Loan) -> None:
        """End `loan`, granted or not. A second call finishes what an interrupted one began."""
        with ReleaseOnError(self._lock), self._lock:
            self._waiting.pop(loan, None)
            if self._lent.pop(loan, None) and loan.buffer:
                self._idle.append(loan.buffer)
            loan.buffer = _EMPTY
            self._grant_waiting()

    def trim(self, most: int) -> None:
        """Free idle buffers until they and the loans take `most` bytes, or none is left."""
        with ReleaseOnError(self._lock), self._lock:
            self._trim(most)

    def _trim(self, most: int) -> None:
        while self._idle and sum(self._lent.values()) + sum(map(len, self._idle)) > most:
            del self._idle[0]

    def _grant_waiting(self) -> None:
        for loan in list(self._waiting):
            if loan not in self._lent:
                lent = sum(self._lent.values())
                room = self.total - lent - loan.extra
                if lent and loan.size > room:
                    continue
                if loan.size:
                    loan.buffer = self._best_idle(loan.size, max(room, loan.size))
                self._lent[loan] = max(loan.size, len(loan.buffer)) + loan.extra
                if loan.extra or not loan.buffer:  # Otherwise no more memory is in use than before.
                    self._trim(self.total)
            loan.granted.put(None)
            self._waiting.pop(loan, None)

    def _best_idle(self, least: int, most: int) -> memoryview:
        """The smallest idle buffer that fits, or an empty one. Of equal ones, the last used."""
        if self._idle and len(self._idle[-1]) == least:
            return self._idle.pop()
        fitting = [(len(b), -at) for at, b in enumerate(self._idle) if least <= len(b) <= most]
        if fitting:
            return self._idle.pop(-min(fitting)[1])
        # The new buffer replaces one that did not fit, so their number stays small.
        del self._idle[:1]
        return _EMPTY
