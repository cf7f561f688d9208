"""The memory budget of transfers: a buffer pool whose waits can be cancelled."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty

from ckptmgr.format.files import BLOCK
from ckptmgr_aio.buffer_pool import BufferPool, Loan
from ckptmgr_aio.buffers import aligned_buffer
from ckptmgr_aio.cancel import POLL_SECONDS, is_cancelled


def capacity_for(nbytes: int) -> int:
    """The size of the buffer that is made for `nbytes`. Few sizes exist, so most are reused."""
    step = max(BLOCK, 1 << max(nbytes.bit_length() - 5, 0))
    return nbytes + -nbytes % step


class Budget(BufferPool):
    """Lends buffers of any size for a `with` block, at most `total` bytes at a time."""

    @contextmanager
    def take(self, nbytes: int, *, extra: int = 0) -> Iterator[memoryview]:
        """Lend an aligned buffer of `nbytes`, and reserve `extra` for copies that others make."""
        loan = Loan(capacity_for(nbytes), extra)
        try:
            self.request(loan)
            yield self._wait(loan)[:nbytes]
        finally:
            self.give_back(loan)

    def _wait(self, loan: Loan) -> memoryview:
        while True:
            with suppress(Empty):
                return self.receive(loan, POLL_SECONDS)
            # A Ctrl-C can lose a loan, so the wait might never end. A cancelled job stops before
            # it touches this buffer, which then costs no memory.
            if is_cancelled():
                return aligned_buffer(loan.size)
