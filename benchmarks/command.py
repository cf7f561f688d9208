"""How soon the command answers."""

import statistics
import subprocess
import sys
from functools import partial

from benchmarks.harness import timed
from ckptmgr import CheckpointManager


def command(bench):
    manager = CheckpointManager(bench.folder / "run")
    for step in range(20):
        manager.save({"step": step}, step=step, metrics={"loss": 1 / (step + 1)})
    run = partial(timed, subprocess.run, check=True, capture_output=True)
    contenders = {
        "ckptmgr ls": partial(run, [sys.executable, "-m", "ckptmgr", "ls", bench.folder / "run"]),
        "an empty Python program": partial(run, [sys.executable, "-c", ""]),
    }
    seconds = bench.race("Listing 20 local checkpoints", contenders, 11)
    bench.figure("A local ls", statistics.median(seconds["ckptmgr ls"]), " s", at_most=0.4)
