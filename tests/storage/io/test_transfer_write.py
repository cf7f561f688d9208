import errno
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

from ckptmgr.config import MIB
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.format.files import BLOCK, describe
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.sources import FileSource, MemorySource
from ckptmgr_aio.buffers import address_of, aligned_buffer
from ckptmgr_aio.cancel import CancelScope
from tests.support.transfers import (
    Watched,
    blocks,
    claim,
    load,
    make_transfer,
    noise,
    save,
    stored_bytes,
)

ID = "0" * 32
SIZES = [0, 1, 4096, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK + 17]
FILES = {
    f"files/a b/é[{size}].bin" if size % 2 else f"f{size}": noise(size, size) for size in SIZES
}


@pytest.fixture(params=["disk", "memory"])
def backend(request):
    backend = request.getfixturevalue(f"{request.param}_store").open()
    claim(backend, "c")
    return backend


def in_aligned_memory(name, data):
    memory = aligned_buffer(len(data))
    memory[:] = data
    return MemorySource(name, memory)


class Hooked(MemorySource):
    def __init__(self, name, data, hook):
        super().__init__(name, data)
        self.memory, self._hook = None, hook

    def fill(self, view, offset):
        self._hook(offset)
        super().fill(view, offset)


def test_files_of_every_size_come_back_from_every_store(store, tmp_path):
    backend = store.open()
    saved = save(make_transfer(tmp_path), backend, "c", FILES)
    assert saved.records[:-1] == [describe(name, data) for name, data in FILES.items()]
    assert load(make_transfer(), saved.replica)[0] == FILES
    make_transfer().reader([saved.replica], Progress()).verify()


@pytest.mark.parametrize("source", [MemorySource, in_aligned_memory])
@pytest.mark.parametrize(
    "options",
    [
        {"writer": {"type": "python"}},
        {"writer": {"io_buffer_size": 2 * BLOCK, "io_multiplier": 3}},
        {"writer": {"io_buffer_size": 2 * BLOCK, "io_buffer_double": False}},
        {"aio": {"block_size": BLOCK, "queue_depth": 2}},
        {"memory_budget": MIB, "max_requests": 1},
    ],
)
def test_every_setting_stores_the_same_bytes(backend, tmp_path, options, source):
    sources = [source(name, data) for name, data in FILES.items()]
    records = make_transfer(tmp_path, **options).write(backend, "c", ID, sources, Progress())
    assert records == [describe(name, data) for name, data in FILES.items()]
    assert {name: stored_bytes(backend, f"c/{name}") for name in FILES} == FILES


def test_bytes_are_counted_by_where_they_went(disk_store, memory_store, tmp_path):
    def counts(store, cache_dir):
        saved = save(make_transfer(cache_dir), store.open(), str(bool(cache_dir)), FILES)
        total = saved.replica.manifest.nbytes
        return saved.stats.bytes_written / total, saved.stats.bytes_uploaded / total

    assert counts(disk_store, tmp_path) == (1, 0)
    assert counts(memory_store, tmp_path) == (1, 1)
    assert counts(memory_store, False) == (0, 1)


def test_the_mock_writer_hashes_and_stores_nothing(backend, tmp_path):
    transfer = make_transfer(tmp_path / "cache", writer={"type": "mock"})
    sources = [MemorySource(name, data) for name, data in FILES.items()]
    records = transfer.write(backend, "c", ID, sources, Progress())
    assert records == [describe(name, data) for name, data in FILES.items()]
    assert [entry.name for entry in backend.list("c")] == ["claim.json"]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("kind", ["fast", "python"])
@pytest.mark.parametrize("source", [MemorySource, in_aligned_memory])
def test_every_file_and_folder_is_synced(disk_store, monkeypatch, kind, source):
    backend, synced = disk_store.open(), set()
    claim(backend, "c")
    for call in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, call, lambda fd: synced.add(os.fstat(fd).st_ino), raising=False)
    sources = [source(name, data) for name, data in FILES.items()]
    make_transfer(writer={"type": kind}).write(backend, "c", ID, sources, Progress())
    top = backend.local_path / "c"
    made = {path.stat().st_ino for path in [top, *top.rglob("*")] if path.name != "claim.json"}
    assert made <= synced


@pytest.mark.parametrize("name", ["shard", "files/a/b"])
@pytest.mark.parametrize("kind", ["disk", "sftp"])
def test_a_claims_folder_that_was_taken_away_is_not_made_again(request, kind, name):
    backend = request.getfixturevalue(f"{kind}_store").open()
    claim(backend, "other")
    with pytest.raises(StorageError, match="taken") as caught:
        make_transfer().write(backend, "taken", ID, [MemorySource(name, b"x")], Progress())
    assert caught.value.errno == errno.ENOENT
    assert [entry.name for entry in backend.list("")] == ["other"]


