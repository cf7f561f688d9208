"""Hydra's configs among the hyperparameters, and the ways to get a module out of a run."""

import enum
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

pytest.importorskip("lightning")
pytest.importorskip("hydra")

from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf

from ckptmgr import CheckpointManager, UnsupportedTypeError, register_type
from ckptmgr.integrations.lightning import ManagedCheckpoint, load_checkpoint, load_module
from tests.integrations.lightning_job import Net, fit

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Base(Net):
    def __init__(self):
        super(Net, self).__init__()
        self.losses = {}

    def build(self, sizes, optimizer):
        assert type(sizes) is DictConfig and type(sizes.hidden) is ListConfig
        self.net = nn.Sequential(nn.Linear(4, sizes.hidden[0]), nn.Linear(sizes.hidden[0], 1))
        self.new_optimizer = instantiate(optimizer) if OmegaConf.is_config(optimizer) else optimizer

    def configure_optimizers(self):
        return self.new_optimizer(self.parameters())


class OneArgument(Base):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters()
        self.build(cfg.sizes, cfg.optimizer)


class WholeConfig(Base):
    def __init__(self, cfg):
        super().__init__()
        self.save_hyperparameters(cfg)
        self.build(cfg.sizes, cfg.optimizer)


class Arguments(Base):
    def __init__(self, sizes, optimizer):
        super().__init__()
        self.save_hyperparameters()
        self.build(sizes, optimizer)


def config(**more):
    optimizer = {"_target_": "torch.optim.AdamW", "_partial_": True, "betas": [0.8, 0.9]}
    model = {"sizes": {"width": "${width}", "hidden": ["${..width}"]}, "optimizer": optimizer}
    whole = OmegaConf.create({"width": 6, "model": model | more})
    OmegaConf.set_struct(whole, True)
    return whole.model


STYLES = {
    "one_argument": lambda: OneArgument(config()),
    "whole_config": lambda: WholeConfig(config()),
    "unpacked": lambda: Arguments(**config()),
    "instantiated": lambda: instantiate(config(_target_=f"{__name__}.Arguments")),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_module_of_hydras_resumes_and_comes_back_for_inference(disk_store, style, caplog):
    # What is stored must need no pickle, even if the manager that saves allows it.
    with CheckpointManager(disk_store.url, allow_pickle=True) as manager:
        fit(ManagedCheckpoint(manager), model=STYLES[style](), max_steps=4)
    with CheckpointManager(disk_store.url) as manager:
        fit(ManagedCheckpoint(manager), model=(model := STYLES[style]()))
        assert min(model.losses) == 5
        torch.save(load_checkpoint(manager), "model.ckpt")
        cls, rows = type(model), torch.randn(3, 4)
        for loaded in (
            cls.load_from_checkpoint("model.ckpt", weights_only=False),
            cls.load_from_checkpoint(manager.latest().path),
            load_module(cls, manager),
            load_module(cls, disk_store.url),
        ):
            assert torch.equal(loaded.net(rows), model.net(rows))
            assert type(loaded.hparams) is type(model.hparams)
            assert loaded.configure_optimizers().defaults["betas"][0] == 0.8
    assert "stored as plain data" not in caplog.text


def test_a_config_keeps_its_references_and_the_results_of_its_resolvers(manager, monkeypatch):
    monkeypatch.setenv("WHERE", "here")
    extra = OmegaConf.create({"a": 1, "b": "${a}", "where": "${oc.env:WHERE}", "open": "???"})
    OmegaConf.set_struct(extra, True)
    broken = OmegaConf.create({"out": "${unknown:x}", "where": "${oc.env:WHERE}"})
    fit(ManagedCheckpoint(manager), model=Net(extra=[extra, broken]), max_steps=4)
    monkeypatch.setenv("WHERE", "elsewhere")
    extra, broken = load_module(Net, manager).hparams.extra
    extra.a = 2
    assert (extra.b, extra.where, OmegaConf.is_missing(extra, "open")) == (2, "here", True)
    assert OmegaConf.is_struct(extra)
    assert (broken.out, broken.where) == ("${unknown:x}", "here")


def test_load_module_takes_what_could_not_be_stored_and_reads_no_optimizer(manager, caplog):
    fit(ManagedCheckpoint(manager), model=Net(extra=nn.Identity()))
    first = manager.list()[0]
    weights = manager.load(first)["state_dict"]
    for file in Path(first.path).glob("optimizer_states*"):
        file.write_bytes(bytes(file.stat().st_size))
    model = load_module(Net, manager, first, extra="mine", map_location={"cpu": "cpu"})
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.hparams.extra == "mine" and "pass extra=" not in caplog.text
    assert load_module(Net, first).hparams.extra == "Identity()" and "pass extra=" in caplog.text


def test_a_class_that_a_resume_could_not_find_fails_the_save_until_it_is_registered(manager):
    @dataclass
    class Mine:
        count: int

    def run(value, max_steps):
        model, seen = Net(), []
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(mine=[value])
        model.on_load_checkpoint = lambda checkpoint: seen.extend(checkpoint["mine"])
        fit(ManagedCheckpoint(manager), model=model, max_steps=max_steps)
        return seen

    for value in (Mine(1), {enum.Enum("Phase", "WARM").WARM: 1}):
        with pytest.raises(UnsupportedTypeError, match=r"trainer/mine/0.*register_type"):
            run(value, 4)
    assert manager.list() == []
    register_type(Mine)
    assert (run(Mine(1), 4), run(Mine(2), 8)) == ([], [Mine(1)])
