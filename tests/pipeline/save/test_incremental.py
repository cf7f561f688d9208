import os
import shutil

import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager, CorruptCheckpointError, PerRank, StorageError
from tests.support.threads import run_threads
from tests.support.training import assert_same, state_of


@pytest.fixture
def objs():
    """Frozen layers, with a small trainable one between each two."""
    model = nn.Sequential()
    for _ in range(4):
        model.extend([nn.Linear(400, 400).requires_grad_(False), nn.LayerNorm(400)])
    return {"model": model}


def nudge(objs):
    objs["model"][1].weight.data += 1
    return objs


@pytest.mark.parametrize("verb", ["save", "save_async"])
def test_frozen_tensors_are_linked_from_the_second_save_on_even_after_a_restart(
    tmp_path, objs, verb
):
    first = CheckpointManager(tmp_path).save(objs)
    with CheckpointManager(tmp_path) as manager:
        for _ in range(2):
            saved = getattr(manager, verb)(nudge(objs))
            stats = (saved if verb == "save" else saved.result()).stats
            assert (
                stats.bytes_written < 0.02 * first.nbytes < 0.98 * first.nbytes < stats.bytes_reused
            )
        assert max(path.stat().st_nlink for path in tmp_path.rglob("*.safetensors")) == 3
        manager.prune(1)
        assert_same(manager.load(), state_of(objs))


def test_a_change_that_no_version_counter_shows_is_saved(tmp_path, objs):
    manager = CheckpointManager(tmp_path)
    manager.save(objs)
    objs["model"][2].weight.data[200, 7] += 1
    manager.save(objs)
    assert_same(manager.load(), state_of(objs))


def test_it_can_be_turned_off(tmp_path, objs):
    manager = CheckpointManager(tmp_path, config={"incremental": False})
    assert [manager.save(objs).stats.bytes_reused for _ in range(2)] == [0, 0]
    assert {path.stat().st_nlink for path in tmp_path.rglob("*.safetensors")} == {1}


def test_a_source_that_is_gone_is_written_again(tmp_path, objs):
    manager = CheckpointManager(tmp_path)
    shutil.rmtree(manager.save(objs).path)
    assert manager.save(objs).stats.bytes_reused == 0
    for shard in tmp_path.rglob("*.safetensors"):
        shard.unlink()
    assert manager.save(objs) == manager.verify()


def damage_in_place(folder):
    with open(max(folder.glob("*.safetensors"), key=lambda p: p.stat().st_size), "r+b") as shard:
        shard.seek(100_000)
        shard.write(b"damage")


def test_damage_that_verify_found_is_not_linked_on_through_an_older_checkpoint(tmp_path, objs):
    manager = CheckpointManager(tmp_path)
    for _ in range(2):
        manager.save(nudge(objs))
    damage_in_place(tmp_path / "checkpoint.1")
    with pytest.raises(CorruptCheckpointError):
        manager.verify()
    assert manager.save(objs) == manager.verify()
    assert manager.save(objs).stats.bytes_reused > 0


def test_damage_that_a_mirror_made_up_for_is_not_linked_on(tmp_path, objs):
    with CheckpointManager(tmp_path / "run", mirrors=[tmp_path / "mirror"]) as manager:
        manager.save(objs)
    damage_in_place(tmp_path / "run/checkpoint.0")
    with CheckpointManager(tmp_path / "run", mirrors=[tmp_path / "mirror"]) as manager:
        assert manager.resume(objs).number == 0
        manager.save(objs)
    assert CheckpointManager(tmp_path / "run").verify().number == 1


def test_a_file_that_a_failed_read_found_damaged_is_not_linked(tmp_path, memory_store, monkeypatch):
    objs = {"large": torch.arange(50_000.0), "small": torch.arange(20_000.0)}
    with CheckpointManager(tmp_path, mirrors=[memory_store.url], cache_dir=False) as manager:
        manager.save(objs)
        manager.wait()
        damage_in_place(tmp_path / "checkpoint.0")
        kind = type(memory_store.open())
        read = kind.read

        def fail_on_shards(self, path, *span):
            if path.endswith(".safetensors"):
                raise StorageError("503")
            return read(self, path, *span)

        # With the mirror down, the checkpoint as a whole does not count as damaged.
        with monkeypatch.context() as patch:
            patch.setattr(kind, "read", fail_on_shards)
            with pytest.raises(StorageError, match="503"):
                manager.load()
        assert 80_000 <= manager.save(objs).stats.bytes_reused < 200_000
    assert CheckpointManager(tmp_path).verify().number == 1


