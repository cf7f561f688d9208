"""Messages between ranks, on a torch.distributed store. No call here waits for another rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ckptmgr.errors import CoordinationError

# A TCPStore refuses values of more than 8 MiB.
_CHUNK = 4 << 20


class KVStore:
    """The keys of a store that start with `prefix`."""

    def __init__(self, store: Any, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def within(self, name: str) -> "KVStore":
        return KVStore(self._store, f"{self._prefix}{name}/")

    def put(self, key: str, data: bytes) -> None:
        """Set `key`. Its first chunk goes last, so that whoever sees it finds the others."""
        chunks = [data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)] or [b""]
        with _reachable():
            for number, chunk in enumerate(chunks[1:], 1):
                self._store.set(f"{self._prefix}{key}+{number}", chunk)
            self._store.set(self._prefix + key, len(chunks).to_bytes(2, "big") + chunks[0])

    def has(self, *keys: str) -> bool:
        with _reachable():
            return bool(self._store.check([self._prefix + key for key in keys]))

    def get(self, keys: Sequence[str]) -> list[bytes]:
        """The values of keys that are known to be there."""
        with _reachable():
            heads = self._store.multi_get([self._prefix + key for key in keys]) if keys else []
            return [self._joined(key, head) for key, head in zip(keys, heads, strict=True)]

    def peek(self, key: str) -> bytes | None:
        """The value of a key that nobody deletes meanwhile, or None."""
        return self.get([key])[0] if self.has(key) else None

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, which starts at 0, and give its new value."""
        with _reachable():
            return int(self._store.add(self._prefix + key, amount))

    def delete(self, key: str, size: int = 0) -> None:
        """Delete a counter, or a value of `size` bytes."""
        with _reachable():
            self._store.delete_key(self._prefix + key)
            for number in range(1, -(-size // _CHUNK)):
                self._store.delete_key(f"{self._prefix}{key}+{number}")

    def _joined(self, key: str, head: bytes) -> bytes:
        more = range(1, int.from_bytes(head[:2], "big"))
        return b"".join([head[2:], *(self._store.get(f"{self._prefix}{key}+{n}") for n in more)])


@contextmanager
def _reachable() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise CoordinationError(
            "The store of torch.distributed no longer answers, so the process that hosts it has "
            f"probably died: rank 0, or the launcher. Restart the job. ({cause})"
        ) from error
