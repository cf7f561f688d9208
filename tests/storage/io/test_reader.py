import errno
import os
import stat
import threading
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ckptmgr.config import MIB
from ckptmgr.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError
from ckptmgr.format.files import BLOCK, FileRecord, block_sums
from ckptmgr.storage.catalog.replica import open_replica
from ckptmgr.storage.io.progress import Progress
from ckptmgr_aio.cancel import CancelScope
from ckptmgr_aio.direct import DirectFile
from tests.support.fake import build_checkpoint
from tests.support.transfers import (
    Watched,
    blocks,
    claim,
    collect,
    flipped,
    load,
    make_transfer,
    noise,
    stored_bytes,
)

DATA = noise(9 * BLOCK + 123)
FILES = {"f": DATA, "files/o/a/b.txt": b"inner", "files/o/empty": b""}
CHECKPOINT = build_checkpoint(FILES)
RECORD = CHECKPOINT.record("f")


@pytest.fixture(params=["disk", "memory"])
def backend(request):
    return Watched(request.getfixturevalue(f"{request.param}_store").open())


@pytest.fixture
def remote(memory_store):
    return Watched(memory_store.sibling().open())


def reader_of(*copies, **options):
    return make_transfer(**options).reader(copies, Progress())


def outage(verb, path):
    raise StorageError("the store gave no answer")


points = st.integers(0, len(DATA)) | st.sampled_from(range(0, len(DATA), BLOCK))


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
@given(
    ranges=st.lists(st.tuples(points, points).map(sorted), max_size=5),
    block=st.sampled_from([4096, BLOCK, 4 * BLOCK, 8 * MIB]),
    share=st.booleans(),
)
def test_exactly_the_blocks_that_cover_the_ranges_come_once_each(
    backend, tmp_path, ranges, block, share
):
    if not backend.list("c"):
        CHECKPOINT.put(backend, "c")
    record = FileRecord("f", len(DATA), block_sums(DATA, block), block)
    transfer = make_transfer(tmp_path, memory_budget=2 * MIB)
    reader = transfer.reader([open_replica(backend, "c")], Progress(), share=share)
    assert collect(reader, [(record, ranges[:2]), (record, ranges[2:])]) == {
        ("f", at): DATA[at : at + block]
        for at in range(0, len(DATA), block)
        if any(max(start, at) < min(stop, at + block) for start, stop in ranges)
    }


def test_only_wanted_blocks_are_requested_and_adjacent_ones_together(remote):
    reader = reader_of(CHECKPOINT.put(remote, "c"))
    remote.calls.clear()
    collect(reader, [(RECORD, [(5, 6), (BLOCK + 1, 2 * BLOCK + 1), (7 * BLOCK, 7 * BLOCK + 1)])])
    assert sorted(remote.of("read")) == [("c/f", 0, 3 * BLOCK), ("c/f", 7 * BLOCK, 8 * BLOCK)]


def test_a_range_past_the_files_end_is_the_callers_mistake(backend):
    with pytest.raises(ValueError, match="no bytes from"):
        collect(reader_of(CHECKPOINT.put(backend, "c")), [(RECORD, [(0, len(DATA) + 1)])])


def test_a_sink_may_write_to_its_view_and_harms_neither_store_nor_cache(backend, tmp_path):
    replica, transfer = CHECKPOINT.put(backend, "c"), make_transfer(tmp_path)

    def scribble(record, offset, view):
        view[:] = bytes(len(view))

    reader = transfer.reader([replica], Progress())
    reader.read([(record, [(0, record.size)]) for record in reader.files()], scribble)
    files, stats = load(transfer, replica)
    assert (files, stats.bytes_downloaded) == (FILES, 0)


@pytest.mark.parametrize("error", [FileNotFoundError(), CorruptCheckpointError(), StorageError()])
def test_an_error_of_the_sink_is_not_taken_for_one_of_the_store(backend, remote, error):
    reader, calls = reader_of(CHECKPOINT.put(backend, "c"), CHECKPOINT.put(remote, "c")), []

    def sink(record, offset, view):
        calls.append(offset)
        raise error

    with pytest.raises(type(error)) as caught:
        reader.read([(RECORD, [(0, 1)])], sink)
    assert (caught.value, calls, reader.damaged) == (error, [0], [])


