"""Who reads a range that several ranks want, and who passes it to whom. Pure functions.

A piece travels down a binomial tree of nodes, and then down one of each node's ranks. Wherever a
tree starts, its edges span powers of two. So a rank has about log2(ranks) neighbours in all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
from xxhash import xxh3_64_intdigest

from ckptmgr.config import MIB
from ckptmgr.storage.io.requests import Blocks, Range

#: By the label of a read and the name of a file, the ranges of whole blocks that a rank wants.
Wants = dict[str, dict[str, list[Range]]]

# About how many ranges rank 0 compares in a second.
_MOST_RANGES = 200_000


class Overlaps(msgspec.Struct, array_like=True):
    """What a rank wants in common with others, as (start, stop, an index into `audiences`)."""

    ranges: dict[str, dict[str, list[tuple[int, int, int]]]] = {}
    audiences: dict[int, list[int]] = {}


@dataclass(frozen=True)
class Route:
    """One rank's part in moving a piece. Without a `parent` it reads the piece itself."""

    parent: int | None = None
    children: Sequence[int] = ()
    #: Whether the piece enters its node here, and so is cached here.
    enters: bool = True


def to_announce(blocks: Blocks, world_size: int) -> dict[str, list[Range]]:
    """The ranges of a read that a rank offers to share.

    A large job that reshards has millions of short ones, which at most a neighbour wants too.
    Each rank reads those for itself.
    """
    many = world_size * sum(map(len, blocks.values())) > _MOST_RANGES
    found = {
        record.name: [(a, b) for a, b in ranges if not many or b - a >= min(MIB, record.size)]
        for record, ranges in blocks.items()
    }
    return {name: found[name] for name in sorted(found) if found[name]}


def find_overlaps(groups: Sequence[tuple[list[int], Wants]]) -> list[Overlaps]:
    """For each group of ranks that want the same, the ranges that two ranks or more want."""
    edges: dict[tuple[str, str], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for group, (_, wants) in enumerate(groups):
        for label, files in wants.items():
            for name, ranges in files.items():
                for start, stop in ranges:
                    edges[label, name][start] ^= {group}
                    edges[label, name][stop] ^= {group}
    found = [Overlaps() for _ in groups]
    audiences: dict[frozenset[int], tuple[int, list[int]]] = {}
    for (label, name), toggled in edges.items():
        wanting: frozenset[int] = frozenset()
        for start, stop in pairwise(sorted(toggled)):
            wanting ^= toggled[start]
            if wanting not in audiences:
                ranks = sorted(rank for group in wanting for rank in groups[group][0])
                audiences[wanting] = len(audiences), ranks
            number, ranks = audiences[wanting]
            for group in wanting if len(ranks) > 1 else ():
                found[group].audiences[number] = ranks
                shared = found[group].ranges.setdefault(label, {}).setdefault(name, [])
                shared.append((start, stop, number))
    return found


def by_node(ranks: Sequence[int], node_of: Sequence[int]) -> dict[int, list[int]]:
    """The `ranks` of each node that has any."""
    nodes: dict[int, list[int]] = {}
    for rank in ranks:
        nodes.setdefault(node_of[rank], []).append(rank)
    return nodes


def lot(name: str, start: int) -> int:
    """A piece's random number, the same on all ranks. It orders the pieces and picks readers."""
    return xxh3_64_intdigest(f"{name}:{start}".encode())


def route(
    rank: int, node: int, audience: dict[int, list[int]], holders: Sequence[int], lot: int
) -> Route:
    """The part of `rank`, on `node`, for a piece that the nodes `holders` have on their disks."""
    nodes = list(audience)
    if near := [holder for holder in holders if holder in audience]:
        root = nodes.index(near[lot % len(near)])
    else:
        # One node asks a holder for all that it has, so that the holder gets few connections.
        root = (holders[0] if holders else lot) % len(nodes)
    lane = lot // len(nodes)

    def entry(position: int) -> int:
        ranks = audience[nodes[position]]
        return ranks[lane % len(ranks)]

    ranks, position = audience[node], nodes.index(node)
    parent, children = None, []
    if enters := rank == entry(position):
        above = _parent(position, root, len(nodes))
        parent = None if above is None or node in near else entry(above)
        children = [entry(i) for i in _children(position, root, len(nodes)) if nodes[i] not in near]
    if node not in near:
        tree = ranks.index(rank), lane % len(ranks), len(ranks)
        if (above := _parent(*tree)) is not None:
            parent = ranks[above]
        children += [ranks[i] for i in _children(*tree)]
    return Route(parent, children, enters)


def _parent(position: int, root: int, size: int) -> int | None:
    distance = (position - root) % size
    return (position - (1 << distance.bit_length() - 1)) % size if distance else None


def _children(position: int, root: int, size: int) -> Iterator[int]:
    distance = (position - root) % size
    step = 1 << distance.bit_length()
    while distance + step < size:
        yield (position + step) % size
        step *= 2
