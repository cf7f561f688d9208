"""Turns captured tensors into this rank's shards, and keeps the plan for the next save."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.world import cpu_sockets, machine
from ckptmgr.errors import StateMismatchError
from ckptmgr.format.boxes import Box, Shape, tiling_problem, whole
from ckptmgr.pipeline.memory import view_of
from ckptmgr.pipeline.save.fingerprint import DIGEST_SIZE, tensor_digests
from ckptmgr.pipeline.save.packing import Scope, Shard, ShardGroup, WriteItem, pack
from ckptmgr.pipeline.save.plan import GlobalPlan, LocalShards, RankPlan, SavePlan, Spec, make_plan
from ckptmgr.state.records import LocalTensor
from ckptmgr.storage.io.scaling import shard_size


@dataclass(frozen=True)
class ShardLayout:
    """This rank's shards of one save. Their items point into `tensors`. `plan` is on rank 0."""

    tensors: Sequence[LocalTensor]
    shards: Sequence[Shard]
    plan: SavePlan | None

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
    plan: SavePlan | None
    shards: list[Shard]
    numbers: Counter[str]
    checked: dict[int, list[tuple[int, Box]]]


class Planner:
    """While no rank's tensors change their names or shapes, a save plans nothing anew."""

    def __init__(self, config: CheckpointConfig, *, is_local: bool) -> None:
        self._data_parallel = config.writer.data_parallel
        self._shard_size = partial(shard_size, config, is_local=is_local)
        self._compress = config.compression is not None
        self._last: _Planned | None = None

    def lay_out(self, collective: Collective, tensors: Sequence[LocalTensor]) -> ShardLayout:
        """Collective. Raises on every rank if replicated tensors differ, or shards do not fit."""
        shared = [tensor for tensor in tensors if not tensor.per_rank]
        own = [tensor for tensor in tensors if tensor.per_rank]
        specs, local_shards = describe(shared)
        key = collective.rank, collective.size, specs, local_shards
        last = self._last if self._last is not None and self._last.key == key else None
        if not _confirm(collective, shared, last) or last is None:
            last = self._last = self._plan(collective, shared, specs, local_shards, key)
            _confirm(collective, shared, last)
        numbers = last.numbers.copy()
        own_shards = self._pack(_own_items(own, len(shared)), collective, numbers)
        return ShardLayout([*shared, *own], [*last.shards, *own_shards], last.plan)

    def _pack(
        self,
        kinds: dict[ShardGroup, list[WriteItem]],
        collective: Collective,
        numbers: Counter[str],
    ) -> list[Shard]:
        size = self._shard_size(collective.size)
        return pack(kinds, collective.rank, size, numbers, self._compress)

    def _plan(
        self,
        collective: Collective,
        shared: Sequence[LocalTensor],
        specs: list[Spec],
        local_shards: LocalShards,
        key: object,
    ) -> _Planned:
        variants = collective.gather_distinct(specs, list[Spec])
        everyone = collective.gather(local_shards, LocalShards)
        plan: SavePlan | None = None

        def global_plan_bytes() -> GlobalPlan:
            nonlocal plan
            plan = make_plan(variants, everyone, self._data_parallel)
            return plan.global_plan

        global_plan = collective.decide(global_plan_bytes, GlobalPlan)
        rank_plan = collective.scatter([] if plan is None else plan.rank_plans, RankPlan)
        numbers: Counter[str] = Counter()
        kinds = _shared_items(shared, global_plan, rank_plan)
        shards = self._pack(kinds, collective, numbers)
        checked: dict[int, list[tuple[int, Box]]] = {}
        position = (
            {tensor.name: i for i, tensor in enumerate(shared)} if collective.size > 1 else {}
        )
        for group, name, box in _replicated(global_plan, rank_plan) if position else ():
            checked.setdefault(group, []).append((position[name], box))
        return _Planned(key, collective.id, plan, shards, numbers, checked)


