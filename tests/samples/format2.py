"""The values of the samples of format 2. `python -m tests.samples.format2` writes those missing."""

import io
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

from ckptmgr import CheckpointManager, PerRank, Trainable
from tests.support.processes import run_ranks
from tests.support.subclasses import Recipe, Rounding, Rows

FOLDER = Path(__file__).with_suffix("")
CODES, SCALE = torch.arange(8, dtype=torch.int8).view(4, 2), torch.arange(4.0).view(4, 1)
RECIPE = Recipe(Rounding.DOWN, 0.5)


def save_types(rank):
    from omegaconf import OmegaConf
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    local = Rows(CODES.chunk(2)[rank], SCALE.chunk(2)[rank], RECIPE)
    objs = {
        "rows": DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)]),
        "quantized": torch.quantize_per_tensor(SCALE, 0.5, 1, torch.qint8),
        "recipe": RECIPE,
        "config": OmegaConf.create({"lr": 0.1, "peak": "${lr}"}),
        "stream": io.BytesIO(b"abc"),
        "version": TorchVersion("2.13.0"),
    }
    CheckpointManager(FOLDER / "types").save(objs)


def save_keys(rank):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, rank)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["weight"])
    objs = {"model": model, "stages": {f"stage{rank}": rank}, "keyed": PerRank(rank, key=1 - rank)}
    CheckpointManager(FOLDER / "keys").save(objs)


def save_adapter(rank):
    model = torch.nn.Linear(2, 4)
    model.weight = torch.nn.Parameter(CODES * SCALE, requires_grad=False)
    torch.nn.init.constant_(model.bias, 3)
    CheckpointManager(FOLDER / "adapter").save({"model": Trainable(model)})


if __name__ == "__main__":
    for name, save in {"types": save_types, "keys": save_keys, "adapter": save_adapter}.items():
        if not (FOLDER / name).exists():
            run_ranks(2, save)
