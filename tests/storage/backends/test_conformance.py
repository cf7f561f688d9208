"""What every backend promises, checked on every kind of store."""

import os
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from ckptmgr.errors import StorageError
from tests.support import drivers  # noqa: F401
from tests.support.stores import KINDS, Store

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture(
    params=[*KINDS, "versioned", "rclone", "mount", "mount-rename", "other-object", "other-rename"]
)
def place(request, tmp_path):
    if request.param.startswith("mount"):
        name = request.param.partition("-")[2] or "object"
        return Store("mount", str(tmp_path / "run"), backend=name)
    if request.param.startswith("other"):
        return Store("other", f"other://{tmp_path}/run", backend=request.param.partition("-")[2])
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def backend(place):
    with closing(place.open()) as backend:
        yield backend


def files(backend, folder=""):
    return {entry.name: entry.size for entry in backend.list(folder, recursive=True)}


def names(backend, folder=""):
    return {entry.name: entry.is_folder for entry in backend.list(folder)}


def test_what_is_absent_lists_as_empty_and_reads_as_not_found(backend):
    assert backend.list("") == backend.list("a/b", recursive=True) == ()
    for stop in (10, 0):
        with pytest.raises(FileNotFoundError):
            backend.read("a/b", 0, stop)
    backend.remove("a/b")
    backend.remove_folder("a")


def test_a_read_gives_the_range_or_as_much_as_there_is(backend):
    backend.write("a/file", DATA)
    backend.write("a/empty", b"")
    end = len(DATA)
    for start, stop in [(0, end), (1, 2), (7, 7), (999, 200_001), (end - 1, end + 1), (0, 1 << 40)]:
        assert backend.read("a/file", start, stop) == DATA[start:stop]
    assert backend.read("a/file", end, end + 5) == backend.read("a/file", end + 9, end + 10) == b""
    assert backend.read("a/empty", 0, 100) == b""


def test_a_read_into_memory_gives_the_same_and_keeps_no_hold_on_it(backend):
    backend.write("file", DATA)
    for start, size in [(999, 200_001), (7, 0), (len(DATA) - 1, 5), (len(DATA) + 9, 1)]:
        memory, expected = bytearray(size + 2), DATA[start : start + size]
        with memoryview(memory)[1:-1] as view:
            assert backend.read_into("file", start, view) == len(expected)
        assert memory == (b"\0" + expected).ljust(size + 2, b"\0")
        memory.clear()  # A BufferError if a view were still held.
    with pytest.raises(FileNotFoundError):
        backend.read_into("absent", 0, memoryview(bytearray(9)))


def test_a_write_replaces_and_keeps_no_hold_on_the_memory(backend):
    backend.write("file", DATA)
    memory = bytearray(DATA[:4000])
    with memoryview(memory) as view:
        backend.write("file", view.cast("f", (10, 100)))
    memory.clear()  # A BufferError if a view were still held.
    assert backend.read("file", 0, len(DATA)) == DATA[:4000]
    assert files(backend) == {"file": 4000}


def test_a_listing_has_names_sizes_and_times(backend):
    for path, size in {"top": 1, "a/one": 2, "a/b/two": 0, "ab/three": 4}.items():
        backend.write(path, bytes(size))
    assert names(backend) == {"top": False, "a": True, "ab": True}
    assert names(backend, "a") == {"one": False, "b": True}
    assert files(backend, "a") == {"one": 2, "b/two": 0}
    assert all(abs(e.modified - time.time()) < 120 for e in backend.list("", recursive=True))


def test_changes_by_another_client_are_seen_at_once(place, backend):
    with closing(place.open()) as other:
        assert files(backend) == {}
        other.write("a/file", b"1")
        assert (files(backend), backend.read("a/file", 0, 9)) == ({"a/file": 1}, b"1")
        other.write("a/file", b"22")
        assert (files(backend), backend.read("a/file", 0, 9)) == ({"a/file": 2}, b"22")
        other.remove("a/file")
        assert files(backend) == {}


@pytest.mark.parametrize("first", [b"first", b""])
def test_create_never_replaces(backend, first):
    backend.create("a/b/claim", first)
    with pytest.raises(FileExistsError):
        backend.create("a/b/claim", b"second")
    assert backend.read("a/b/claim", 0, 99) == first
    assert files(backend) == {"a/b/claim": len(first)}


def test_one_of_eight_racers_creates(place, backend):
    if place.kind == "other":
        pytest.skip("fsspec's own create checks and then writes")
    if not place.has_atomic_create:
        pytest.skip("this server supports one writer at a time")
    start = threading.Barrier(8)

    def race(path, racer):
        start.wait()
        with suppress(FileExistsError):
            backend.create(path, bytes([racer]) * 1000)
            return [racer]
        assert len(backend.read(path, 0, 2000)) == 1000
        return []

    with ThreadPoolExecutor(8) as pool:
        for path in ("0/claim", "1/claim", "2/claim"):
            [winner] = [n for won in pool.map(race, [path] * 8, range(8)) for n in won]
            assert backend.read(path, 0, 2000) == bytes([winner]) * 1000


def test_many_threads_share_one_backend(backend):
    def round_trip(number):
        backend.write(f"shared/{number}", DATA[number:100_000])
        return backend.read(f"shared/{number}", 0, len(DATA)) == DATA[number:100_000]

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(round_trip, range(24)))
    assert len(files(backend)) == 24


