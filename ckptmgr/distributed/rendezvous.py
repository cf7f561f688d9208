"""One rank's part in one collective call: joining, heartbeats, waiting and leaving.

Each call has a fresh id, which rank 0 announces. So neither the keys of a failed call nor those
of an earlier launch, which a launcher's store keeps, are ever mistaken for this call's.

A rank sends with one request, by appending to a log that rank 0 polls. It receives by waiting in
the store. Meanwhile it looks for failures and heartbeats, the more seldom the larger the job.
"""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence

from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.polling import counted, polling, watch_seconds
from ckptmgr.distributed.stalls import StallClock
from ckptmgr.distributed.world import World
from ckptmgr.errors import CoordinationError

logger = logging.getLogger(__name__)

#: So many ranks share a key. While one is late, rank 0 reads only its neighbours' messages again.
RANKS_PER_KEY = 32
_REREAD_BYTES_PER_SECOND = 100e6
_LEAVE_SECONDS = 10.0
# Every rank logs each of these, and a store that hangs makes all ranks stall.
_MOST_STALLS = 4
# A message in the log "news" starts with one of these.
_FAILED, _STALLED = "F", "S"


def name_ranks(ranks: Sequence[int]) -> str:
    """ "rank 3", or "ranks 1, 2, 5", cut short if there are many."""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def answer_key(number: int) -> str:
    """The key of one of rank 0's answers. The first tells the others that all have come."""
    return f"answer/{number}"


