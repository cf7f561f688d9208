"""Ctrl-C at each point where Python can raise it: as a function begins, and as a call returns."""

import gc
import itertools

import pytest

from ckptmgr_aio import AioHandle, FastFileReader, FastFileWriter, FastFileWriterConfig
from tests.support.aio import BLOCK, NOISE, is_interrupted, open_descriptors

DATA = NOISE[: BLOCK + 5]


def write(handle, path):
    with FastFileWriter(path, FastFileWriterConfig(buffer_size=2 * BLOCK, handle=handle)) as writer:
        writer.write(DATA)


def pwrite(handle, path):
    handle.pwrite(DATA, path, durable=True)


def read(handle, path):
    with FastFileReader(path, handle=handle, buffer_size=2 * BLOCK) as reader:
        assert reader.read() == DATA


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("call", [write, pwrite, read])
def test_ctrl_c_anywhere_costs_no_descriptor_and_no_thread(tmp_path, monkeypatch, call):
    monkeypatch.setattr("os.fsync", lambda fd: None)
    monkeypatch.setattr("ckptmgr_aio.pool.IDLE_SECONDS", 1e4)  # A lost wake-up then hangs.
    path = tmp_path / "file"
    path.write_bytes(DATA)
    gc.collect()
    before = open_descriptors()
    with AioHandle(BLOCK, 2, engine="threads") as handle:
        stops = next(n for n in itertools.count() if not is_interrupted(n, call, handle, path))
    gc.collect()
    assert stops > 50
    assert open_descriptors() <= before
    assert path.read_bytes() == DATA
