"""DDP with BatchNorm, dropout and a loader for each rank, which torchrun restarts after a kill.

    torchrun --nproc-per-node 2 --max-restarts 1 examples/ddp.py runs/ddp --kill-at 17

It needs torchdata. Without --kill-at it prints the same losses.
"""

import argparse
import json
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager, PerRank, RNGState, keep_best, keep_last

parser = argparse.ArgumentParser()
parser.add_argument("path")
parser.add_argument("--storage-options", type=json.loads)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--kill-at", type=int)
args = parser.parse_args()

# torchrun keeps its store across restarts, and gloo must not find the last attempt's addresses.
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)

torch.manual_seed(rank)
inputs = torch.randn(96, 16)
loader = StatefulDataLoader(
    list(zip(inputs, inputs.sum(1, keepdim=True), strict=True)), batch_size=8, shuffle=True
)
layers = nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
objs = {"model": model, "optimizer": optimizer, "loader": PerRank(loader), "rng": RNGState()}


def batches():
    while True:
        yield from loader


keep = keep_last(3) | keep_best("loss")
with CheckpointManager(args.path, storage_options=args.storage_options, keep=keep) as manager:
    resumed = manager.resume(objs)
    for step, (x, y) in zip(
        range(resumed.step + 1 if resumed else 0, args.steps), batches(), strict=False
    ):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"rank {rank} step {step} loss {loss.item()}\n", end="", flush=True)
        if step % 5 == 0:
            manager.save_async(objs, step=step, metrics={"loss": loss})
        if step == args.kill_at and rank == size - 1 and attempt == "0":
            os.kill(os.getpid(), signal.SIGKILL)

dist.destroy_process_group()
