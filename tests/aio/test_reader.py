import errno
import io
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr_aio import FastFileReader
from tests.support.aio import (
    BLOCK,
    NOISE,
    fail_transfers,
    open_descriptors,
    properties,
    succeeds_in_fork,
)

DATA = NOISE[: 10 * BLOCK + 77]
amounts = st.sampled_from([0, 1, BLOCK, len(DATA)]) | st.integers(0, len(DATA) + 9)
calls = st.lists(st.tuples(st.sampled_from(["seek", "read", "readinto", "readline"]), amounts))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    return tmp_path / "file"


@pytest.fixture
def reader(path, handle):
    with FastFileReader(path, handle=handle, buffer_size=3 * BLOCK) as reader:
        yield reader


def outcome(file, call, amount):
    buffer = bytearray(amount)
    return getattr(file, call)(buffer if call == "readinto" else amount), buffer, file.tell()


@properties
@given(calls=calls)
def test_any_sequence_of_calls_reads_as_a_plain_file(reader, calls):
    plain = io.BytesIO(DATA)
    reader.seek(0)
    for call in calls:
        assert outcome(reader, *call) == outcome(plain, *call)


def test_reading_through_fetches_each_byte_once(reader, direct):
    assert b"".join(iter(lambda: reader.read(10_000), b"")) == DATA
    assert (reader.stats.direct_reads.bytes, reader.stats.slow_reads.bytes) == (10 * BLOCK, 77)


def test_seeking_counts_from_the_end_and_the_position(reader):
    assert reader.seek(-9, os.SEEK_END) == len(DATA) - 9
    assert reader.seek(4, os.SEEK_CUR) == len(DATA) - 5
    assert reader.read() == DATA[-5:]
    with pytest.raises(OSError, match="before the start"):
        reader.seek(-1)


def test_a_failed_read_names_the_path_and_can_be_tried_again(reader, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Input/output.*file"):
        fail_transfers(patch, errno.EIO, from_offset=4 * BLOCK)
        reader.read()
    reader.seek(0)
    assert reader.read() == DATA


def test_a_file_cut_short_meanwhile_raises(reader, path):
    os.truncate(path, BLOCK)
    with pytest.raises(EOFError, match="file ended early"):
        reader.read()


def test_a_forked_child_reads_on(reader):
    def child():
        assert reader.read() == DATA[2 * BLOCK :]

    reader.read(2 * BLOCK)
    assert succeeds_in_fork(child)


def test_close_leaks_nothing_and_ends_reading(path):
    before = open_descriptors()
    with FastFileReader(path) as reader:
        reader.read(1)
    reader.close()
    assert open_descriptors() == before
    with pytest.raises(ValueError, match="closed"):
        reader.read()
