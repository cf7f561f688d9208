"""Copies between an accelerator and the host that do not block training's CUDA stream."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import torch

from ckptmgr_aio.buffers import MIB, address_of, round_up
from ckptmgr_aio.locks import ReleaseOnError

logger = logging.getLogger(__name__)

# The largest temporary that a copy makes on the device.
CHUNK_BYTES = 8 * MIB
# The largest pinned buffer of one batch.
BUFFER_BYTES = 32 * MIB
_UPLOAD_BATCHES = 4
_REGISTER_PORTABLE = 1
_PLAIN = (torch.Tensor, torch.nn.Parameter)

# Kept, because torch deals streams out of a small pool, so that a new one is soon NCCL's or the
# user's, and because its allocator caches memory for each stream apart.
_side_streams: dict[int, torch.cuda.Stream] = {}
# Accelerators other than CUDA get one thread at a time. MPS crashes with two.
_other_accelerators = threading.RLock()


class DeviceCopier:
    """Thread-safe copies of any strides and dtypes, in bounded memory.

    Make it on the thread that computes: its copies then follow all the work queued so far on the
    current stream of each of `devices`. They run on one side stream for each CUDA device.
    """

    def __init__(self, devices: Iterable[torch.device | str]) -> None:
        self._followed: set[int] = set()
        for device in {torch.device(device) for device in devices}:
            if device.type == "cuda":
                self._stream(device)
            elif device.type not in ("cpu", "meta"):
                # Other threads cannot see this thread's stream, so its work must finish now.
                queue: Any = getattr(torch, device.type, None)
                if hasattr(queue, "current_stream"):  # MPS has one queue, and no streams.
                    queue = queue.current_stream(device)
                if hasattr(queue, "synchronize"):
                    queue.synchronize()

    def to_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """One `CopyBatch.to_host`, and its wait."""
        with self.batch(target.nbytes) as batch:
            batch.to_host(target, source)

    def to_device(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """One `CopyBatch.to_device`, and its wait."""
        with self.batch(source.nbytes) as batch:
            batch.to_device(target, source)

    def batch(self, nbytes: int) -> "CopyBatch":
        """For copies of about `nbytes` in all, which are done when its `with` block ends."""
        return CopyBatch(self._stream, nbytes)

    @contextmanager
    def uploads(self, nbytes: int) -> Iterator[Callable[[torch.Tensor, torch.Tensor], None]]:
        """A `CopyBatch.to_device` for any number of threads, which share a few batches."""
        idle: SimpleQueue[CopyBatch] = SimpleQueue()

        def upload(target: torch.Tensor, source: torch.Tensor) -> None:
            batch = idle.get()
            try:
                batch.to_device(target, source)
            finally:
                idle.put(batch)

        with ExitStack() as stack:
            for _ in range(_UPLOAD_BATCHES):
                idle.put(stack.enter_context(self.batch(nbytes)))
            yield upload

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        index = torch.cuda.current_device() if device.index is None else device.index
        if index not in _side_streams:
            _side_streams.setdefault(index, torch.cuda.Stream(index))
        if index not in self._followed:
            _side_streams[index].wait_stream(torch.cuda.current_stream(index))
            self._followed.add(index)
        return _side_streams[index]


class CopyBatch:
    """Queues copies, and waits for them together. One thread at a time may use it.

    Host memory that is not pinned goes through a pinned buffer, and a full buffer costs one more
    wait. No `record_stream` is needed: the batch keeps each device tensor alive until it has
    waited, and its temporaries are made, used and freed on the side stream alone.
    """

    def __init__(self, stream_of: Callable[[torch.device], torch.cuda.Stream], nbytes: int) -> None:
        self._stream_of = stream_of
        self._capacity = min(max(nbytes, torch.complex128.itemsize), BUFFER_BYTES)
        self._buffer: torch.Tensor | None = None
        self._used = 0
        self._in_flight: dict[torch.device, list[torch.Tensor]] = {}
        #: Each target, and the part of the buffer in which its values arrive.
        self._arrivals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> "CopyBatch":
        return self

    def __exit__(self, *_: object) -> None:
        # After an error too, since the memory on both sides is about to be used for other things.
        if self._in_flight:
            self._wait()

    def to_host(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy `source`, on any device, into the CPU tensor `target` of the same shape."""
        _check_shapes(target, source)
        if not source.is_cuda:
            _copy_now(target, source, source.device)
            return
        direct = _is_packed(target, target.dtype) and target.is_pinned()
        whole = direct and _is_packed(source, target.dtype)
        for host, live in [(target, source)] if whole else self._chunks(target, source):
            landing = host if direct else self._reserve(host, live.device)
            with self._queueing(live):
                # Cast and pack on the device, so that what crosses the bus is one plain copy.
                packed = live.resolve_conj().resolve_neg().to(host.dtype).contiguous()
                landing.copy_(packed, non_blocking=True)
            if not direct:
                self._arrivals.append((host, landing))

    def to_device(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy the CPU tensor `source`, which is free again at once, into `target`, anywhere."""
        _check_shapes(target, source)
        if not target.is_cuda:
            _copy_now(target, source, target.device)
            return
        for live, host in self._chunks(target, source):
            staged = self._reserve(host, live.device)
            with self._queueing(live):
                staged.copy_(host)
                if not _is_packed(live, host.dtype):
                    staged = staged.to(live.device, non_blocking=True)
                live.copy_(staged, non_blocking=True)

    def _chunks(
        self, target: torch.Tensor, source: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return chunks(target.detach(), source.detach(), min(CHUNK_BYTES, self._capacity))

    @contextmanager
    def _queueing(self, live: torch.Tensor) -> Iterator[None]:
        stream = self._stream_of(live.device)
        self._in_flight.setdefault(live.device, []).append(live)
        # The device comes first, or a new thread would make a context on GPU 0.
        with torch.cuda.device(live.device), torch.cuda.stream(stream), torch.inference_mode():
            yield

    def _reserve(self, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A part of the pinned buffer that no queued copy uses."""
        if self._buffer is None:
            # torch caches pinned memory, so the next batch gets this buffer again.
            with torch.cuda.device(device):
                self._buffer = torch.empty(
                    self._capacity, dtype=torch.uint8, device="cpu", pin_memory=True
                )
        if round_up(self._used, like.element_size()) + like.nbytes > self._capacity:
            self._wait()
        start = round_up(self._used, like.element_size())
        self._used = start + like.nbytes
        return self._buffer[start : self._used].view(like.dtype).view(like.shape)

    def _wait(self) -> None:
        for device in self._in_flight:
            self._stream_of(device).synchronize()
        with torch.inference_mode():
            for target, landing in self._arrivals:
                target.copy_(landing)
        self._in_flight, self._arrivals, self._used = {}, [], 0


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


def _check_shapes(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.shape != source.shape:
        raise ValueError(f"cannot copy shape {tuple(source.shape)} to {tuple(target.shape)}")


def _is_packed(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether its memory is its values as `dtype`, in row-major order."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.dtype == dtype and tensor.is_contiguous() and not is_lazy


def _copy_now(target: torch.Tensor, source: torch.Tensor, device: torch.device) -> None:
    # Unlike no_grad, this also allows writing to tensors that were made in inference mode.
    with torch.inference_mode():
        if device.type == "cpu":
            target.copy_(source)
            return
        with ReleaseOnError(_other_accelerators), _other_accelerators:
            for target_part, source_part in chunks(target, source, CHUNK_BYTES):
                target_part.copy_(source_part)


def copies_in_background(device: torch.device) -> bool:
    """Whether one thread may copy from `device` while another computes on it."""
    return device.type in ("cpu", "cuda")


def wait_for_pinned(values: Iterable[object]) -> None:
    """If any of `values` is a pinned tensor, wait for the CUDA devices that are in use.

    A queued copy may yet read or write such a tensor, and nothing tells on which stream.
    """
    if not torch.cuda.is_initialized():
        return
    tensors = [v for v in values if isinstance(v, torch.Tensor) and type(v) in _PLAIN]
    if any(t.is_cpu and t.layout is torch.strided and t.is_pinned() for t in tensors):
        for index in _devices_in_use({t.device.index for t in tensors if t.is_cuda}):
            torch.cuda.synchronize(index)


def _devices_in_use(known: Iterable[int] = ()) -> list[int]:
    """At least one. A call on any other device would make a context there, of some 500 MB."""
    found = set(known)
    with suppress(RuntimeError):  # An allocator that the user plugged in keeps no statistics.
        found.update(i for i in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(i))
    return sorted(found) or [torch.cuda.current_device()]


def pin(view: memoryview, device: torch.device | None = None) -> Callable[[], None]:
    """Register `view` with CUDA, so that copies go straight to it. Returns the call that undoes it.

    It serves every device, but belongs to the context of `device`: by default, one that is in use.
    Does nothing where CUDA is not in use, or refuses. The undo keeps the memory alive until called.
    """
    if not view.nbytes or not torch.cuda.is_initialized():
        return lambda: None
    owner = device or torch.device("cuda", _devices_in_use()[0])
    runtime = torch.cuda.cudart()
    with torch.cuda.device(owner):
        status = runtime.cudaHostRegister(address_of(view), view.nbytes, _REGISTER_PORTABLE)
        if int(status):
            logger.info("CUDA refused to pin %d bytes (%s); copies are slower", view.nbytes, status)
            # CUDA repeats the failure at the next kernel launch. Absorb it here, not in training.
            with suppress(RuntimeError):
                torch.empty(1, device=owner).fill_(1)
            return lambda: None
    pinned = [view]

    def unpin() -> None:
        if pinned and torch.cuda.is_initialized():  # It is not, in a forked child.
            # A finalizer may call this on any thread, whose current device is then GPU 0.
            with torch.cuda.device(owner):
                runtime.cudaHostUnregister(address_of(pinned[0]))
        pinned.clear()

    return unpin
