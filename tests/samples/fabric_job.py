"""A loader under Fabric on two processes, whose "loss" is a number that tells its batch."""

import torch
from lightning.fabric import Fabric
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager, RNGState
from tests.integrations.launcher import note


def job(disk, *, store):
    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    torch.manual_seed(0)
    loader = fabric.setup_dataloaders(StatefulDataLoader(range(16), batch_size=2, shuffle=True))
    objs = {"loader": loader, "rng": RNGState(), "step": 0}
    with CheckpointManager(store.url) as manager:
        manager.resume(objs)
        while objs["step"] < 12:
            for first, second in loader:
                objs["step"] += 1
                note(disk, "losses", (objs["step"], int(16 * first + second)))
                manager.save(objs, step=objs["step"])
