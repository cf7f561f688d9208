import errno
import logging
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone
from pathlib import Path

import platformdirs
import pytest

from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.format.files import BLOCK
from ckptmgr.storage.cache.cache import cache_entries, clear_cache, open_cache
from ckptmgr.storage.io.progress import Progress
from tests.support.fake import build_checkpoint
from tests.support.transfers import (
    Watched,
    blocks,
    collect,
    flipped,
    load,
    make_transfer,
    noise,
    save,
)

DATA = noise(8 * BLOCK + 77)
FILES = {"f": DATA, "files/o/g": blocks(2, 1), "empty": b""}
CHECKPOINT = build_checkpoint(FILES)
CONFIG = CheckpointConfig()


@pytest.fixture
def remote(memory_store):
    return Watched(memory_store.open())


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def saved_and_settled(transfer, backend, folder, files):
    saved = save(transfer, backend, folder, files)
    transfer.cache.settle(saved.id)
    return saved


def held(root):
    return [entry.checkpoint_id for entry in cache_entries(root)]


def test_the_folder_comes_from_the_argument_the_environment_or_the_platform(root, monkeypatch):
    def root_of(cache_dir):
        return open_cache(cache_dir, "s3://b/r", 0, CONFIG).root

    monkeypatch.setenv("CKPTMGR_CACHE_DIR", str(root))
    assert (root_of(None), root_of("~/x")) == (root, Path.home() / "x")
    assert root_of("relative") == Path.cwd() / "relative"
    monkeypatch.setenv("CKPTMGR_CACHE_DIR", "")
    assert root_of(None) == Path(platformdirs.user_cache_dir("ckptmgr"))
    assert open_cache(False, "s3://b/r", 0, CONFIG) is None
    assert not root.exists()


@pytest.mark.parametrize("cache_dir", [True, 3, "", "s3://bucket/cache", "a\0b"])
def test_a_cache_dir_that_is_no_local_folder_is_refused(cache_dir):
    with pytest.raises(ConfigError, match="cache_dir must be a local folder"):
        open_cache(cache_dir, "s3://b/r", 0, CONFIG)


def test_a_cache_pickles(root):
    cache = open_cache(root, "s3://b/r", "t", CONFIG)
    assert pickle.loads(pickle.dumps(cache)).folder(CHECKPOINT.id) == cache.folder(CHECKPOINT.id)


def test_no_trainer_id_or_url_leads_outside_or_into_anothers_folder(remote, root):
    names = ["..", ".", "", "%", "../../x", "/abs", "a/b", "a%2Fb", ".locks", "é\0\udc80"]
    names += ["x" * 999, "x" * 998]
    replica = build_checkpoint().put(remote, "c")
    for name in names:
        load(make_transfer(root, trainer_id=name), replica)
        load(make_transfer(root, run=f"s3://b/{name}"), replica)
    entries = cache_entries(root)
    assert len({entry.path for entry in entries}) == 2 * len(names)
    assert {entry.path.resolve().parents[2] for entry in entries} == {root}
    assert list(root.parent.iterdir()) == [root]
    with pytest.raises(ConfigError, match="no checkpoint id"):
        make_transfer(root).cache.folder("..")


def test_all_of_it_is_private_whatever_the_umask(remote, root):
    old = os.umask(0)
    try:
        replica = save(make_transfer(root), remote, "c", FILES).replica
        load(make_transfer(root, trainer_id=1), replica)
        load(make_transfer(root, run="s3://b/other"), replica, share=True)
    finally:
        os.umask(old)
    assert {path.stat().st_mode & 0o777 for path in [root, *root.rglob("*")]} == {0o700, 0o600}


def test_a_restart_downloads_nothing_on_any_store(store, root):
    saved = saved_and_settled(make_transfer(root), store.open(), "c", FILES)
    files, stats = load(make_transfer(root), saved.replica)
    assert (files, stats.bytes_downloaded) == (FILES, 0)
    assert root.exists() == (saved.replica.backend.local_path is None)


