"""Turns captured tensors into this rank's shards, and keeps the plan for the next save."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import torch

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.world import cpu_sockets, machine
from ckptmgr.errors import CoordinationError, StateMismatchError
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


class _Holding(msgspec.Struct, array_like=True):
    """What a rank says of its tensors: enough to confirm its last plan, or to make a new one."""

    token: str | None
    digests: dict[int, bytes]
    #: The digest of its specs, which rank 0 asks for only if it plans.
    specs: bytes
    local_shards: LocalShards


@dataclass
class Proposal:
    """One rank's tensors, as it has reported them. `holdings` and a new `plan` are on rank 0."""

    shared: list[LocalTensor]
    own: list[LocalTensor]
    specs: list[Spec]
    key: object
    #: The last plan, if this rank's tensors still fit it.
    last: _Planned | None
    holdings: list[_Holding]
    plan: SavePlan | None = None


class Planner:
    """While no rank's tensors change their names or shapes, a save plans nothing anew.

    `lay_out` is `propose`, `judge` on rank 0, and `finish`. A caller that has more to settle takes
    these steps itself, so that one answer serves for both.
    """

    def __init__(self, config: CheckpointConfig, *, is_local: bool) -> None:
        self._data_parallel = config.writer.data_parallel
        self._shard_size = partial(shard_size, config, is_local=is_local)
        self._compress = config.compression is not None
        self._last: _Planned | None = None

    def lay_out(self, collective: Collective, tensors: Sequence[LocalTensor]) -> ShardLayout:
        """Collective. Raises on every rank if replicated tensors differ, or shards do not fit."""
        proposal = self.propose(collective, tensors)
        new = collective.decide(lambda: self.judge(collective, proposal), GlobalPlan | None)
        return self.finish(collective, proposal, new)

    def propose(self, collective: Collective, tensors: Sequence[LocalTensor]) -> Proposal:
        """Collective. Tell rank 0 what this rank holds. It changes nothing."""
        shared = [tensor for tensor in tensors if not tensor.per_rank]
        own = [tensor for tensor in tensors if tensor.per_rank]
        specs, local_shards = describe(shared)
        key = collective.rank, collective.size, specs, local_shards
        last = self._last if self._last is not None and self._last.key == key else None
        offered = collective.offer(specs) if collective.size > 1 else b""
        token, digests = (last.token, _digests(shared, last)) if last else (None, {})
        holdings = collective.gather(_Holding(token, digests, offered, local_shards), _Holding)
        return Proposal(shared, own, specs, key, last, holdings)

    def judge(self, collective: Collective, proposal: Proposal) -> GlobalPlan | None:
        """The end of a decision: a new plan, or None if all have the last and agree under it."""
        holdings, last = proposal.holdings, proposal.last
        if last and last.plan and all(holding.token == last.token for holding in holdings):
            check_digests(last.plan, [holding.digests for holding in holdings])
            return None
        variants = [([0], proposal.specs)]
        if collective.size > 1:
            variants = collective.distinct([holding.specs for holding in holdings], list[Spec])
        local_shards = [holding.local_shards for holding in holdings]
        plan = proposal.plan = make_plan(variants, local_shards, self._data_parallel)
        collective.share_out(plan.rank_plans)
        return plan.global_plan

    def finish(
        self, collective: Collective, proposal: Proposal, new: GlobalPlan | None
    ) -> ShardLayout:
        """Collective, right after the decision that gave `new`."""
        shared, own, last = proposal.shared, proposal.own, proposal.last
        if new is not None:
            last = self._last = self._adopt(collective, proposal, new)
            digests = collective.gather(_digests(shared, last), dict[int, bytes])
            plan = proposal.plan
            collective.decide(lambda: check_digests(plan, digests) if plan else None, None)
        if last is None:
            raise CoordinationError("Rank 0 has kept a plan that this rank does not have")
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

    def _adopt(
        self, collective: Collective, proposal: Proposal, global_plan: GlobalPlan
    ) -> _Planned:
        shared, rank_plan = proposal.shared, collective.own_share(RankPlan)
        numbers: Counter[str] = Counter()
        kinds = _shared_items(shared, global_plan, rank_plan)
        shards = self._pack(kinds, collective, numbers)
        checked: dict[int, list[tuple[int, Box]]] = {}
        position = (
            {tensor.name: i for i, tensor in enumerate(shared)} if collective.size > 1 else {}
        )
        for group, name, box in _replicated(global_plan, rank_plan) if position else ():
            checked.setdefault(group, []).append((position[name], box))
        return _Planned(proposal.key, collective.id, proposal.plan, shards, numbers, checked)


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


def _digests(tensors: Sequence[LocalTensor], planned: _Planned) -> dict[int, bytes]:
    """For each group that this rank is in, the digests of what all its ranks should hold alike."""
    return {
        group: tensor_digests([view_of(tensors[i].blocks, box) for i, box in boxes])
        for group, boxes in planned.checked.items()
    }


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