def describe(tensors: Sequence[LocalTensor]) -> tuple[list[Spec], LocalShards]:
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
    return specs, LocalShards(list(patterns), machine(), cpu_sockets())


def _shared_items(
    tensors: Sequence[LocalTensor], global_plan: GlobalPlan, rank_plan: RankPlan
) -> dict[ShardGroup, list[WriteItem]]:
    alone = {
        number: [held.box for held in boxes if held.group is None]
        for number, boxes in rank_plan.held.items()
    }
    everywhere = set(global_plan.everywhere)
    kinds: dict[ShardGroup, list[WriteItem]] = {}
    for i, t in enumerate(tensors):
        number = global_plan.classes[t.name]
        scope = Scope.EVERYWHERE if number in everywhere else Scope.SHARDED
        for box in (*alone.get(number, ()), *rank_plan.shares.get(t.name, ())):
            items = kinds.setdefault((t.owner, scope, t.frozen, t.is_buffer), [])
            items.append(WriteItem(i, t.name, t.dtype, t.shape, box))
    return kinds


def _own_items(tensors: Sequence[LocalTensor], first: int) -> dict[ShardGroup, list[WriteItem]]:
    kinds: dict[ShardGroup, list[WriteItem]] = {}
    for i, t in enumerate(tensors, first):
        boxes = [(offset, tuple(block.shape)) for offset, block in t.blocks]
        if tiling_problem(whole(t.shape), boxes):
            raise StateMismatchError(
                f"{t.name!r} is within PerRank, but this rank holds only a part of it. Save a "
                "sharded tensor outside PerRank, or pass its local part."
            )
        items = kinds.setdefault((t.owner, Scope.PER_RANK, t.frozen, t.is_buffer), [])
        items += [WriteItem(i, t.name, t.dtype, t.shape, box) for box in boxes]
    return kinds


def _replicated(global_plan: GlobalPlan, rank_plan: RankPlan) -> Iterator[tuple[int, str, Box]]:
    """The boxes that a rank should hold alike with others, in an order that they all share."""
    buffers = set(global_plan.buffers)
    for name, number in global_plan.classes.items():
        for held in () if number in buffers else rank_plan.held.get(number, ()):
            if held.group is not None:
                yield held.group, name, held.box


def _confirm(
    collective: Collective, tensors: Sequence[LocalTensor], planned: _Planned | None
) -> bool:
    """Whether all ranks have the same plan. If so, it raises where their replicas differ."""
    if collective.size == 1:
        return planned is not None
    digests = {
        group: tensor_digests([view_of(tensors[i].blocks, box) for i, box in boxes])
        for group, boxes in (planned.checked.items() if planned else ())
    }
    mine = planned.token if planned else None, digests
    gathered = collective.gather(mine, tuple[str | None, dict[int, bytes]])

    def judge() -> bool:
        if planned is None or planned.plan is None or len({token for token, _ in gathered}) > 1:
            return False
        check_digests(planned.plan, [digests for _, digests in gathered])
        return True

    return collective.decide(judge, bool)


def check_digests(plan: SavePlan, digests: Sequence[dict[int, bytes]]) -> None:
    """Raise if ranks differ in a tensor that they should hold alike."""
    for group, (first, *others) in enumerate(plan.groups):
        expected = digests[first].get(group, b"")
        for rank in others:
            if (found := digests[rank].get(group, b"")) == expected:
                continue
            at = next(i for i, byte in enumerate(found) if byte != expected[i])
            names = [
                n for g, n, _ in _replicated(plan.global_plan, plan.rank_plans[rank]) if g == group
            ]
            raise StateMismatchError(
                f"{names[at // DIGEST_SIZE]!r} differs between rank {first} and rank {rank}, but "
                "counts as replicated and would be stored once. Wrap its object in PerRank to keep "
                "each rank's own, or declare the tensor Sharded."
            )
