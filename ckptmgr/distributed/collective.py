"""The exchanges of one collective call. Rank 0 gathers, decides and answers."""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import msgspec
from xxhash import xxh3_128_digest

from ckptmgr import errors
from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.polling import polling, watch_seconds
from ckptmgr.distributed.rendezvous import RANKS_PER_KEY, Rendezvous, answer_key, name_ranks
from ckptmgr.distributed.world import World
from ckptmgr.storage.io.progress import Progress

T = TypeVar("T")
# The verb, the count of calls so far, and the step.
_Call = tuple[str, int, int | None]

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
    """A value, or the error with that number. With `wanted` it is neither: the answer is still to
    come, and those ranks must first send the whole message of that `offer`."""

    value: msgspec.Raw
    failure: int | None = None
    wanted: tuple[str, list[int]] | None = None


class Collective:
    """Every rank makes the same calls on it, in the same order, from any one thread at a time.

    `kind` is the type of the message. In a world of one, messages are handed back as they are.
    If the block raises on one rank, the calls of the others raise `CoordinationError`.
    """

    def __init__(
        self,
        world: World,
        verb: str,
        timeout: float,
        step: int | None = None,
        stall_timeout: float | None = None,
    ) -> None:
        self.rank, self.size = world.rank, world.size
        #: On rank 0, the step that each rank passed.
        self.steps: list[int | None] = [step]
        #: On rank 0 and once the block has ended: whether every other rank has stopped working.
        self.all_left = self.size == 1
        self._world, self._verb, self._step = world, verb, step
        self._store = world.store()
        self._rendezvous: Rendezvous | None = None
        if world.kv_store is not None:
            self._rendezvous = Rendezvous(world, world.kv_store, verb, timeout, stall_timeout)
        self._gathers = self._answers = self._offers = 0
        #: The messages of `offer` since the last answer, which rank 0 may yet ask for.
        self._offered: dict[str, bytes] = {}
        self._own_share: Any = None

    def __enter__(self) -> "Collective":
        if self._rendezvous is not None:
            self._world.calls += 1
            try:
                call = self._verb, self._world.calls, self._step
                met = self._rendezvous.meet(msgspec.msgpack.encode(call))
                if self.rank == 0:
                    calls = [msgspec.msgpack.decode(data, type=_Call) for data in met]
                    self._world.calls = self.decide(lambda: self._same_call(calls), int)
                else:
                    self._answers += 1
                    self._world.calls = _value(msgspec.msgpack.decode(met[0], type=_Answer), int)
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
        self.all_left = self._rendezvous.leave()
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

    def fail(self, error: errors.CoordinationError) -> NoReturn:
        """Tell the others of `error` now, and raise the failure that was told first.

        For an error that may only follow from another rank's, as a connection that it has closed.
        """
        if self._rendezvous is not None:
            self._rendezvous.abort(error)
            for waited in polling():
                self.check()
                if waited > 5 * watch_seconds(self.size):
                    break
        raise error

    def follow(self, progress: Progress) -> None:
        """From now on, this rank counts as stuck while `progress` does not move."""
        if self._rendezvous is not None:
            self._rendezvous.clock.progress = progress

    def gather(self, message: T, kind: Any, senders: Sequence[int] | None = None) -> list[T]:
        """On rank 0, the message of each rank, or of each of `senders`; elsewhere nothing."""
        if self._rendezvous is None:
            return [message]
        self._gathers += 1
        key, data = f"gather/{self._gathers}", msgspec.msgpack.encode(message)
        senders = range(self.size) if senders is None else senders
        if self.rank != 0:
            if self.rank in senders:
                self._rendezvous.send(key, data)
            return []
        found = {0: data} | self._rendezvous.collect(key, [rank for rank in senders if rank != 0])
        decode = msgspec.msgpack.Decoder(kind).decode
        return [decode(found[rank]) for rank in senders]

    def gather_distinct(self, message: T, kind: Any) -> list[tuple[list[int], T]]:
        """On rank 0, each distinct message with the ranks that have it. Each travels once.

        A `decide` or a `scatter` must follow, since that is where a rank is asked for its message.
        """
        if self._rendezvous is None:
            return [([0], message)]
        return self.distinct(self.gather(self.offer(message), bytes), kind)

    def offer(self, message: Any) -> bytes:
        """A digest of `message`, to `gather`. Until its next answer, rank 0 may want the whole."""
        self._offers += 1
        data = self._offered[f"whole/{self._offers}"] = msgspec.msgpack.encode(message)
        return xxh3_128_digest(data)

    def distinct(self, digests: Sequence[bytes], kind: Any) -> list[tuple[list[int], Any]]:
        """What `gather_distinct` gives, for the gathered `digests` of the last `offer`."""
        if self.rank != 0 or self._rendezvous is None:
            return []
        holders: dict[bytes, list[int]] = {}
        for rank, digest in enumerate(digests):
            holders.setdefault(digest, []).append(rank)
        messages = [self._offered[key := f"whole/{self._offers}"]]
        if senders := [ranks[0] for ranks in holders.values()][1:]:
            self._publish(self._next_answer(), None, wanted=(key, senders))
            messages += self._rendezvous.collect(key, senders).values()
        decode = msgspec.msgpack.Decoder(kind).decode
        return list(zip(holders.values(), map(decode, messages), strict=True))

    def decide(self, decision: Callable[[], T], kind: Any) -> T:
        """Run `decision` on rank 0, and give every rank its result or its error."""
        if self._rendezvous is None:
            return decision()
        try:
            if self.rank != 0:
                while (answer := self._receive(self._next_answer())).wanted is not None:
                    key, senders = answer.wanted
                    if self.rank in senders:
                        self._rendezvous.send(key, self._offered[key])
                return _value(answer, kind)  # type: ignore[no-any-return]
            try:
                value = decision()
            except _SHARED_ERRORS as error:
                number = [isinstance(error, known) for known in _SHARED_ERRORS].index(True)
                self._publish(self._next_answer(), str(error), number)
                raise
            self._publish(self._next_answer(), value)
            return value
        finally:
            self._offered.clear()

    def scatter(self, messages: Sequence[T], kind: Any) -> T:
        """Give each rank its own of rank 0's `messages`."""
        self.decide(lambda: self.share_out(messages), None)
        return self.own_share(kind)  # type: ignore[no-any-return]

    def share_out(self, messages: Sequence[Any]) -> None:
        """Within a decision: leave a message for each rank, which saves an answer of their own."""
        self._own_share = messages[0]
        if self._rendezvous is None:
            return
        for number, first in enumerate(range(0, self.size, RANKS_PER_KEY)):
            shares = list(messages[first : first + RANKS_PER_KEY])
            self._publish(f"{answer_key(self._answers + 1)}/{number}", shares)

    def own_share(self, kind: Any) -> Any:
        """This rank's message, right after the `decide` whose last act was a `share_out`."""
        if self.rank == 0:
            return self._own_share
        number, place = divmod(self.rank, RANKS_PER_KEY)
        key = f"{answer_key(self._answers)}/{number}"
        shares = _value(self._receive(key, is_there=True), list[msgspec.Raw])
        return msgspec.msgpack.decode(shares[place], type=kind)

    def _next_answer(self) -> str:
        self._answers += 1
        return answer_key(self._answers)

    def _publish(
        self,
        key: str,
        value: Any,
        failure: int | None = None,
        wanted: tuple[str, list[int]] | None = None,
    ) -> None:
        answer = _Answer(msgspec.Raw(msgspec.msgpack.encode(value)), failure, wanted)
        if self._rendezvous is not None:
            self._rendezvous.publish(key, msgspec.msgpack.encode(answer))

    def _receive(self, key: str, *, is_there: bool = False) -> _Answer:
        if self._rendezvous is None:
            raise errors.CoordinationError("A world of one has no rank to receive from")
        data = (is_there and self.kv_store.peek(key)) or self._rendezvous.receive(key)
        return msgspec.msgpack.decode(data, type=_Answer)

    def _same_call(self, calls: list[_Call]) -> int:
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


def _value(answer: _Answer, kind: Any) -> Any:
    if answer.failure is not None:
        raise _SHARED_ERRORS[answer.failure](msgspec.msgpack.decode(answer.value))
    return msgspec.msgpack.decode(answer.value, type=kind)
