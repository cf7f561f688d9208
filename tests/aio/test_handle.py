import errno
import os
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr_aio import AioHandle, native, system
from ckptmgr_aio.buffers import PAGE
from tests.support.aio import (
    BLOCK,
    NOISE,
    fail_transfers,
    open_descriptors,
    placed,
    properties,
    record_syncs,
    run_script,
    succeeds_in_fork,
)

DATA = NOISE[: 10 * BLOCK + 77]
places = st.sampled_from([0, 1, 512, PAGE, PAGE + 1, BLOCK - 1, BLOCK, 3 * BLOCK + PAGE])
sizes = places | st.integers(0, 6 * BLOCK)


@properties
@given(offset=places, size=sizes, shift=st.sampled_from([0, 1, 512]), threads=st.integers(1, 3))
def test_any_range_of_any_memory_is_written_and_read(
    tmp_path, engine, offset, size, shift, threads
):
    path, data = tmp_path / "file", NOISE[-size:][:size]
    expected = bytearray(NOISE[: 5 * BLOCK])
    path.write_bytes(expected)
    expected[offset : offset + size] = data
    with AioHandle(BLOCK, 2, intra_op_parallelism=threads, engine=engine) as handle:
        assert handle.pwrite(placed(data, shift), path, offset, validate=True) == size
        assert path.read_bytes() == expected
        target = placed(bytes(size), shift)
        assert handle.pread(target, path, offset, validate=True) == size
        assert bytes(target) == data


def test_aligned_memory_is_not_copied_and_other_memory_is(tmp_path, handle, direct):
    whole = len(DATA) - len(DATA) % handle.alignment
    handle.pwrite(placed(DATA), tmp_path / "a")
    stats = handle.stats
    assert (stats.direct_writes.bytes, stats.slow_writes.bytes, stats.fills.bytes) == (whole, 77, 0)
    handle.pwrite(placed(DATA, 1), tmp_path / "b")
    assert (handle.stats.direct_writes.bytes, handle.stats.fills.bytes) == (2 * whole, len(DATA))


def test_the_alignment_is_what_the_kernel_asks_for(tmp_path, handle, direct, monkeypatch):
    monkeypatch.setattr(system, "reported_alignment", lambda fd: 2 * BLOCK)
    handle.pwrite(placed(DATA, 1), tmp_path / "file")
    assert handle.alignment == 2 * BLOCK
    assert (tmp_path / "file").read_bytes() == DATA


def test_refused_direct_io_gives_the_same_bytes(tmp_path, handle, direct_refused):
    handle.pwrite(placed(DATA), tmp_path / "file")
    target = placed(bytes(len(DATA)))
    handle.pread(target, tmp_path / "file")
    assert bytes(target) == (tmp_path / "file").read_bytes() == DATA
    stats = handle.stats
    assert stats.direct_writes.bytes == stats.direct_reads.bytes == 0
    assert stats.slow_writes.bytes == stats.slow_reads.bytes == len(DATA)


@pytest.mark.parametrize("most", [PAGE, 1000])
def test_short_transfers_are_continued(tmp_path, handle, monkeypatch, most):
    pwrite, preadv, submit = os.pwrite, os.preadv, native.Context.submit
    monkeypatch.setattr(os, "pwrite", lambda fd, view, at: pwrite(fd, view[:most], at))
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:most]], at))

    def submit_less(self, fd, write, requests):
        return submit(self, fd, write, [(a, min(n, most), at) for a, n, at in requests[:2]])

    monkeypatch.setattr(native.Context, "submit", submit_less)
    target = placed(bytes(len(DATA)))
    handle.pwrite(placed(DATA), tmp_path / "file")
    handle.pread(target, tmp_path / "file")
    assert bytes(target) == (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.rand(300, 301).to(torch.bfloat16),
        lambda: torch.rand(300, 301).T,
        lambda: torch.rand(1000)[100:200],
        lambda: torch.rand(50, dtype=torch.complex64).conj(),
        lambda: torch.nn.Parameter(torch.rand(9)),
        lambda: torch.tensor(True),
        lambda: torch.empty(0, 3),
    ],
)
def test_tensors_come_back(tmp_path, make):
    tensor = make()
    target = torch.zeros(tensor.shape, dtype=tensor.dtype)
    with AioHandle(BLOCK) as handle:
        handle.pwrite(tensor, tmp_path / "file")
        handle.pread(target, tmp_path / "file")
    assert torch.equal(target, tensor)
    assert (tmp_path / "file").stat().st_size == tensor.nbytes


def test_a_strided_array_is_written_in_row_major_order(tmp_path):
    array = np.arange(12.0).reshape(3, 4).T
    AioHandle().pwrite(array, tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == array.tobytes()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (b"12345678", "writable"),
        (torch.zeros(2, 2).T, "contiguous"),
        (torch.zeros(2, device="meta"), "meta"),
        (torch.zeros(2).to_sparse(), "dense"),
        (np.array([None]), "pointers"),
        ("text", "not str"),
    ],
)
def test_what_cannot_be_read_into_is_refused(tmp_path, target, message):
    (tmp_path / "file").write_bytes(bytes(64))
    with pytest.raises((TypeError, ValueError), match=message):
        AioHandle().pread(target, tmp_path / "file")


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 1000},
        {"block_size": 1e6},
        {"queue_depth": 0},
        {"intra_op_parallelism": True},
        {"single_submit": "no"},
        {"engine": "uring"},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        AioHandle(**options)


