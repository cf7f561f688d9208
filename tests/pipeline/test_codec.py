"""The codec and the reassembly of frames, with no store: any bytes, any cuts, any damage."""

import subprocess
import sys
import tracemalloc
from itertools import pairwise

import msgspec
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr import CheckpointConfig, CorruptCheckpointError
from ckptmgr.format.files import check_record, describe
from ckptmgr.format.frames import FRAME, pack_lengths, starts_of
from ckptmgr.pipeline.codec import encode
from ckptmgr.pipeline.load.decompressing import Decompressor
from ckptmgr.storage.io.compressing import CompressedSource, compressed
from ckptmgr.storage.io.resources import IOResources
from ckptmgr.storage.io.sources import MemorySource
from tests.support.damage import mutated_bytes, quickly

RANDOM = np.random.default_rng(0)
STRETCHES = {
    "zeros": bytes(2 * FRAME),
    "noise": RANDOM.bytes(2 * FRAME),
    "floats": RANDOM.standard_normal(FRAME // 2, np.float32).tobytes(),
    "text": b"checkpoint " * (FRAME // 5),
}


@pytest.fixture(params=["many frames a call", "one frame a call"])
def either_build(request, monkeypatch):
    if request.param == "one frame a call":
        monkeypatch.setattr(zstandard, "backend_features", set())


def store(plain, widths):
    source = CompressedSource(MemorySource("shard", plain), widths, encode)
    with compressed(IOResources(CheckpointConfig(memory_budget="2MiB")), source) as (file, frames):
        stored = bytearray(file.size)
        file.fill(memoryview(stored), 0)
    return msgspec.structs.replace(describe("shard", stored), frames=frames), bytes(stored)


def restore(record, stored, ranges=None, cuts=(), shuffle=list):
    """By offset, the plain bytes that come of `stored`, when it arrives cut at `cuts`."""
    check_record(record, "here")
    decompressor = Decompressor([(record, ranges or [(0, record.plain.size)])], "here")
    found = {}

    def sink(_, offset, view):
        for at in range(0, len(view), FRAME):
            assert offset + at not in found
            found[offset + at] = bytes(view[at : at + FRAME])

    parts = pairwise(sorted({0, len(stored), *cuts}))
    ((_, needed),) = decompressor.stored
    for start, stop in shuffle([*parts]):
        if any(start < b and a < stop for a, b in needed):
            decompressor.take(sink, record, start, memoryview(stored)[start:stop])
    return found


@quickly(60)
@given(data=st.data())
def test_any_range_comes_back_however_its_stored_bytes_are_cut(either_build, data):
    stretch = st.tuples(st.sampled_from(list(STRETCHES)), st.integers(1, 2 * FRAME))
    plain = b"".join(STRETCHES[k][:n] for k, n in data.draw(st.lists(stretch, min_size=1)))
    count = -(-len(plain) // FRAME)
    widths = data.draw(st.lists(st.sampled_from([1, 2, 4, 8]), min_size=count, max_size=count))
    record, stored = store(plain, bytes(widths))
    assert len(stored) <= len(plain)
    ends = st.lists(st.integers(0, len(plain)), min_size=2, max_size=2, unique=True).map(sorted)
    ranges = data.draw(st.lists(ends, min_size=1, max_size=3))
    cuts = data.draw(
        st.lists(st.integers(0, len(stored)) | st.sampled_from(starts_of(record.frames)))
    )
    found = restore(record, stored, ranges, cuts, lambda parts: data.draw(st.permutations(parts)))
    starts = {at for a, b in ranges for at in range(a - a % FRAME, b, FRAME)}
    assert found == {at: plain[at : at + FRAME] for at in starts}


def test_zeros_cost_next_to_nothing_and_noise_is_stored_as_it_is(either_build):
    assert len(store(bytes(64 * FRAME), b"\4" * 64)[1]) < 64 * FRAME / 1000
    assert store(STRETCHES["noise"], b"\4\4")[1] == STRETCHES["noise"]
    assert len(store(STRETCHES["floats"], b"\4\4")[1]) < 0.85 * 2 * FRAME


@quickly(100)
@given(data=st.data())
def test_a_malformed_frame_under_a_valid_checksum_is_damage_or_has_its_size(either_build, data):
    plain = STRETCHES[data.draw(st.sampled_from(["zeros", "floats", "text"]))][:FRAME]
    record, stored = store(plain, b"\4")
    head = data.draw(mutated_bytes(stored[:40]))
    forged = head + stored[40:] if data.draw(st.booleans()) else stored[:-9] + head
    frames = msgspec.structs.replace(record.frames, lengths=pack_lengths([len(forged)]))
    try:
        found = restore(msgspec.structs.replace(describe("shard", forged), frames=frames), forged)
    except CorruptCheckpointError:
        return
    assert {at: len(part) for at, part in found.items()} == {0: FRAME}


@pytest.mark.parametrize("claims_its_size", [True, False])
def test_a_frame_that_holds_too_much_is_refused_before_memory_is_taken(
    either_build, claims_its_size
):
    forged = zstandard.ZstdCompressor(write_content_size=claims_its_size).compress(bytes(1 << 24))
    frames = store(bytes(FRAME), b"\1")[0].frames
    frames = msgspec.structs.replace(frames, lengths=pack_lengths([len(forged)]))
    record = msgspec.structs.replace(describe("shard", forged), frames=frames)
    tracemalloc.start()
    try:
        with pytest.raises(CorruptCheckpointError, match="does not claim to hold 65536 bytes"):
            restore(record, forged)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"size": 1 << 50}, "number of its checksums"),
        ({"size": 3 * FRAME, "block": 1 << 23, "sums": bytes(16)}, "number of its frames"),
        ({"size": 0, "sums": b"", "widths": b"", "lengths": b""}, "number of its frames"),
        ({"size": 2 * FRAME - 1}, "impossible width"),
        ({"widths": b"\3\4"}, "impossible width"),
        ({"widths": b"\0\4"}, "impossible length"),
        ({"widths": b"\4\0"}, "impossible length"),
        ({"lengths": pack_lengths([50, 1 << 31])}, "do not add up"),
        ({"lengths": pack_lengths([0, 100])}, "impossible length"),
    ],
)
def test_a_table_of_frames_that_does_not_fit_its_file_is_damage(change, problem):
    frames = store(bytes(2 * FRAME), b"\4\4")[0].frames
    frames = msgspec.structs.replace(frames, lengths=pack_lengths([50, 50]))
    record = msgspec.structs.replace(describe("shard", bytes(100)), frames=frames)
    check_record(record, "here")
    changed = msgspec.structs.replace(record, frames=msgspec.structs.replace(frames, **change))
    with pytest.raises(CorruptCheckpointError, match=problem):
        check_record(changed, "here")


def test_the_writer_process_compresses_without_torch():
    code = (
        "import sys, ckptmgr.pipeline.save.worker, ckptmgr.pipeline.codec as codec;"
        "codec.encode(memoryview(bytes(99)), b'\\1', memoryview(bytearray(99)));"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
