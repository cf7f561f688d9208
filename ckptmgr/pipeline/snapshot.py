"""Copies a rank's shards into the arena, each laid out as the file that it will be."""

import os
from collections.abc import Container, Sequence
from functools import partial
from itertools import accumulate
from mmap import PAGESIZE

import torch

from ckptmgr.pipeline.arena import Arena
from ckptmgr.pipeline.layout import Layout
from ckptmgr.pipeline.memory import copier_for
from ckptmgr.pipeline.source import ShardSource
from ckptmgr.storage.sources import MemorySource, steps
from ckptmgr_aio.pool import Pool, run_all

_CHUNK = 32 << 20
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# A few threads use up the bandwidth of memory.
COPY_THREADS = min(_CORES, 8)

_Views = Sequence[Sequence[torch.Tensor | None]]


class Snapshot:
    """`copy_now` takes all but the tensors numbered in `deferred`, and `copy_rest` takes those."""

    def __init__(self, layout: Layout, arena: Arena, pool: Pool, deferred: Container[int]) -> None:
        self._shards, self._pool = layout.shards, pool
        views = [layout.views(shard) for shard in self._shards]
        self._copier = copier_for(view for shard in views for view in shard)
        sizes = [shard.size + -shard.size % PAGESIZE for shard in self._shards]
        *starts, total = accumulate(sizes, initial=0)
        memory = arena.reserve(total, pinned=any(v.is_cuda for shard in views for v in shard))
        #: The name, start and size of each file within the arena.
        self.extents = [(s.name, at, s.size) for s, at in zip(self._shards, starts, strict=True)]
        self._memory = [memory[at : at + size] for _, at, size in self.extents]
        self.sources = [MemorySource(name, memory[at : at + n]) for name, at, n in self.extents]
        self._now: _Views = views
        self._later: _Views = []
        if deferred:
            pairs = [
                [(view, item.tensor in deferred) for view, item in zip(v, s.items, strict=True)]
                for v, s in zip(views, self._shards, strict=True)
            ]
            self._now = [[None if late else view for view, late in shard] for shard in pairs]
            # Detached, a view keeps its memory even if the parameter is given other `.data`.
            self._later = [[v.detach() if late else None for v, late in shard] for shard in pairs]

    def copy_now(self) -> None:
        views, self._now = self._now, []
        self._copy(views, COPY_THREADS)

    def copy_rest(self) -> None:
        views, self._later = self._later, []
        self._copy(views, max(1, COPY_THREADS // 2))

    def _copy(self, views: _Views, threads: int) -> None:
        jobs = []
        for shard, tensors, memory in zip(self._shards, views, self._memory, strict=False):
            if any(tensor is not None for tensor in tensors):
                source = ShardSource(shard, tensors, self._copier)
                for start, stop in steps(0, shard.size, _CHUNK):
                    jobs.append(partial(source.fill, memory[start:stop], start))
        run_all(self._pool, jobs, limit=threads)
