"""Two CUDA devices and an MPS device, made of host memory, for a machine that has none.

After `install`, tensors on `cuda:0`, `cuda:1` and `mps:0` are plain `torch.Tensor`s that torch
dispatches to the kernels below. The devices are as slow as CUDA allows: queued work runs only when
something waits for it. So a missing wait gives stale values every time, and not once in a while.

It models streams, each thread's current device and stream, pinned memory, the contexts that calls
create, and the allocator's reuse of a block that another stream still needs. It has no backward
pass, no NCCL and no timing, and a device needs its index. It cannot be undone: give it a process.
"""

import ctypes
import sys
import threading
import time
import warnings
import weakref
from collections import Counter, deque
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import dlpack
from torch.utils._pytree import tree_leaves, tree_map_only

#: In a CUDA build, torch's own kernels would come before those of this file.
CAN_RUN = sys.platform == "linux" and not torch.backends.cuda.is_built()
DEVICES = 2
# What new and reused device memory holds.
GARBAGE = 0xA5
# The numbers of a kind of device in DLPack and in c10.
_CODES = {"cuda": (2, 1), "mps": (8, 13)}
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")

#: How often each thing happened: "stream", "wait", "pinned allocation", and "blocking copy".
counts = Counter()
#: The devices on which a call needed a context.
contexts = set()
#: The threads that have copied to or from MPS, and whether two ever did so at once.
mps = SimpleNamespace(threads=set(), collided=False, busy=threading.Lock())
#: Tests may replace these. `keeps_wait` is asked at each explicit wait, which False leaves out.
hooks = SimpleNamespace(keeps_wait=lambda device: True, refuses_to_pin=False)

_lock = threading.RLock()
_streams = []
_pinned = {}
_blocks = {}
_reserved = Counter()
_libraries = []


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_thread = _Thread()


class Stream:
    """A queue of calls, each with the addresses of the device memory that it touches."""

    def __init__(self, device=None, priority=0, kind="cuda"):
        self.device = torch.device(kind, _index(device))
        self._queue, self._queued = deque(), 0
        _streams.append(self)
        counts["stream"] += 1

    def enqueue(self, call, addresses=()):
        with _lock:
            self._queued += 1
            self._queue.append((self._queued, call, addresses))

    def drain(self, until=None):
        with _lock, torch.inference_mode():
            while self._queue and (until is None or self._queue[0][0] <= until):
                self._queue.popleft()[1]()

    def needs(self, address):
        return any(address in addresses for _, _, addresses in tuple(self._queue))

    def synchronize(self):
        _wait_for([self])

    def wait_stream(self, other):
        if hooks.keeps_wait(self.device):
            self.enqueue(partial(other.drain, other._queued))


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _thread.device if index is None else index


_defaults = {
    stream.device: stream for stream in [*map(Stream, range(DEVICES)), Stream(0, kind="mps")]
}


def _stream_on(device):
    return _thread.streams.get(device) or _defaults[device]


def _current_stream(device=None):
    return _stream_on(torch.device("cuda", _index(device)))


def _set_stream(stream):
    _thread.streams[stream.device] = stream
    _exchange_device(stream.device.index)


def _exchange_device(index, makes_context=True):
    previous = _thread.device
    if index >= 0:
        _thread.device = index
        if makes_context:
            contexts.add(index)
    return previous


def _wait_for(streams):
    if hooks.keeps_wait(streams[0].device):
        counts["wait"] += 1
        for stream in streams:
            stream.drain()


def _synchronize(device=None):
    contexts.add(_index(device))
    _wait_for([s for s in _streams if s.device == torch.device("cuda", _index(device))])


def finish():
    """Run all queued work."""
    for stream in _streams:
        stream.drain()


def _allocate(size, stride, dtype=None, device=None, **_):
    meta = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    nbytes = meta.untyped_storage().nbytes()
    memory = torch.full((nbytes + 16 - nbytes % 16,), GARBAGE, dtype=torch.uint8, device="cpu")
    device = torch.device(device.type, _index(device) if device.type == "cuda" else 0)
    block = _moved_to(memory, device)
    if device.type == "cuda":
        contexts.add(device.index)
        _reserved[device.index] += len(memory)
    _blocks[memory.data_ptr()] = SimpleNamespace(
        memory=memory, device=device, safe_on=[_stream_on(device)]
    )
    weakref.finalize(block.untyped_storage(), _free, memory.data_ptr())
    return block.view(meta.dtype).as_strided(size, stride)


