"""A connection between two ranks: a gloo group of their own, which the training never sees."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.polling import polling
from ckptmgr.errors import CoordinationError
from ckptmgr_aio.buffers import address_of
from ckptmgr_aio.forks import ForkSafe, keep_forever

# gloo cannot be interrupted between learning the other's address and connecting to it.
_CONNECT_SECONDS = 10.0
# A wait for an address that is this long also looks whether the other side has failed.
_PROMPT_SECONDS = 0.2
_FAILURE = "failure"
#: Tags are multiples of this. With up to 10 network interfaces, gloo then uses the first for all.
_TAG_STEP = 2520
#: Tags go from 0 to below this one, on which nothing is ever sent.
TAGS = 2**31 // _TAG_STEP


class PeerError(CoordinationError):
    """Another rank cannot be reached, or has died, stalled or failed during a transfer."""


class _Addresses(dist.Store):  # type: ignore[name-defined,misc]
    """Where gloo exchanges addresses. A wait in the real store would block its other users."""

    def __init__(self, kv_store: KVStore, timeout: float, closed: Callable[[], bool]) -> None:
        super().__init__()
        self._kv_store, self._timeout, self._closed = kv_store, timeout, closed
        self._own: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self._own.append(key)
        self._kv_store.put(key, bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._kv_store.get([key])[0]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for waited in polling():
            if self._closed() or waited > self._timeout:
                raise PeerError("it did not answer")
            if self._kv_store.has(*keys):
                return
            if waited > _PROMPT_SECONDS and (cause := self._kv_store.peek(_FAILURE)):
                raise PeerError(f"on its side, {cause.decode()}")

    def give_up(self, cause: PeerError) -> None:
        """Tell the other side, which would wait for this one's address until its timeout."""
        self.withdraw()
        with suppress(CoordinationError):
            self.set(_FAILURE, str(cause).encode(errors="replace"))

    def withdraw(self) -> None:
        """Delete this side's address, so that a late peer does not dial a port that is free."""
        with suppress(CoordinationError):
            while self._own:
                self._kv_store.delete(self._own.pop())


class Link:
    """Sends and receives from any number of threads, each on a tag of its own.

    The first failure or timeout closes it, and everything that waits on it raises `PeerError`, on
    both sides. The two sides must agree on the size of each message: gloo aborts the process that
    gets more than it expects. `peers.Channel` sees to that.
    """

    def __init__(self, kv_store: KVStore, timeout: float) -> None:
        self._closed = closed = threading.Event()
        self._timeout = timeout
        self._addresses = _Addresses(kv_store, timeout, closed.is_set)
        self._group: Any = None
        self._side = 0

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def connect(self, side: int) -> None:
        """Meet the rank that passes the other `side`, 0 or 1, with the same store."""
        self._side = side
        limit = timedelta(seconds=min(self._timeout, _CONNECT_SECONDS))
        try:
            if not dist.is_gloo_available():
                raise PeerError("this build of torch has no gloo")
            self._group = dist.ProcessGroupGloo(self._addresses, side, 2, limit)
        except Exception as error:  # torch gives gloo's errors several types.
            self._addresses.give_up(failure := self._failed(error))
            raise failure from None
        _groups.live.add(self)
        if self.closed:
            raise self._failed("the connection was closed")

    def send(self, tag: int, view: memoryview, timeout: float) -> None:
        """Return when the other side has asked for `view`, and all of it is on its way."""
        self._move("send", tag, view, timeout)

    def receive(self, tag: int, view: memoryview, timeout: float) -> None:
        """Fill `view`."""
        self._move("recv", tag, view, timeout)

    def close(self) -> None:
        """Make every wait on this link raise, here and on the other side. For any thread."""
        self._closed.set()
        # gloo has no call for that, but a wait that times out closes the group's sockets.
        if (group := self._group) is not None:
            with suppress(RuntimeError):
                nothing = [torch.empty(1, dtype=torch.uint8, device="cpu")]
                work = group.recv(nothing, 1 - self._side, TAGS * _TAG_STEP)
                work.wait(timedelta(milliseconds=1))

    def release(self) -> None:
        """Close it, and end gloo's threads as soon as no thread waits on it."""
        self.close()
        self._group = None
        _groups.live.discard(self)
        self._addresses.withdraw()

    def _move(self, verb: str, tag: int, view: memoryview, timeout: float) -> None:
        group = self._group
        if group is None or self.closed:
            raise PeerError("the connection was closed")
        # By address, since torch warns of a read-only buffer.
        memory = (ctypes.c_char * len(view)).from_address(address_of(view))
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        try:
            work = getattr(group, verb)([tensor], 1 - self._side, tag * _TAG_STEP)
            work.wait(timedelta(seconds=max(timeout, 0.001)))
        except RuntimeError as error:
            raise self._failed(error) from None
        except BaseException:
            self.close()  # Or gloo would use `view` after the caller has let go of it.
            raise
        finally:
            del group  # A traceback must not keep its threads alive.

    def _failed(self, cause: object) -> PeerError:
        self.close()
        message = str(cause).partition("\n")[0].partition("] ")[2] or str(cause)
        return PeerError(message.partition(". This is typically")[0])  # Without gloo's guesses.


class _Groups(ForkSafe):
    """In a forked child, freeing a group would wait for threads that only the parent has."""

    def __init__(self) -> None:
        self.live: set[Link] = set()
        super().__init__()

    def _reset(self) -> None:
        while self.live:
            link = self.live.pop()
            keep_forever(link._group)
            link._group = None


_groups = _Groups()
