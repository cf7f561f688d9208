"""A tiny Lightning training under each strategy that divides the state, on the CPU."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
)
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ckptmgr import CheckpointManager
from ckptmgr.integrations.lightning import ManagedCheckpoint
from tests.integrations.launcher import die, note
from tests.integrations.lightning_job import QUIET, AtStep, loader

ROWS = torch.arange(12.0).view(3, 4) / 12


class Net(L.LightningModule):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1), nn.Dropout(dropout))
        self.register_buffer("scale", torch.rand(()) + 1)
        self.losses = {}

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is None or hasattr(self.net[0].weight, "placements"):
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, mesh["tensor_parallel"], plan)
        else:
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def forward(self, rows):
        return self.net(rows.to(self.scale.dtype)) * self.scale

    def training_step(self, batch):
        loss = (self(batch[0]) - batch[1]).square().mean()
        self.losses[self.global_step + 1] = loss.item()
        return loss

    def predict_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        kinds = [[p for n, p in self.named_parameters() if k in n] for k in ("bias", "weight")]
        groups = [{"params": kinds[0], "weight_decay": 0.0}, {"params": kinds[1]}]
        optimizer = torch.optim.AdamW(groups, lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Edits(Net):
    """Its checkpoints leave a buffer out."""

    def __init__(self, dropout=0.2):
        super().__init__(dropout)
        self.scale.fill_(2)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["scale"]


class FSDPOnCPU(FSDPStrategy):
    """Lightning asks for a GPU only of the class itself."""

    def _setup_model(self, model):
        policy = nn.modules.linear.Linear
        return FullyShardedDataParallel(
            model,
            device_id=self.root_device,
            auto_wrap_policy=torch.distributed.fsdp.wrap.ModuleWrapPolicy([policy]),
            **self.kwargs,
        )


class DeepSpeedOnCPU(DeepSpeedStrategy):
    """Without the checks for CUDA devices."""

    def setup_environment(self):
        Strategy.setup_environment(self)
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        parts = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        return deepspeed.initialize(config=self.config, dist_init_required=False, **parts)[:2]


def new_strategy(name, devices):
    if name.startswith("zero"):
        sizes = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}
        return DeepSpeedOnCPU(stage=int(name[-1]), process_group_backend="gloo", **sizes)
    return {
        "fsdp2": lambda: ModelParallelStrategy(devices, 1),
        "tensor": lambda: ModelParallelStrategy(1, devices),
        "fsdp1": FSDPOnCPU,
        "plain": lambda: "auto",
    }[name]()


def job(disk, *, store, strategy, devices=2, kill_at=None, cls=Net, seed=0, **more):
    """An epoch has 4 steps on 2 ranks. With no `store`, FSDP2 leaves Lightning's checkpoints."""
    L.seed_everything(seed, verbose=False)
    manager = store and CheckpointManager(store.url, **store.kwargs)
    if manager is None:
        top = -1 if strategy == "fsdp2" else 0
        callbacks = [ModelCheckpoint(disk / "own", filename="{step}", save_top_k=top)]
    else:
        options = {"every_n_train_steps": 2, "save_rng": True}
        callbacks = [ManagedCheckpoint(manager, save_last=True, **options)]
    if kill_at:
        callbacks.append(AtStep(kill_at, lambda: die(manager)))
    settings = {"strategy": new_strategy(strategy, devices), "devices": devices, "max_steps": 10}
    trainer = L.Trainer(callbacks=callbacks, **settings | more, **QUIET)
    trainer.fit(model := cls(), loader(8))
    for item in model.losses.items():
        note(disk, "losses", item)
    with torch.no_grad():
        trainer.strategy.model.eval()  # a DeepSpeed engine returns None from this
        note(disk, "logits", trainer.strategy.model(ROWS).flatten().tolist())