def _moved_to(memory, device):
    """The same bytes under another device's name: DLPack lets the name be overwritten."""
    capsule = dlpack.to_dlpack(memory)
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    after_pointer = open_capsule(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(after_pointer)[:] = _CODES[device.type][0], device.index
    return dlpack.from_dlpack(capsule)


def _free(address):
    """The allocator reuses a block at once, unless `record_stream` told it of another stream."""
    block = _blocks.pop(address)
    if any(stream not in block.safe_on and stream.needs(address) for stream in _streams):
        ctypes.memset(address, GARBAGE, len(block.memory))


def _empty(size, dtype=None, device=None, memory_format=None, **_):
    order = memory_format or torch.contiguous_format
    strides = torch.empty(size, device="meta", memory_format=order).stride()
    return _allocate(size, strides, dtype, device)


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _on_host(tensor):
    """A CPU tensor over the same memory. Like a queued kernel, it does not keep a block in use."""
    if tensor.is_cpu:
        return tensor
    with torch.inference_mode(False):
        memory = _blocks[_address(tensor)].memory.view(tensor.dtype)
        view = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.conj() if tensor.is_conj() else view


def _copy(target, source, non_blocking=False):
    device = target.device if source.is_cpu else source.device
    host = next((tensor for tensor in (target, source) if tensor.is_cpu), None)
    if device.type == "mps":
        _use_mps()
    stream, others = _stream_on(device), {t.device for t in (target, source) if not t.is_cpu}
    for other in others - {device}:
        _stream_on(other).drain()
    call = partial(torch.Tensor.copy_, _on_host(target), _on_host(source))
    stream.enqueue(call, {_address(target), _address(source)})
    # CUDA returns early only for pinned memory. MPS does so for any that it writes.
    is_queued = non_blocking and (host is target if device.type == "mps" else _is_pinned(host))
    if len(others) > 1 or (host is not None and not is_queued):
        counts["blocking copy"] += 1
        stream.drain()
    return target


def _use_mps():
    mps.threads.add(threading.get_ident())
    if mps.busy.acquire(blocking=False):
        time.sleep(0.002)  # Lets another thread in.
        mps.busy.release()
    else:
        mps.collided = True


def _kernel(op, *args, **options):
    """Any other operator: its CPU kernel, on the current stream."""
    tensors = [leaf for leaf in tree_leaves((args, options)) if isinstance(leaf, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.dim() or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {devices}")
    stream = _stream_on(device := devices.pop())
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | options
    written = [
        given[a.name] for a in op._schema.arguments if a.alias_info and a.alias_info.is_write
    ]
    host_args, host_options = tree_map_only(torch.Tensor, _on_host, (args, options))
    call = partial(op, *host_args, **host_options)
    if written:
        stream.enqueue(call, set(map(_address, tensors)))
        results = written[: len(op._schema.returns)]
        return results[0] if len(results) == 1 else tuple(results) or None
    # Only running it tells the result's shape. A real device may well be that quick.
    stream.drain()
    return tree_map_only(torch.Tensor, lambda result: result.to(device), call())


def _set_storage(tensor, storage):
    """`set_`, for a tensor that has no memory yet."""
    whole = _moved_to(_blocks[storage.data_ptr()].memory, storage.device)
    whole.untyped_storage().owner = storage
    tensor.data = whole.view(tensor.dtype)
    return tensor


def _is_pinned(tensor):
    if tensor is None or not tensor.is_cpu:
        return False
    return any(0 <= _address(tensor) - start < size for start, size in _pinned.copy().items())


def _register(address, size, flags):
    contexts.add(_thread.device)
    if flags and hooks.refuses_to_pin:  # torch's own pinned memory has no flags.
        return 2  # cudaErrorMemoryAllocation
    _pinned[address] = size
    return 0


def _unregister(address):
    contexts.add(_thread.device)
    del _pinned[address]
    return 0


def _empty_or_pinned(empty, *size, pin_memory=False, **options):
    tensor = empty(*size, **options)
    if pin_memory:
        counts["pinned allocation"] += 1
        ctypes.memset(tensor.data_ptr(), GARBAGE, tensor.nbytes)
        _register(tensor.data_ptr(), tensor.nbytes, 0)
        weakref.finalize(tensor.untyped_storage(), _pinned.pop, tensor.data_ptr(), None)
    return tensor


def _made_on_host(make, *args, device=None, **options):
    return make(*args, **options) if device is None else make(*args, **options).to(device)


def _memory_in_use(device=None):
    wanted = torch.device("cuda", _index(device))
    return sum(len(block.memory) for block in _blocks.copy().values() if block.device == wanted)


def _empty_cache():
    finish()
    for index in range(DEVICES):
        _reserved[index] = _memory_in_use(index)


def install():
    """Give this process the devices. It needs `CAN_RUN`."""
    _install_kernels()
    cuda = torch.cuda
    # torch's own device and stream guards, and its functions for random state, run on these.
    cuda._initialized = True
    cuda._exchange_device = _exchange_device
    cuda._maybe_exchange_device = partial(_exchange_device, makes_context=False)
    cuda.current_device = cuda.random.current_device = lambda: _thread.device
    cuda.device_count = cuda.random.device_count = lambda: DEVICES
    cuda.default_generators = tuple(torch.Generator() for _ in range(DEVICES))
    cuda.is_available = lambda: True
    cuda.is_current_stream_capturing = lambda: False
    cuda.set_device = lambda device: _exchange_device(_index(device))
    cuda.Stream, cuda.current_stream, cuda.set_stream = Stream, _current_stream, _set_stream
    cuda.synchronize = _synchronize
    cuda.memory_allocated, cuda.empty_cache = _memory_in_use, _empty_cache
    cuda.memory_reserved = lambda device=None: _reserved[_index(device)]
    runtime = SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    cuda.cudart = lambda: runtime
    torch.mps.synchronize = _defaults[torch.device("mps", 0)].synchronize
    torch.mps._lazy_init = lambda: None
    torch.Tensor.is_pinned = _is_pinned
    torch.Tensor.record_stream = lambda t, stream: _blocks[_address(t)].safe_on.append(stream)
    torch.empty = partial(_empty_or_pinned, torch.empty)
    torch.arange = partial(_made_on_host, torch.arange)


def _install_kernels():
    c10 = ctypes.CDLL("libc10.so")  # torch has loaded it.
    guards = (ctypes.c_void_p * 14).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    aten, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, rest])
    cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _allocate,
        "copy_": _copy,
        "set_.source_Storage": _set_storage,
        **{name: partial(getattr(torch.ops.aten, name).default.redispatch, cpu) for name in _VIEWS},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for kind, (_, number) in _CODES.items():
            guards[number] = guards[0]  # The CPU's guard in C++, which does nothing.
            rest.fallback(_kernel, kind.upper())
            for name, kernel in kernels.items():
                aten.impl(name, kernel, kind.upper())
