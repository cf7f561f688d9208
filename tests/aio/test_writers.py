import errno
import io
import os
import struct
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr_aio import (
    AioHandle,
    FastFileReader,
    FastFileWriter,
    FastFileWriterConfig,
    MockFileWriter,
    PyFileWriter,
    system,
)
from ckptmgr_aio.buffers import MIB, PAGE
from tests.support.aio import (
    BLOCK,
    NOISE,
    fail_transfers,
    open_descriptors,
    placed,
    properties,
    record_syncs,
    succeeds_in_fork,
)

DATA = NOISE[: 10 * BLOCK + 77]
sizes = st.sampled_from([0, 1, PAGE - 1, PAGE, BLOCK, BLOCK + 1, MIB]) | st.integers(0, 3 * BLOCK)
calls = st.lists(st.tuples(st.sampled_from(["write", "tensors", "flush"]), sizes), max_size=8)


def as_tensor(data):
    return torch.frombuffer(placed(data), dtype=torch.uint8) if data else torch.empty(0)


def play(writer, calls):
    """Make `calls`, and return the bytes that they wrote."""
    expected = b""
    for number, (call, size) in enumerate(calls):
        data = NOISE[number : number + size]
        if call == "tensors":
            assert (
                writer.write_tensors([as_tensor(data), as_tensor(data[:3])]) == len(data[:3]) + size
            )
            data += data[:3]
        else:
            assert writer.write(data) == size
        if call == "flush":
            writer.flush()
        expected += data
        assert writer.tell() == len(expected)
    return expected


def small(handle, **options):
    return FastFileWriterConfig(handle=handle, buffer_size=3 * BLOCK, **options)


def write_parts(folder, writers, write, handle=None):
    paths = [folder / f"part{rank}" for rank in range(writers)]
    for rank, path in enumerate(paths):
        config = small(handle, num_parallel_writers=writers, writer_rank=rank)
        with FastFileWriter(path, config) as writer:
            result = write(writer)
    return paths, result


@pytest.mark.parametrize("double", [True, False])
@properties
@given(calls=calls)
def test_any_sequence_of_calls_gives_the_bytes_of_a_plain_file(tmp_path, handle, double, calls):
    with FastFileWriter(tmp_path / "file", small(handle, double_buffer=double)) as writer:
        expected = play(writer, calls)
    assert (tmp_path / "file").read_bytes() == expected


