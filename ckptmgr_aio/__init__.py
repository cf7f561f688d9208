"""Bytes between memory and a local disk, fast. Importing it does not import torch."""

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
