import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.files import (
    BLOCK,
    FileRecord,
    check_range,
    check_record,
    covering,
    describe,
    name_problem,
    spans,
)
from tests.support.damage import quickly
from tests.support.transfers import flipped, noise

DATA = noise(3 * BLOCK + 5)
RECORD = describe("f", DATA)
offsets = st.integers(0, len(DATA) - 1)


@quickly(50)
@given(offsets, st.integers(0, 7))
def test_any_flipped_bit_is_found_in_its_block(at, bit):
    start, stop = covering(RECORD, at, at + 1)
    check_range(RECORD, start, stop, DATA[start:stop], "c")
    with pytest.raises(CorruptCheckpointError, match=f"c/f fails .* at byte {start}$"):
        check_range(RECORD, 0, len(DATA), flipped(DATA, at, bit), "c")


@quickly(50)
@given(offsets, offsets, st.integers(1, 4 * BLOCK))
def test_spans_are_the_whole_blocks_around_a_range(a, b, size):
    start, stop = min(a, b), max(a, b) + 1
    cut = list(spans(RECORD, *covering(RECORD, start, stop), size))
    assert start - BLOCK < cut[0][0] <= start
    assert stop <= cut[-1][1] < stop + BLOCK
    assert [at for at, _ in cut[1:]] == [end for _, end in cut[:-1]]
    for at, end in cut:
        assert end - at <= max(size, BLOCK)
        check_range(RECORD, at, end, DATA[at:end], "c")


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../x", "a/../../x", "/etc/x", "a/", "a//b", "C:x", "..\\x", "a\0", "\udc80"],
)
def test_a_name_that_could_lead_outside_is_refused(name):
    with pytest.raises(CorruptCheckpointError, match="has a bad file"):
        check_record(describe(name, b""), "c")


@pytest.mark.parametrize("name", ["a", "files/o/..a/b..", "é [1] *.bin", "x" * 1024])
def test_an_odd_name_that_stays_inside_is_fine(name):
    assert name_problem(name) is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (FileRecord("x" * 1025, 0, b""), "longer than 1024"),
        (FileRecord("f", -1, b""), "does not fit"),
        (FileRecord("f", 1 << 60, bytes(16)), "does not fit"),
        (FileRecord("f", 1, bytes(17)), "does not fit"),
        *(
            (FileRecord("f", 1, bytes(16), block), "block size")
            for block in (0, -4096, 5000, 1 << 40)
        ),
    ],
)
def test_a_record_past_the_limits_is_refused(record, message):
    with pytest.raises(CorruptCheckpointError, match=message):
        check_record(record, "c")


@pytest.mark.parametrize("size", [0, BLOCK, 3 * BLOCK])
def test_intact_blocks_of_the_wrong_number_are_refused(size):
    with pytest.raises(CorruptCheckpointError, match=f"gave {size} of {2 * BLOCK}"):
        check_range(RECORD, 0, 2 * BLOCK, DATA[:size], "c")


def test_the_limits_of_a_record_are_exact():
    for block in (4096, 1 << 23):
        check_record(FileRecord("é" * 512, 1, bytes(16), block), "c")
    for name, block in [("é" * 513, 4096), ("f", 2048), ("f", 1 << 24)]:
        with pytest.raises(CorruptCheckpointError, match="has a bad file"):
            check_record(FileRecord(name, 1, bytes(16), block), "c")