@pytest.mark.parametrize("kind", ["fast", "python"])
def test_a_full_disk_is_named_with_its_path_and_errno(disk_store, monkeypatch, kind):
    backend = disk_store.open()
    claim(backend, "c")

    def full(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for call in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, call, full, raising=False)
    with pytest.raises(StorageError, match=r"c/shard: No space left") as caught:
        make_transfer(writer={"type": kind}).write(
            backend, "c", ID, [MemorySource("shard", blocks(2))], Progress()
        )
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.parametrize("names", [["../x"], ["/x"], ["a//b"], ["a\\b"], ["a", "a"]])
def test_names_that_no_reader_would_accept_are_refused_first(backend, names):
    sources = [MemorySource(name, b"x") for name in ["fine", *names]]
    with pytest.raises(ConfigError, match="Cannot store"):
        make_transfer().write(backend, "c", ID, sources, Progress())
    assert [entry.name for entry in backend.list("", recursive=True)] == ["c/claim.json"]


@pytest.mark.parametrize(("before", "after"), [(9, 5), (9, 12), (0, 3), (3 * BLOCK, BLOCK)])
def test_a_file_that_changes_size_under_the_save_fails_it(backend, tmp_path, before, after):
    path = tmp_path / "growing"
    path.write_bytes(noise(before))
    source = FileSource("f", path)
    path.write_bytes(noise(after))
    with pytest.raises(StorageError, match=f"growing changed from {before} to {after} bytes"):
        make_transfer().write(backend, "c", ID, [source], Progress())


def test_a_missing_source_file_is_named(tmp_path):
    with pytest.raises(StorageError, match="absent: No such file"):
        FileSource("f", tmp_path / "absent")


def test_a_file_too_large_for_the_budget_streams_into_store_and_cache(store, tmp_path):
    backend, data = Watched(store.open()), noise(6 * MIB + 5)
    transfer = make_transfer(tmp_path, memory_budget=4 * MIB)
    saved = save(transfer, backend, "c", {"files/huge": data})
    assert load(make_transfer(), saved.replica)[0] == {"files/huge": data}
    if backend.local_path is None:
        assert backend.of("write_parts") == [("c/files/huge",)]
        assert load(transfer, saved.replica)[1].bytes_downloaded == 0


def test_aligned_memory_is_uploaded_and_cached_with_no_copy(memory_store, tmp_path):
    backend, seen = memory_store.open(), []
    backend.write = lambda path, data, parents: seen.append(address_of(data))
    source = in_aligned_memory("f", blocks(3))
    source.fill = None
    transfer = make_transfer(tmp_path)
    transfer.write(backend, "c", ID, [source], Progress())
    assert seen == [address_of(source.memory)]
    assert (transfer.cache.folder(ID) / "f").read_bytes() == blocks(3)


def test_as_many_uploads_are_in_flight_as_max_requests_says(memory_store):
    together = threading.Barrier(4, timeout=30)
    backend = Watched(memory_store.open(), lambda verb, path: together.wait())
    sources = [MemorySource(f"f{i}", b"x") for i in range(12)]
    make_transfer(max_requests=4).write(backend, "c", ID, sources, Progress())
    assert backend.most_calls == 4


def test_uploads_and_the_drivers_copies_stay_within_the_budget(memory_store):
    backend = Watched(memory_store.open(), lambda verb, path: time.sleep(0.01))
    sources = [Hooked(f"f{i}", blocks(4), lambda offset: None) for i in range(24)]
    make_transfer(memory_budget=2 * MIB).write(backend, "c", ID, sources, Progress())
    assert len(backend.of("write")) == 24
    assert 3 * backend.most_bytes <= 2 * MIB


def test_the_budget_is_charged_what_the_backend_takes(memory_store):
    together = threading.Barrier(4, timeout=30)
    backend = Watched(memory_store.open(), lambda verb, path: together.wait())
    backend.memory_to_write = lambda nbytes: nbytes // 2
    sources = [in_aligned_memory(f"f{i}", blocks(8)) for i in range(8)]
    make_transfer(memory_budget=2 * MIB, max_requests=4).write(
        backend, "c", ID, sources, Progress()
    )
    assert backend.most_calls == 4


def test_a_load_frees_the_buffers_of_the_last_save_where_it_needs_the_room(memory_store):
    transfer, buffers = make_transfer(memory_budget=4 * MIB, max_requests=8), []

    class Noted(MemorySource):
        def fill(self, view, offset):
            buffers.append(weakref.ref(view.obj))

    replica = save(make_transfer(), memory_store.open(), "c", {"f": blocks(64)}).replica
    source = Noted("g", b"-" + blocks(8))
    transfer.write(replica.backend, "d", ID, [source], Progress())
    transfer.reader([replica], Progress()).index()
    assert buffers[0]() is not None
    load(transfer, replica)
    assert buffers[0]() is None


def test_the_cache_is_written_while_the_upload_runs(memory_store, tmp_path):
    transfer = make_transfer(tmp_path)
    cached = transfer.cache.folder(ID) / "f"

    def wait_for_the_cache(verb, path):
        deadline = time.monotonic() + 30
        while not cached.exists():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    backend = Watched(memory_store.open(), wait_for_the_cache)
    transfer.write(backend, "c", ID, [MemorySource("f", blocks(2))], Progress())
    assert cached.read_bytes() == stored_bytes(backend, "c/f")


