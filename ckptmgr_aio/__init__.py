"""Bytes between memory and a local disk, fast. Importing it does not import torch.

The public interface:
    torch_io.py     `save` and `load`
    handle.py       `AioHandle`: reads and writes at offsets
    fast_writer.py  `FastFileWriter`
    writers.py      the writers' base class, `PyFileWriter` and `MockFileWriter`
    reader.py       `FastFileReader`
    stats.py        the counters of all these
    bench/          `python -m ckptmgr_aio`, the benchmark and tuner

Files:
    blocks.py       whole files in blocks, for the checkpoint manager
    parts.py        how parallel writers split a stream, and how the parts are joined
    direct.py       an open file: direct I/O, with the page cache as the fallback
    engines.py      the engine interface and the thread engine
    native.py       the engine on Linux's `io_submit`
    system.py       fsync, preallocation, alignment and page locking
    descriptors.py  file descriptors that a Ctrl-C does not leak

Memory:
    buffers.py      aligned allocation and copies
    buffer_pool.py  reuse of buffers within a limit
    staging.py      moves unaligned memory through aligned blocks
    memory.py       one interface to the bytes of buffers and tensors
    tensors.py      the bytes of tensors; imports torch
    device.py       copies to and from an accelerator; imports torch
    sizes.py        parses and prints sizes such as "64MiB"

Threads and processes:
    pool.py         the thread pool and `run_all`
    cancel.py       cancellation of running jobs
    locks.py        locks and futures that a Ctrl-C does not leave locked
    forks.py        `ForkSafe`, the base of all that must survive a fork
"""

from ckptmgr_aio.fast_writer import FastFileWriter, FastFileWriterConfig
from ckptmgr_aio.handle import AioHandle
from ckptmgr_aio.reader import FastFileReader
from ckptmgr_aio.stats import IOStats, Rate, WriterStats
from ckptmgr_aio.torch_io import load, save
from ckptmgr_aio.writers import MockFileWriter, PyFileWriter

__all__ = [
    "AioHandle",
    "FastFileReader",
    "FastFileWriter",
    "FastFileWriterConfig",
    "IOStats",
    "MockFileWriter",
    "PyFileWriter",
    "Rate",
    "WriterStats",
    "load",
    "save",
]
