"""Judges resumes against unbroken runs. A case is a function that builds `objs` with a model."""

import logging

import torch

from ckptmgr import CheckpointManager, RNGState
from tests.support.processes import run_process, run_ranks


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))


def train(objs, steps):
    """The loss of each step. It draws the batches from the global generator."""
    losses, optimizer = [], objs["optimizer"]
    for _ in range(steps):
        batch = torch.randn(16, 64)

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = objs["model"](batch).square().mean()
            loss.backward()
            return loss

        with torch.compiler.set_stance("force_eager"):
            losses.append(optimizer.step(closure).item())
        if (scheduler := objs.get("scheduler")) is not None:
            scheduler.step(*losses[-1:] if hasattr(scheduler, "patience") else ())
    return losses


class _Warnings(logging.Handler):
    def emit(self, record):
        raise AssertionError(f"It warns: {record.getMessage()}")


def _each(rank, cases, folder, resumes):
    logging.getLogger("ckptmgr").addHandler(_Warnings(logging.WARNING))
    losses = {}
    for name, build in cases().items():
        torch.manual_seed(int(resumes))
        objs = build() | {"rng": RNGState()}
        with CheckpointManager(folder / name) as manager:
            if resumes:
                manager.resume(objs)
            else:
                train(objs, 3)
                manager.save(objs)
        losses[name] = train(objs, 4)
    return losses


def assert_exact_resumes(cases, folder, ranks=1):
    """`cases()` gives them by name. Each must go on in new processes as in the first ones."""
    unbroken, resumed = (
        run_ranks(ranks, _each, cases, folder, resumes)
        if ranks > 1
        else [run_process(_each, 0, cases, folder, resumes)]
        for resumes in (False, True)
    )
    assert unbroken[0] and all(len(set(losses)) > 1 for losses in unbroken[0].values())
    assert resumed == unbroken
