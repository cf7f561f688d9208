"""Copies between an accelerator and the host that do not block training's CUDA stream."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import torch

from ckptmgr_aio.buffers import MIB, address_of

logger = logging.getLogger(__name__)

# The most that one copy needs at a time, as pinned memory and as a temporary on the device.
CHUNK_BYTES = 8 * MIB
_REGISTER_PORTABLE = 1


class DeviceCopier:
    """Blocking, thread-safe copies of any strides and dtypes, in bounded memory.

    Make it on the thread that computes: its copies then follow all the work queued so far on the
    current stream of each of `devices`, and wait for nothing queued later.
    """

    def __init__(self, devices: Iterable[torch.device | str]) -> None:
        self._streams: dict[int, torch.cuda.Stream] = {}
        for device in {torch.device(device) for device in devices}:
            if device.type == "cuda":
                self._side_stream(device)
            elif device.type not in ("cpu", "meta"):
                # Other threads cannot see this thread's stream, so its work must finish now.
                with suppress(AttributeError):
                    getattr(torch, device.type).current_stream(device).synchronize()

    def to_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy `source`, on any device, into the CPU tensor `target` of the same shape."""
        self._copy(target, source, source.device, _download)

    def to_device(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy the CPU tensor `source` into `target`, of the same shape, on any device."""
        self._copy(target, source, target.device, _upload)

    def _copy(
        self,
        target: torch.Tensor,
        source: torch.Tensor,
        device: torch.device,
        move: Callable[[torch.Tensor, torch.Tensor, torch.cuda.Stream], None],
    ) -> None:
        if target.shape != source.shape:
            raise ValueError(f"cannot copy shape {tuple(source.shape)} to {tuple(target.shape)}")
        # Unlike no_grad, this also allows writing to tensors that were made in inference mode.
        with torch.inference_mode():
            if device.type == "cpu":
                target.copy_(source)
            elif device.type != "cuda":
                for target_part, source_part in chunks(target, source, CHUNK_BYTES):
                    target_part.copy_(source_part)
            else:
                stream = self._side_stream(device)
                # The device comes first, or a new thread would touch GPU 0's stream.
                with torch.cuda.device(device), torch.cuda.stream(stream):
                    for target_part, source_part in chunks(target, source, CHUNK_BYTES):
                        move(target_part, source_part, stream)

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        index = torch.cuda.current_device() if device.index is None else device.index
        if index not in self._streams:
            stream = torch.cuda.Stream(index)
            stream.wait_stream(torch.cuda.current_stream(index))
            self._streams.setdefault(index, stream)
        return self._streams[index]


def chunks(
    target: torch.Tensor, source: torch.Tensor, limit: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching views that cover two tensors of one shape, each of at most `limit` bytes."""
    nbytes = target.numel() * max(target.element_size(), source.element_size())
    if nbytes <= limit or target.dim() == 0:
        if nbytes:
            yield target, source
        return
    rows = target.shape[0]
    step = limit // (nbytes // rows)
    for row in range(0, rows, step or 1):
        if step:
            yield target[row : row + step], source[row : row + step]
        else:
            yield from chunks(target[row], source[row], limit)


def _needs_bounce(host: torch.Tensor) -> bool:
    return not (host.is_contiguous() and host.is_pinned())


def _bounce_like(host: torch.Tensor) -> torch.Tensor:
    # torch caches pinned blocks by size: with one size, each thread keeps reusing the same block.
    block = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    return block[: host.nbytes].view(host.dtype).view(host.shape)


def _download(target: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    landing = _bounce_like(target) if _needs_bounce(target) else target
    try:
        # Cast and pack on the device, so that what crosses the bus is one plain copy.
        landing.copy_(_packed(source, target.dtype), non_blocking=True)
    finally:
        stream.synchronize()
    if landing is not target:
        target.copy_(landing)


def _upload(target: torch.Tensor, source: torch.Tensor, stream: torch.cuda.Stream) -> None:
    if _needs_bounce(source):
        source = _bounce_like(source).copy_(source)
    try:
        if target.dtype != source.dtype or not target.is_contiguous() or target.is_conj():
            source = source.to(target.device, non_blocking=True)
        target.copy_(source, non_blocking=True)
    finally:
        stream.synchronize()


def _packed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().to(dtype).contiguous()


def pin(view: memoryview) -> Callable[[], None]:
    """Register `view` with CUDA, so that copies need no bounce. Returns the call that undoes it.

    Does nothing where CUDA is not in use, or refuses. The undo keeps the memory alive until called.
    """
    if not view.nbytes or not torch.cuda.is_initialized():
        return lambda: None
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(address_of(view), view.nbytes, _REGISTER_PORTABLE)
    if int(status):
        logger.info("CUDA refused to pin %d bytes (%s); copies will bounce", view.nbytes, status)
        # CUDA repeats the failure at the next kernel launch. Absorb it here, not in training.
        with suppress(RuntimeError):
            torch.empty(1, device="cuda").fill_(1)
        return lambda: None
    pinned = [view]

    def unpin() -> None:
        if pinned and torch.cuda.is_initialized():  # It is not, in a forked child.
            runtime.cudaHostUnregister(address_of(pinned[0]))
        pinned.clear()

    return unpin
