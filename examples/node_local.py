"""DDP that saves at every step to each node's own disk. On each of two nodes, with its number:

    torchrun --nnodes 2 --node-rank 0 --master-addr NODE0 examples/node_local.py /nvme/run

Stop it, or pass --kill-at 12. Remove the folder on one node, and start it again, with the nodes in
any order: it prints the losses of an unbroken run. On one machine, give each agent its own folder.
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch import nn

from ckptmgr import CheckpointManager, RNGState

parser = argparse.ArgumentParser()
parser.add_argument("path", help="a folder on this node's own disk")
parser.add_argument("--mirror", action="append", default=[], help="a bucket or a shared folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--kill-at", type=int)
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
objs = {"model": model, "optimizer": optimizer, "rng": RNGState()}

# A save that is under way when a node dies fails on the others after coordination_timeout.
config = {"peer_copies": 1, "mirror_interval": 1800, "coordination_timeout": 30}
with CheckpointManager(
    args.path, node_local=True, mirrors=args.mirror, keep=2, config=config
) as manager:
    resumed = manager.resume(objs)
    for step in range(resumed.step + 1 if resumed else 0, args.steps):
        x = torch.randn(8, 16)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"rank {rank} step {step} loss {loss.item()}\n", end="", flush=True)
        if step == args.kill_at and rank == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        manager.save_async(objs, step=step)

dist.destroy_process_group()