def test_as_many_downloads_are_in_flight_as_max_requests_says(remote):
    checkpoint = build_checkpoint({f"f{i}": b"x" for i in range(12)})
    reader = reader_of(checkpoint.put(remote, "c"), max_requests=4)
    together = threading.Barrier(4, timeout=30)
    remote.before = lambda verb, path: together.wait()
    collect(reader, [(checkpoint.record(f"f{i}"), [(0, 1)]) for i in range(12)])
    assert remote.most_calls == 4


def test_downloads_stay_within_the_budget(remote):
    replica = build_checkpoint({"f": blocks(64)}).put(remote, "c")
    remote.before, remote.most_bytes = lambda verb, path: time.sleep(0.005), 0
    assert load(make_transfer(memory_budget=MIB), replica)[0] == {"f": blocks(64)}
    assert 2 * remote.most_bytes < MIB


def test_a_local_read_reuses_a_few_buffers(disk_store):
    checkpoint, seen = build_checkpoint({"f": blocks(64)}), {}
    reader = reader_of(checkpoint.put(disk_store.open(), "c"), aio={"block_size": BLOCK})
    wanted = [(checkpoint.record("f"), [(0, 64 * BLOCK)])]
    reader.read(wanted, lambda record, offset, view: seen.update({id(view.obj): view.obj}))
    assert 1 <= len(seen) <= 8


def test_bytes_are_counted_by_where_they_came_from(disk_store, remote, tmp_path):
    def counts(replica):
        stats = load(make_transfer(tmp_path), replica)[1]
        return stats.bytes_read, stats.bytes_downloaded, stats.bytes_from_cache

    total = CHECKPOINT.manifest.nbytes
    assert counts(CHECKPOINT.put(disk_store.open(), "c")) == (total, 0, 0)
    assert not list(tmp_path.iterdir())
    assert counts(CHECKPOINT.put(remote, "c")) == (0, total, 0)
    assert counts(CHECKPOINT.put(remote, "c")) == (0, 0, total)


def test_a_cancelled_scope_stops_a_read(backend):
    def stop():
        raise RuntimeError("told to stop")

    reader = make_transfer().reader([CHECKPOINT.put(backend, "c")], Progress())
    with pytest.raises(RuntimeError, match="told to stop"):
        CancelScope(stop).run(reader.verify)


def test_sections_are_read_on_demand_and_once(remote):
    checkpoint = build_checkpoint({"s": b"shared"}, ranks=[{f"r{i}": b"own"} for i in range(3)])
    reader = reader_of(checkpoint.put(remote, "c"))
    remote.calls.clear()
    assert [record.name for record in reader.section(1).files] == ["r1"]
    assert [call[0] for call in remote.of("read")] == ["c/index.json", "c/index.00001.json"]
    assert list(reader.sections([2, 1])) == [2, 1]
    assert {record.name: record.size for record in reader.files()} == checkpoint.sizes
    assert len(remote.of("read")) == 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (flipped(DATA, 4 * BLOCK + 7), f"c/f fails its checksum in the block at byte {4 * BLOCK}"),
        (DATA[:-1], "c/f is cut short"),
        (b"", "c/f is cut short"),
        (None, "c/f is missing"),
    ],
    ids=["flipped", "cut", "emptied", "missing"],
)
def test_damage_is_named_on_every_store(store, data, message):
    backend = store.open()
    replica = CHECKPOINT.put(backend, "c")
    backend.remove("c/f")
    if data is not None:
        backend.write("c/f", data)
    with pytest.raises(CorruptCheckpointError, match=message):
        load(make_transfer(), replica)
    with pytest.raises(CorruptCheckpointError, match=message):
        reader_of(replica).verify()


def test_no_bad_byte_reaches_the_sink(backend):
    reader, calls = reader_of(CHECKPOINT.put(backend, "c")), []
    backend.write("c/f", flipped(DATA, 4 * BLOCK))
    with pytest.raises(CorruptCheckpointError):
        reader.read(
            [(RECORD, [(0, len(DATA))])], lambda _, at, view: calls.append((at, bytes(view)))
        )
    assert calls
    assert all(data == DATA[at : at + len(data)] for at, data in calls)


