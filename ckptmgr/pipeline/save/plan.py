"""Decides which rank writes which box of each shared tensor. Pure, and it needs no torch.

A model has thousands of tensors but few ways of cutting them, so the work is done once for each
class of tensors that are cut alike, and not once for each tensor and rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import msgspec

from ckptmgr.distributed.rendezvous import name_ranks
from ckptmgr.errors import StateMismatchError
from ckptmgr.format.boxes import Box, Shape, cut_box, tiling_problem, whole
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.index import Tile

# Below this, a further writer would only add a tiny file.
MIN_SHARE = 32 << 10
# The checksums of more replicated bytes than this go to their writers' sections, not to the index.
MAX_INDEXED = 4 << 30

Ranks = tuple[int, ...]


class Spec(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A tensor as a rank sees it. `pattern` numbers the boxes it holds in its `LocalShards`."""

    name: str
    dtype: str
    shape: Shape
    is_buffer: bool
    frozen: bool
    pattern: int


class LocalShards(msgspec.Struct, array_like=True, frozen=True):
    """The distinct sets of boxes that one rank holds, and where it runs."""

    patterns: list[tuple[Box, ...]]
    machine: str
    sockets: int


class HeldBox(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A box that a rank holds of each tensor of a class: alone, or with the ranks of `group`."""

    box: Box
    group: int | None


class RankPlan(msgspec.Struct, array_like=True):
    """One rank's part: it writes the boxes that it holds alone, and its `shares` of the others."""

    held: dict[int, list[HeldBox]] = {}
    shares: dict[str, list[Box]] = {}


class GlobalPlan(msgspec.Struct, array_like=True):
    """What all ranks learn: each tensor's class, those that the index itself lists, and buffers."""

    classes: dict[str, int]
    everywhere: list[int]
    buffers: list[int]


@dataclass
class SavePlan:
    """Rank 0's view. `tiling_of` numbers the tiling of each tensor that is not everywhere."""

    global_plan: GlobalPlan
    rank_plans: list[RankPlan]
    specs: dict[str, Spec]
    groups: list[Ranks] = field(default_factory=list)
    tilings: list[list[Tile]] = field(default_factory=list)
    tiling_of: dict[str, int] = field(default_factory=dict)
    #: Tensors that every rank holds whole, but that the sections of their writers list.
    indexed_by_rank: set[str] = field(default_factory=set)


def make_plan(
    variants: Sequence[tuple[Sequence[int], Sequence[Spec]]],
    local_shards: Sequence[LocalShards],
    data_parallel: str,
) -> SavePlan:
    """Plan a save from each distinct list of specs, with the ranks that have it."""
    specs, signatures = _union(variants)
    plan = SavePlan(GlobalPlan({}, [], []), [RankPlan() for _ in local_shards], specs)
    class_of: dict[object, int] = {}
    holders: list[dict[Box, Ranks]] = []
    for name, spec in specs.items():
        key = spec.shape, spec.is_buffer, signatures[name]
        if key not in class_of:
            class_of[key] = len(holders)
            if spec.is_buffer:
                plan.global_plan.buffers.append(len(holders))
            holders.append(_holders(spec, signatures[name], variants, local_shards))
        plan.global_plan.classes[name] = class_of[key]
    replicated = _hand_out(plan, holders)
    _keep_index_small(plan)
    tiles = _divide_all(plan, replicated, local_shards, data_parallel)
    _number_tilings(plan, holders, tiles)
    return plan


def choose_writers(
    ranks: Ranks, local_shards: Sequence[LocalShards], data_parallel: str
) -> list[int]:
    """Those of `ranks` that write what they all hold. The lowest is always one."""
    if data_parallel == "replica":
        return list(ranks)
    machines: dict[str, list[int]] = {}
    for rank in ranks:
        machines.setdefault(local_shards[rank].machine, []).append(rank)
    writers: set[int] = set()
    for local in machines.values():
        # Launchers number a machine's ranks socket by socket.
        count = local_shards[local[0]].sockets if data_parallel == "socket" else 1
        writers.update(local[len(local) * i // count] for i in range(count))
    return sorted(writers)


def _union(
    variants: Sequence[tuple[Sequence[int], Sequence[Spec]]],
) -> tuple[dict[str, Spec], dict[str, tuple[int, ...]]]:
    """Each tensor, and its signature: in turn, each variant that has it and its pattern there."""
    specs: dict[str, Spec] = {}
    signatures: dict[str, list[int]] = {}
    for number, (ranks, variant) in enumerate(variants):
        for spec in variant:
            first = specs.setdefault(spec.name, spec)
            if first is spec:
                signatures[spec.name] = [number, spec.pattern]
            elif (first.dtype, first.shape) == (spec.dtype, spec.shape):
                signatures[spec.name] += number, spec.pattern
            else:
                raise StateMismatchError(
                    f"{spec.name!r} is {first.dtype} {list(first.shape)} on "
                    f"{name_ranks(variants[signatures[spec.name][0]][0])} but {spec.dtype} "
                    f"{list(spec.shape)} on {name_ranks(ranks)}. Wrap it in PerRank if each rank "
                    "has its own, or in Sharded if the ranks hold parts of one tensor."
                )
    return specs, {name: tuple(signature) for name, signature in signatures.items()}


def _holders(
    spec: Spec,
    signature: Sequence[int],
    variants: Sequence[tuple[Sequence[int], Sequence[Spec]]],
    local_shards: Sequence[LocalShards],
) -> dict[Box, Ranks]:
    found: dict[Box, list[int]] = {}
    for variant, pattern in zip(signature[::2], signature[1::2], strict=True):
        for rank in variants[variant][0]:
            for box in local_shards[rank].patterns[pattern]:
                found.setdefault(box, []).append(rank)
    if problem := tiling_problem(whole(spec.shape), list(found)):
        raise StateMismatchError(
            f"The parts that the ranks hold of {spec.name!r} {list(spec.shape)} have {problem}. "
            "Together they must cover it exactly once, so every rank that holds a part has to "
            "take part in the save."
        )
    return {box: tuple(sorted(ranks)) for box, ranks in sorted(found.items())}


def _hand_out(plan: SavePlan, holders: Sequence[Mapping[Box, Ranks]]) -> list[list[HeldBox]]:
    """Tell each rank what it holds. Gives, for each class, the boxes that several ranks hold."""
    group_of: dict[Ranks, int] = {}
    replicated: list[list[HeldBox]] = []
    for number, boxes in enumerate(holders):
        replicated.append([])
        if all(len(ranks) == len(plan.rank_plans) for ranks in boxes.values()):
            plan.global_plan.everywhere.append(number)
        for box, ranks in boxes.items():
            held = HeldBox(box, group_of.setdefault(ranks, len(group_of)) if ranks[1:] else None)
            if held.group is not None:
                replicated[number].append(held)
            for rank in ranks:
                plan.rank_plans[rank].held.setdefault(number, []).append(held)
    plan.groups = list(group_of)
    return replicated


def _keep_index_small(plan: SavePlan) -> None:
    """Rank 0 would gather these checksums, and whoever opens the checkpoint would read them all."""
    everywhere = set(plan.global_plan.everywhere)
    specs = [plan.specs[name] for name, n in plan.global_plan.classes.items() if n in everywhere]
    nbytes = sum(prod(spec.shape) * ITEMSIZE[spec.dtype] for spec in specs)
    if len(plan.rank_plans) > 1 and nbytes > MAX_INDEXED:
        plan.indexed_by_rank = {spec.name for spec in specs}
        plan.global_plan.everywhere.clear()


def _divide_all(
    plan: SavePlan,
    replicated: Sequence[Sequence[HeldBox]],
    local_shards: Sequence[LocalShards],
    mode: str,
) -> dict[str, list[Tile]]:
    # Frozen tensors are divided by themselves, so that the writers stay even when those are reused.
    pools: dict[tuple[int | None, bool], list[tuple[Spec, Box]]] = {}
    for name, number in plan.global_plan.classes.items():
        for held in replicated[number]:
            spec = plan.specs[name]
            pools.setdefault((held.group, spec.frozen), []).append((spec, held.box))
    tiles: dict[str, list[Tile]] = {}
    for (group, _), items in pools.items():
        writers = choose_writers(plan.groups[group or 0], local_shards, mode)
        for name, box, rank in _divide(items, writers):
            plan.rank_plans[rank].shares.setdefault(name, []).append(box)
            tiles.setdefault(name, []).append(Tile(*box, rank))
    return tiles


def _divide(items: list[tuple[Spec, Box]], writers: list[int]) -> Iterator[tuple[str, Box, int]]:
    """Equal shares by bytes. Buffers may differ between ranks, so all go to the lowest."""
    items = sorted(items, key=lambda item: not item[0].is_buffer)
    total = sum(prod(box[1]) * ITEMSIZE[spec.dtype] for spec, box in items)
    count = max(1, min(len(writers), total // MIN_SHARE))
    share = -(-total // count)
    turn, room = 0, share
    for spec, box in items:
        itemsize, size = ITEMSIZE[spec.dtype], prod(box[1])
        if spec.is_buffer:
            yield spec.name, box, writers[0]
            total, room = total - size * itemsize, room - size * itemsize
            continue
        # Whole rows make fewer pieces, and are worth a little imbalance.
        row = prod(box[1][1:])
        unit = row if row * itemsize * 100 <= share else 1
        at = 0
        while at < size:
            if room <= 0:
                turn += 1
                room = -(-total // (count - turn))
            stop = min(size, at + -(-room // (unit * itemsize)) * unit)
            for part in cut_box(box, at, stop):
                yield spec.name, part, writers[turn]
            total, room = total - (stop - at) * itemsize, room - (stop - at) * itemsize
            at = stop


def _number_tilings(
    plan: SavePlan, holders: Sequence[Mapping[Box, Ranks]], shared: Mapping[str, list[Tile]]
) -> None:
    everywhere = set(plan.global_plan.everywhere)
    numbers: dict[tuple[int, tuple[Tile, ...]], int] = {}
    for name, number in plan.global_plan.classes.items():
        if number in everywhere:
            continue
        key = number, tuple(shared.get(name, ()))
        if key not in numbers:
            numbers[key] = len(plan.tilings)
            alone = [
                Tile(*box, ranks[0]) for box, ranks in holders[number].items() if not ranks[1:]
            ]
            plan.tilings.append([*alone, *key[1]])
        plan.tiling_of[name] = numbers[key]