def test_a_rank_that_reads_only_ranges_downloads_each_once(remote, root):
    replica, record = CHECKPOINT.put(remote, "c"), CHECKPOINT.record("f")

    def downloaded(*ranges):
        progress = Progress()
        found = collect(make_transfer(root).reader([replica], progress), [(record, ranges)])
        assert all(data == DATA[at : at + BLOCK] for (_, at), data in found.items())
        return progress.stats().bytes_downloaded

    ranges = [(BLOCK + 1, BLOCK + 2), (5 * BLOCK, 7 * BLOCK)]
    assert (downloaded(*ranges), downloaded(*ranges)) == (3 * BLOCK, 0)
    assert cache_entries(root)[0].nbytes < 4 * BLOCK
    assert downloaded((0, len(DATA))) == len(DATA) - 3 * BLOCK


def test_an_interrupted_download_goes_on(remote, root):
    files = {"f": blocks(32)}
    replica = build_checkpoint(files).put(remote, "c")

    def fail_the_tenth(verb, path):
        if len(remote.of("read")) == 10:
            raise StorageError("cut off")

    remote.before = fail_the_tenth
    with pytest.raises(StorageError):
        load(make_transfer(root, memory_budget=MIB // 2, max_requests=1), replica)
    had = sum(stop - start for path, start, stop in remote.of("read")[:-1] if path == "c/f")
    found, stats = load(make_transfer(root), replica)
    assert found == files
    assert 0 < stats.bytes_downloaded == 32 * BLOCK - had < 32 * BLOCK


def _replace(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    ("spoil", "downloaded"),
    [
        (lambda path: path.write_bytes(flipped(DATA, 3 * BLOCK + 1)), BLOCK),
        (lambda path: os.truncate(path, 7 * BLOCK + 5), BLOCK + 77),
        (Path.unlink, len(DATA)),
        (_replace(os.mkdir), len(DATA)),
        (_replace(os.mkfifo), len(DATA)),
    ],
    ids=["flipped", "cut", "missing", "folder", "pipe"],
)
def test_a_bad_entry_is_repaired(remote, root, caplog, spoil, downloaded):
    transfer = make_transfer(root)
    saved = save(transfer, remote, "c", FILES)
    spoil(transfer.cache.folder(saved.id) / "f")
    for expected in (downloaded, 0):
        files, stats = load(transfer, saved.replica)
        assert (files, stats.bytes_downloaded) == (FILES, expected)
    assert not warnings(caplog)


@pytest.mark.parametrize("link", ["f", "files", ".", "..", "../.."])
def test_no_link_makes_the_cache_write_or_delete_outside(remote, root, tmp_path, link):
    transfer, replica = make_transfer(root), CHECKPOINT.put(remote, "c")
    outside, kept = tmp_path / "outside", tmp_path / "outside" / ("1" * 32) / "mine"
    kept.parent.mkdir(parents=True)
    kept.write_bytes(b"mine")
    load(transfer, replica)
    path = Path(os.path.normpath(transfer.cache.folder(CHECKPOINT.id) / link))
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(kept if link == "f" else outside)
    assert load(transfer, replica)[0] == FILES
    transfer.cache.settle("2" * 32)
    clear_cache(root)
    assert sorted(outside.rglob("*")) == [kept.parent, kept]
    assert kept.read_bytes() == b"mine"


def test_each_run_and_trainer_keeps_its_newest_checkpoint(remote, root):
    owners = [("s3://b/a", 0), ("s3://b/a", 1), ("s3://b/b", 0)]
    newest = {}
    for step, (run, trainer) in enumerate(owners * 2):
        transfer = make_transfer(root, trainer, run)
        newest[run, str(trainer)] = saved_and_settled(transfer, remote, str(step), FILES).id
    entries = cache_entries(root)
    assert len(entries) == 3
    assert {(entry.run, entry.trainer_id): entry.checkpoint_id for entry in entries} == newest
    for entry in entries:
        assert entry.nbytes == pytest.approx(CHECKPOINT.manifest.nbytes, abs=100)
        assert abs(datetime.now(timezone.utc) - entry.last_use) < timedelta(minutes=5)


def test_a_failed_save_is_discarded_and_the_last_good_one_stays(remote, root):
    transfer = make_transfer(root)
    good = saved_and_settled(transfer, remote, "1", FILES)
    transfer.cache.discard(save(transfer, remote, "2", FILES).id)
    assert held(root) == [good.id]


def test_the_limit_over_all_runs_drops_the_least_recently_used(remote, root, caplog):
    def transfer(run):
        return make_transfer(root, run=f"s3://b/{run}", cache_size_limit=4 * MIB)

    files = {f"f{i}": blocks(5, i) for i in range(4)}
    a, b, c = (saved_and_settled(transfer(run), remote, run, files) for run in "abc")
    for age, entry in enumerate(cache_entries(root)):
        os.utime(entry.path, (age, age))
    transfer("a").cache.settle(a.id)
    oldest = held(root)[0]
    d = save(transfer("d"), remote, "d", files)
    assert set(held(root)) == {a.id, b.id, c.id, d.id} - {oldest}
    assert oldest != a.id
    assert sum(entry.nbytes for entry in cache_entries(root)) <= 4 * MIB
    assert not warnings(caplog)


def test_a_lowered_limit_holds_from_the_next_settle(remote, root):
    small = saved_and_settled(make_transfer(root, run="s3://b/small"), remote, "1", {"f": b"x"})
    large = saved_and_settled(make_transfer(root), remote, "2", {"f": blocks(32)})
    make_transfer(root, cache_size_limit=MIB).cache.settle(large.id)
    assert held(root) == [small.id]


def _too_small(root, monkeypatch):
    return {"cache_size_limit": 4 * BLOCK}


def _below_a_file(root, monkeypatch):
    root.write_text("not a folder")
    return {}


def _disk_nearly_full(root, monkeypatch):
    usage = shutil.disk_usage(root.parent)._replace(free=MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    return {}


def _failing(code):
    def arrange(root, monkeypatch):
        real = os.open

        def refuse(path, flags, *args, **kwargs):
            if flags & os.O_CREAT and Path(path).name in ("f", "g", "index.json"):
                raise OSError(code, os.strerror(code), path)
            return real(path, flags, *args, **kwargs)

        monkeypatch.setattr(os, "open", refuse)
        return {}

    return arrange


@pytest.mark.parametrize(
    "trouble",
    [_too_small, _below_a_file, _disk_nearly_full, _failing(errno.ENOSPC), _failing(errno.EACCES)],
)
def test_a_useless_cache_is_passed_by_with_one_warning(remote, root, monkeypatch, caplog, trouble):
    transfer = make_transfer(root, **trouble(root, monkeypatch))
    first = saved_and_settled(transfer, remote, "1", FILES)
    second = save(transfer, remote, "2", FILES, first)
    for share in (False, True):
        files, stats = load(transfer, second.replica, share=share)
        assert files == FILES
        assert stats.bytes_downloaded >= len(DATA)
    transfer.cache.discard(second.id)
    (warning,) = warnings(caplog)
    assert str(root) in warning


def test_a_cache_that_refuses_direct_io_still_works(remote, root, monkeypatch):
    replica, real = CHECKPOINT.put(remote, "c"), os.open

    def refuse(path, flags, *args, **kwargs):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", refuse)
    load(make_transfer(root), replica)
    files, stats = load(make_transfer(root), replica)
    assert (files, stats.bytes_downloaded) == (FILES, 0)


def test_clearing_removes_only_what_the_cache_made(remote, root):
    foreign = [root / "notes.txt", root / f"data-{'0' * 16}" / "0" / ("0" * 32) / "precious"]
    saved = {
        run: saved_and_settled(make_transfer(root, run=f"s3://b/{run}"), remote, run, FILES)
        for run in ("a", "ab", "c")
    }
    foreign.append(make_transfer(root, run="s3://b/c").cache.trainer_folder / "mine" / "file")
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert [entry.checkpoint_id for entry in clear_cache(root, "s3://b/a/")] == [saved["a"].id]
    assert set(held(root)) == {saved["ab"].id, saved["c"].id}
    assert len(clear_cache(root)) == 2
    left = {path for path in root.rglob("*") if path.is_file() and not path.name.startswith(".")}
    assert left == set(foreign)
    assert len(list(root.iterdir())) == 3
    assert clear_cache(root / "absent") == cache_entries(root / "absent") == []


def test_trainers_keep_apart_unless_they_share(remote, root):
    saved = save(make_transfer(root, 0), remote, "c", FILES)
    total = saved.replica.manifest.nbytes
    assert load(make_transfer(root, 1), saved.replica, share=True)[1].bytes_downloaded == 0
    assert load(make_transfer(root, 1), saved.replica)[1].bytes_downloaded == total


@pytest.mark.parametrize("trainers", [range(4), [0] * 4], ids=["different", "same"])
def test_sharing_trainers_download_each_block_about_once(remote, root, trainers):
    files = {f"f{i}": blocks(3, i) for i in range(12)}
    replica = build_checkpoint(files).put(remote, "c")
    together = threading.Barrier(2, timeout=30)

    def slowly(verb, path):
        if path in ("c/f0", "c/f1"):
            # Each trainer has one request, so only two trainers at once can get past this.
            together.wait()
        time.sleep(0.01)

    def resume(trainer):
        return load(make_transfer(root, trainer, max_requests=1), replica, share=True)

    remote.before = slowly
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(resume, trainers))
    assert [found for found, _ in results] == [files] * 4
    downloaded = [stats.bytes_downloaded for _, stats in results]
    assert sum(downloaded) <= 1.2 * replica.manifest.nbytes
    assert sum(map(bool, downloaded)) >= 2
    assert [resume(trainer)[1].bytes_downloaded for trainer in trainers] == [0] * 4


PEER = """
import sys, time
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.catalog.replica import open_replica
from tests.support.transfers import *

role, url, root, trainer = sys.argv[1:]
transfer = make_transfer(root, trainer)
backend = Watched(open_backend(url, backend="object", config=transfer.config))
backend.local_path = None
replica = open_replica(backend, "c")
if role == "stall":
    backend.before = lambda verb, path: path == "c/f" and (print(flush=True), time.sleep(300))
    load(transfer, replica, share=True)
expected = {name: stored_bytes(backend, f"c/{name}") for name in ("f", "files/o/g", "empty")}
print(flush=True)
sys.stdin.readline()
for step in range(8):
    assert load(transfer, replica, share=step % 2)[0] == expected
    transfer.cache.settle(replica.manifest.id)
    saved = save(transfer, backend, f"{id(transfer)}-{time.time()}", expected)
    transfer.cache.settle(saved.id)
    assert load(transfer, saved.replica)[0] == expected
"""


@pytest.fixture
def start_peer(disk_store, root):
    """Start a process that takes `disk_store` for a remote one, and wait until it is ready."""
    CHECKPOINT.put(disk_store.open(), "c")
    with ExitStack() as stack:

        def start(role, trainer):
            command = [sys.executable, "-c", PEER, role, disk_store.url, str(root), trainer]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            peer = stack.enter_context(
                subprocess.Popen(command, text=True, cwd=Path(__file__).parents[3], **pipes)
            )
            stack.callback(peer.kill)
            assert peer.stdout.readline(), peer.stderr.read()
            return peer

        yield start


@pytest.mark.parametrize("trainers", ["00", "01"], ids=["same", "different"])
def test_two_processes_use_the_cache_at_once(start_peer, trainers):
    peers = [start_peer("work", trainer) for trainer in trainers]
    for peer in peers:
        print(file=peer.stdin, flush=True)
    assert [(peer.communicate(timeout=120)[1], peer.returncode) for peer in peers] == [("", 0)] * 2


def test_a_peer_that_dies_in_a_download_blocks_nobody(start_peer, remote, root):
    peer, replica = start_peer("stall", "1"), CHECKPOINT.put(remote, "c")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(load, make_transfer(root, request_timeout=250), replica, share=True)
        time.sleep(0.3)
        assert not future.done()
        peer.kill()
        assert future.result(60)[0] == FILES


def test_a_peer_that_is_stuck_is_waited_for_only_as_long_as_a_request(start_peer, remote, root):
    start_peer("stall", "1")
    transfer = make_transfer(root, request_timeout=0.2)
    assert load(transfer, CHECKPOINT.put(remote, "c"), share=True)[0] == FILES
