"""A tiny Lightning training, with dropout, shuffling, a scheduler and per-rank buffers."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptmgr import CheckpointManager, ConfigError, keep_best, keep_last
from ckptmgr.integrations.lightning import ManagedCheckpoint
from tests.integrations.launcher import die, note

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def score(step):
    """A validation metric that is best at step 4."""
    return abs(step - 4.0)


class Net(L.LightningModule):
    def __init__(self, activation=nn.ReLU, lr=0.01, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), activation(), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.losses = {}

    def training_step(self, batch, index):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.losses[self.global_step + 1] = loss.item()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("score", score(self.global_step))

    def test_step(self, batch, index):
        self.log("weight", self.net[0].weight.sum())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class AtStep(L.Callback):
    """Calls `action` as that step begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step + 1 == self.step:
            self.action()


def loader(batches):
    rows = torch.randn(batches * 4, 5, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(rows[:, :4], rows[:, 4:]), batch_size=4, shuffle=True)


def fit(*callbacks, model=None, ckpt_path=None, devices=1, **options):
    """An epoch has 4 steps. Gives the trainer."""
    L.seed_everything(0, verbose=False)
    options = {"max_steps": 8, "num_sanity_val_steps": 1, **QUIET, **options}
    trainer = L.Trainer(callbacks=list(callbacks), devices=devices, **options)
    trainer.fit(
        model or Net(),
        loader(4 * devices),
        loader(devices),
        ckpt_path=ckpt_path,
        weights_only=False,
    )
    return trainer


def job(disk, *, store, devices, schedule, kill_at=None, strategy="ddp"):
    """With no `store` it uses Lightning's own checkpoints."""
    manager, callbacks = None, []
    if store is None:
        callbacks.append(ModelCheckpoint(disk / "own", save_last=True, **schedule))
    else:
        manager = CheckpointManager(
            store.url, **store.kwargs, keep=keep_last(1) | keep_best("score")
        )
        callbacks.append(ManagedCheckpoint(manager, monitor="score", save_last=True, **schedule))
    if kill_at:
        callbacks.append(AtStep(kill_at, lambda: die(manager)))
    trainer = fit(
        *callbacks,
        ckpt_path=None if store else "last",
        devices=devices,
        strategy=strategy if devices > 1 else "auto",
        max_steps=12,
    )
    for item in trainer.lightning_module.losses.items():
        note(disk, "losses", item)
    if store is not None and strategy == "ddp":
        trainer.test(dataloaders=loader(devices), ckpt_path="best", verbose=False)
        note(disk, "best", trainer.lightning_module.net[0].weight.tolist())


def job_with_lone_managers(disk, *, url):
    try:
        fit(ManagedCheckpoint(CheckpointManager(url, process_group=False)), devices=2)
    except ConfigError as error:
        note(disk, "errors", error)
