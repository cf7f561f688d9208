"""Mirrors on real servers, through the manager."""

import shutil
import subprocess
import sys

import pytest
import torch

from ckptmgr import CheckpointManager, CorruptCheckpointError, RNGState, StorageError
from tests.support.runs import whole_checkpoints

SAVE_AND_EXIT = """
import sys, torch, ckptmgr
manager = ckptmgr.CheckpointManager(sys.argv[1], mirrors=[sys.argv[2]])
manager.save_async({"weights": torch.ones(1000)}, step=7)
"""


def trainer(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": RNGState()}


def train(objs, steps):
    losses = []
    for _ in range(steps):
        loss = objs["model"](torch.randn(4, 8)).square().mean()
        objs["optimizer"].zero_grad()
        loss.backward()
        objs["optimizer"].step()
        losses.append(loss.item())
    return losses


def test_training_resumes_exactly_with_the_disk_wiped_and_one_of_two_mirrors_down(
    disk_store, s3_store, gcs_store
):
    with gcs_store.behind_proxy() as (flaky, proxy):
        mirrors = [(store.url, store.storage_options) for store in (flaky, s3_store)]
        objs = trainer(0)
        with CheckpointManager(disk_store.url, mirrors=mirrors, keep=1) as manager:
            for step in range(3):
                train(objs, 1)
                manager.save(objs, step=step)
        expected = train(objs, 3)

        shutil.rmtree(disk_store.url)
        proxy.inject("403", times=None)
        objs = trainer(1)
        manager = CheckpointManager(disk_store.url, mirrors=mirrors, keep=1, cache_dir=False)
        assert manager.resume(objs).step == 2
        assert train(objs, 3) == expected
        saved = manager.save(objs, step=5)
        with pytest.raises(StorageError, match=f"{flaky.url} lacks checkpoint 3"):
            manager.close()
    assert [(c.number, c.id) for c in whole_checkpoints(s3_store.open())] == [(3, saved.id)]


def test_a_save_as_a_scripts_last_line_reaches_the_mirror(disk_store):
    mirror = disk_store.sibling()
    subprocess.run([sys.executable, "-c", SAVE_AND_EXIT, disk_store.url, mirror.url], check=True)
    assert [checkpoint.step for checkpoint in whole_checkpoints(mirror.open())] == [7]


FROZEN = "frozen.00000.safetensors"


def fine_tuned(step):
    return {"frozen": {"table": torch.arange(50_000.0)}, "head": torch.full((4,), float(step))}


def save_steps(manager, *steps):
    for step in steps:
        manager.save(fine_tuned(step), step=step)
        manager.wait()


def spoil_in_place(path):
    with open(path, "r+b") as file:
        file.seek(-1, 2)
        file.write(b"\xff")


def test_an_unchanged_shard_goes_to_a_mirror_once_also_across_a_restart(disk_store, s3_store):
    mirrors = [(s3_store.url, s3_store.storage_options)]
    for steps in ([0, 1], [2]):
        with CheckpointManager(disk_store.url, mirrors=mirrors, keep=1) as manager:
            for step in steps:
                save_steps(manager, step)
                # Saves link this file, so only a copy that does not read it can succeed.
                spoil_in_place(f"{manager.latest().path}/{FROZEN}")
    assert [checkpoint.step for checkpoint in whole_checkpoints(s3_store.open())] == [2]


@pytest.mark.parametrize("finder", ["verify", "resume"])
def test_damage_that_was_found_in_a_mirror_is_not_carried_on(disk_store, finder):
    one, two = disk_store.sibling(), disk_store.sibling()
    options = {"mirrors": [one.url, two.url], "keep": 2}
    with CheckpointManager(disk_store.url, **options) as manager:
        save_steps(manager, 0, 1)
    spoil_in_place(f"{one.url}/checkpoint.1/{FROZEN}")
    shutil.rmtree(disk_store.url)
    with CheckpointManager(disk_store.url, **options) as manager:
        if finder == "resume":
            assert manager.resume(fine_tuned(9)).step == 1
        else:
            with pytest.raises(CorruptCheckpointError):
                manager.verify()
        save_steps(manager, 2, 3)
    assert [checkpoint.step for checkpoint in whole_checkpoints(one.open())] == [2, 3]


def test_damage_that_a_copy_finds_is_not_linked_into_the_next_save(disk_store):
    with CheckpointManager(disk_store.url) as alone:
        save_steps(alone, 0)
    spoil_in_place(f"{disk_store.url}/checkpoint.0/{FROZEN}")
    with CheckpointManager(disk_store.url, mirrors=[disk_store.sibling().url]) as manager:
        with pytest.raises(StorageError, match="checksum"):
            manager.wait()
        save_steps(manager, 1)
        assert manager.verify().step == 1
