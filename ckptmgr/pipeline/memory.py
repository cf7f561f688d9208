"""Moves tensor elements to and from runs of row-major bytes."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch

from ckptmgr.format.boxes import Box, Shape, flat_boxes, intersect, slices, whole
from ckptmgr.state.records import Block
from ckptmgr_aio.device import CopyBatch

# Releasing the GIL and taking it again costs more than a small copy does.
_SMALL = 1 << 16
_small_move = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def move(target: int, source: int, nbytes: int) -> None:
    """Copy between two addresses."""
    (_small_move if nbytes <= _SMALL else ctypes.memmove)(target, source, nbytes)


def address(tensor: torch.Tensor) -> int:
    """Where the tensor's values lie as row-major bytes in host memory, or 0 if they do not."""
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor.data_ptr()
    return 0


def devices_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """The accelerators that hold them, whose queued work a `DeviceCopier` has to follow."""
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def view_of(blocks: list[Block], box: Box) -> torch.Tensor:
    """The part of a rank's blocks that is `box`, which lies within one of them."""
    for offset, tensor in blocks:
        if offset == box[0] and tensor.shape == box[1]:
            return tensor
    offset, tensor = next(b for b in blocks if intersect((b[0], b[1].shape), box) == box)
    return tensor.detach()[slices(box, offset)]


def copy_out(tensor: torch.Tensor, start: int, view: memoryview, batch: CopyBatch) -> None:
    """Fill `view` with the tensor's row-major bytes from byte `start`, by the end of `batch`."""
    shape = tuple(tensor.shape)
    with torch.inference_mode():
        for stored, live in _pairs(view, start, tensor.dtype, shape, whole(shape), tensor):
            if live.is_cpu:
                stored.copy_(live)
            else:
                batch.to_host(stored, live)


def copy_in(
    view: memoryview,
    start: int,
    dtype: torch.dtype,
    shape: Shape,
    box: Box,
    target: torch.Tensor,
    upload: Callable[[torch.Tensor, torch.Tensor], None],
) -> None:
    """`view` has bytes from `start` of an array of `shape`. What lies in `box` goes to `target`."""
    with torch.inference_mode():
        for stored, live in _pairs(view, start, dtype, shape, box, target):
            if live.is_cpu:
                live.copy_(stored)
            else:
                upload(live, stored)


def _pairs(
    view: memoryview, start: int, dtype: torch.dtype, shape: Shape, box: Box, tensor: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching parts of the bytes in `view` and of `tensor`, which is the `box` of their array."""
    tensor = tensor.detach()
    # As integers, every bit survives, and dtypes that have no copy kernel move too.
    if tensor.dtype == dtype and not tensor.is_conj() and not tensor.is_neg():
        dtype = INTEGERS.get(dtype.itemsize, dtype)
        tensor = tensor.view(dtype)
    flat = torch.frombuffer(view, dtype=dtype)
    first, at = start // dtype.itemsize, 0
    for run in flat_boxes(shape, first, first + len(flat)):
        count = prod(run[1])
        if (common := intersect(run, box)) is not None:
            stored = flat[at : at + count].view(run[1])
            yield stored[slices(common, run[0])], tensor[slices(common, box[0])]
        at += count
