"""A shard's bytes, taken from live tensors as the writer asks for them."""

from bisect import bisect_right
from collections.abc import Sequence

import torch

from ckptmgr.pipeline.memory import address, copy_out, move
from ckptmgr.pipeline.save.packing import Shard
from ckptmgr_aio.buffers import address_of
from ckptmgr_aio.device import CopyBatch, DeviceCopier


class ShardSource:
    """`tensors` has a view for each item of the shard. The bytes of a None are left as they are."""

    memory: memoryview | None = None

    def __init__(
        self, shard: Shard, tensors: Sequence[torch.Tensor | None], copier: DeviceCopier
    ) -> None:
        self.name, self.size = shard.name, shard.size
        self._shard, self._tensors, self._copier = shard, tensors, copier

    def fill(self, view: memoryview, offset: int) -> None:
        """Fill `view` with the file's bytes from `offset` on."""
        with self._copier.batch(len(view)) as batch:
            self._fill(view, offset, batch)

    def _fill(self, view: memoryview, offset: int, batch: CopyBatch) -> None:
        header, bounds, tensors = self._shard.header, self._shard.bounds, self._tensors
        end = offset + len(view)
        if offset < len(header):
            head = header[offset:end]
            view[: len(head)] = head
        base = address_of(view) - offset
        for i in range(max(bisect_right(bounds, offset) - 1, 0), len(tensors)):
            first, tensor = bounds[i], tensors[i]
            if first >= end:
                break
            if tensor is None:
                continue
            start, stop = max(first, offset), min(bounds[i + 1], end)
            if source := address(tensor):
                move(base + start, source + start - first, stop - start)
            else:
                copy_out(tensor, start - first, view[start - offset : stop - offset], batch)
