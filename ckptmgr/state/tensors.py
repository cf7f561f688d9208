"""The blocks that this rank holds of a tensor, and tests for dense and for shared memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format.boxes import Shape
from ckptmgr.format.dtypes import DTYPES
from ckptmgr.format.tree import SCALARS
from ckptmgr.state.handler import Unsupported, handler_of, type_name
from ckptmgr.state.modes import has_paused_gc
from ckptmgr.state.records import Block, Saved

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
#: The types of the values within which there is nothing to look for.
LEAVES = SCALARS | PLAIN
TORCH_DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) is torch.dtype
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items() if name in DTYPES}
STRIDED = torch.strided


class LocalBlocks(NamedTuple):
    """`local` is the plain tensor of which the blocks are views; `shape` is that of the whole."""

    local: torch.Tensor
    shape: Shape
    blocks: list[Block]


@contextmanager
def ordinary_mode() -> Iterator[None]:
    """Leave inference mode, so that the tensors made here can be used in training."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def no_collection() -> Iterator[None]:
    """Pause the garbage collector: a walk makes many small records and no cycles."""
    was_enabled = gc.isenabled()
    token = has_paused_gc.set(was_enabled or has_paused_gc.get())
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
        has_paused_gc.reset(token)


def torch_dtype(dtype: str, name: str, saved: Saved) -> torch.dtype:
    """The `dtype` of the saved tensor `name`. Raises if this torch does not have it."""
    if dtype not in TORCH_DTYPES:
        raise UnsupportedTypeError(
            f"{name!r} in {saved.path} is {dtype}, which needs a newer torch."
        )
    return TORCH_DTYPES[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    """The key of any dtype in `TORCH_DTYPES`."""
    return str(dtype).removeprefix("torch.")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor of a `PLAIN` type is dense memory, with no lazy conjugate or negation."""
    return tensor.layout is STRIDED and not (
        tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def local_part(value: Any) -> Any:
    """The tensor in this rank's memory behind a DTensor or a `Sharded`; anything else as it is."""
    return value if type(value) in PLAIN else handler_of(value).local_part(value)


def is_on_meta(value: Any) -> bool:
    """False for an unknown subclass, whose `is_meta` may raise."""
    local = local_part(value)
    return type(local) in PLAIN and local.is_meta


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a dense tensor reaches past the end of its storage. To touch it is a segfault."""
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    end = (int(tensor.storage_offset()) + count) * tensor.itemsize
    return count > 0 and tensor.untyped_storage().nbytes() < end


def has_lost_values(value: Any) -> bool:
    """As `is_freed`, for the local part of a tensor of any kind."""
    local = local_part(value)
    is_dense = type(local) in PLAIN and local.layout is STRIDED and not local.is_nested
    return is_dense and not local.is_quantized and is_freed(local)


def local_blocks(value: Any, *, per_rank: bool) -> LocalBlocks:
    """This rank's part, which with `per_rank` counts as the whole. May raise `Unsupported`."""
    local = local_part(value)
    _check_dense(local)
    if local is value or per_rank:
        shape = tuple(local.shape)
        return LocalBlocks(local, shape, [((0,) * len(shape), local)] if local.numel() else [])
    return LocalBlocks(local, tuple(value.shape), handler_of(value).blocks(value, local))


def _check_dense(tensor: Any) -> None:
    if type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        raise Unsupported(
            f"it is a {type_name(type(tensor))}, but plain values were saved. Resume into the "
            "plain tensor, and convert or quantize that afterwards"
        )
    if type(tensor) not in PLAIN:
        raise Unsupported(f"{type_name(type(tensor))} is a tensor subclass of unknown layout")
    if tensor.is_quantized:
        raise Unsupported("it is a quantized tensor, but plain values were saved")
    if tensor.is_nested or tensor.layout is not STRIDED:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise Unsupported(f"it is a tensor of the layout {layout}")
    if tensor.dtype not in DTYPE_NAMES:
        raise Unsupported(f"it is a tensor of the dtype {tensor.dtype}")


def view_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Two tensors are tied if they have the same address and the same view key."""
    steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.device, tensor.dtype, tensor.shape, steps, tensor.is_conj(), tensor.is_neg()


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """False only if each element surely has memory of its own."""
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if step < reach:
                return True
            reach += step * (size - 1)
    return False


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equality for tensors of one dtype and shape under which NaN equals itself."""
    device = a.device if a.device == b.device else torch.device("cpu")
    a, b = (torch.empty(t.shape, dtype=t.dtype, device=device).copy_(t) for t in (a, b))
    return torch.equal(a.view(-1).view(torch.uint8), b.view(-1).view(torch.uint8))
