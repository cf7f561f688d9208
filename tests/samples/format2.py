"""What the checkpoints in format2/ hold. Neither they nor these values may ever change.

`python -m tests.samples.format2` writes those that are missing, as for a new feature.
"""

import hashlib
import io
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

from ckptmgr import CheckpointManager, PerRank, RNGState, Trainable
from tests.support.processes import run_ranks
from tests.support.subclasses import Recipe, Rounding, Rows

FOLDER = Path(__file__).with_suffix("")
CODES, SCALE = torch.arange(8, dtype=torch.int8).view(4, 2), torch.arange(4.0).view(4, 1)
RECIPE = Recipe(Rounding.DOWN, 0.5)
#: What the loader gave after its save: the rest of the second epoch, and the third.
LATER_BATCHES = [[7, 1], [6, 2], [5, 4], [5, 7], [1, 6], [2, 0], [3, 4]]


def compressible():
    """A frame of each width, and one of noise that is stored as it is."""
    ramp = torch.arange(1 << 17) % 97
    noise = bytearray(hashlib.shake_128(b"noise").digest(1 << 16))
    dtypes = torch.uint8, torch.bfloat16, torch.float32, torch.float64
    values = {str(dtype): ramp[: (1 << 17) // dtype.itemsize].to(dtype) for dtype in dtypes}
    return values | {"noise": torch.frombuffer(noise, dtype=torch.uint8)}


def prepared_loader():
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(use_stateful_dataloader=True)
    loader = torch.utils.data.DataLoader(range(8), batch_size=2, shuffle=True)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)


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


def save_compressed():
    CheckpointManager(FOLDER / "compressed", config={"compression": "zstd"}).save(compressible())


def save_loader():
    torch.manual_seed(0)
    objs, seen = {"loader": prepared_loader(), "rng": RNGState()}, []
    with CheckpointManager(FOLDER / "loader") as manager:
        manager.resume(objs)
        for batch in (batch for _ in range(3) for batch in objs["loader"]):
            seen.append(batch.tolist())
            if len(seen) == 5:
                manager.save(objs)
    assert seen[5:] == LATER_BATCHES


if __name__ == "__main__":
    for name, save in {"types": save_types, "keys": save_keys, "adapter": save_adapter}.items():
        if not (FOLDER / name).exists():
            run_ranks(2, save)
    for name, save in {"compressed": save_compressed, "loader": save_loader}.items():
        if not (FOLDER / name).exists():
            save()
