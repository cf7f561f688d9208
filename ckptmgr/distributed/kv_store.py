"""Messages between ranks, on a torch.distributed store. Only an `Arrival` waits for other ranks."""

import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from ckptmgr.errors import CoordinationError

# A TCPStore refuses requests of more than 8 MiB.
_CHUNK = 4 << 20
# A chunk in a log: its sender, its length, and whether it ends the message.
_FRAME = struct.Struct("<II?")
# No value is this short, and no log.
_MISSING = b"?"
# A TCPStore counts a wait in milliseconds, in 31 bits.
_LONGEST_WAIT = timedelta(days=20)
_WAKE_SECONDS = 5.0


class Waiter:
    """A further connection to a TCPStore, in which one thread at a time may wait for a key."""

    def __init__(self, store: Any) -> None:
        self.store, self.lock = store, threading.Lock()


class KVStore:
    """The keys of a store that start with `prefix`. A key holds a value, a log or a counter."""

    def __init__(self, store: Any, prefix: str, waiter: Waiter | None = None) -> None:
        self._store, self._prefix, self._waiter = store, prefix, waiter

    def within(self, name: str) -> "KVStore":
        return KVStore(self._store, f"{self._prefix}{name}/", self._waiter)

    def with_own_waiter(self) -> "KVStore":
        """The same keys, for a user whose long waits must not take the others' connection."""
        with _reachable():
            waiter = self._waiter and Waiter(self._store.clone())
        return KVStore(self._store, self._prefix, waiter)

    def put(self, key: str, data: bytes) -> None:
        """Set `key`. Its first chunk goes last, so that whoever sees it finds the others."""
        chunks = _chunks(data)
        with _reachable():
            for number, chunk in enumerate(chunks[1:], 1):
                self._store.set(f"{self._prefix}{key}+{number}", chunk)
            self._store.set(self._prefix + key, len(chunks).to_bytes(2, "big") + chunks[0])

    def replace(self, key: str, old: bytes, new: bytes) -> None:
        """Change a short value, only if it is still `old`."""
        head = (1).to_bytes(2, "big")
        with _reachable():
            self._store.compare_set(self._prefix + key, head + old, head + new)

    def has(self, *keys: str) -> bool:
        with _reachable():
            return bool(self._store.check([self._prefix + key for key in keys]))

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that are known to be there."""
        with _reachable():
            heads = self._store.multi_get([self._prefix + key for key in keys]) if keys else []
            return [self._joined(key, head) for key, head in zip(keys, heads, strict=True)]

    def peek(self, key: str) -> bytes | None:
        """The value of a key, or None."""
        with _reachable():
            return self._joined(key, head) if (head := self._raw(key)) else None

    def append(self, key: str, sender: int, data: bytes) -> None:
        """Add a message to a log, which starts empty."""
        chunks = _chunks(data)
        with _reachable():
            for number, chunk in enumerate(chunks, 1):
                frame = _FRAME.pack(sender, len(chunk), number == len(chunks))
                self._store.append(self._prefix + key, frame + chunk)

    def logs(self, keys: Sequence[str]) -> list[list[tuple[int, bytes]]]:
        """The senders and messages of logs that are known to be there, in one request."""
        with _reachable():
            return [
                _messages(log) for log in self._store.multi_get([self._prefix + k for k in keys])
            ]

    def peek_log(self, key: str) -> list[tuple[int, bytes]]:
        """The senders and messages of a log that may not be there."""
        with _reachable():
            return _messages(self._raw(key))

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, which starts at 0, and give its new value."""
        with _reachable():
            return int(self._store.add(self._prefix + key, amount))

    def delete(self, key: str, size: int = 0) -> None:
        """Delete a counter, a log, or a value of `size` bytes."""
        with _reachable():
            self._store.delete_key(self._prefix + key)
            for number in range(1, -(-size // _CHUNK)):
                self._store.delete_key(f"{self._prefix}{key}+{number}")

    @contextmanager
    def expecting(self, key: str) -> Iterator["Arrival"]:
        """Wait for `key` in the store during the block, if a connection is free for that.

        Only the key ends such a wait. So a block that ends first creates it, with no value. Then
        the others who expect it go on by polling. Read such a key with `peek` alone.
        """
        arrival = Arrival(self._waiter, self._prefix + key)
        try:
            yield arrival
        finally:
            with suppress(RuntimeError):  # A store that is gone has ended the wait itself.
                arrival.end(lambda: self._store.append(self._prefix + key, b""))

    def _raw(self, key: str) -> bytes:
        # The one request that reads a key and does not wait for it. It changes nothing.
        found: bytes = self._store.compare_set(self._prefix + key, _MISSING, _MISSING)
        return b"" if found == _MISSING else found

    def _joined(self, key: str, head: bytes) -> bytes:
        more = range(1, int.from_bytes(head[:2], "big"))
        return b"".join([head[2:], *(self._store.get(f"{self._prefix}{key}+{n}") for n in more)])


class Arrival:
    """A wait in the store, on a thread of its own, since nothing can interrupt it.

    While `is_awaited`, the key was not there at the last `sleep`, and a look for it is needless.
    """

    def __init__(self, waiter: Waiter | None, key: str) -> None:
        self.is_awaited = False
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None
        if waiter is not None and waiter.lock.acquire(blocking=False):
            thread = threading.Thread(
                target=self._wait, args=(waiter, key), name="ckptmgr-wait", daemon=True
            )
            try:
                thread.start()
                self.is_awaited, self._thread = True, thread
            except RuntimeError:  # Python 3.12 starts no thread at exit.
                waiter.lock.release()

    def sleep(self, seconds: float) -> None:
        """Sleep, but only until the key comes if it is awaited."""
        if self.is_awaited:
            self.is_awaited = not self._woken.wait(seconds)
        else:
            time.sleep(seconds)

    def end(self, wake: Callable[[], None]) -> None:
        # A thread that came back from the store while the interpreter exits would abort it.
        if self._thread is not None:
            if not self._woken.is_set():
                wake()
            self._thread.join(_WAKE_SECONDS)

    def _wait(self, waiter: Waiter, key: str) -> None:
        try:
            with suppress(RuntimeError):  # The look that follows raises it again.
                waiter.store.wait([key], _LONGEST_WAIT)
        finally:
            waiter.lock.release()
            self._woken.set()


def _chunks(data: bytes) -> list[bytes]:
    return [data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)] or [b""]


def _messages(log: bytes) -> list[tuple[int, bytes]]:
    """The whole messages of a log. The chunks of different senders may alternate."""
    begun: dict[int, list[bytes]] = {}
    messages, at = [], 0
    while at < len(log):
        sender, length, is_last = _FRAME.unpack_from(log, at)
        at += _FRAME.size + length
        begun.setdefault(sender, []).append(log[at - length : at])
        if is_last:
            messages.append((sender, b"".join(begun.pop(sender))))
    return messages


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ReferenceError) as error:
        cause = str(error).partition("\n")[0]
        raise CoordinationError(
            "The store of torch.distributed no longer answers, so the process that hosts it has "
            f"probably died: rank 0, or the launcher. Restart the job. ({cause})"
        ) from error