class Rendezvous:
    """A rank counts as dead once it has sent no heartbeat for `timeout` seconds.

    A thread of its own sends the heartbeats, watches for other ranks' failures and reports this
    rank's stalls, from `meet` to `leave`. The methods are for one thread at a time; `check` is for
    any.
    """

    def __init__(
        self, world: World, root: KVStore, verb: str, timeout: float, stall_timeout: float | None
    ) -> None:
        self._world, self._root, self._rank, self._size = world, root, world.rank, world.size
        self._verb, self._timeout, self._stall_timeout = verb, timeout, stall_timeout
        self._beat_seconds = min(timeout / 8, 5.0)
        self._watch_seconds = min(watch_seconds(world.size), self._beat_seconds)
        # Set when a call opens. It only wakes the ranks, which then read "open".
        self._bell = f"after/{world.last_call}"
        self._failure: str | None = None
        self._has_met = self._has_warned = self._has_stalled = False
        self._beats = self._news_read = 0
        self._ended = threading.Event()
        self._watcher: threading.Thread | None = None
        self._dead: Sequence[int] = ()
        #: What rank 0 deletes once all have left, with the size of each value.
        self._keys: dict[str, int] = {}
        self.clock = StallClock(world.rank, verb)
        self.id = ""
        self.kv_store = root

    def meet(self, greeting: bytes) -> list[bytes]:
        """Wait for every rank to call. Rank 0 gets all greetings, and the others its answer."""
        with self.clock.waiting():
            found = self._host(greeting) if self._rank == 0 else [self._join(greeting)]
        self._has_met, self._world.last_call = True, self.id
        if self._rank != 0:
            self._start_watcher()
        return found

    def check(self) -> None:
        """Raise if another rank is known to have failed. It costs no request."""
        if self._failure is not None:
            raise CoordinationError(self._failure)

    def send(self, key: str, data: bytes) -> None:
        """Give rank 0 a message to `collect`."""
        self.kv_store.append(f"{key}/{self._rank // RANKS_PER_KEY}", self._rank, data)

    def collect(self, key: str, ranks: Iterable[int]) -> dict[int, bytes]:
        """On rank 0: what each of `ranks` sends. A slow rank is waited for while it is alive."""
        if self._has_stalled:
            self.check()  # The others have given up, even if their messages are there.
        with self.clock.waiting():
            return self._collect(key, ranks, self._pulse())

    def publish(self, key: str, data: bytes) -> None:
        """On rank 0: give the others a message to `receive`."""
        self.kv_store.put(key, data)
        self._keys[key] = len(data)

    def receive(self, key: str) -> bytes:
        """What rank 0 publishes. It is waited for while it is alive."""
        raise_if_dead = self._pulse()
        with self.clock.waiting(), self.kv_store.expecting(key) as arrival:
            waits = polling(self._size, arrival.sleep)
            while True:
                # Read first: a key that was set before the failure still counts.
                waited, failure = next(waits), self._failure
                looks = failure is not None or not arrival.is_awaited
                if looks and (data := self.kv_store.peek(key)) is not None:
                    return data
                if failure is not None:
                    raise CoordinationError(failure)
                raise_if_dead([0], waited)

    def abort(self, error: BaseException) -> None:
        """Tell the other ranks why this one stops, unless one of them has failed first."""
        cause = f"rank {self._rank} failed in {self._verb}: {type(error).__name__}: {error}"
        with contextlib.suppress(CoordinationError):
            if self.id and not self._has_met:
                self._root.replace("open", self.id.encode(), b"")  # Nobody else is to join it.
            if self.id and self.kv_store.add("aborts", 1) == 1:
                self._tell(_FAILED, str(error) if isinstance(error, CoordinationError) else cause)

    def leave(self) -> bool:
        """End the call. Rank 0 waits until the others have left, and returns whether all did.

        It may host the store, and after a failure it must not delete what a rank still writes.
        """
        self._ended.set()
        if self._watcher is not None:
            self._watcher.join()
        with contextlib.suppress(CoordinationError):
            if self._beats:
                self.kv_store.delete(f"beat/{self._rank}")
            if self.id:
                self.kv_store.add("left", 1)
            return self._rank == 0 and self._has_met and self._wait_for_others()
        return False

    def _wait_for_others(self) -> bool:
        living = self._size - len(self._dead)
        for waited in polling():
            if self.kv_store.add("left", 0) >= living:
                break
            if waited > min(self._timeout, _LEAVE_SECONDS):
                return False
        if self._dead:
            return False
        with contextlib.suppress(CoordinationError):  # Tidying up must not fail a committed save.
            self._root.delete(self._bell)
            for key, size in (self._keys | {"left": 0}).items():
                self.kv_store.delete(key, size)
        return True

    def _host(self, greeting: bytes) -> list[bytes]:
        def raise_if_absent(ranks: Sequence[int], waited: float) -> None:
            if waited > self._timeout:
                raise self._absent(ranks)

        self._enter(uuid.uuid4().hex)
        self._root.put("open", self.id.encode())
        try:
            self._root.put(self._bell, b"")
            self._start_watcher()
            others = self._collect("joined", range(1, self._size), raise_if_absent)
        finally:
            self._root.put("open", b"")
        return [greeting, *others.values()]

    def _join(self, greeting: bytes) -> bytes:
        """Join the call that is open. It may be a dead launch's, so keep looking for another."""
        seen, beat, since, now = "", None, 0.0, 0.0
        while True:
            store, key = (self.kv_store, answer_key(1)) if self.id else (self._root, self._bell)
            start, looked, joined = now, 0.0, self.id
            with store.expecting(key) as arrival:
                for waited in polling(self._size, arrival.sleep):
                    now = start + waited
                    # A rank that has joined makes three requests for each look.
                    pause = min(self._watch_seconds * (3 if joined else 1), self._beat_seconds)
                    if is_due := waited - looked > pause:
                        looked = waited
                    if joined and is_due:
                        self._read_news()
                        if (latest := store.peek("beat/0")) != beat:
                            beat, since = latest, now
                    if joined and (self._failure is not None or not arrival.is_awaited):
                        if (answer := store.peek(key)) is not None:
                            return answer
                        self.check()
                    if is_due or not (joined or arrival.is_awaited):
                        offered = (self._root.peek("open") or b"").decode()
                        if offered and offered != seen:
                            seen = offered
                            break
                    if now - since > self._timeout:
                        raise self._absent([0])
            self._enter(seen)
            self.send("joined", greeting)
            beat, since = None, now

    def _enter(self, call_id: str) -> None:
        self.id, self.kv_store, self._news_read = call_id, self._root.within(call_id), 0

    def _collect(
        self, key: str, ranks: Iterable[int], raise_if_lost: Callable[[Sequence[int], float], None]
    ) -> dict[int, bytes]:
        log_of = {rank: f"{key}/{rank // RANKS_PER_KEY}" for rank in ranks}
        for log in set(log_of.values()):
            self.kv_store.append(log, 0, b"")  # Reading a key that is missing would block.
            self._keys[log] = 0
        found: dict[int, bytes] = {}
        missing, waits = list(log_of), polling()
        while missing:
            # Read first: a message that was sent before the failure still counts.
            waited, failure = next(waits), self._failure
            logs = self.kv_store.logs(list({log_of[rank] for rank in missing}))
            found.update(message for log in logs for message in log)
            if missing := [rank for rank in missing if rank not in found]:
                if failure is not None:
                    raise CoordinationError(failure)
                raise_if_lost(missing, waited)
                nbytes = sum(len(data) for log in logs for _, data in log)
                time.sleep(min(nbytes / _REREAD_BYTES_PER_SECOND, 0.2))
        return {rank: found[rank] for rank in log_of}

    def _pulse(self) -> Callable[[Sequence[int], float], None]:
        """For one wait: given the ranks that it is for and its seconds, raises if any is dead."""
        alive: dict[int, tuple[bytes | None, float]] = {}
        looked = 0.0

        def raise_if_dead(ranks: Sequence[int], now: float) -> None:
            nonlocal looked
            if now - looked <= self._beat_seconds:
                return
            looked = now
            for rank in ranks:
                beat = self.kv_store.peek(f"beat/{rank}")
                if rank not in alive or alive[rank][0] != beat:
                    alive[rank] = beat, now
            self._dead = [rank for rank in ranks if now - alive[rank][1] > self._timeout]
            if self._dead:
                raise CoordinationError(
                    f"{name_ranks(self._dead)} sent no heartbeat for {self._timeout:g} s during "
                    f"{self._verb}, and probably died. Restart the job, or raise "
                    "coordination_timeout. Code that saves on one rank alone needs "
                    "process_group=False."
                )

        return raise_if_dead

    def _start_watcher(self) -> None:
        watcher = threading.Thread(target=self._watch, name="ckptmgr-watch", daemon=True)
        watcher.start()
        self._watcher = watcher

    def _watch(self) -> None:
        beaten = now = time.monotonic()
        while self._failure is None and not self._ended.wait(self._watch_seconds):
            before, now = now, time.monotonic()
            try:
                self._read_news()
                if now - beaten > self._beat_seconds:
                    beaten, self._beats = now, self._beats + 1
                    self.kv_store.put(f"beat/{self._rank}", b"%d" % self._beats)
                self._report_stall(self.clock.tick(counted(now - before, self._watch_seconds)))
            except CoordinationError as error:
                self._failure = self._failure or str(error)

    def _report_stall(self, seconds: float) -> None:
        if self._stall_timeout is not None and seconds > self._stall_timeout:
            outcome = "That is the stall_timeout. Restart the job, or raise it."
            error = CoordinationError(self.clock.describe(self._stall_timeout, outcome))
            self._failure, self._has_stalled = str(error), True
            logger.error("%s", error)  # This rank may never come to raise it.
            self.abort(error)
        elif seconds > self._timeout and not self._has_warned:
            self._has_warned = True
            limit = (
                "with no stall_timeout" if self._stall_timeout is None else "until stall_timeout"
            )
            text = self.clock.describe(self._timeout, f"It is alive, and is waited for {limit}.")
            logger.warning("%s", text)
            if self.kv_store.add("stalls", 1) <= _MOST_STALLS:
                self._tell(_STALLED, text)

    def _tell(self, kind: str, text: str) -> None:
        self.kv_store.append("news", self._rank, (kind + text).encode(errors="replace"))

    def _read_news(self) -> None:
        news = self.kv_store.peek_log("news")
        for rank, data in news[self._news_read :]:
            text = data.decode()
            if text[0] == _FAILED:
                self._failure = text[1:]
            elif rank != self._rank:
                logger.warning("%s", text[1:])
        self._news_read = len(news)

    def _absent(self, ranks: Sequence[int]) -> CoordinationError:
        return CoordinationError(
            f"{name_ranks(ranks)} did not call {self._verb} within {self._timeout:g} s "
            "(coordination_timeout). Every rank of the group has to make the call. Code that "
            "saves on rank 0 alone needs process_group=False."
        )
