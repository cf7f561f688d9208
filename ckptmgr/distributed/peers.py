"""Bytes between ranks, within one collective call.

A rank opens a `Channel` to a service of another rank, which runs that service's handler on a
thread of its own. The first channel to a rank makes the `Link` to it, and the others share that.
So only ranks that exchange bytes are connected. Nothing here verifies bytes: the receiver does.
"""

import itertools
import logging
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

import msgspec

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.link import TAGS, Link, PeerError
from ckptmgr.errors import CoordinationError
from ckptmgr_aio.cancel import POLL_SECONDS, CancelScope, is_cancelled
from ckptmgr_aio.pool import Pool, settle

log = logging.getLogger(__name__)

# Every message starts with a frame of one size, which holds its length and, if it is short, itself.
_FRAME = 512
_LENGTH = struct.Struct("<Q")
_INLINE = _FRAME - _LENGTH.size
_FOREVER = 30 * 86400.0
# What all ranks together may ask of the store each second, to learn who wants to connect.
_POLLS_PER_SECOND = 500


class Channel:
    """One conversation with `rank`, for one thread at a time. The two sides take turns.

    Each call waits for the other side for `timeout` seconds at most, then raises `PeerError`.
    """

    def __init__(self, link: Link, tag: int, rank: int, timeout: float, pool: Pool) -> None:
        self.rank, self.timeout = rank, timeout
        self._link, self._tag, self._pool = link, tag, pool

    def send(self, message: Any) -> None:
        """Send a value that msgspec can encode."""
        self.send_bytes(memoryview(msgspec.msgpack.encode(message)))

    def receive(self, kind: Any) -> Any:
        """The value that the other side sends, as a `kind`."""
        length, frame = self._frame()
        data = self._rest(frame, memoryview(bytearray(length)))
        try:
            return msgspec.msgpack.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise PeerError(f"rank {self.rank} sent a malformed message: {error}") from None

    def send_bytes(self, view: memoryview) -> None:
        """Send bytes without copying them."""
        short = len(view) <= _INLINE
        frame = _LENGTH.pack(len(view)) + (bytes(view) if short else b"")
        self._move(self._link.send, memoryview(bytearray(frame.ljust(_FRAME, b"\0"))))
        if not short:
            self._move(self._link.send, view)

    def receive_bytes(self, buffer: memoryview) -> memoryview:
        """The start of `buffer`, filled with what the other side sends."""
        length, frame = self._frame()
        if length > len(buffer):
            raise PeerError(f"rank {self.rank} sent {length} bytes in place of {len(buffer)}")
        return self._rest(frame, buffer[:length])

    def _frame(self) -> tuple[int, memoryview]:
        frame = memoryview(bytearray(_FRAME))
        self._move(self._link.receive, frame)
        return _LENGTH.unpack_from(frame)[0], frame[_LENGTH.size :]

    def _rest(self, inline: memoryview, view: memoryview) -> memoryview:
        if len(view) <= _INLINE:
            view[:] = inline[: len(view)]
        else:
            self._move(self._link.receive, view)
        return view

    def _move(self, move: Callable[[int, memoryview, float], None], view: memoryview) -> None:
        try:
            _interruptibly(self._pool, self._link, move, self._tag, view, self.timeout)
        except PeerError as error:
            raise PeerError(f"The transfer with rank {self.rank} failed: {error}") from None


Handler = Callable[[Channel], None]


@dataclass
class _Outgoing:
    link: Link
    connected: "Future[None]"


