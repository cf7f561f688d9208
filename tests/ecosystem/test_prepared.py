"""Accelerate and Fabric on two processes against MinIO: killed, and resumed with an empty disk."""

import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager, RNGState, UnsupportedTypeError, export_checkpoint
from tests.state.handlers.test_prepared import (
    LOADERS,
    WITH_WORKERS,
    Noisy,
    assert_exact,
    by_accelerate,
    prepare,
    set_up,
    shuffled,
)
from tests.support.processes import Died, run_ranks
from tests.support.training import assert_same

#: By framework, the step of the last save. An epoch has 4: this is within the second, or its last.
LAST_SAVES = {"accelerate": 6, "fabric": 8}
PROBE = torch.arange(6.0).view(6, 1)


def network():
    return torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 3))


def as_launched(rank):
    """Fabric, in the environment that torchrun would give both frameworks."""
    from lightning.fabric import Fabric

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric


def train(fabric, kind, seed, manager=None, stop=None):
    """The losses of the steps that it ran, and the model's logits after them."""
    torch.manual_seed(seed)
    random.seed(seed)
    optimizer = torch.optim.AdamW((model := network()).parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    if kind == "accelerate":
        values = prepare(model, optimizer, scheduler, shuffled(Noisy(23)))
    else:
        loader = fabric.setup_dataloaders(shuffled(Noisy(23), StatefulDataLoader))
        values = *fabric.setup(model, optimizer), scheduler, loader
    objs = dict(zip(("model", "optimizer", "scheduler", "loader"), values, strict=True))
    objs |= {"rng": RNGState(), "epoch": 0, "step": 0}
    assert len(objs["loader"]) == 4
    if manager:
        manager.resume(objs)
    losses = []
    while objs["epoch"] < 4:
        for batch in objs["loader"]:
            loss = objs["model"](batch.float().view(-1, 1) / 23).sub(1).square().mean()
            loss.backward()
            objs["optimizer"].step()
            objs["optimizer"].zero_grad()
            objs["scheduler"].step()
            objs["step"] += 1
            losses.append(loss.item())
            if manager and objs["step"] % 2 == 0:
                manager.save(objs, step=objs["step"])
            if objs["step"] == stop:
                return None
        objs["epoch"] += 1
    return losses, model.eval()(PROBE).detach()


def manager_of(store, kind, disk):
    return CheckpointManager(f"{store.url}/{kind}", **store.kwargs, cache_dir=disk, keep=2)


def killed(rank, store, disk):
    fabric = as_launched(rank)
    for kind, step in LAST_SAVES.items():
        train(fabric, kind, rank, manager_of(store, kind, disk), stop=step + 1)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resumed(rank, store, disk):
    fabric = as_launched(rank)
    return {
        kind: (train(fabric, kind, 9, manager_of(store, kind, disk)), train(fabric, kind, rank))
        for kind in LAST_SAVES
    }


def test_a_killed_job_has_the_losses_and_the_logits_of_an_unbroken_one(s3_store, tmp_path):
    assert run_ranks(2, killed, s3_store, tmp_path / "old") == [Died(-signal.SIGKILL)] * 2
    for results in run_ranks(2, resumed, s3_store, tmp_path / "new"):
        for kind, ((losses, _), (unbroken, logits)) in results.items():
            assert len(unbroken) == 16 and losses == unbroken[LAST_SAVES[kind] :], kind
            file, options = tmp_path / f"{kind}.safetensors", s3_store.storage_options
            export_checkpoint(
                f"{s3_store.url}/{kind}", file, source_options=options, overwrite=True
            )
            (model := network().eval()).load_state_dict(load_file(file))
            assert_same(model(PROBE).detach(), logits)


def loaders_resume(rank, path):
    fabric = as_launched(rank)
    for name in LOADERS | WITH_WORKERS:
        points = slice(1, 12, 5) if name in WITH_WORKERS else slice(5)
        assert_exact(path / name, by_accelerate(name), points)
    assert_exact(
        path / "fabric",
        lambda: fabric.setup_dataloaders(shuffled(cls=StatefulDataLoader)),
        slice(7),
    )
    with pytest.raises(UnsupportedTypeError, match="dispatch_batches=False"):
        CheckpointManager(path / "no").save({"loader": prepare(shuffled(), dispatch_batches=True)})


def test_loaders_on_two_processes_resume_exactly_from_anywhere(tmp_path):
    run_ranks(2, loaders_resume, tmp_path)


def test_what_the_release_saved_under_fabric_resumes_under_fabric(tmp_path, on_release):
    on_release(
        "import sys, torch, ckptmgr\n"
        "from lightning.fabric import Fabric\n"
        "model = torch.nn.Linear(2, 2)\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "model, optimizer = Fabric(accelerator='cpu').setup(model, optimizer)\n"
        "model(torch.ones(2)).sum().backward()\n"
        "optimizer.step()\n"
        "ckptmgr.CheckpointManager(sys.argv[1]).save({'model': model, 'optimizer': optimizer})",
        tmp_path,
    )
    model = torch.nn.Linear(2, 2)
    model, optimizer = set_up(model, torch.optim.AdamW(model.parameters()))
    CheckpointManager(tmp_path).resume({"model": model, "optimizer": optimizer})
    assert_same(optimizer.state[model.bias]["exp_avg"], torch.full((2,), 0.1))
