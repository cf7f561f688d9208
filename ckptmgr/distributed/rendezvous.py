"""One rank's part in one collective call: joining, heartbeats, waiting and leaving.

Each call has a fresh id, which rank 0 announces. So neither the keys of a failed call nor those
of an earlier launch, which a launcher's store keeps, are ever mistaken for this call's.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator, Sequence

from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.errors import CoordinationError

_WATCH_SECONDS = 0.1
_LEAVE_SECONDS = 10.0
_LONGEST_POLL_SECONDS = 0.25


def name_ranks(ranks: Sequence[int]) -> str:
    """ "rank 3", or "ranks 1, 2, 5", cut short if there are many."""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def polling() -> Iterator[float]:
    """Yield the seconds waited so far, forever. Pauses grow, so that short waits stay short.

    Time in which this process did not run hardly counts. What stopped it, such as a suspended job
    or an overloaded machine, has probably stopped the ranks that it waits for too.
    """
    waited, now = 0.0, time.monotonic()
    while True:
        before, now = now, time.monotonic()
        waited += min(now - before, _LONGEST_POLL_SECONDS)
        yield waited
        time.sleep(min(max(waited / 10, 1e-4), 0.05))


class Rendezvous:
    """A rank counts as dead once it has sent no heartbeat for `timeout` seconds.

    A thread of its own sends the heartbeats and watches for other ranks' failures, from `meet` to
    `leave`. The methods are for one thread at a time; `check` is for any.
    """

    def __init__(self, root: KVStore, rank: int, size: int, verb: str, timeout: float) -> None:
        self._root, self._rank, self._size = root, rank, size
        self._verb, self._timeout = verb, timeout
        self._beat_seconds = min(timeout / 8, 5.0)
        self._failure: str | None = None
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None
        self._dead: Sequence[int] = ()
        self.id = ""
        self.kv_store = root

    def meet(self) -> None:
        """Return when every rank has made the call."""
        if self._rank == 0:
            self._host()
        else:
            self._join()
        watcher = threading.Thread(target=self._watch, name="ckptmgr-watch", daemon=True)
        watcher.start()
        self._watcher = watcher

    def check(self) -> None:
        """Raise if another rank is known to have failed. It costs no request."""
        if self._failure is not None:
            raise CoordinationError(self._failure)

    def wait(self, keys: dict[int, str]) -> None:
        """Return when each rank has set its key. A slow rank is waited for while it is alive."""
        alive: dict[int, tuple[int, float]] = {}
        looked = 0.0
        for waited in polling():
            # Read first: a key that was set before the failure still counts.
            failure = self._failure
            if self.kv_store.has(*keys.values()):
                return
            if failure is not None:
                raise CoordinationError(failure)
            if waited - looked > self._beat_seconds:
                looked = waited
                keys = {rank: key for rank, key in keys.items() if not self.kv_store.has(key)}
                if not keys:
                    return
                self._raise_if_dead(list(keys), alive, waited)

    def abort(self, error: BaseException) -> None:
        """Tell the other ranks why this one stops, unless one of them has failed first."""
        cause = f"rank {self._rank} failed in {self._verb}: {type(error).__name__}: {error}"
        with contextlib.suppress(CoordinationError):
            if self.id and self.kv_store.add("aborts", 1) == 1:
                own = isinstance(error, CoordinationError)
                self.kv_store.put("abort", (str(error) if own else cause).encode(errors="replace"))

    def leave(self, failed: bool) -> bool:
        """End the call. Rank 0 waits until the others have left, and returns whether all did.

        It may host the store, and after a failure it must not delete what a rank still writes.
        """
        self._ended.set()
        if self._watcher is None:
            return False
        self._watcher.join()
        with contextlib.suppress(CoordinationError):
            self.kv_store.delete(f"beat/{self._rank}")
            self.kv_store.add("left", 1)
            if self._rank == 0:
                return self._wait_for_others(failed)
        return False

    def _wait_for_others(self, failed: bool) -> bool:
        living = self._size - len(self._dead)
        for waited in polling():
            if self.kv_store.add("left", 0) >= living:
                break
            if waited > min(self._timeout, _LEAVE_SECONDS):
                return False
        if self._dead:
            return False
        for key in ("left", "go", "arrived", "beat/0"):
            self.kv_store.delete(key)
        if not failed:
            for rank in range(1, self._size):
                self.kv_store.delete(f"joined/{rank}")
        return True

    def _host(self) -> None:
        self._enter(uuid.uuid4().hex)
        self._root.put("open", self.id.encode())
        try:
            for waited in polling():
                if self.kv_store.add("arrived", 0) == self._size - 1:
                    break
                self.kv_store.add("beat/0", 1)
                self._raise_if_aborted()
                if waited > self._timeout:
                    ranks = range(1, self._size)
                    raise self._absent([r for r in ranks if not self.kv_store.has(f"joined/{r}")])
        finally:
            self._root.put("open", b"")
        self.kv_store.put("go", b"")

    def _join(self) -> None:
        seen, beat, since = "", 0, 0.0
        for waited in polling():
            if self.id:
                aborted = self.kv_store.peek("abort")
                if self.kv_store.has("go"):
                    return
                if aborted is not None:
                    raise CoordinationError(aborted.decode())
                if (latest := self.kv_store.add("beat/0", 0)) != beat:
                    beat, since = latest, waited
            offered = (self._root.peek("open") or b"").decode()
            if offered and offered != seen:
                seen = offered
                call = self._root.within(offered)
                if not call.has("abort") and call.add(f"joined/{self._rank}", 1) == 1:
                    self._enter(offered)
                    call.add("arrived", 1)
            if waited - since > self._timeout:
                raise self._absent([0])

    def _enter(self, call_id: str) -> None:
        self.id, self.kv_store = call_id, self._root.within(call_id)

    def _watch(self) -> None:
        beaten = time.monotonic()
        while not self._ended.wait(min(_WATCH_SECONDS, self._beat_seconds)):
            try:
                self._raise_if_aborted()
                if time.monotonic() - beaten > self._beat_seconds:
                    beaten = time.monotonic()
                    self.kv_store.add(f"beat/{self._rank}", 1)
            except CoordinationError as error:
                self._failure = str(error)
                return

    def _raise_if_aborted(self) -> None:
        if (reason := self.kv_store.peek("abort")) is not None:
            raise CoordinationError(reason.decode())

    def _raise_if_dead(
        self, ranks: list[int], alive: dict[int, tuple[int, float]], now: float
    ) -> None:
        for rank in ranks:
            beat = self.kv_store.add(f"beat/{rank}", 0)
            if rank not in alive or alive[rank][0] != beat:
                alive[rank] = beat, now
        self._dead = [rank for rank in ranks if now - alive[rank][1] > self._timeout]
        if self._dead:
            raise CoordinationError(
                f"{name_ranks(self._dead)} sent no heartbeat for {self._timeout:g} s during "
                f"{self._verb}, and probably died. Restart the job, or raise coordination_timeout. "
                "Code that saves on one rank alone needs process_group=False."
            )

    def _absent(self, ranks: Sequence[int]) -> CoordinationError:
        return CoordinationError(
            f"{name_ranks(ranks)} did not call {self._verb} within {self._timeout:g} s "
            "(coordination_timeout). Every rank of the group has to make the call. Code that "
            "saves on rank 0 alone needs process_group=False."
        )
