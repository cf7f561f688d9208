"""What the checkpoints in format1/ hold. Neither they nor these values may ever change.

`python -m tests.samples.format1` wrote them, and refuses to replace one.
"""

import collections
import dataclasses
import datetime as dt
import random
from argparse import Namespace
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID

import numpy
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import CheckpointManager, PerRank, RNGState, Sharded, register_type
from tests.support.threads import run_threads

FOLDER = Path(__file__).with_suffix("")
LABELS = {"step": 7, "metrics": {"loss": 0.25, "top": float("inf")}, "metadata": {"tags": ["é", 1]}}
TABLE = torch.arange(35.0).view(7, 5)
# Longer than one checksum block, and than one writer's least share.
LONG = (torch.arange(70_000) % 251).to(torch.uint8)
DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)


@dataclasses.dataclass
class Settings:
    lr: float


register_type(Settings, name="sample.Settings")


class Notes:
    def __init__(self, text=""):
        self.text = text

    def serialize(self, folder):
        Path(folder, "a folder").mkdir()
        Path(folder, "a folder", "notes.txt").write_text(self.text)
        Path(folder, "empty").mkdir()

    def deserialize(self, folder):
        assert Path(folder, "empty").is_dir()
        self.text = Path(folder, "a folder", "notes.txt").read_text()


def values():
    raw = (torch.arange(32) % 2).to(torch.uint8).view(2, 16)
    zone = dt.timezone(dt.timedelta(hours=-3), "a zone")
    return {
        "scalars": [None, True, -3, 1.0, "é", 2**70, float("nan"), float("-inf"), 1 - 2j, "\udc80"],
        "texts": [Decimal("1.10"), Fraction(1, 3), UUID(int=5), range(1, 9, 2), ...],
        "times": [dt.date(2020, 2, 29), dt.time(1, 2), dt.timedelta(-1, 2, 3), zone],
        "moment": dt.datetime(2020, 1, 1, 0, 0, 0, 5, zone),
        "paths": [Path("a/b"), PurePosixPath("/a"), PureWindowsPath("C:/a")],
        "bytes": [b"\xff", bytearray(b"a"), bytes(9000)],
        "standard": [(1,), {1, 2}, frozenset("a"), {1: 2, (3,): 4}, slice(None, 2)],
        "collections": [
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 4),
            collections.ChainMap({"a": 1}, {"a": 2}),
            collections.UserDict(a=1),
            collections.UserList([1]),
            collections.UserString("a"),
        ],
        "spaces": [Namespace(out=Path("runs")), SimpleNamespace(a=1), Settings(0.1)],
        "numpy": [numpy.arange(6.0).reshape(2, 3), numpy.float32(0.5), numpy.dtype(">i2")],
        "more numpy": [numpy.float32, numpy.array([1, "a"], object), numpy.arange(1100.0)],
        "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 0])],
        "dtypes": {name: raw.clone().view(getattr(torch, name)) for name in DTYPES},
        "shapes": [torch.tensor(1.5), torch.ones(0, 3), TABLE.t(), nn.Parameter(torch.ones(2))],
    }


def training(trained):
    """With `trained`, every number in it follows from its position."""
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 if trained else 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    scheduler.last_epoch = 7 if trained else 0
    for i, p in enumerate(model.parameters() if trained else ()):
        p.data.copy_(torch.arange(p.numel()).view_as(p) + i)
        optimizer.state[p] = {
            "step": torch.tensor(7.0),
            "exp_avg": -p.data,
            "exp_avg_sq": 2 * p.data,
        }
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def randomness(seed):
    random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
    own = [torch.Generator().manual_seed(seed), numpy.random.default_rng(seed)]
    return {"rng": RNGState(), "generators": own, "loader": StatefulDataLoader(range(9))}


def write():
    def manager(name, **options):
        if (FOLDER / name / "checkpoint.0").exists():
            raise SystemExit(f"The sample {name} is frozen.")
        return CheckpointManager(FOLDER / name, **options)

    def on_rank(rank):
        rows = Sharded(TABLE[3 * rank : 3 * rank + 3], shape=TABLE.shape, offset=(3 * rank, 0))
        own = PerRank({"rank": rank, "tensor": torch.full((2,), rank)})
        objs = {"table": rows, "long": LONG, "own": own, "notes": PerRank(Notes(str(rank)))}
        ranks[rank].save(objs, **LABELS)

    objs = training(True) | randomness(1)
    next(iter(objs["loader"]))
    torch.manual_seed(1)
    manager("training").pin(CheckpointManager(FOLDER / "training").save(objs, **LABELS))
    odd = {"sparse": TABLE.to_sparse_csr(), "pickled": nn.ReLU}
    manager("values", allow_pickle=True).save(values() | odd, **LABELS)
    manager("files").save([Notes("hello")], **LABELS)
    ranks = [manager("ranks") for _ in range(3)]
    run_threads(3, on_rank)


if __name__ == "__main__":
    write()
