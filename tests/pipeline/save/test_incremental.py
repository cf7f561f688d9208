import shutil

import pytest
import torch
from torch import nn

from ckptmgr import CheckpointManager, CorruptCheckpointError, StorageError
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
