"""The bytes of tensors and storages, and tensors in locked pages. Imports torch."""

import ctypes
import logging
from collections.abc import Callable
from typing import Any

import torch

from ckptmgr_aio import system
from ckptmgr_aio.buffers import aligned_buffer
from ckptmgr_aio.device import DeviceCopier, pin, wait_for_pinned

logger = logging.getLogger(__name__)


class DeviceMemory:
    """The bytes of a flat uint8 tensor on an accelerator, after the work queued for it so far."""

    view = None

    def __init__(self, data: torch.Tensor) -> None:
        self.nbytes = data.numel()
        self._data = data
        self._copier = DeviceCopier([data.device])

    def copy_to(self, target: memoryview, start: int) -> None:
        """See `memory.Memory`."""
        host = torch.frombuffer(target, dtype=torch.uint8)
        self._copier.to_host(host, self._data[start : start + len(target)])

    def copy_from(self, source: memoryview, start: int) -> None:
        """See `memory.Memory`."""
        host = torch.frombuffer(source, dtype=torch.uint8)
        self._copier.to_device(self._data[start : start + len(source)], host)


def tensor_bytes(value: Any, *, writable: bool) -> memoryview | DeviceMemory:
    """The bytes of a tensor's elements, or of a whole storage."""
    if isinstance(value, torch.Tensor):
        wait_for_pinned([value])
        tensor = _dense(value, writable)
        storage = tensor.untyped_storage()
        start, size = int(tensor.storage_offset()) * tensor.element_size(), tensor.nbytes
    else:
        storage = value.untyped()
        start, size = 0, storage.nbytes()
        if storage.device.type == "cpu":
            wait_for_pinned([_as_tensor(storage)])
    if storage.device.type == "meta":
        raise ValueError("a tensor on the meta device has no bytes; give it a real device first")
    if not size:
        return memoryview(bytearray())
    if start + size > storage.nbytes():
        raise ValueError("this tensor's storage was freed or shrunk, so its bytes are gone")
    if storage.device.type != "cpu":
        return DeviceMemory(_as_tensor(storage)[start : start + size])
    # Not through NumPy, which would make the storage unresizable for good.
    array: Any = (ctypes.c_ubyte * size).from_address(storage.data_ptr() + start)
    array.owner = storage
    return memoryview(array).cast("B")


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _dense(tensor: torch.Tensor, writable: bool) -> torch.Tensor:
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            "only plain dense tensors can be read or written; convert a sparse, quantized, "
            "nested or distributed tensor first"
        )
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    if writable:
        raise ValueError("a tensor to read into must be contiguous, and no conjugate view")
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def locked_tensor(numel: int, dtype: torch.dtype) -> tuple[torch.Tensor, Callable[[], None]]:
    """A zeroed, aligned tensor in locked pages, and the call that unlocks them."""
    view = aligned_buffer(numel * dtype.itemsize)
    if not system.lock_pages(view):
        logger.info("Cannot lock %d bytes (see `ulimit -l`); they stay swappable", len(view))
    unpin = pin(view)

    def unlock() -> None:
        unpin()
        system.unlock_pages(view)

    return torch.frombuffer(view, dtype=dtype), unlock
