"""Mirrors on real servers, through the manager."""

import shutil
import subprocess
import sys

import pytest
import torch

from ckptmgr import CheckpointManager, RNGState, StorageError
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
