"""Saves on a disk that loses power, fills up or refuses direct I/O."""

import errno
import gc
import os
import signal
import threading
import tracemalloc
from pathlib import Path

import psutil
import pytest
import torch

from ckptmgr import CheckpointManager, StorageError, UnsupportedTypeError
from ckptmgr.pipeline.save.source import ShardSource
from tests.support.processes import Died, run_process
from tests.test_conformance import Vocabulary

THREADS = {"aio": {"engine": "threads"}}
linux = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")


def path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def fail(monkeypatch, names, code, when):
    """Make the functions of `os` with these names raise, `when` they get such arguments."""
    for name in names:
        real = getattr(os, name)

        def call(*args, real=real, name=name, **options):
            if not when(*args):
                return real(*args, **options)
            if name == "close":
                real(*args)
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(os, name, call)


def is_shard(descriptor, *_):
    return path_of(descriptor).endswith(".safetensors")


def _die_while_saving(folder):
    ShardSource.fill = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    CheckpointManager(folder).save({"x": torch.full((5,), 2.0)}, step=2)


def test_a_killed_save_is_not_taken_as_latest_and_its_step_can_be_saved_again(tmp_path):
    manager = CheckpointManager(tmp_path, keep=1)
    manager.save({"x": torch.ones(5)}, step=1)
    assert run_process(_die_while_saving, tmp_path) == Died(-signal.SIGKILL)
    objs = {"x": torch.zeros(5)}
    assert manager.resume(objs).step == 1 and objs["x"].tolist() == [1] * 5
    assert manager.save(objs, step=2) == manager.verify()


@linux
@pytest.mark.parametrize("writer", ["fast", "python"])
@pytest.mark.parametrize("verb", ["save", "save_async"])
def test_all_is_synced_before_the_rename_and_the_parent_before_any_prune(
    tmp_path, monkeypatch, writer, verb
):
    manager = CheckpointManager(tmp_path, keep=1, config=THREADS | {"writer": {"type": writer}})
    manager.save({"x": torch.zeros(300_000)})
    events = []

    def record(name, kind, describe):
        real = getattr(os, name)

        def call(*args, **options):
            events.append((kind, describe(*args)))
            return real(*args, **options)

        monkeypatch.setattr(os, name, call)

    for name in ("fsync", "fdatasync"):
        record(name, "sync", lambda descriptor, *_: os.fstat(descriptor).st_ino)
    for name in ("write", "pwrite", "pwritev", "ftruncate"):
        record(name, "write", lambda descriptor, *_: os.fstat(descriptor).st_ino)
    for name in ("rename", "replace", "unlink", "remove"):
        record(name, "name", lambda *paths: str(paths[-1]))
    getattr(manager, verb)({"x": torch.ones(300_000), "words": Vocabulary("ab")})
    manager.wait()
    final = tmp_path / "checkpoint.1"
    publish = events.index(("name", str(final)))
    for path in [final, *final.rglob("*")]:
        kinds = [kind for kind, inode in events[:publish] if inode == path.stat().st_ino]
        assert kinds[-1:] == ["sync"], path
    prune = next(i for i, (_, subject) in enumerate(events) if "checkpoint.0" in str(subject))
    assert ("sync", tmp_path.stat().st_ino) in events[publish:prune]


@linux
@pytest.mark.parametrize(
    ("verb", "code"), [("save", errno.ENOSPC), ("save", errno.EACCES), ("save_async", errno.EDQUOT)]
)
@pytest.mark.parametrize("names", [("pwrite", "pwritev"), ("fsync", "fdatasync"), ("close",)])
def test_a_full_disk_is_named_leaves_nothing_and_prunes_nothing(
    tmp_path, monkeypatch, names, verb, code
):
    manager = CheckpointManager(tmp_path, keep=1, config=THREADS)
    first = manager.save({"x": torch.zeros(300_000)})
    with monkeypatch.context() as patch:
        fail(patch, names, code, is_shard)
        with pytest.raises(StorageError, match=f"{tmp_path}.*{os.strerror(code)}") as error:
            getattr(manager, verb)({"x": torch.ones(300_000)})
            manager.wait()
    assert error.value.errno == code
    assert manager.list() == [manager.verify()] == [first]
    assert [path.parent.name for path in tmp_path.rglob("*.safetensors")] == ["checkpoint.0"]
    assert manager.save({"x": torch.ones(3)}).number == 2


@linux
def test_without_direct_io_the_same_bytes_are_saved_and_loaded(tmp_path, monkeypatch):
    objs = {"x": torch.randn(1_000_003)}
    CheckpointManager(tmp_path / "direct").save(objs)
    fail(monkeypatch, ["open"], errno.EINVAL, lambda _, flags, *rest: flags & os.O_DIRECT)
    manager = CheckpointManager(tmp_path / "buffered")
    manager.save(objs)
    direct, buffered = tmp_path.rglob("*.safetensors")
    assert direct.read_bytes() == buffered.read_bytes()
    assert torch.equal(manager.load()["x"], objs["x"])


def _leaks(folder):
    manager = CheckpointManager(folder, keep=2, config=THREADS)
    objs, process, marks = {"x": torch.zeros(500_000), "w": Vocabulary()}, psutil.Process(), []
    tracemalloc.start()
    for i in range(200):
        objs["x"] += 1
        with pytest.MonkeyPatch.context() as patch:
            if i % 5 == 1:
                fail(patch, ["fsync", "fdatasync"], errno.EIO, is_shard)
            try:
                (manager.save if i % 2 else manager.save_async)(
                    objs | {"y": print if i % 5 == 2 else 0}
                )
                manager.wait()
            except (StorageError, UnsupportedTypeError):
                assert i % 5 in (1, 2)
        if i in (49, 199):
            gc.collect()
            memory = tracemalloc.get_traced_memory()[0], process.memory_info().rss
            marks.append((process.num_fds(), threading.active_count(), *memory))
    return [after - before for before, after in zip(*marks, strict=True)]


@linux
def test_200_saves_of_which_some_fail_leak_nothing(tmp_path):
    descriptors, threads, objects, memory = run_process(_leaks, tmp_path)
    assert descriptors <= 0 and threads <= 4
    # One leaked copy of the state for each save would be 300 MB.
    assert objects < 300_000 and memory < 30 << 20
