"""DTensors. Each rank saves and fills the boxes of the whole that its local tensor holds."""

import itertools
import sys
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from ckptmgr._compat import torch as compat
from ckptmgr.format.boxes import Shape
from ckptmgr.state.handler import Unsupported, handler_of
from ckptmgr.state.handlers.base import register
from ckptmgr.state.handlers.tensors import TensorHandler
from ckptmgr.state.records import Block
from ckptmgr.state.tensors import local_part

Runs = list[range]
"""The indices along one dimension that a rank holds, in the order in which it holds them."""


class Cut(NamedTuple):
    """One sharding mesh dimension. `split` is a `_StridedShard`'s factor, and 1 for a `Shard`."""

    dim: int
    split: int
    ranks: int
    rank: int


def is_dtensor(value: Any) -> bool:
    """Avoids the slow import: if the package is not imported, no DTensor exists."""
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def replicated_like(dtensor: Any, local: torch.Tensor) -> Any:
    """`local` as a replicated DTensor on the mesh of `dtensor`."""
    package = sys.modules["torch.distributed.tensor"]
    mesh = dtensor.device_mesh
    return package.DTensor.from_local(local, mesh, [package.Replicate()] * mesh.ndim)


def sharded_like(dtensor: Any, local: torch.Tensor) -> Any:
    """`local` as this rank's part of a DTensor with the layout of `dtensor`."""
    layout = dtensor.device_mesh, dtensor.placements
    new = type(dtensor).from_local(local, *layout, shape=dtensor.shape, stride=dtensor.stride())
    # `from_local` moves it to the mesh's device, though `dtensor` may be offloaded.
    return new if new.device == dtensor.device else new.to(dtensor.device)


@register
class DTensorHandler(TensorHandler):
    priority = 50

    def claims(self, value: Any) -> bool:
        return is_dtensor(value)

    def local_part(self, value: Any) -> Any:
        return local_part(compat.local_tensor(value))

    def filled(self, live: Any) -> None:
        local = compat.local_tensor(live)
        handler_of(local).filled(local)

    def placement(self, value: Any) -> str | None:
        mesh, parts = value.device_mesh, []
        coordinate = mesh.get_coordinate() or [None] * mesh.ndim
        for placement, size, at in zip(value.placements, mesh.shape, coordinate, strict=True):
            # Spelled here, because torch's own spelling changes between its versions.
            if placement.is_replicate() or placement.is_partial():
                kind = (
                    "Replicate" if placement.is_replicate() else f"Partial({placement.reduce_op})"
                )
            else:
                dim, split = getattr(placement, "dim", 0), getattr(placement, "split_factor", 1)
                kind = f"Shard({dim % max(value.dim(), 1)})" + f" strided by {split}" * (split != 1)
            parts += [f"{kind} at {at} of {size}"] * (size > 1)
        return f"{', '.join(parts) or 'all'} of the shape {list(value.shape)}"

    def blocks(self, value: Any, local: Any) -> list[Block]:
        mesh, shape = value.device_mesh, tuple(value.shape)
        coordinate = mesh.get_coordinate()
        cuts = []
        for axis, placement in enumerate(value.placements):
            kind = type(placement).__name__
            if kind not in ("Replicate", "Shard", compat.STRIDED_SHARD):
                raise Unsupported(
                    f"it is a DTensor with the placement {placement!r}, which must be "
                    "redistributed to Shard or Replicate first"
                )
            if kind != "Replicate" and coordinate is not None:
                split = 1 if kind == "Shard" else int(placement.split_factor)
                cuts.append(
                    Cut(placement.dim % len(shape), split, mesh.size(axis), coordinate[axis])
                )
        if coordinate is None:
            return []
        boxes = local_boxes(shape, tuple(cuts), tuple(local.shape))
        if boxes is None:
            raise Unsupported(
                f"it is a DTensor of shape {shape} whose placements {value.placements} do not "
                f"tell which part its local tensor of shape {tuple(local.shape)} is"
            )
        if len(boxes) == 1:
            return [(boxes[0][0], local)]
        return [(offset, local.detach()[index]) for offset, index in boxes]


@lru_cache(maxsize=4096)
def local_boxes(
    shape: Shape, cuts: tuple[Cut, ...], local_shape: Shape
) -> list[tuple[Shape, tuple[slice, ...]]] | None:
    """Each box's offset in the whole and its index in the local tensor. None if none fits."""
    if len(local_shape) != len(shape):
        return None if prod(local_shape) else []
    per_dim = []
    for dim, size in enumerate(shape):
        candidates = [
            _runs(size, order) for order in _cut_orders([c for c in cuts if c.dim == dim])
        ]
        if not prod(local_shape) and [] in candidates:
            return []  # torch gives empty shards various shapes
        per_dim.append([runs for runs in candidates if sum(map(len, runs)) == local_shape[dim]])
    if not all(per_dim):
        return None
    return [
        (tuple(start for start, _ in box), tuple(index for _, index in box))
        for box in itertools.product(*(_placed(fitting[-1]) for fitting in per_dim))
    ]


def _cut_orders(cuts: list[Cut]) -> list[list[Cut]]:
    """The orders in which torch may have made these cuts of one dimension.

    `distribute_tensor` goes from left to right. FSDP2 cuts what tensor parallelism has cut before,
    and calls that strided. With uneven sizes the two can differ. Where the local size fits both,
    the last counts: it is FSDP2's, and the one by which `full_tensor` puts the whole together.
    """
    order: list[Cut] = []
    for cut in reversed(cuts):
        before = [prod(c.ranks for c in order[:at]) for at in range(len(order) + 1)]
        if cut.split not in before:
            return [cuts]
        order.insert(before.index(cut.split), cut._replace(split=1))
    return [cuts, order]


def _runs(size: int, cuts: list[Cut]) -> Runs:
    runs = [range(size)]
    for cut in cuts:
        parts = [_chunk(runs, cut.split, at) for at in range(cut.split)]
        runs = [run for part in parts for run in _chunk(part, cut.ranks, cut.rank)]
    joined: Runs = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return joined


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk`, with empty chunks at the end."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = size * index, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in chunk if run]


def _placed(runs: Runs) -> list[tuple[int, slice]]:
    ends = itertools.accumulate(map(len, runs))
    return [(run.start, slice(end - len(run), end)) for run, end in zip(runs, ends, strict=True)]
