"""With `save_rng`, a resumed fit has the losses of one that was never stopped."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

pytest.importorskip("lightning")

import lightning as L

from ckptmgr import CheckpointManager, ConfigError
from ckptmgr.integrations.lightning import ManagedCheckpoint
from tests.integrations.lightning_job import QUIET, AtStep, Net, fit, loader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with CheckpointManager(tmp_path / "run") as manager:
        yield manager


def noisy(rows):
    features, targets = torch.utils.data.default_collate(rows)
    return features + torch.rand(()) + random.random(), targets


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader(4).dataset)


def shuffled(cls=DataLoader, **options):
    return cls(loader(4).dataset, batch_size=4, shuffle=True, collate_fn=noisy, **options)


LOADERS = {
    "shuffled": shuffled,
    "own_generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "workers": lambda: shuffled(num_workers=1, multiprocessing_context="fork"),
    "stateful": lambda: shuffled(StatefulDataLoader),
    "stream": lambda: DataLoader(Stream(), batch_size=4),
}


class Draws(Net):
    def on_train_start(self):
        torch.rand(1)

    def validation_step(self, batch, index):
        torch.rand(1)
        super().validation_step(batch, index)


class StopError(Exception):
    pass


def stop():
    raise StopError


def run(callbacks, data, seed, model, **options):
    L.seed_everything(seed, verbose=False)
    model.load_state_dict(Net().state_dict())
    trainer = L.Trainer(callbacks=callbacks, max_epochs=2, **QUIET, **options)
    trainer.fit(model, LOADERS[data](), loader(1))


@pytest.mark.parametrize(
    ("data", "schedule", "options"),
    [
        ("shuffled", {}, {}),
        ("shuffled", {}, {"limit_val_batches": 0}),
        ("shuffled", {}, {"val_check_interval": 2}),
        ("shuffled", {"every_n_train_steps": 1}, {"val_check_interval": 2}),
        *((data, {"every_n_train_steps": 1}, {}) for data in LOADERS),
        ("stateful", {}, {}),
    ],
    ids=str,
)
def test_a_fit_that_is_stopped_again_and_again_has_the_unbroken_losses(
    manager, data, schedule, options
):
    run([], data, 0, unbroken := Draws(), enable_checkpointing=False, **options)
    losses = {}
    for attempt, step in enumerate([3, 5, 7, 99]):
        callbacks = [ManagedCheckpoint(manager, save_rng=True, **schedule), AtStep(step, stop)]
        seed = attempt if manager.latest() else 0
        try:
            run(callbacks, data, seed, model := Draws(), **options)
        except StopError:
            assert step < 99
        losses |= model.losses
    assert min(model.losses) in (5, 7)
    assert losses == unbroken.losses


def test_a_checkpoint_without_generators_resumes_with_a_warning(manager, caplog):
    fit(ManagedCheckpoint(manager), max_steps=4)
    assert min(fit(ManagedCheckpoint(manager, save_rng=True)).lightning_module.losses) == 5
    assert "the resume is not exact" in caplog.text
    assert min(fit(ManagedCheckpoint(manager), max_steps=9).lightning_module.losses) == 9


def test_a_step_that_reads_the_loader_itself_is_refused(manager):
    class Reads(Net):
        def training_step(self, dataloader_iter):
            raise NotImplementedError

    with pytest.raises(ConfigError, match="dataloader_iter"):
        fit(ManagedCheckpoint(manager, save_rng=True), model=Reads())
