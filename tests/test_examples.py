import json
import os
import re
import signal
import subprocess
import sys

import pytest

from ckptmgr import CheckpointManager
from tests.support.training import ROOT

EXAMPLES = ROOT / "examples"


def run(*command, **options):
    result = subprocess.run(
        [sys.executable, *map(str, command)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_resumes_exactly_then_lists_and_prunes():
    output = run(EXAMPLES / "demo.py")
    assert "went on at step 31" in output and "All 60 losses are identical" in output
    listed, pruned = output.split("After prune")
    assert listed.count("checkpoint.") == 6 > 3 >= pruned.count("checkpoint.")


def test_a_preempted_job_saves_exits_and_goes_on_at_the_next_step(tmp_path):
    command = [sys.executable, EXAMPLES / "preemptible.py", tmp_path / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        before = job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        before += job.stdout.read()
    assert job.returncode == 143
    steps = len(before.splitlines())
    assert CheckpointManager(tmp_path / "run").latest().step == steps - 1
    after = run(*command[1:], "--steps", steps + 3)
    assert before + after == run(command[1], tmp_path / "unbroken", "--steps", steps + 3)


def torchrun(*args):
    """Each step's losses, in the order in which they were printed."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    output = run(*launcher, EXAMPLES / "ddp.py", *args, env=environment)
    return re.findall(r"rank (\d) step (\d+) loss (\S+)", output)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return torchrun(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_ddp_restarted_by_torchrun_has_the_losses_of_an_unbroken_run(request, kind, unbroken):
    store = request.getfixturevalue(f"{kind}_store")
    options = json.dumps(store.storage_options)
    losses = torchrun(store.url, "--storage-options", options, "--kill-at", 17)
    assert set(losses) == set(unbroken) and len(unbroken) == 60
    steps = [step for rank, step, _ in losses if rank == "1"]
    assert (steps.count("10"), steps.count("17")) == (1, 2)
