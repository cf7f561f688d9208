"""Finds the nodes of a job: the ranks that see the same local folder, whatever their host names."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ckptmgr.distributed.collective import Collective

_MARK = ".ckptmgr-node."
# A mark that is this old was left by a job that was killed.
_STALE_SECONDS = 86400


@dataclass(frozen=True)
class Nodes:
    """Nodes are numbered from 0, in the order of their lowest ranks."""

    #: The node of each rank.
    of_rank: Sequence[int]

    @cached_property
    def ranks(self) -> list[list[int]]:
        """The ranks of each node, in order."""
        ranks: list[list[int]] = [[] for _ in range(max(self.of_rank) + 1)]
        for rank, node in enumerate(self.of_rank):
            ranks[node].append(rank)
        return ranks

    def __len__(self) -> int:
        return len(self.ranks)


def find_nodes(collective: Collective, folder: Path | None) -> Nodes:
    """Collective. Each rank leaves a mark in its `folder`, and looks whose marks it sees.

    The folder is made if it is missing. A rank with none that it can write is a node of its own.
    """
    if collective.size == 1:
        return Nodes([0])
    prefix, lowest = f"{_MARK}{collective.id}.", collective.rank
    mark = folder and folder / f"{prefix}{collective.rank}"
    try:
        if mark:
            with suppress(OSError):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        collective.gather(None, None)
        collective.decide(lambda: None, None)
        if folder:
            with suppress(OSError):
                lowest = min([lowest, *_marked_ranks(folder, prefix)])
        seen = collective.gather(lowest, int)
        return Nodes(collective.decide(lambda: _numbered(seen), list[int]))
    finally:
        if mark:
            with suppress(OSError):
                mark.unlink()


def _marked_ranks(folder: Path, prefix: str) -> list[int]:
    ranks = []
    for name in os.listdir(folder):
        if name.startswith(prefix):
            ranks.append(int(name.removeprefix(prefix)))
        elif name.startswith(_MARK):
            with suppress(OSError):
                if time.time() - (folder / name).stat().st_mtime > _STALE_SECONDS:
                    (folder / name).unlink()
    return ranks


def _numbered(lowest_seen: list[int]) -> list[int]:
    """A rank is on the node of the lowest rank that it saw."""
    nodes: list[int] = []
    count = 0
    for rank, lowest in enumerate(lowest_seen):
        nodes.append(count if lowest == rank else nodes[lowest])
        count += lowest == rank
    return nodes
