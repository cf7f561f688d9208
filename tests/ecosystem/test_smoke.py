"""The quickest proof that an environment works."""

import subprocess
import sys

import torch

from ckptmgr import CheckpointManager


def training(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def test_a_save_resumes_and_the_command_verifies_it(tmp_path):
    saved, fresh = training(0), training(1)
    with CheckpointManager(tmp_path) as manager:
        manager.save_async(saved, step=7).result()
        assert manager.resume(fresh).step == 7
    torch.testing.assert_close(fresh["model"].state_dict(), saved["model"].state_dict())
    states = [objs["optimizer"].state_dict()["state"] for objs in (fresh, saved)]
    torch.testing.assert_close(*states)
    command = [sys.executable, "-m", "ckptmgr", "verify", tmp_path]
    assert subprocess.check_output(command, text=True).startswith("0: ok")