def rot(folder):
    """Damage as a disk does it: the file's size and time stay."""
    path = max(folder.glob("*.safetensors"), key=lambda p: p.stat().st_size)
    before = path.stat()
    damage_in_place(folder)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return path, path.read_bytes()


@pytest.mark.parametrize(
    ("kind", "place"),
    [("disk", "path"), ("disk", "mirror"), ("s3", "path"), ("s3", "mirror"), ("outside", "path")],
)
def test_a_run_that_was_wiped_and_made_again_lends_no_file(request, tmp_path, kind, place, caplog):
    store = request.getfixturevalue(f"{kind}_store")
    backend = store.open()
    mine, theirs = ({"w": torch.full((50_000,), value)} for value in (1.0, 2.0))
    options = {**store.kwargs, "cache_dir": False}
    if place == "path":
        manager = CheckpointManager(store.url, **options)
    else:
        manager = CheckpointManager(tmp_path, mirrors=[(store.url, store.storage_options)])
    with manager, CheckpointManager(store.url, **options) as other:
        manager.save(mine)
        manager.wait()
        for entry in backend.list("", recursive=True):
            backend.remove(entry.name)
        backend.remove_folder("checkpoint.0")
        assert other.save(theirs).number == 0
        saved = manager.save(mine)
        manager.wait()
        assert_same(other.load(other.verify(saved.number)), mine)
    backend.close()
    assert "is damaged" not in caplog.text


@pytest.mark.parametrize("way", ["save", "writer process", "mirror"])
def test_rot_is_found_within_reverify_every_saves_and_the_old_file_is_left_alone(
    tmp_path, objs, way, caplog
):
    run, config = tmp_path / "run", {"reverify_every": 3}
    if way == "mirror":
        manager = CheckpointManager(tmp_path / "primary", mirrors=[run], config=config)
    else:
        config["writer"] = {"decoupled": way == "writer process"}
        manager = CheckpointManager(run, config=config)
    with manager:
        for number in range(5):
            saved = manager.save_async(nudge(objs)).result()
            manager.wait()
            if number == 0:
                path, rotten = rot(run / "checkpoint.0")
    assert [CheckpointManager(run).verify(n).number for n in (3, 4)] == [3, 4]
    assert saved.stats.bytes_reused > 0.98 * saved.nbytes and not saved.stats.bytes_read
    assert path.read_bytes() == rotten
    assert caplog.text.count(f"{run}/checkpoint.2/{path.name} fails its checksum") == 1


@pytest.mark.parametrize("place", ["path", "mirror"])
def test_a_new_manager_inherits_no_rot(tmp_path, objs, place, caplog):
    for number in range(2):
        with CheckpointManager(tmp_path / "path", mirrors=[tmp_path / "mirror"]) as manager:
            manager.save(objs)
        if number == 0:
            rot(tmp_path / place / "checkpoint.0")
    assert CheckpointManager(tmp_path / place).verify().number == 1
    assert "That checkpoint is damaged" in caplog.text


def test_a_warm_cache_hides_no_damage_in_a_bucket_from_a_new_manager(s3_store, objs):
    backend, options = s3_store.open(), {"storage_options": s3_store.storage_options}
    with CheckpointManager(s3_store.url, **options) as manager:
        manager.save(objs)
        shard = max(backend.list("checkpoint.0"), key=lambda entry: entry.size)
        backend.write(f"checkpoint.0/{shard.name}", bytes(shard.size))
    with CheckpointManager(s3_store.url, **options) as manager:
        manager.resume(objs)
        assert manager.save(objs) == manager.verify()
        assert manager.save(objs).stats.bytes_reused >= shard.size
    backend.close()


def test_every_rank_checks_its_own_files(tmp_path):
    def as_rank(rank):
        own = {"w": PerRank(torch.full((50_000,), float(rank)))}
        with CheckpointManager(tmp_path, config={"reverify_every": 2}) as manager:
            manager.save(own)
            for shard in (tmp_path / "checkpoint.0").glob("*.safetensors") if rank == 0 else ():
                before = shard.stat()
                shard.write_bytes(bytes(before.st_size))
                os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
            return [manager.save(own).stats.bytes_reused > 0 for _ in range(3)]

    assert run_threads(2, as_rank) == [[True, False, True]] * 2
    assert CheckpointManager(tmp_path).verify(2).number == 2
