"""One view of whatever callers hand in: buffers, and tensors or storages on any device."""

import sys
from typing import Any, Protocol

from ckptmgr_aio.buffers import copy_bytes


class Memory(Protocol):
    """A run of bytes, kept alive as long as this object is."""

    nbytes: int

    @property
    def view(self) -> memoryview | None:
        """The bytes themselves, if the CPU can address them."""

    def copy_to(self, target: memoryview, start: int) -> None:
        """Fill `target` with the bytes from `start` on."""

    def copy_from(self, source: memoryview, start: int) -> None:
        """Overwrite the bytes from `start` on with `source`."""


class HostMemory:
    """Bytes in the CPU's memory."""

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.nbytes = len(view)

    def copy_to(self, target: memoryview, start: int) -> None:
        """See `Memory`."""
        copy_bytes(target, self.view[start : start + len(target)])

    def copy_from(self, source: memoryview, start: int) -> None:
        """See `Memory`."""
        copy_bytes(self.view[start : start + len(source)], source)


def memory_of(value: Any, *, writable: bool = False) -> Memory:
    """The bytes of `value` in row-major order. If `writable`, it must be contiguous."""
    # Whoever holds a tensor has imported torch, so there is never a need to import it here.
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
        from ckptmgr_aio.tensors import tensor_bytes

        found = tensor_bytes(value, writable=writable)
        return HostMemory(found) if isinstance(found, memoryview) else found
    return HostMemory(byte_view(value, writable=writable))


def byte_view(buffer: Any, *, writable: bool = False) -> memoryview:
    """A flat view of the bytes of anything with the buffer protocol."""
    try:
        view = memoryview(buffer)
    except TypeError:
        raise TypeError(f"expected a tensor or a buffer, not {type(buffer).__name__}") from None
    if view.format == "O":
        raise TypeError("an array of Python objects holds pointers, not data")
    if writable and (view.readonly or not view.c_contiguous):
        raise ValueError("a buffer to read into must be writable and contiguous")
    if not view.nbytes:
        return memoryview(bytearray())
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())


def element_count(value: Any) -> int:
    """How many elements a tensor, a storage or a buffer has."""
    if hasattr(value, "numel"):
        return int(value.numel())
    if hasattr(value, "untyped"):
        return int(value.size())
    with memoryview(value) as view:
        return view.nbytes // view.itemsize
