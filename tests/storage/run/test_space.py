"""A run goes on after a kill, on a disk that has room for one checkpoint more than it keeps."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from ckptmgr import CheckpointError, CheckpointManager, PerRank, StorageError, copy_checkpoints
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.run.run import Run
from tests.support.processes import Died, run_process
from tests.support.threads import run_threads

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")

SIZE = 400_000


def state(step, share=1):
    return {"w": torch.full((SIZE // 4 // share,), float(step))}


@pytest.fixture
def limit(monkeypatch):
    """`limit(folder, n)`: a file there fails to sync if the folder holds over `n` bytes."""

    def limit(folder, nbytes, only=""):
        def sync(descriptor):
            path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
            if folder not in path.parents or not path.is_file() or only not in path.name:
                return
            if sum(shard.stat().st_size for shard in folder.rglob("*.safetensors")) > nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", sync)
        monkeypatch.setattr(os, "fdatasync", sync)

    return limit


def _save_and_die(folder):
    manager = CheckpointManager(folder, keep=1)
    manager.save(state(0), step=0)
    Claim.publish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    manager.save(state(1), step=1)


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert run_process(_save_and_die, folder) == Died(-signal.SIGKILL)
    return folder


@pytest.fixture
def run(killed_run, tmp_path):
    """Checkpoint 0, and all the files of a save whose writer was killed a moment ago."""
    return shutil.copytree(killed_run, tmp_path / "run", copy_function=shutil.copy)


def edit_claim(run, **fields):
    path = run / "checkpoint.1.tmp/claim.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def holders(run):
    return {path.relative_to(run).parts[0] for path in run.rglob("*.safetensors")}


@pytest.mark.parametrize("verb", ["save", "save_async"])
@pytest.mark.parametrize("full_at", ["", ".safetensors", "index.json"], ids=str.upper)
@pytest.mark.parametrize("room", [1.5, 2.5])
def test_a_dead_writers_files_make_room(run, limit, verb, full_at, room):
    with CheckpointManager(run, keep=1) as manager:
        # With the smaller room even the claim and the removal's marker do not fit.
        limit(run, room * SIZE, full_at)
        getattr(manager, verb)(state(2, share=4 if room < 2 else 1), step=2)
        manager.wait()
        assert [c.step for c in manager.list()] == [manager.verify().step] == [2]
    assert len(holders(run)) == 1


def test_a_stale_save_is_collected_before_the_next_one_writes(run, monkeypatch):
    edit_claim(run, host="elsewhere")
    os.utime(run / "checkpoint.1.tmp/claim.json", (0, 0))
    seen, publish = [], Claim.publish
    monkeypatch.setattr(Claim, "publish", lambda *a: seen.append(holders(run)) or publish(*a))
    CheckpointManager(run).save(state(2))
    assert seen == [{"checkpoint.0", "checkpoint.2.tmp"}]


def test_gc_works_on_a_disk_with_no_room_at_all(run, limit):
    os.utime(run / "checkpoint.1.tmp/claim.json", (0, 0))
    limit(run, 1.5 * SIZE)
    assert CheckpointManager(run).gc() == [str(run / "checkpoint.1.tmp")]
    assert holders(run) == {"checkpoint.0"}


@pytest.mark.parametrize("backend", ["disk", "object"])
def test_delete_and_prune_work_on_a_disk_where_no_byte_fits(tmp_path, monkeypatch, backend):
    def sync(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path.is_file() and path.stat().st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with CheckpointManager(tmp_path, backend=backend) as manager:
        for step in range(4):
            manager.save({"step": step})
        manager.pin(0)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            patch.setattr(os, "fdatasync", sync)
            manager.delete(3)
            assert [checkpoint.number for checkpoint in manager.prune(1)] == [1]
        assert manager.save({"step": 4}).number == 4
        assert [checkpoint.number for checkpoint in manager.list()] == [0, 2, 4]


def test_a_writer_that_may_live_is_named_and_the_advice_works(run, limit):
    edit_claim(run, host="elsewhere")
    manager = CheckpointManager(run, keep=1)
    limit(run, 2.5 * SIZE)
    named = f"{run}/checkpoint.1.tmp .40.,... bytes.* on elsewhere.*ckptmgr gc {run} --older-than 0"
    with pytest.raises(StorageError, match=f"No space left.*{named}") as error:
        manager.save(state(2))
    assert error.value.errno == errno.ENOSPC
    assert holders(run) == {"checkpoint.0", "checkpoint.1.tmp"}
    manager.gc(older_than=0)
    assert manager.save(state(2)) == manager.verify()


@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_all_ranks_start_again_or_all_raise_when_one_finds_the_disk_full(run, limit, host):
    def as_rank(rank):
        with CheckpointManager(run, keep=1) as manager:
            try:
                return manager.save({"own": PerRank(state(rank, share=2))}).number
            except CheckpointError as error:
                return str(error)

    if host:
        edit_claim(run, host=host)
    limit(run, 2.2 * SIZE, only=".00001.")
    results = run_threads(2, as_rank)
    if host:
        assert all("No space left" in text and "ckptmgr gc" in text for text in results)
        assert holders(run) == {"checkpoint.0", "checkpoint.1.tmp"}
    else:
        assert results == [CheckpointManager(run).verify().number] * 2 == [3, 3]


@pytest.mark.parametrize("how", ["mirror", "cp"])
def test_a_copy_makes_room_too(run, tmp_path, limit, how):
    source = tmp_path / "source"
    shutil.copytree(run / "checkpoint.0", source / "checkpoint.0")
    (source / "checkpoint.5.tmp").mkdir()
    limit(run, 2.5 * SIZE)
    with CheckpointManager(source, mirrors=[run] if how == "mirror" else []) as manager:
        saved = manager.save(state(2))
    if how == "cp":
        copy_checkpoints(source, run)
    assert CheckpointManager(run).verify().id == saved.id


@pytest.mark.parametrize("place", ["path", "mirror"])
def test_a_prune_that_a_kill_cut_off_is_made_up_for(tmp_path, limit, monkeypatch, place):
    def manage():
        return CheckpointManager(tmp_path / "path", keep=1, mirrors=[tmp_path / "mirror"])

    with monkeypatch.context() as patch, manage() as manager:
        patch.setattr(Run, "tidy", lambda *_, **__: None)
        for step in range(2):
            manager.save(state(step), step=step)
            manager.wait()
    limit(tmp_path / place, 2.5 * SIZE)
    with manage() as manager:
        manager.resume(state(0))
        manager.save(state(2), step=2)
    assert CheckpointManager(tmp_path / place).verify().step == 2


def test_no_checkpoint_gives_way_to_a_newer_one_that_is_damaged(tmp_path, limit):
    for step in range(2):
        CheckpointManager(tmp_path).save(state(step))
    (shard,) = (tmp_path / "checkpoint.1").glob("*.safetensors")
    shard.write_bytes(bytes(shard.stat().st_size))
    limit(tmp_path, 2.5 * SIZE)
    with pytest.raises(StorageError, match="No space left"):
        CheckpointManager(tmp_path, keep=1).save(state(2))
    assert CheckpointManager(tmp_path).verify(0).number == 0


def test_a_losing_branch_does_not_give_way(tmp_path, limit):
    old, new, mirror = (tmp_path / name for name in ("old", "new", "mirror"))
    for path, mirrors, steps in ((old, [mirror], [0]), (old, [], [1, 2]), (new, [mirror], [50])):
        with CheckpointManager(path, mirrors=mirrors) as manager:
            manager.resume(state(0))
            for step in steps:
                manager.save(state(step), step=step)
    limit(old, 2.5 * SIZE)
    with CheckpointManager(old, keep=1, mirrors=[mirror]) as manager:
        assert manager.resume(state(0)).step == 50
        with pytest.raises(StorageError, match="No space left"):
            manager.save(state(51))
    assert {1, 2} <= {checkpoint.step for checkpoint in CheckpointManager(old).list()}
