"""A spot or SLURM job: on SIGTERM it saves and exits, and run again it goes on.

    python examples/preemptible.py runs/spot --steps 100000

Under SLURM, ask for the signal ahead of the time limit, and start the script with srun:

    #SBATCH --signal=TERM@120
    #SBATCH --requeue
    srun python examples/preemptible.py s3://bucket/run
"""

import argparse
import sys
from datetime import timedelta

import torch
from tiny_transformer import TinyTransformer, train_step

from ckptmgr import CheckpointManager, RNGState, SaveSchedule

parser = argparse.ArgumentParser()
parser.add_argument("path")
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()

torch.manual_seed(0)
model = TinyTransformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
objs = {"model": model, "optimizer": optimizer, "rng": RNGState()}

with (
    SaveSchedule(every_steps=1000, every=timedelta(minutes=10)) as schedule,
    CheckpointManager(args.path, keep=3) as manager,
):
    resumed = manager.resume(objs)
    for step in range(resumed.step + 1 if resumed else 0, args.steps):
        loss = train_step(model, optimizer)
        print(f"step {step} loss {loss}", flush=True)
        if schedule.due(step) or step == args.steps - 1:
            manager.save_async(objs, step=step, metrics={"loss": loss}, overlap=True)
        if schedule.preempted:
            break

# Leaving the block has finished the last save. Tell the scheduler whether work is left.
sys.exit(143 if schedule.preempted else 0)
