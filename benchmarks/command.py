"""How soon the command answers."""

import compileall
import statistics
import subprocess
import sys
from functools import partial

import ckptmgr
from benchmarks.harness import timed


def command(bench):
    # As an install does. A checkout under PYTHONDONTWRITEBYTECODE would compile at each start.
    compileall.compile_dir(ckptmgr.__path__[0], quiet=1)
    manager = ckptmgr.CheckpointManager(bench.folder / "run")
    for step in range(20):
        manager.save({"step": step}, step=step, metrics={"loss": 1 / (step + 1)})
    run = partial(timed, subprocess.run, check=True, capture_output=True)
    contenders = {
        "ckptmgr ls": partial(run, [sys.executable, "-m", "ckptmgr", "ls", bench.folder / "run"]),
        "an empty Python program": partial(run, [sys.executable, "-c", ""]),
    }
    seconds = bench.race("Listing 20 local checkpoints", contenders, 11)
    bench.figure("A local ls", statistics.median(seconds["ckptmgr ls"]), " s", at_most=0.4)
