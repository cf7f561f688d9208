"""Real objects of other libraries, resumed in a new process. tests/ecosystem has the slow ones."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from tests.support.resuming import assert_exact_resumes, mlp

SCHEDULERS = {
    "LambdaLR": lambda _: {"lr_lambda": lambda step: 0.9**step},
    "MultiplicativeLR": lambda _: {"lr_lambda": lambda step: 0.9},
    "StepLR": lambda _: {"step_size": 2},
    "MultiStepLR": lambda _: {"milestones": [2, 5]},
    "ConstantLR": lambda _: {},
    "LinearLR": lambda _: {},
    "ExponentialLR": lambda _: {"gamma": 0.8},
    "PolynomialLR": lambda _: {"total_iters": 9},
    "CosineAnnealingLR": lambda _: {"T_max": 9},
    "CosineAnnealingWarmRestarts": lambda _: {"T_0": 2, "T_mult": 2},
    "CyclicLR": lambda _: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": lambda _: {"max_lr": 0.1, "total_steps": 9},
    "ReduceLROnPlateau": lambda _: {"patience": 3, "threshold": 0.9},
    "SequentialLR": lambda o: {"schedulers": two_schedulers(o), "milestones": [4]},
    "ChainedScheduler": lambda o: {"schedulers": two_schedulers(o)},
}


def two_schedulers(optimizer):
    return [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.8)]


def with_optimizer(cls):
    model = mlp()
    options = {"LBFGS": {"max_iter": 2, "lr": 0.1}, "SGD": {"momentum": 0.9}}.get(cls.__name__, {})
    return {"model": model, "optimizer": cls([model[0].weight, model[2].weight], **options)}


def with_scheduler(name):
    objs = with_optimizer(torch.optim.SGD)
    options = SCHEDULERS[name](objs["optimizer"])
    return objs | {"scheduler": getattr(schedulers, name)(optimizer=objs["optimizer"], **options)}


def of_torch():
    # SparseAdam needs sparse gradients.
    names = {name for name, cls in vars(torch.optim).items() if isinstance(cls, type)}
    names -= {"Optimizer", "SparseAdam"}
    return {name: partial(with_optimizer, getattr(torch.optim, name)) for name in sorted(names)} | {
        name: partial(with_scheduler, name) for name in SCHEDULERS
    }


def test_every_optimizer_and_scheduler_of_torch_resumes_exactly(tmp_path):
    assert_exact_resumes(of_torch, tmp_path)


def of_omegaconf():
    from omegaconf import OmegaConf

    def build():
        config = OmegaConf.create({"beta": 0.8, "adam": {"betas": ["${beta}", 0.99], "lr": 0.01}})
        model = mlp()
        optimizer = torch.optim.AdamW([{"params": model.parameters(), **config.adam}])
        return {"model": model, "optimizer": optimizer, "config": config}

    return {"options": build}


def test_options_from_a_config_resume_exactly(tmp_path):
    pytest.importorskip("omegaconf")
    assert_exact_resumes(of_omegaconf, tmp_path)