@pytest.mark.parametrize("check", ["verify", "check_sizes"])
@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("f", DATA + b"!", "too long"),
        ("f", DATA[:-1], "cut short"),
        ("files/o/empty", None, "missing"),
    ],
    ids=["long", "short", "missing"],
)
def test_a_wrong_size_is_damage(backend, check, name, data, message):
    replica = CHECKPOINT.put(backend, "c")
    backend.write("c/a stranger", b"ignored")
    getattr(reader_of(replica), check)()
    assert len(backend.of("list")) == 1
    backend.remove(f"c/{name}") if data is None else backend.write(f"c/{name}", data)
    with pytest.raises(CorruptCheckpointError, match=f"c/{name} is {message}"):
        getattr(reader_of(replica), check)()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink(path, path)])
def test_something_else_in_a_files_place_is_damage(disk_store, make):
    backend = disk_store.open()
    replica = CHECKPOINT.put(backend, "c")
    backend.remove("c/f")
    make(backend.local_path / "c/f")
    with pytest.raises(CorruptCheckpointError, match=r"c/f is (not a file|missing)"):
        load(make_transfer(), replica)


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize("use", ["read", "verify", "check_sizes"])
def test_a_checkpoint_that_goes_under_its_reader_is_no_damage(backend, use, replaced):
    reader = reader_of(CHECKPOINT.put(backend, "c"))
    reader.index()
    for name in ("manifest.json", "f"):
        backend.remove(f"c/{name}")
    if replaced:
        build_checkpoint({"f": b"another"}).put(backend, "c")
    with pytest.raises(CheckpointNotFoundError, match="was removed while"):
        collect(reader, [(RECORD, [(0, 1)])]) if use == "read" else getattr(reader, use)()


@pytest.mark.parametrize("spoil", [lambda data: flipped(data, 3 * BLOCK), lambda data: data[:-9]])
def test_bytes_spoilt_on_the_way_are_fetched_once_more(remote, spoil):
    reader, read = reader_of(CHECKPOINT.put(remote, "c")), remote.read
    remote.calls.clear()
    remote.read = lambda *args: read(*args) if remote.calls else spoil(read(*args))
    assert b"".join(collect(reader, [(RECORD, [(0, len(DATA))])]).values()) == DATA
    _, (_, start, stop) = remote.of("read")
    assert stop - start <= BLOCK


def test_verify_reads_the_store_and_not_the_cache(remote, tmp_path):
    replica, transfer = CHECKPOINT.put(remote, "c"), make_transfer(tmp_path)
    load(transfer, replica)
    for name in ("f", "index.json"):
        CHECKPOINT.put(remote, "c")
        remote.write(f"c/{name}", flipped(CHECKPOINT.files[name], 0))
        reader = transfer.reader([replica], Progress())
        reader.index()
        with pytest.raises(CorruptCheckpointError, match=f"{name} fails its checksum"):
            reader.verify()


def test_two_damaged_copies_make_one_whole(backend, remote, caplog):
    first, second = CHECKPOINT.put(backend, "c"), CHECKPOINT.put(remote, "c")
    backend.write("c/f", flipped(DATA, BLOCK))
    backend.remove("c/files/o/a/b.txt")
    remote.write("c/f", flipped(DATA, 2 * BLOCK))
    assert load(make_transfer(), first, second)[0] == FILES
    assert len(caplog.records) == 2
    reader = reader_of(first, second)
    reader.check_sizes()
    collect(reader, [(RECORD, [(0, len(DATA))])])
    assert reader.damaged == [first]
    with pytest.raises(CorruptCheckpointError):
        reader.verify()


def test_a_remote_mirror_of_a_local_run_goes_through_the_cache(disk_store, remote, tmp_path):
    copies = CHECKPOINT.put(disk_store.open(), "c"), CHECKPOINT.put(remote, "c")
    copies[0].backend.remove("c/f")
    for downloaded in (len(DATA), 0):
        files, stats = load(make_transfer(tmp_path), *copies)
        assert (files, stats.bytes_downloaded) == (FILES, downloaded)


