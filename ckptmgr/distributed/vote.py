"""Lets any one rank ask for a save, and has all ranks pick the same step for it.

A turn is one step's call of `SaveSchedule.due`, and normally costs no request. When a rank calls a
vote, a thread on each rank reports that rank's count of turns, and blocks its next. The save is at
the first turn that no rank has taken yet. The threads answer even while training is blocked.
"""

import atexit
import threading
from contextlib import suppress

from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.polling import polling, watch_seconds
from ckptmgr.distributed.rendezvous import name_ranks
from ckptmgr.errors import CoordinationError
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError

_CLOSE_SECONDS = 0.1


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
        # The store's host may just have finished first; a vote would raise again.
        with suppress(CoordinationError):
            while self._kv_store is not None:
                if not self._is_called(self._kv_store, votes := self._votes):
                    return
                with self._lock:
                    if votes == self._votes:
                        self._answer(self._kv_store, signalled=False)

    def _is_called(self, kv_store: KVStore, vote: int) -> bool:
        """Wait until a rank calls this vote. False if this rank closes first."""
        with kv_store.expecting(key := f"{vote}/called") as arrival:
            while arrival.is_awaited and not self._closed.is_set():
                arrival.sleep(_CLOSE_SECONDS)
        while not self._closed.is_set():
            if kv_store.peek(key) is not None:
                return True
            self._closed.wait(watch_seconds(self._size))
        return False

    def _answer(self, kv_store: KVStore, signalled: bool) -> None:
        vote = kv_store.within(str(self._votes))
        vote.append("answered", self._rank, b"%d %d" % (self._turns, signalled))
        if vote.add("answers", 1) == self._size:
            answers = [[int(n) for n in answer.split()] for _, answer in vote.peek_log("answered")]
            vote.put(
                "result", b"%d %d" % tuple(max(column) for column in zip(*answers, strict=True))
            )
        with vote.expecting("result") as arrival:
            looked = 0.0
            for waited in polling(self._size, arrival.sleep):
                closed = False
                if is_due := waited - looked > watch_seconds(self._size):
                    looked, closed = waited, kv_store.has("closed")
                if (closed or not arrival.is_awaited) and (result := vote.peek("result")):
                    turns, preempted = map(int, result.split())
                    self._agreed[turns + 1] = self._agreed.get(turns + 1, False) or bool(preempted)
                    break
                if closed:
                    break
                if is_due and waited > self._timeout:
                    answered = vote.peek_log("answered")
                    silent = sorted(set(range(self._size)) - {rank for rank, _ in answered})
                    self._failure = CoordinationError(
                        f"{name_ranks(silent)} did not answer within {self._timeout:g} s when a "
                        "save was due, and probably died. Restart the job."
                    )
                    raise self._failure
        self._votes += 1