def test_a_read_past_the_end_changes_nothing(tmp_path, handle):
    (tmp_path / "short").write_bytes(b"abc")
    target = bytearray(3)
    with pytest.raises(EOFError, match="short has 3 bytes"):
        handle.pread(target, tmp_path / "short", 1)
    assert target == bytes(3)


def test_an_error_has_its_path_and_errno_and_leaks_nothing(tmp_path, handle, monkeypatch):
    before = open_descriptors()
    with monkeypatch.context() as patch:
        fail_transfers(patch, errno.ENOSPC, from_offset=6 * BLOCK)
        with pytest.raises(OSError) as caught:
            handle.pwrite(placed(DATA, 1), tmp_path / "file")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path / "file"))
    with pytest.raises(IsADirectoryError):
        handle.pread(bytearray(1), tmp_path)
    assert open_descriptors() == before
    assert handle.pwrite(DATA, tmp_path / "file", validate=True) == len(DATA)


def test_validate_sees_a_write_that_was_lost(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(len(DATA)))
    monkeypatch.setattr(os, "pwrite", lambda fd, view, at: len(view))
    with pytest.raises(OSError, match="differ") as caught:
        AioHandle(engine="threads").pwrite(DATA, tmp_path / "file", validate=True)
    assert caught.value.errno == errno.EIO


def test_durable_syncs_the_file_and_its_folder(tmp_path, handle, monkeypatch):
    synced = record_syncs(monkeypatch)
    handle.pwrite(DATA, tmp_path / "file")
    assert not synced
    handle.pwrite(DATA, tmp_path / "file", durable=True)
    assert synced == [(tmp_path / "file").stat().st_ino, tmp_path.stat().st_ino]


def test_wait_counts_requests_that_share_a_file(tmp_path, handle):
    starts = range(0, len(DATA), 50_001)
    for start in starts:
        handle.async_pwrite(DATA[start : start + 50_001], tmp_path / "file", start)
    assert handle.wait() == len(starts)
    target = bytearray(len(DATA))
    future = handle.async_pread(target, tmp_path / "file")
    assert (handle.wait(), handle.wait(), future.result()) == (1, 0, len(DATA))
    assert target == DATA


def test_wait_raises_a_failure_once_after_all_have_ended(tmp_path, handle):
    handle.async_pread(bytearray(1), tmp_path / "missing")
    other = handle.async_pwrite(DATA, tmp_path / "file")
    with pytest.raises(FileNotFoundError, match="missing"):
        handle.wait()
    assert other.done()
    assert handle.wait() == 0


def test_a_request_returns_at_once_and_keeps_its_tensor_alive(tmp_path, monkeypatch):
    go, pwrite = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: go.wait(30) and pwrite(*args))
    with AioHandle(engine="threads") as handle:
        tensor = handle.new_cpu_locked_tensor(BLOCK).fill_(7)
        handle.free_cpu_locked_tensor(tensor)
        future = handle.async_pwrite(tensor, tmp_path / "file")
        del tensor
        assert not future.done()
        go.set()
    assert (tmp_path / "file").read_bytes() == b"\7" * BLOCK


@pytest.mark.parametrize("lockable", [True, False])
def test_a_locked_tensor_is_aligned_and_freed_once(monkeypatch, lockable):
    if not lockable:
        monkeypatch.setattr(system, "lock_pages", lambda view: False)
    with AioHandle() as handle:
        tensor = handle.new_cpu_locked_tensor(1000, torch.zeros(0, dtype=torch.float16))
        assert (tensor.dtype, tensor.numel()) == (torch.float16, 1000)
        assert tensor.data_ptr() % handle.alignment == 0
        handle.free_cpu_locked_tensor(tensor)
        with pytest.raises(ValueError, match="freed already"):
            handle.free_cpu_locked_tensor(tensor)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs /proc")
def test_pages_are_locked_until_the_handle_closes():
    def locked_kib():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmLck"))

    before = locked_kib()
    with AioHandle() as handle:
        tensor = handle.new_cpu_locked_tensor(PAGE)
        assert locked_kib() == before + tensor.nbytes // 1024
    assert locked_kib() == before


def test_a_used_handle_works_in_a_forked_child(tmp_path, handle):
    def write(name):
        handle.async_pwrite(placed(DATA, 1), tmp_path / name)
        assert handle.wait() == 1

    write("parent")
    assert succeeds_in_fork(lambda: write("child"))
    assert (tmp_path / "child").read_bytes() == DATA


def test_work_finishes_at_exit_and_torch_is_never_imported(tmp_path, engine):
    result = run_script(
        f"""
        import atexit, sys
        atexit.register(lambda: handle.pwrite(data, "at_exit"))
        import ckptmgr_aio
        handle = ckptmgr_aio.AioHandle(4096, engine={engine!r})
        data = b"x" * 1_000_001
        handle.async_pwrite(data, "pending")
        handle.async_pwrite(data, "no/folder")
        print("torch" in sys.modules, "numpy" in sys.modules)
        """,
        tmp_path,
    )
    assert result.stdout == "False False\n"
    assert "no/folder" in result.stderr
    for name in ("pending", "at_exit"):
        assert (tmp_path / name).read_bytes() == b"x" * 1_000_001
