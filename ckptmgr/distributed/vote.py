"""Lets any one rank ask for a save, and has all ranks pick the same step for it.

A turn is one step's call of `SaveSchedule.due`, and normally costs no request. When a rank calls a
vote, a thread on each rank reports that rank's count of turns, and blocks its next. The save is at
the first turn that no rank has taken yet. The threads answer even while training is blocked.
"""

import atexit
import threading
from contextlib import suppress

from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.rendezvous import name_ranks, polling
from ckptmgr.errors import CoordinationError
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError

_POLL_SECONDS = 0.1


class Vote(ForkSafe):
    """`turn` runs on the training thread and `_listen` on its own; a lock guards their counts.

    `kv_store` is None in a world of one.
    """

    def __init__(self, kv_store: KVStore | None, rank: int, size: int, timeout: float) -> None:
        self._kv_store, self._rank, self._size, self._timeout = kv_store, rank, size, timeout
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._turns = self._votes = 0
        self._agreed: dict[int, bool] = {}
        self._failure: CoordinationError | None = None
        super().__init__()
        self._listener = threading.Thread(target=self._listen, name="ckptmgr-vote", daemon=True)
        if kv_store is not None:
            self._listener.start()
            atexit.register(self.close)

    def turn(self, late: bool, signalled: bool) -> tuple[bool, bool]:
        """Take a turn. Gives whether a save is agreed for it, and whether a signal caused that."""
        if self._kv_store is None:
            return late or signalled, signalled
        with ReleaseOnError(self._lock), self._lock:
            if self._failure is not None:
                raise self._failure
            if (signalled and not any(self._agreed.values())) or (late and not self._agreed):
                self._kv_store.put(f"{self._votes}/called", b"")
                self._answer(self._kv_store, signalled)
            self._turns += 1
            preempted = self._agreed.pop(self._turns, None)
            return preempted is not None, bool(preempted)

    def close(self) -> None:
        """This rank stops voting, so later votes end without a save."""
        if self._kv_store is None or self._closed.is_set() or self._creator.is_other:
            return
        self._closed.set()
        atexit.unregister(self.close)
        with suppress(CoordinationError):
            self._kv_store.put("closed", b"")
        self._listener.join()

    def _listen(self) -> None:
        while self._kv_store is not None and not self._closed.wait(_POLL_SECONDS):
            try:
                if self._kv_store.has(f"{(votes := self._votes)}/called"):
                    with self._lock:
                        if votes == self._votes:
                            self._answer(self._kv_store, signalled=False)
            except CoordinationError:
                return  # The store's host may just have finished first; a vote would raise again.

    def _answer(self, kv_store: KVStore, signalled: bool) -> None:
        vote = kv_store.within(str(self._votes))
        vote.put(str(self._rank), b"%d %d" % (self._turns, signalled))
        ranks = [str(rank) for rank in range(self._size)]
        if vote.add("answers", 1) == self._size:
            answers = [[int(n) for n in answer.split()] for answer in vote.get(ranks)]
            vote.put(
                "result", b"%d %d" % tuple(max(column) for column in zip(*answers, strict=True))
            )
        for waited in polling():
            closed = kv_store.has("closed")
            if (result := vote.peek("result")) is not None:
                turns, preempted = map(int, result.split())
                self._agreed[turns + 1] = self._agreed.get(turns + 1, False) or bool(preempted)
                break
            if closed:
                break
            if waited > self._timeout:
                silent = [int(rank) for rank in ranks if not vote.has(rank)]
                self._failure = CoordinationError(
                    f"{name_ranks(silent)} did not answer within {self._timeout:g} s when a save "
                    "was due, and probably died. Restart the job."
                )
                raise self._failure
        self._votes += 1