def test_a_copy_that_gives_no_answer_is_asked_only_once(backend, remote):
    copies = CHECKPOINT.put(remote, "c"), CHECKPOINT.put(backend, "c")
    remote.before = outage
    remote.calls.clear()
    assert load(make_transfer(), *copies)[0] == FILES
    assert len(remote.calls) == 1


@pytest.mark.parametrize("use", ["read", "check_sizes"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_outage_is_never_reported_as_damage(backend, remote, order, use):
    reader = reader_of(*[CHECKPOINT.put(backend, "c"), CHECKPOINT.put(remote, "c")][::order])
    backend.remove("c/f")
    remote.before = outage
    with pytest.raises(StorageError, match="no answer"):
        collect(reader, [(RECORD, [(0, 1)])]) if use == "read" else reader.check_sizes([RECORD])


def test_a_failing_disk_is_no_damage(disk_store, monkeypatch):
    def fail(*args):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(DirectFile, "read", fail)
    with pytest.raises(StorageError, match=r"c/index\.json: Input/output error") as caught:
        reader_of(CHECKPOINT.put(disk_store.open(), "c")).index()
    assert caught.value.errno == errno.EIO


@pytest.mark.parametrize("prefix", ["files/o/", "files/o"])
def test_fetch_makes_private_copies(backend, tmp_path, prefix):
    records = [CHECKPOINT.record(name) for name in FILES if name.startswith(prefix)]
    reader_of(CHECKPOINT.put(backend, "c")).fetch(records, prefix, tmp_path / "o")
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {str(path.relative_to(tmp_path)): path.read_bytes() for path in paths} == {
        "o/a/b.txt": b"inner",
        "o/empty": b"",
    }
    assert {(stat.S_IMODE(p.stat().st_mode), p.stat().st_nlink) for p in paths} == {(0o600, 1)}


def test_fetch_follows_no_link_out_of_its_folder(disk_store, tmp_path):
    backend, record = disk_store.open(), CHECKPOINT.record("files/o/a/b.txt")
    reader = reader_of(CHECKPOINT.put(backend, "c"))
    outside, out = tmp_path / "outside", tmp_path / "out"
    (backend.local_path / "c/files/o/a").rename(outside)
    (backend.local_path / "c/files/o/a").symlink_to(outside)
    reader.fetch([record], "files/o/", out)
    (out / "a/b.txt").write_bytes(b"changed by deserialize")
    assert (outside / "b.txt").read_bytes() == b"inner"

    (tmp_path / "trap").mkdir()
    (tmp_path / "trap/a").symlink_to(outside)
    with pytest.raises(StorageError, match="not a folder"):
        reader.fetch([record], "files/o/", tmp_path / "trap")


@pytest.mark.parametrize("name", ["files/other/x", "files/o/", "files/o/../../x", "files/o//etc/x"])
def test_fetch_refuses_names_outside_its_prefix(backend, tmp_path, name):
    reader = reader_of(CHECKPOINT.put(backend, "c"))
    with pytest.raises(CorruptCheckpointError, match="which is not in"):
        reader.fetch([FileRecord(name, 0, b"")], "files/o/", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_copy_between_places_is_verified_and_identical(backend, store, tmp_path):
    target, transfer = store.sibling().open(), make_transfer(tmp_path, memory_budget=MIB)
    reader = transfer.reader([CHECKPOINT.put(backend, "c")], Progress())
    sources = [reader.source(record) for record in reader.files()]
    for folder in ("good", "bad"):
        claim(target, folder)
    assert transfer.write(target, "good", CHECKPOINT.id, sources, Progress()) == reader.files()
    assert {name: stored_bytes(target, f"good/{name}") for name in FILES} == FILES

    backend.write("c/f", flipped(DATA, len(DATA) - 1))
    transfer = make_transfer(memory_budget=MIB)
    source = transfer.reader([open_replica(backend, "c")], Progress()).source(RECORD)
    with pytest.raises(CorruptCheckpointError, match="c/f fails its checksum"):
        transfer.write(target, "bad", CHECKPOINT.id, [source], Progress())