def test_names_are_literal(place):
    odd = ["run[1]/x", "run*/x", "a?b#c/x"] if place.kind != "other" else []
    odd += ["run1/x", "sp ace/é ü+%41&=~'@;,/x", " edge /x"]
    with closing(
        replace(place, url=f"{place.url}/é +%20{'[0]*' * (len(odd) > 3)}/").open()
    ) as backend:
        for path in odd:
            backend.write(path, path.encode())
        for index, path in enumerate(odd):
            assert set(files(backend)) == set(odd[index:])
            assert files(backend, path.removesuffix("/x")) == {"x": len(path.encode())}
            assert backend.read(path, 0, 99) == path.encode()
            if backend.copy(path, f"{path}y"):
                assert backend.read(f"{path}y", 0, 99) == path.encode()
                backend.remove(f"{path}y")
            backend.remove(path)
        assert not backend.url.endswith("/")


def test_parts_may_share_one_buffer(backend):
    def parts():
        buffer = bytearray(70_000)
        for start in range(0, len(DATA), len(buffer)):
            piece = DATA[start : start + len(buffer)]
            buffer[: len(piece)] = piece
            yield memoryview(buffer)[: len(piece)]

    backend.write_parts("a/file", len(DATA), parts())
    backend.write_parts("a/empty", 0, [])
    assert backend.read("a/file", 0, 1 << 20) == DATA
    assert files(backend) == {"a/file": len(DATA), "a/empty": 0}


def test_parts_that_fail_or_do_not_add_up_leave_no_file(backend):
    def failing():
        yield memoryview(DATA)
        raise FileNotFoundError("the source")

    with pytest.raises(FileNotFoundError, match="the source"):
        backend.write_parts("file", 2 * len(DATA), failing())
    for size in (len(DATA) - 1, len(DATA) + 1):
        with pytest.raises(StorageError, match=str(size)):
            backend.write_parts("file", size, [memoryview(DATA)])
    assert files(backend) == {}


def test_a_batch_deletes_only_its_files_or_leaves_them_to_remove(backend):
    paths = ["a/1", "a/b/2", "a/sp ace&<é>%41"]
    for path in (*paths, "a/kept"):
        backend.write(path, b"1")
    left = backend.remove_batch(paths)
    assert set(files(backend)) == {*left, "a/kept"}


def test_remove_folder_spares_files(backend):
    for path in ("a/kept/file", "a/b/c/file"):
        backend.write(path, b"1")
    backend.remove("a/b/c/file")
    backend.remove_folder("a")
    assert names(backend, "a") == {"kept": True}
    backend.remove("a/kept/file")
    backend.remove_folder("a")
    assert names(backend) == {}


def test_a_copy_outlives_its_source(place, backend):
    backend.write("old/file", DATA)
    if backend.renames:
        backend.create("new/claim", b"")
    copied = backend.copy("old/file", "new/file")
    can_copy = place.kind not in ("sftp", "outside", "other") and "moto-locked" not in place.url
    assert copied == can_copy
    if copied:
        backend.write("old/file", b"changed")
        backend.remove("old/file")
        assert backend.read("new/file", 0, 1 << 20) == DATA
        with pytest.raises(StorageError):
            backend.copy("old/file", "new/second")


def test_a_folder_is_brought_back_only_where_folders_are_not_real(backend):
    if not backend.renames:
        backend.write("gone/file", b"1", parents=False)
        assert files(backend) == {"gone/file": 1}
        return
    with pytest.raises(FileNotFoundError):
        backend.write("gone/file", b"1", parents=False)
    with pytest.raises(FileNotFoundError):
        backend.write_parts("gone/file", 1, [memoryview(b"1")], parents=False)
    assert names(backend) == {}
    backend.write("file", b"1")
    with suppress(StorageError):
        backend.copy("file", "gone/file")
    assert list(names(backend)) == ["file"]


@pytest.mark.parametrize("place", ["disk", "sftp", "other-rename"], indirect=True)
def test_rename_moves_a_folder_and_never_onto_files(backend):
    for path in ("a.tmp/sub/file", "b.tmp/file", "empty/file"):
        backend.write(path, b"1")
    backend.remove("empty/file")
    backend.rename("a.tmp", "a")
    with pytest.raises(FileExistsError):
        backend.rename("b.tmp", "a")
    with pytest.raises(FileNotFoundError):
        backend.rename("a.tmp", "c")
    backend.rename("b.tmp", "empty")
    assert set(files(backend)) == {"a/sub/file", "empty/file"}


def test_it_works_after_close_and_after_pickling(backend):
    backend.write("file", b"1")
    backend.close()
    assert backend.read("file", 0, 9) == b"1"
    with closing(pickle.loads(pickle.dumps(backend))) as reusable_shard:
        assert (type(reusable_shard), reusable_shard.url, reusable_shard.read("file", 0, 9)) == (
            type(backend),
            backend.url,
            b"1",
        )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_works_on_both_sides_of_a_fork(backend):
    backend.write("parent", b"1")
    if (child := os.fork()) == 0:
        status = 1
        try:
            backend.write("child", backend.read("parent", 0, 9))
            status = backend.read("child", 0, 9) != b"1"
            backend.close()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert backend.read("parent", 0, 9) == b"1"


def test_a_temporary_folder_is_private_and_removed(backend):
    with pytest.raises(KeyError), backend.temporary_folder() as folder:
        (folder / "file").write_bytes(b"1")
        assert folder.stat().st_mode & 0o077 == 0
        raise KeyError
    assert not folder.exists()
