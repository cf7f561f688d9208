"""Turns captured tensors into this rank's shards, and keeps the plan for the next save."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.collective import Session
from ckptmgr.distributed.world import cpu_sockets, machine
from ckptmgr.errors import StateMismatchError
from ckptmgr.format.boxes import Box, Shape, tiling_problem, whole
from ckptmgr.pipeline.memory import view_of
from ckptmgr.pipeline.save.fingerprint import DIGEST_SIZE, tensor_digests
from ckptmgr.pipeline.save.packing import Item, Kind, Scope, Shard, pack
from ckptmgr.pipeline.save.plan import Duty, Holdings, Outline, Plan, Spec, make_plan
from ckptmgr.state.records import LocalTensor


@dataclass(frozen=True)
class Layout:
    """This rank's shards of one save. Their items point into `tensors`. `plan` is on rank 0."""

    tensors: Sequence[LocalTensor]
    shards: Sequence[Shard]
    plan: Plan | None

    def views(self, shard: Shard) -> list[torch.Tensor]:
        """The live values of each item of a shard."""
        tensors = self.tensors
        return [
            tensors[item.tensor].blocks[0][1]
            if item.box[1] == item.shape
            else view_of(tensors[item.tensor].blocks, item.box)
            for item in shard.items
        ]


@dataclass(frozen=True)
class _Planned:
    """`checked` has, for each group of ranks, the boxes that all of them should hold alike."""

    key: object
    token: str
    plan: Plan | None
    shards: list[Shard]
    numbers: Counter[str]
    checked: dict[int, list[tuple[int, Box]]]


class Planner:
    """While no rank's tensors change their names or shapes, a save plans nothing anew."""

    def __init__(self, config: CheckpointConfig, shard_size: int) -> None:
        self._data_parallel = config.writer.data_parallel
        self._shard_size = shard_size
        self._last: _Planned | None = None

    def lay_out(self, session: Session, tensors: Sequence[LocalTensor]) -> Layout:
        """Collective. Raises on every rank if replicated tensors differ, or shards do not fit."""
        shared = [tensor for tensor in tensors if not tensor.per_rank]
        own = [tensor for tensor in tensors if tensor.per_rank]
        specs, holdings = describe(shared)
        key = session.rank, session.size, specs, holdings
        last = self._last if self._last is not None and self._last.key == key else None
        tokens = session.gather(None if last is None else last.token, str | None)
        if session.decide(lambda: len(set(tokens)) > 1 or last is None, bool) or last is None:
            last = self._last = self._plan(session, shared, specs, holdings, key)
        if session.size > 1:
            _compare(session, shared, last)
        numbers = last.numbers.copy()
        own_shards = pack(_own_items(own, len(shared)), session.rank, self._shard_size, numbers)
        return Layout([*shared, *own], [*last.shards, *own_shards], last.plan)

    def _plan(
        self,
        session: Session,
        shared: Sequence[LocalTensor],
        specs: list[Spec],
        holdings: Holdings,
        key: object,
    ) -> _Planned:
        variants = session.gather_distinct(specs, list[Spec])
        everyone = session.gather(holdings, Holdings)
        plan: Plan | None = None

        def outline_of_plan() -> Outline:
            nonlocal plan
            plan = make_plan(variants, everyone, self._data_parallel)
            return plan.outline

        outline = session.decide(outline_of_plan, Outline)
        duty = session.scatter([] if plan is None else plan.duties, Duty)
        numbers: Counter[str] = Counter()
        kinds = _shared_items(shared, outline, duty)
        shards = pack(kinds, session.rank, self._shard_size, numbers)
        checked: dict[int, list[tuple[int, Box]]] = {}
        position = {tensor.name: i for i, tensor in enumerate(shared)} if session.size > 1 else {}
        for group, name, box in _replicated(outline, duty) if position else ():
            checked.setdefault(group, []).append((position[name], box))
        return _Planned(key, session.id, plan, shards, numbers, checked)


