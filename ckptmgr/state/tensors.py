"""What this rank holds of a tensor, as plain blocks; and which tensors have no such form."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch

from ckptmgr.format.boxes import Shape, flat_boxes
from ckptmgr.format.dtypes import DTYPES
from ckptmgr.state.handlers.dtensors import dtensor_blocks, is_dtensor, local_tensor
from ckptmgr.state.handlers.scalars import TORCH_DTYPES, Unsupported
from ckptmgr.state.kinds import type_name
from ckptmgr.state.records import Block
from ckptmgr.state.wrappers import Sharded

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items() if name in DTYPES}
STRIDED = torch.strided


class LocalBlocks(NamedTuple):
    """`local` is the plain tensor of which the blocks are views; `shape` is that of the whole."""

    local: torch.Tensor
    shape: Shape
    blocks: list[Block]


@contextmanager
def ordinary_mode() -> Iterator[None]:
    """Tensors made here can be trained on, also if the caller is in inference mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def no_collection() -> Iterator[None]:
    """A plan makes several records for each tensor, and no garbage to search them for."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor of a `PLAIN` type is dense memory that means what its bytes say."""
    return tensor.layout is STRIDED and not (
        tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def role_of(tensor: torch.Tensor) -> str | None:
    """What a tensor is to autograd, in the words of a tree."""
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        return "parameter" if tensor.requires_grad else "frozen_parameter"
    return "grad" if tensor.requires_grad else None


def with_role(tensor: torch.Tensor, role: str | None) -> torch.Tensor:
    """Another tensor over the same memory."""
    if role in ("parameter", "frozen_parameter"):
        return torch.nn.Parameter(tensor.detach(), role == "parameter")
    return tensor.detach().requires_grad_(role == "grad")


def local_part(value: Any) -> Any:
    """The tensor in this rank's memory behind a DTensor or a `Sharded`; anything else as it is."""
    if type(value) is Sharded:
        return value.tensor
    return local_tensor(value) if is_dtensor(value) else value


def is_on_meta(value: Any) -> bool:
    """Never asks an unknown subclass, which may answer with an error."""
    local = local_part(value)
    return type(local) in PLAIN and local.is_meta


def held(value: torch.Tensor | Sharded, *, per_rank: bool) -> LocalBlocks:
    """Raises `Unsupported`. Within a `PerRank`, a rank's part of a tensor counts as the whole."""
    local = local_part(value)
    _check_dense(local)
    if local is value or per_rank:
        shape = tuple(local.shape)
        return LocalBlocks(local, shape, [((0,) * len(shape), local)] if local.numel() else [])
    if isinstance(value, Sharded):
        return LocalBlocks(local, value.shape, _declared_blocks(value))
    return LocalBlocks(local, tuple(value.shape), dtensor_blocks(value, local))


def _check_dense(tensor: Any) -> None:
    if type(tensor) not in PLAIN:
        raise Unsupported(f"{type_name(type(tensor))} is a tensor subclass of unknown layout")
    if tensor.is_quantized:
        raise Unsupported("it is a quantized tensor (its int_repr() and scales can be saved)")
    if tensor.is_nested or tensor.layout is not STRIDED:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise Unsupported(f"it is a tensor of the layout {layout}")
    if tensor.dtype not in DTYPE_NAMES:
        raise Unsupported(f"it is a tensor of the dtype {tensor.dtype}")


def _declared_blocks(part: Sharded) -> list[Block]:
    part._check()
    tensor = part.tensor
    if part.offset is not None:
        return [(part.offset, tensor)] if tensor.numel() else []
    start, at, blocks = part.start or 0, 0, []
    for offset, shape in flat_boxes(part.shape, start, min(start + len(tensor), prod(part.shape))):
        blocks.append((offset, tensor.detach()[at : at + prod(shape)].view(shape)))
        at += prod(shape)
    return blocks


def view_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Two tensors at one address are tied if this is equal too."""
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
    a, b = (torch.empty(t.shape, dtype=t.dtype, device=t.device).copy_(t) for t in (a, b))
    return torch.equal(a.view(-1).view(torch.uint8), b.view(-1).view(torch.uint8))
