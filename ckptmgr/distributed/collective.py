"""The exchanges of one collective call. Rank 0 gathers, decides and answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_128_digest

from ckptmgr import errors
from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.rendezvous import Rendezvous, name_ranks
from ckptmgr.distributed.world import World

T = TypeVar("T")

# Errors about the call as a whole: if rank 0's decision raises one, every rank raises the same.
# Any other error of rank 0 reaches the others as a CoordinationError.
_SHARED_ERRORS = (
    errors.CheckpointNotFoundError,
    errors.ConfigError,
    errors.CoordinationError,
    errors.CorruptCheckpointError,
    errors.StateMismatchError,
    errors.UnsupportedFormatError,
)


class _Answer(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    failure: int | None = None


class Collective:
    """Every rank makes the same calls on it, in the same order, from any one thread at a time.

    `kind` is the type of the message. In a world of one, messages are handed back as they are.
    If the block raises on one rank, the calls of the others raise `CoordinationError`.
    """

    def __init__(self, world: World, verb: str, timeout: float, step: int | None = None) -> None:
        self.rank, self.size = world.rank, world.size
        #: On rank 0, the step that each rank passed.
        self.steps: list[int | None] = [step]
        #: On rank 0 and once the block has ended: whether every other rank has stopped working.
        self.all_left = self.size == 1
        self._world, self._verb, self._step = world, verb, step
        self._store = world.store()
        self._rendezvous: Rendezvous | None = None
        if world.kv_store is not None:
            self._rendezvous = Rendezvous(world.kv_store, self.rank, self.size, verb, timeout)
        self._round = 0
        self._sent: dict[str, int] = {}

    def __enter__(self) -> "Collective":
        if self._rendezvous is not None:
            self._world.calls += 1
            try:
                self._rendezvous.meet()
                calls = self.gather(
                    (self._verb, self._world.calls, self._step), tuple[str, int, int | None]
                )
                self._world.calls = self.decide(lambda: self._same_call(calls), int)
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._rendezvous is None:
            return
        if error is not None:
            self._rendezvous.abort(error)
        self.all_left = self._rendezvous.leave(failed=error is not None)
        with suppress(errors.CoordinationError):  # Tidying up must not fail a committed save.
            for key, size in self._sent.items() if self.all_left else ():
                self._rendezvous.kv_store.delete(key, size)
        self._store = None

    @property
    def id(self) -> str:
        """A name for this call that all its ranks share, and no other call has."""
        return "" if self._rendezvous is None else self._rendezvous.id

    @property
    def kv_store(self) -> KVStore:
        """The keys of this call, for exchanges that pass rank 0 by. A world of one has none."""
        if self._rendezvous is None:
            raise errors.CoordinationError("A world of one has no store")
        return self._rendezvous.kv_store

    def check(self) -> None:
        """Raise if another rank has failed."""
        if self._rendezvous is not None:
            self._rendezvous.check()

    def gather(self, message: T, kind: Any, senders: Sequence[int] | None = None) -> list[T]:
        """On rank 0, the message of each rank, or of each of `senders`; elsewhere nothing."""
        if self._rendezvous is None:
            return [message]
        senders = range(self.size) if senders is None else senders
        kv_store, key = self._rendezvous.kv_store, self._next_key()
        if self.rank != 0:
            if self.rank in senders:
                kv_store.put(f"{key}/{self.rank}", msgspec.msgpack.encode(message))
            return []
        keys = {rank: f"{key}/{rank}" for rank in senders if rank != 0}
        if keys:
            self._rendezvous.wait(keys)
        decode = msgspec.msgpack.Decoder(kind).decode
        messages = [decode(msgspec.msgpack.encode(message))] if 0 in senders else []
        for name, data in zip(keys.values(), kv_store.get(list(keys.values())), strict=True):
            messages.append(decode(data))
            self._sent[name] = len(data)
        return messages

    def gather_distinct(self, message: T, kind: Any) -> list[tuple[list[int], T]]:
        """On rank 0, each distinct message with the ranks that have it. Each travels once."""
        if self._rendezvous is None:
            return [([0], message)]
        holders: dict[bytes, list[int]] = {}
        digest = xxh3_128_digest(msgspec.msgpack.encode(message))
        for rank, found in enumerate(self.gather(digest, bytes)):
            holders.setdefault(found, []).append(rank)
        senders = self.decide(lambda: [ranks[0] for ranks in holders.values()], list[int])
        return list(zip(holders.values(), self.gather(message, kind, senders), strict=True))

    def decide(self, decision: Callable[[], T], kind: Any) -> T:
        """Run `decision` on rank 0, and give every rank its result or its error."""
        if self._rendezvous is None:
            return decision()
        key = self._next_key()
        if self.rank != 0:
            return self._receive(key, kind)  # type: ignore[no-any-return]
        try:
            value = decision()
        except _SHARED_ERRORS as error:
            failure = next(i for i, known in enumerate(_SHARED_ERRORS) if isinstance(error, known))
            self._send(key, str(error), failure)
            raise
        self._send(key, value)
        return value

    def scatter(self, messages: Sequence[T], kind: Any) -> T:
        """Give each rank its own of rank 0's `messages`."""
        key = self._next_key()
        if self.rank != 0:
            return self._receive(f"{key}/{self.rank}", kind)  # type: ignore[no-any-return]
        for rank in range(1, self.size):
            self._send(f"{key}/{rank}", messages[rank])
        return messages[0]

    def _next_key(self) -> str:
        self._round += 1
        return str(self._round)

    def _send(self, key: str, value: Any, failure: int | None = None) -> None:
        data = msgspec.msgpack.encode(_Answer(msgspec.Raw(msgspec.msgpack.encode(value)), failure))
        if self._rendezvous is not None:
            self._rendezvous.kv_store.put(key, data)
            self._sent[key] = len(data)

    def _receive(self, key: str, kind: Any) -> Any:
        if self._rendezvous is None:
            raise errors.CoordinationError("A world of one has no rank to receive from")
        self._rendezvous.wait({0: key})
        answer = msgspec.msgpack.decode(self._rendezvous.kv_store.get([key])[0], type=_Answer)
        if answer.failure is not None:
            raise _SHARED_ERRORS[answer.failure](msgspec.msgpack.decode(answer.value))
        return msgspec.msgpack.decode(answer.value, type=kind)

    def _same_call(self, calls: list[tuple[str, int, int | None]]) -> int:
        """Stop a rank that missed a call by a timeout from silently joining the next one."""
        self.steps = [step for _, _, step in calls]
        if others := [rank for rank, call in enumerate(calls) if call[0] != self._verb]:
            raise errors.CoordinationError(
                f"Rank 0 called {self._verb}, but {name_ranks(others)} called "
                f"{calls[others[0]][0]}. Every rank has to make the same calls in the same order."
            )
        apart = [rank for rank, call in enumerate(calls) if call[1] != calls[0][1]]
        if apart and self._verb == "save" and (self._step is None or len(set(self.steps)) > 1):
            raise errors.CoordinationError(
                f"{name_ranks(apart)} made another number of calls than rank 0, so this save could "
                "mix two moments of the training. Pass the same step= on every rank, or restart."
            )
        return max(count for _, count, _ in calls)
