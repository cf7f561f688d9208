"""Copies a rank's shards into the staging buffer, each laid out as the file that it will be."""

from collections.abc import Container
from functools import partial
from itertools import accumulate
from mmap import PAGESIZE

import torch

from ckptmgr.pipeline.memory import copy_out, devices_of
from ckptmgr.pipeline.save.layout import ShardLayout
from ckptmgr.pipeline.save.packing import Shard
from ckptmgr.pipeline.save.source import ShardSource
from ckptmgr.pipeline.save.staging import Extent, StagingBuffer
from ckptmgr.storage.io.sources import MemorySource, steps
from ckptmgr_aio.device import CopyBatch, DeviceCopier
from ckptmgr_aio.pool import Pool, run_all
from ckptmgr_aio.system import CORES

_CHUNK = 32 << 20
# A few threads use up the bandwidth of memory.
COPY_THREADS = min(CORES, 8)

_Views = list[list[torch.Tensor | None]]


class Snapshot:
    """`copy_now` takes all but the tensors numbered in `deferred`, and `copy_rest` takes those.

    Each queues all its copies from CUDA devices, copies the host's tensors meanwhile, and then
    waits once for each device.
    """

    def __init__(
        self, layout: ShardLayout, staging: StagingBuffer, pool: Pool, deferred: Container[int]
    ) -> None:
        self._shards, self._staging, self._pool = layout.shards, staging, pool
        views = [layout.views(shard) for shard in self._shards]
        self._devices = devices_of(view for shard in views for view in shard)
        self._copier = DeviceCopier(self._devices)
        *starts, total = staged_bounds(layout)
        memory = staging.reserve(total, next((d for d in self._devices if d.type == "cuda"), None))
        self.extents = [
            Extent(shard.name, at, shard.size, shard.widths)
            for shard, at in zip(self._shards, starts, strict=True)
        ]
        self._memory = [memory[each.start : each.start + each.size] for each in self.extents]
        self._now: _Views = [[*shard] for shard in views]
        self._later: _Views = []
        if deferred:
            self._later = [
                _take_out(now, shard, deferred)
                for now, shard in zip(self._now, self._shards, strict=True)
            ]

    @property
    def sources(self) -> list[MemorySource]:
        """The files, where the staging buffer lies now. It may move once all is copied."""
        return [each.source(self._staging.view) for each in self.extents]

    def copy_now(self) -> None:
        views, self._now = self._now, []
        self._copy(views, COPY_THREADS)

    def copy_rest(self) -> None:
        views, self._later = self._later, []
        self._copy(views, max(1, COPY_THREADS // 2))

    def _copy(self, views: _Views, threads: int) -> None:
        jobs = []
        with self._copier.batch(sum(map(len, self._memory))) as batch:
            for shard, tensors, memory in zip(self._shards, views, self._memory, strict=False):
                if any(tensor is not None for tensor in tensors):
                    if self._devices:
                        _queue_device_copies(tensors, shard, memory, batch)
                    source = ShardSource(shard, tensors, self._copier)
                    for start, stop in steps(0, shard.size, _CHUNK):
                        jobs.append(partial(source.fill, memory[start:stop], start))
            run_all(self._pool, jobs, limit=threads)


def staged_bounds(layout: ShardLayout) -> list[int]:
    """Where each shard starts in the staging buffer, and last the bytes that all take."""
    return [*accumulate((s.size + -s.size % PAGESIZE for s in layout.shards), initial=0)]


def _queue_device_copies(
    views: list[torch.Tensor | None], shard: Shard, memory: memoryview, batch: CopyBatch
) -> None:
    """Hand `batch` those of a shard's views that are on an accelerator, and leave the others."""
    for i, view in enumerate(views):
        if view is not None and not view.is_cpu:
            copy_out(view, 0, memory[shard.bounds[i] : shard.bounds[i + 1]], batch)
            views[i] = None


def _take_out(
    views: list[torch.Tensor | None], shard: Shard, deferred: Container[int]
) -> list[torch.Tensor | None]:
    """Move the views that are copied later into a separate list."""
    later: list[torch.Tensor | None] = [None] * len(views)
    for i, item in enumerate(shard.items):
        if item.tensor in deferred and (view := views[i]) is not None:
            # Detached, a view keeps its memory even if the parameter is given other `.data`.
            views[i], later[i] = None, view.detach()
    return later