def describe(tensors: Sequence[LocalTensor]) -> tuple[list[Spec], Holdings]:
    """What the planner needs to know of one rank's shared tensors."""
    patterns: dict[tuple[Box, ...], int] = {}
    of_whole: dict[Shape, int] = {}
    specs = []
    for t in tensors:
        is_whole = len(t.blocks) == 1 and t.blocks[0][1].shape == t.shape
        if not is_whole or (pattern := of_whole.get(t.shape)) is None:
            boxes = tuple([(offset, tuple(block.shape)) for offset, block in t.blocks])
            pattern = patterns.setdefault(boxes, len(patterns))
            if is_whole:
                of_whole[t.shape] = pattern
        specs.append(Spec(t.name, t.dtype, t.shape, t.is_buffer, t.frozen, pattern))
    return specs, Holdings(list(patterns), machine(), cpu_sockets())


def _shared_items(
    tensors: Sequence[LocalTensor], outline: Outline, duty: Duty
) -> dict[Kind, list[Item]]:
    alone = {
        number: [held.box for held in boxes if held.group is None]
        for number, boxes in duty.held.items()
    }
    everywhere = set(outline.everywhere)
    kinds: dict[Kind, list[Item]] = {}
    for i, t in enumerate(tensors):
        number = outline.classes[t.name]
        scope = Scope.EVERYWHERE if number in everywhere else Scope.SHARDED
        for box in (*alone.get(number, ()), *duty.shares.get(t.name, ())):
            items = kinds.setdefault((t.owner, scope, t.frozen, t.is_buffer), [])
            items.append(Item(i, t.name, t.dtype, t.shape, box))
    return kinds


def _own_items(tensors: Sequence[LocalTensor], first: int) -> dict[Kind, list[Item]]:
    kinds: dict[Kind, list[Item]] = {}
    for i, t in enumerate(tensors, first):
        boxes = [(offset, tuple(block.shape)) for offset, block in t.blocks]
        if tiling_problem(whole(t.shape), boxes):
            raise StateMismatchError(
                f"{t.name!r} is within PerRank, but this rank holds only a part of it. Save a "
                "sharded tensor outside PerRank, or pass its local part."
            )
        items = kinds.setdefault((t.owner, Scope.PER_RANK, t.frozen, t.is_buffer), [])
        items += [Item(i, t.name, t.dtype, t.shape, box) for box in boxes]
    return kinds


def _replicated(outline: Outline, duty: Duty) -> Iterator[tuple[int, str, Box]]:
    """The boxes that a rank should hold alike with others, in an order that they all share."""
    buffers = set(outline.buffers)
    for name, number in outline.classes.items():
        for held in () if number in buffers else duty.held.get(number, ()):
            if held.group is not None:
                yield held.group, name, held.box


def _compare(session: Session, tensors: Sequence[LocalTensor], planned: _Planned) -> None:
    digests = {
        group: tensor_digests([view_of(tensors[i].blocks, box) for i, box in boxes])
        for group, boxes in planned.checked.items()
    }
    gathered = session.gather(digests, dict[int, bytes])
    plan = planned.plan
    session.decide(lambda: None if plan is None else check_digests(plan, gathered), None)


def check_digests(plan: Plan, digests: Sequence[dict[int, bytes]]) -> None:
    """Raise if ranks differ in a tensor that they should hold alike."""
    for group, (first, *others) in enumerate(plan.groups):
        expected = digests[first].get(group, b"")
        for rank in others:
            if (found := digests[rank].get(group, b"")) == expected:
                continue
            at = next(i for i, byte in enumerate(found) if byte != expected[i])
            names = [n for g, n, _ in _replicated(plan.outline, plan.duties[rank]) if g == group]
            raise StateMismatchError(
                f"{names[at // DIGEST_SIZE]!r} differs between rank {first} and rank {rank}, but "
                "counts as replicated and would be stored once. Wrap its object in PerRank to keep "
                "each rank's own, or declare the tensor Sharded."
            )