class Peers:
    """This rank's links and services, for a `with` block within a `Collective`. Thread-safe.

    A rank serves until it leaves the block, so the ranks must agree that all have finished before
    any leaves. When the block has ended, no handler runs and no thread or socket is left.

    A handler tells the other side of the failures that it expects. An exception on either side of
    a channel closes its link, and with it the other channels in that direction. So does the
    cancellation of the scope in which the channel was opened, or a failure of the collective call.
    Each `Peers` of one call has another `name`. A world of one has no peers.
    """

    def __init__(
        self, collective: Collective, services: Mapping[str, Handler], timeout: float, name: str
    ) -> None:
        self.rank, self.timeout = collective.rank, timeout
        #: The ranks whose link to this one broke or never came about. Only a `redial` helps.
        self.hung_up: set[int] = set()
        self._collective, self._services = collective, services
        self._kv_store = collective.kv_store.within(f"peers/{name}")
        # A handler may wait for another, so none must ever wait for a thread.
        self._pool = Pool(1 << 16, "ckptmgr-peer")
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._links: list[Link] = []
        self._outgoing: dict[int, _Outgoing] = {}
        self._open: dict[int, tuple[Link, Context]] = {}
        self._tags = itertools.count()

    def __enter__(self) -> "Peers":
        self._pool.submit(self._watch)
        return self

    def __exit__(self, *error: object) -> None:
        self._close_links()
        # A thread that came back from gloo while the interpreter exits would abort the process.
        self._pool.close()
        self._pool.close()  # The threads that those started as they ended.
        while self._links:
            self._links.pop().release()
        self._outgoing.clear()
        with suppress(CoordinationError):
            self._kv_store.delete(f"callers/{self.rank}")

    def has_failed(self, rank: int) -> bool:
        """Whether the link to `rank` has broken."""
        return (known := self._outgoing.get(rank)) is not None and known.link.closed

    def dial(self, rank: int) -> None:
        """Start to connect to `rank`, so that a later `open` need not wait for that."""
        self._link_to(rank, redial=False)

    @contextmanager
    def open(self, rank: int, service: str, *, redial: bool = False) -> Iterator[Channel]:
        """A channel to the handler of `service` on `rank`.

        Once the link to that rank has broken, this raises `PeerError` at once, so that a stalled
        rank costs one timeout. With `redial` it makes a new link instead.
        """
        outgoing = self._link_to(rank, redial)
        link, tag = outgoing.link, 1 + next(self._tags) % (TAGS - 1)
        try:
            self._open[tag] = link, copy_context()
            if error := outgoing.connected.exception():
                raise PeerError(f"Cannot connect to rank {rank}: {error}")
            Channel(link, 0, rank, self.timeout, self._pool).send((tag, service))
            yield Channel(link, tag, rank, self.timeout, self._pool)
        except BaseException:
            link.close()
            raise
        finally:
            self._open.pop(tag, None)

    def _link_to(self, rank: int, redial: bool) -> _Outgoing:
        with self._lock:
            if rank not in self._outgoing or (redial and self.has_failed(rank)):
                name = f"{self.rank}.{len(self._links)}"
                link = self._new_link(rank, name)
                self._kv_store.append(f"callers/{rank}", self.rank, name.encode())
                self._outgoing[rank] = _Outgoing(link, self._pool.submit(link.connect, 1))
            return self._outgoing[rank]

    def _new_link(self, server: int, name: str) -> Link:
        with self._lock:
            if self._ended.is_set():
                raise PeerError("The transfers between ranks have ended")
            self._links.append(Link(self._kv_store.within(f"{server}/{name}"), self.timeout))
            return self._links[-1]

    def _close_links(self) -> None:
        with self._lock:
            self._ended.set()
        for link in self._links:
            link.close()

    def _watch(self) -> None:
        """Accept callers, and close the links that cancelled work waits on."""
        size, accepted = self._collective.size, 0
        active = due = time.monotonic()
        try:
            while not self._ended.wait(min(max(due - time.monotonic(), 0), POLL_SECONDS)):
                self._collective.check()
                for link, context in list(self._open.values()):
                    if context.run(is_cancelled):
                        link.close()
                if (now := time.monotonic()) < due:
                    continue
                for rank, name in self._kv_store.peek_log(f"callers/{self.rank}")[accepted:]:
                    accepted, active = accepted + 1, now
                    self._pool.submit(self._listen, self._new_link(self.rank, name.decode()), rank)
                longest = min(max(size / _POLLS_PER_SECOND, 0.02), self.timeout / 4)
                due = now + min(max((now - active) / 10, 0.001, longest / 20), longest)
        except CoordinationError:
            self._close_links()

    def _listen(self, link: Link, rank: int) -> None:
        with suppress(PeerError):
            link.connect(0)
            openings = Channel(link, 0, rank, _FOREVER, self._pool)
            while True:
                tag, service = openings.receive(tuple[int, str])
                channel = Channel(link, tag, rank, self.timeout, self._pool)
                self._pool.submit(self._serve, link, service, channel)
        self.hung_up.add(rank)

    def _serve(self, link: Link, service: str, channel: Channel) -> None:
        try:
            CancelScope(lambda: link.closed).run(self._services[service], channel)
        except Exception as error:
            log.debug("Could not serve %s to rank %d: %r", service, channel.rank, error)
            link.close()


def _interruptibly(pool: Pool, link: Link, call: Callable[..., None], *args: Any) -> None:
    """`call(*args)`. The main thread hands it on, since a wait in gloo would hold up a Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        return call(*args)
    future = pool.submit(call, *args)
    try:
        return future.result()
    except BaseException:
        link.close()
        settle([future])
        raise
