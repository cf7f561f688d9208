"""Train, get killed, resume, and end with the very losses of a run that nothing disturbed."""

import subprocess
import sys
import tempfile
from pathlib import Path

from ckptmgr import CheckpointManager, keep_best, keep_last

STEPS, SAVE_EVERY, KILL_AT = 60, 10, 34


def train(path):
    import torch
    from tiny_transformer import TinyTransformer, train_step

    from ckptmgr import RNGState

    torch.manual_seed(0)
    model = TinyTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    objs = {"model": model, "optimizer": optimizer, "rng": RNGState()}
    with CheckpointManager(path) as manager:
        resumed = manager.resume(objs)
        for step in range(resumed.step + 1 if resumed else 0, STEPS):
            loss = train_step(model, optimizer)
            if step % SAVE_EVERY == 0:
                manager.save(objs, step=step, metrics={"loss": loss})
            print(step, loss, flush=True)
            input()  # The demo lets each step through, so that it can kill at a known one.


def launch(path, kill_at=None):
    """The loss at each step of a training process."""
    command, pipe, losses = [sys.executable, __file__, path], subprocess.PIPE, {}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        for line in process.stdout:
            step, loss = line.split()
            losses[int(step)] = float(loss)
            if int(step) == kill_at:
                process.kill()
            else:
                print(file=process.stdin, flush=True)
    if process.returncode and kill_at is None:
        sys.exit("The training failed.")
    return losses


def show(title, checkpoints):
    print(f"\n{title}")
    for c in checkpoints:
        print(f"  {Path(c.path).name}  step {c.step:2}  loss {c.metrics['loss']:.4f}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        print(f"Training {STEPS} steps without a break.")
        unbroken = launch(f"{folder}/unbroken")
        print(f"Training again, and sending SIGKILL at step {KILL_AT}.")
        before = launch(f"{folder}/run", KILL_AT)
        after = launch(f"{folder}/run")
        print(f"The same script, run once more, went on at step {min(after)}.\n")
        print(f"{'step':>6}{'unbroken':>22}{'resumed':>22}")
        for step in list(after)[::7]:
            print(f"{step:6}{unbroken[step]:22}{after[step]:22}")
        if before | after != unbroken:
            sys.exit("The losses differ.")
        print(f"All {STEPS} losses are identical.")

        manager = CheckpointManager(f"{folder}/run")
        show("The run holds:", manager.list())
        manager.prune(keep_last(2) | keep_best("loss"))
        show('After prune(keep_last(2) | keep_best("loss")):', manager.list())


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