@pytest.mark.parametrize("count", [1, 3])
def test_io_multiplier_is_how_many_files_are_open_at_once(disk_store, count):
    backend, together, crowd = disk_store.open(), threading.Barrier(count, timeout=30), []
    claim(backend, "c")

    def meet(offset):
        together.wait()
        crowd.append(len(os.listdir(backend.local_path / "c")) - 1)
        together.wait()

    sources = [Hooked(f"f{i}", b"x", meet) for i in range(2 * count)]
    make_transfer(writer={"io_multiplier": count}).write(backend, "c", ID, sources, Progress())
    assert crowd == [count] * count + [2 * count] * count


@pytest.mark.parametrize("error", [RuntimeError("no bytes"), KeyboardInterrupt()])
def test_after_a_failure_nothing_runs_and_the_next_save_works(backend, tmp_path, error):
    running, started = [], threading.Event()

    def slow(offset):
        running.append(offset)
        started.set()
        time.sleep(0.05)
        running.pop()

    def fail(offset):
        started.wait(30)
        raise error

    sources = [Hooked("slow", blocks(4), slow), Hooked("bad", blocks(4), fail)]
    sources += [Hooked(f"later{i}", b"x", slow) for i in range(50)]
    transfer = make_transfer(tmp_path, max_requests=2, writer={"io_multiplier": 2})
    with pytest.raises(type(error)) as caught:
        transfer.write(backend, "c", ID, sources, Progress())
    assert caught.value is error
    assert not running
    assert len(backend.list("c")) < 50
    assert load(transfer, save(transfer, backend, "d", FILES).replica)[0] == FILES


def test_ctrl_c_waits_for_the_uploads_in_flight(memory_store):
    once = threading.Lock()

    def interrupt(verb, path):
        if threading.current_thread() is not threading.main_thread() and once.acquire(False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)

    backend = Watched(memory_store.open(), interrupt)
    sources = [MemorySource(f"f{i}", b"x") for i in range(200)]
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            make_transfer(max_requests=4).write(backend, "c", ID, sources, Progress())
    finally:
        signal.signal(signal.SIGINT, old)
    calls = len(backend.calls)
    time.sleep(0.2)
    assert len(backend.calls) == calls < 200


def test_a_cancelled_scope_stops_a_save_between_blocks(backend):
    filled = []

    def stop():
        if filled:
            raise RuntimeError("told to stop")

    transfer = make_transfer(memory_budget=MIB, aio={"block_size": BLOCK, "queue_depth": 1})
    with pytest.raises(RuntimeError, match="told to stop"):
        CancelScope(stop).run(
            transfer.write, backend, "c", ID, [Hooked("f", blocks(64), filled.append)], Progress()
        )
    assert len(filled) <= 4


def test_the_bar_moves_once_for_each_byte(backend, tmp_path):
    progress, moves, transfer = Progress(), [], make_transfer(tmp_path)
    progress.advance = moves.append
    sources = [MemorySource("a", blocks(3)), in_aligned_memory("b", noise(2 * MIB + 1))]
    transfer.write(backend, "c", ID, sources, progress)
    assert sum(moves) == sum(source.size for source in sources)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_many_saves_and_loads_leak_no_descriptor(backend, tmp_path):
    transfer = make_transfer(tmp_path)
    load(transfer, save(transfer, backend, "first", FILES).replica)
    before = len(os.listdir("/proc/self/fd"))
    for i in range(10):
        load(transfer, save(transfer, backend, f"n{i}", {"f": blocks(2, i)}).replica, share=True)
        with pytest.raises(ZeroDivisionError):
            transfer.write(
                backend, f"n{i}", ID, [Hooked("g", blocks(2), lambda at: 1 / 0)], Progress()
            )
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_closed_transfer_works_again(backend):
    transfer = make_transfer()
    save(transfer, backend, "a", FILES)
    transfer.close()
    assert load(transfer, save(transfer, backend, "b", FILES).replica)[0] == FILES


SCRIPT = """
import atexit, os, sys
from ckptmgr.storage.backends import open_backend
from tests.support.transfers import blocks, load, make_transfer, save

transfer, files = make_transfer(sys.argv[1] + "/cache"), {f"f{i}": blocks(3, i) for i in range(4)}

def round_trip(name):
    for url in (sys.argv[1] + "/run", "memory://bucket/run"):
        saved = save(transfer, open_backend(url, config=transfer.config), name, files)
        assert load(transfer, saved.replica)[0] == files
    print(name, flush=True)

round_trip("parent")
if not os.fork():
    round_trip("child")
    os._exit(0)
os.wait()
atexit.register(round_trip, "exit")
assert not {"torch", "numpy"} & set(sys.modules)
"""


def test_transfers_work_after_a_fork_and_at_exit(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, str(tmp_path)],
        capture_output=True,
        text=True,
        timeout=120,
        cwd=Path(__file__).parents[3],
    )
    assert (done.returncode, done.stdout.split()) == (0, ["parent", "child", "exit"]), done.stderr
