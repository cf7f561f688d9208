import errno
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptmgr_aio import AioHandle, buffer_pool, system
from ckptmgr_aio.blocks import UNIT, BlockIO
from ckptmgr_aio.buffers import aligned_buffer
from tests.support.aio import BLOCK, NOISE, filler, open_descriptors, placed, record_syncs

DATA = NOISE[: 10 * BLOCK + 77]


@pytest.fixture
def blocks(handle):
    return BlockIO(handle, buffer_size=4 * BLOCK, double_buffer=True)


@pytest.fixture
def allocations(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        buffer_pool, "aligned_buffer", lambda n: sizes.append(n) or aligned_buffer(n)
    )
    return sizes


@pytest.mark.parametrize("double", [True, False])
def test_fill_gets_every_byte_once_in_whole_units(tmp_path, handle, double):
    blocks = BlockIO(handle, buffer_size=200_000, double_buffer=double)
    for size in (0, 1, UNIT, UNIT + 1, 6 * UNIT, len(DATA)):
        spans = []

        def fill(view, offset, spans=spans):
            spans.append((offset, offset + len(view)))
            filler(DATA)(view, offset)

        blocks.write(tmp_path / str(size), size, fill)
        assert (tmp_path / str(size)).read_bytes() == DATA[:size]
        assert sum(stop - start for start, stop in spans) == size
        assert all(start % UNIT == 0 for start, _ in spans)


@pytest.mark.parametrize("shift", [0, 1])
def test_memory_is_copied_only_if_unaligned(tmp_path, blocks, direct, shift):
    blocks.write_memory(tmp_path / "file", placed(DATA, shift).toreadonly())
    assert (tmp_path / "file").read_bytes() == DATA
    assert blocks.handle.stats.fills.bytes == shift * len(DATA)


def test_a_block_fills_while_another_drains(tmp_path, monkeypatch):
    draining, filled, pwrite = threading.Event(), threading.Event(), os.pwrite

    def held_pwrite(fd, view, offset):
        draining.set()
        assert filled.wait(30)
        return pwrite(fd, view, offset)

    def fill(view, offset):
        if offset:
            assert draining.wait(30)
            filled.set()

    monkeypatch.setattr(os, "pwrite", held_pwrite)
    blocks = BlockIO(AioHandle(BLOCK, engine="threads"), buffer_size=2 * BLOCK, double_buffer=True)
    blocks.write(tmp_path / "file", 2 * BLOCK, fill)
    blocks.close()


def test_concurrent_writes_share_one_buffer_and_a_small_file_needs_none(
    tmp_path, blocks, allocations
):
    blocks.write(tmp_path / "small", 5000, filler(DATA))
    assert not allocations
    paths = [tmp_path / str(number) for number in range(6)]
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda path: blocks.write(path, len(DATA), filler(DATA)), paths))
    assert all(path.read_bytes() == DATA for path in paths)
    assert 0 < sum(allocations) <= 4 * BLOCK


def test_an_existing_file_is_left_alone(tmp_path, blocks):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(FileExistsError):
        blocks.write(tmp_path / "file", len(DATA), filler(DATA))
    assert (tmp_path / "file").read_bytes() == b"old"


def test_only_a_durable_write_syncs(tmp_path, blocks, monkeypatch):
    synced = record_syncs(monkeypatch)
    blocks.write(tmp_path / "a", len(DATA), filler(DATA), durable=False)
    blocks.write(tmp_path / "b", len(DATA), filler(DATA))
    assert synced == [(tmp_path / "b").stat().st_ino]


def test_a_failed_fill_leaves_nothing_running_and_no_block_lent(tmp_path, blocks):
    running, before = [], open_descriptors()

    def fill(view, offset):
        running.append(offset)
        time.sleep(0.01 if offset else 0.002)
        running.remove(offset)
        if not offset:
            raise KeyError("fill")

    for attempt in range(5):
        with pytest.raises(KeyError):
            blocks.write(tmp_path / str(attempt), len(DATA), fill)
        assert not running
    blocks.write(tmp_path / "file", len(DATA), filler(DATA))
    assert open_descriptors() == before


@pytest.mark.parametrize("call", [(system, "preallocate"), (os, "fsync")])
def test_a_full_disk_is_reported_with_the_path(tmp_path, blocks, direct, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*call, full)
    with pytest.raises(OSError, match=r"No space.*shard"):
        blocks.write(tmp_path / "shard", len(DATA), filler(DATA))


def check_spans(blocks, path):
    path.write_bytes(DATA)
    end = len(DATA)
    with blocks.open(path) as reader:
        assert reader.size == end
        for start, stop in [(0, end), (4095, 4097), (7, 7), (end - 5, end + 9), (end + 1, end + 2)]:
            buffer = aligned_buffer(stop - start + 8192)
            assert bytes(reader.read(buffer, start, stop)) == DATA[start:stop]


def test_any_span_is_read_directly(tmp_path, blocks, direct):
    check_spans(blocks, tmp_path / "file")
    assert blocks.handle.stats.slow_reads.count == 0


def test_any_span_is_read_where_direct_io_is_refused(tmp_path, blocks, direct_refused):
    check_spans(blocks, tmp_path / "file")
    assert blocks.handle.stats.direct_reads.count == 0


def test_a_file_cut_under_the_reader_reads_short(tmp_path, blocks):
    (tmp_path / "file").write_bytes(DATA)
    with blocks.open(tmp_path / "file") as reader:
        os.truncate(tmp_path / "file", 5000)
        assert bytes(reader.read(aligned_buffer(BLOCK), 10, 20_000)) == DATA[10:5000]
        assert not reader.read(aligned_buffer(BLOCK), 6000, 20_000)


def test_ctrl_c_at_any_call_costs_no_permit(tmp_path):
    """With one permit of each kind, a lost one would hang the next write."""
    blocks = BlockIO(AioHandle(BLOCK, 1, engine="threads"), buffer_size=BLOCK, double_buffer=False)

    def write_until(stop, file):
        calls = itertools.count()

        def interrupt(frame, event, arg):
            if event == "call" and next(calls) == stop:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            blocks._staging.write(file, 0, BLOCK, filler(DATA))
        except KeyboardInterrupt:
            return False
        finally:
            sys.setprofile(None)
        return True

    with blocks.handle._open(tmp_path / "file", os.O_WRONLY | os.O_CREAT) as file:
        interruptions = next(stop for stop in itertools.count() if write_until(stop, file))
    assert interruptions > 10
    assert (tmp_path / "file").read_bytes() == DATA[:BLOCK]
