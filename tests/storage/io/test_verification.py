"""Each step of a reader's verification, alone: no other check would catch these faults."""

import errno
import os

import pytest

from ckptmgr.config import MIB
from ckptmgr.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError
from ckptmgr.format.files import BLOCK, describe
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.requests import ReadRequest
from ckptmgr_aio.direct import DirectFile
from tests.support.fake import build_checkpoint
from tests.support.transfers import Watched, collect, flipped, make_transfer, noise

CHECKPOINT = build_checkpoint({"a": b"first", "b": b"second", "o/empty": b""}, ranks=[{"r": b"0"}])


@pytest.fixture
def copies(disk_store, memory_store):
    return [CHECKPOINT.put(Watched(store.open()), "c") for store in (disk_store, memory_store)]


def reader_of(*copies):
    return make_transfer().reader(copies, Progress())


def read(reader, name, start=0, stop=1):
    return collect(reader, [(CHECKPOINT.record(name), [(start, stop)])])


def test_a_long_offer_passes_on_all_but_its_bad_blocks():
    data, bad = noise(3 * MIB + 5), [3 * BLOCK, 2 * MIB + 2 * BLOCK]
    sunk, kept = bytearray(len(data)), bytearray(len(data))

    def into(target):
        return lambda _, at, view: target.__setitem__(slice(at, at + len(view)), view)

    request = ReadRequest(describe("f", data), BLOCK, len(data), into(sunk))
    spoilt = memoryview(flipped(flipped(data, bad[0]), bad[1]))[BLOCK:]
    assert request.offer(BLOCK, len(data), spoilt, "c", into(kept)) == len(data) - 3 * BLOCK
    assert request.missing == [(at, at + BLOCK) for at in bad]
    expected = bytearray(data)
    for at in (0, *bad):
        expected[at : at + BLOCK] = bytes(BLOCK)
    assert sunk == kept == expected


@pytest.mark.parametrize(("start", "stop"), [(-1, 1), (2, 1)])
def test_a_negative_or_reversed_range_is_refused(copies, start, stop):
    with pytest.raises(ValueError, match="no bytes from"):
        read(reader_of(*copies), "a", start, stop)


@pytest.mark.parametrize("name", ["a", "b", "r", "index.00000.json"])
@pytest.mark.parametrize("which", [0, 1])
def test_verify_finds_a_flipped_bit_in_any_file_of_any_copy(copies, which, name):
    copies[which].backend.write(f"c/{name}", flipped(CHECKPOINT.files[name], 0))
    with pytest.raises(CorruptCheckpointError, match=f"{name} fails its checksum"):
        reader_of(*copies).verify()


@pytest.mark.parametrize("name", ["index.json", "index.00000.json"])
def test_an_index_file_that_is_too_long_is_damage(copies, name):
    copies[0].backend.write(f"c/{name}", CHECKPOINT.files[name] + b" ")
    with pytest.raises(CorruptCheckpointError, match=f"{name} is too long"):
        reader_of(copies[0]).check_sizes()


def test_check_sizes_names_the_file_that_no_copy_has(copies):
    copies[0].backend.remove("c/a")
    copies[1].backend.remove("c/b")
    reader_of(*copies).check_sizes()
    copies[0].backend.remove("c/b")
    with pytest.raises(CorruptCheckpointError, match="c/b is missing"):
        reader_of(*copies).check_sizes()


def test_fetch_notices_that_an_empty_file_is_missing(copies, tmp_path):
    copies[0].backend.remove("c/o/empty")
    with pytest.raises(CorruptCheckpointError, match="o/empty is missing"):
        reader_of(copies[0]).fetch([CHECKPOINT.record("o/empty")], "o/", tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("a", "two different files"), ("a/b/c", "as a file and as a folder")]
)
def test_sections_whose_files_clash_are_damage(memory_store, tmp_path, name, message):
    checkpoint = build_checkpoint({"a": b"shared"}, ranks=[{name: b"own"}])
    reader = reader_of(checkpoint.put(memory_store.open(), "c"))
    with pytest.raises(CorruptCheckpointError, match=message):
        reader.files()
    with pytest.raises(CorruptCheckpointError, match=message):
        reader.fetch([*reader.index().shared.files, *reader.section(0).files], "", tmp_path)


def test_a_lost_file_beside_a_damaged_manifest_is_damage_and_no_removal(copies):
    copies[0].backend.remove("c/a")
    copies[0].backend.write("c/manifest.json", b"{")
    with pytest.raises(CorruptCheckpointError, match="c/a is missing"):
        read(reader_of(copies[0]), "a")


def test_a_copy_that_gives_no_answer_is_not_called_damaged(copies):
    def outage(verb, path):
        raise StorageError("no answer")

    copies[1].backend.before = outage
    reader = reader_of(*copies[::-1])
    assert read(reader, "a") == {("a", 0): b"first"}
    assert not reader.damaged


def test_a_stale_file_is_a_removal_only_if_the_manifest_is_gone(copies, monkeypatch):
    def stale(*args):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(DirectFile, "read", stale)
    copies[1].backend.remove("c/a")
    with pytest.raises(StorageError):
        read(reader_of(*copies[::-1]), "a")
    copies[0].backend.remove("c/manifest.json")
    with pytest.raises(CheckpointNotFoundError):
        read(reader_of(copies[0]), "a")