@properties
@given(calls=calls, writers=st.integers(1, 5))
def test_the_parts_of_parallel_writers_are_equal_and_join_to_the_whole(tmp_path, calls, writers):
    paths, expected = write_parts(tmp_path, writers, lambda writer: play(writer, calls))
    lengths = [path.stat().st_size for path in paths]
    assert max(lengths) - min(lengths) <= 1
    assert sum(lengths) < len(expected) + 128 * writers
    with FastFileReader(paths[::-1], buffer_size=4 * BLOCK) as reader:
        assert reader.read() == expected
        reader.seek(len(expected) // 3)
        assert reader.read(9999) == expected[len(expected) // 3 :][:9999]


def test_parts_that_do_not_make_a_whole_are_refused(tmp_path):
    paths, _ = write_parts(tmp_path, 3, lambda writer: writer.write(DATA))
    (tmp_path / "other").mkdir()
    others, _ = write_parts(tmp_path / "other", 3, lambda writer: writer.write(DATA[::-1]))
    before = open_descriptors()
    for given_paths, message in [
        (paths[:1], "one of 3 parts"),
        ([*paths[:2], paths[1]], "each part once"),
        ([*paths[:2], others[2]], "not parts of one file"),
        ([], "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            FastFileReader(given_paths)
    paths[0].write_bytes(paths[0].read_bytes()[1:])
    with pytest.raises(ValueError, match="part0 is a damaged part"):
        FastFileReader(paths)
    assert open_descriptors() == before


def test_the_part_of_a_writer_that_was_left_by_an_error_is_refused(tmp_path):
    paths, _ = write_parts(tmp_path, 2, lambda writer: writer.write(DATA))
    config = FastFileWriterConfig(num_parallel_writers=2)
    with pytest.raises(KeyError), FastFileWriter(paths[0], config) as writer:
        writer.write(DATA)
        raise KeyError
    with pytest.raises(ValueError, match="did not finish"):
        FastFileReader(paths)


@pytest.mark.parametrize("kind", [FastFileWriter, PyFileWriter])
class TestLikeAFile:
    @pytest.mark.parametrize("zipped", [True, False])
    def test_torch_save_writes_what_it_writes_to_any_file(self, tmp_path, kind, zipped):
        state, expected = {"a": torch.rand(300, 300), "b": [1, "x"]}, io.BytesIO()
        torch.save(state, expected, _use_new_zipfile_serialization=zipped)
        with kind(tmp_path / "file") as writer:
            torch.save(state, writer, _use_new_zipfile_serialization=zipped)
        assert (tmp_path / "file").read_bytes() == expected.getvalue()

    def test_a_longer_file_is_replaced_whole(self, tmp_path, kind):
        (tmp_path / "file").write_bytes(DATA)
        with kind(tmp_path / "file") as writer:
            writer.write(b"new")
        assert (tmp_path / "file").read_bytes() == b"new"

    def test_close_syncs_once_and_leaks_nothing(self, tmp_path, kind, monkeypatch):
        synced, before = record_syncs(monkeypatch), open_descriptors()
        writer = kind(tmp_path / "file")
        writer.write(DATA)
        writer.close()
        writer.close()
        assert synced == [(tmp_path / "file").stat().st_ino, tmp_path.stat().st_ino]
        assert open_descriptors() == before
        with pytest.raises(ValueError, match="closed"):
            writer.write(b"x")

    def test_sizes_and_storages_are_laid_out_as_in_the_legacy_form(self, tmp_path, kind):
        tensor = torch.arange(6, dtype=torch.int16)
        with kind(tmp_path / "file") as writer:
            writer.write_tensors([tensor[2:], tensor.untyped_storage()], save_size=True)
        data = tensor.numpy().tobytes()
        expected = struct.pack("<q", 4) + data[4:] + struct.pack("<q", 12) + data
        assert (tmp_path / "file").read_bytes() == expected
        assert (writer.stats.storages.count, writer.stats.storages.bytes) == (2, len(expected))

    def test_a_forked_child_leaves_the_file_to_its_parent(self, tmp_path, kind):
        def child():
            with pytest.raises(ValueError, match="fork"):
                writer.write(b"child")
            writer.close()

        with kind(tmp_path / "file") as writer:
            writer.write(b"one")
            assert succeeds_in_fork(child)
            writer.write(b"two")
        assert (tmp_path / "file").read_bytes() == b"onetwo"


def test_flush_shows_exactly_the_bytes_so_far(tmp_path, handle):
    with FastFileWriter(tmp_path / "file", small(handle)) as writer:
        writer.write(DATA)
        writer.flush()
        assert (tmp_path / "file").read_bytes() == DATA


def test_stats_tell_which_path_ran(tmp_path, handle, direct):
    with FastFileWriter(tmp_path / "file", small(handle)) as writer:
        writer.write(DATA[:100])
        writer.write(DATA[100:])
    stats = writer.stats
    assert (stats.writes.count, stats.writes.bytes, stats.fills.bytes) == (2, len(DATA), len(DATA))
    assert (stats.direct_writes.bytes, stats.slow_writes.bytes) == (len(DATA) - 77, 77)
    assert stats.writes.gb_per_s == pytest.approx(len(DATA) / stats.writes.seconds / 1e9)


def test_refused_direct_io_gives_the_same_bytes(tmp_path, handle, direct_refused):
    with FastFileWriter(tmp_path / "file", small(handle)) as writer:
        writer.write(DATA)
    assert (tmp_path / "file").read_bytes() == DATA
    assert (writer.stats.direct_writes.bytes, writer.stats.slow_writes.bytes) == (0, len(DATA))


def test_an_aligned_tensor_is_not_copied_and_is_free_after_the_call(tmp_path, handle):
    tensor = as_tensor(NOISE)
    with FastFileWriter(tmp_path / "file", small(handle)) as writer:
        writer.write_tensors([tensor])
        tensor.zero_()
    assert (tmp_path / "file").read_bytes() == NOISE
    assert writer.stats.fills.bytes == 0


@pytest.mark.parametrize("skip", [0, 3])
def test_a_pinned_tensor_is_the_buffer(tmp_path, handle, skip):
    pinned = handle.new_cpu_locked_tensor(2 * BLOCK)[skip:]
    with FastFileWriter(tmp_path / "file", small(handle, pinned_tensor=pinned)) as writer:
        writer.write(DATA)
    assert (tmp_path / "file").read_bytes() == DATA
    assert pinned.any()


def test_write_returns_while_earlier_blocks_drain(tmp_path, monkeypatch):
    go, pwrite = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: go.wait(30) and pwrite(*args))
    with (
        AioHandle(BLOCK, engine="threads") as handle,
        FastFileWriter(tmp_path / "file", small(handle)) as writer,
    ):
        writer.write(DATA[: 3 * BLOCK])
        assert writer.stats.direct_writes.count == writer.stats.slow_writes.count == 0
        go.set()
    assert (tmp_path / "file").read_bytes() == DATA[: 3 * BLOCK]


def test_a_failed_block_is_never_forgotten(tmp_path, handle, monkeypatch):
    before = open_descriptors()
    writer = FastFileWriter(tmp_path / "file", small(handle))
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*file"):
        fail_transfers(patch, errno.ENOSPC, from_offset=2 * BLOCK)
        writer.write(DATA)
        writer.flush()
    for call in (lambda: writer.write(b"x"), writer.close):
        with pytest.raises(OSError, match="No space"):
            call()
    assert open_descriptors() == before
    assert (tmp_path / "file").stat().st_size <= len(DATA)


def test_a_disk_too_full_to_preallocate_ahead_still_takes_the_file(tmp_path, handle, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "preallocate", full)
    with FastFileWriter(tmp_path / "file", small(handle)) as writer:
        writer.write(DATA)
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize(
    "options",
    [
        {"writer_rank": 1},
        {"num_parallel_writers": 0},
        {"buffer_size": "64MiB"},
        {"handle": 8},
        {"pinned_tensor": torch.zeros(8)},
    ],
)
def test_a_bad_config_is_named_before_the_file_is_touched(tmp_path, options):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        FastFileWriter(tmp_path / "file", FastFileWriterConfig(**options))
    assert (tmp_path / "file").read_bytes() == b"old"


def test_the_mock_counts_and_creates_nothing(tmp_path):
    state, expected = [torch.rand(1000)], io.BytesIO()
    torch.save(state, expected)
    with MockFileWriter(tmp_path / "file") as writer:
        torch.save(state, writer)
    assert writer.stats.writes.bytes == len(expected.getvalue())
    assert not list(tmp_path.iterdir())
