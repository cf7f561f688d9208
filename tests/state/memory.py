"""A checkpoint in memory: the least that stands in for the pipeline, for any number of ranks."""

import tempfile
from pathlib import Path

import msgspec
import torch

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.boxes import slices
from ckptmgr.format.index import TensorEntry
from ckptmgr.state.load.new_values import plan_load
from ckptmgr.state.load.restore import judge, plan_restore
from ckptmgr.state.save.capture import capture
from ckptmgr.state.save.merge import merge_trees


def through_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def region(whole, offset, block):
    return whole[slices((offset, tuple(block.shape)), (0,) * block.dim())]


class Memory:
    """`Memory(objs)` saves in a world of one, and `Memory(objs0, objs1)` in a world of two."""

    path = "memory"

    def __init__(self, *ranks, allow_pickle=False):
        self._save(ranks, len(ranks), allow_pickle)

    @classmethod
    def of_ranks(cls, ranks, size):
        """Takes each rank's objects from an iterator just before it captures them."""
        self = cls()
        self._save(ranks, size, False)
        return self

    def _save(self, ranks, size, allow_pickle):
        self.world_size = size
        self.values, self.files, self.trees, self.opened = {}, {}, {}, set()
        self.placements = {}
        shared = [self._add(objs, rank, allow_pickle) for rank, objs in enumerate(ranks)]
        self.trees[None] = merge_trees([([rank], trees) for rank, trees in enumerate(shared)])

    def _add(self, objs, rank, allow_pickle):
        with tempfile.TemporaryDirectory() as root, torch.no_grad():
            self.captured = captured = capture(
                objs,
                allow_pickle=allow_pickle,
                rank=rank,
                world_size=self.world_size,
                scratch=lambda: Path(tempfile.mkdtemp(dir=root)),
            )
            for file in captured.files:
                self.files[file.name] = file.path.read_bytes()
            for tensor in captured.tensors:
                empty = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype))
                key = tensor.name, rank if tensor.per_rank else None
                whole = self.values.setdefault(key, empty)
                self.placements[key] = tensor.placement
                for offset, block in tensor.blocks:
                    region(whole, offset, block).copy_(block)
        self.is_list = captured.is_list
        self.trees[rank] = through_json(captured.per_rank)
        return through_json(captured.shared)

    def objects(self, rank):
        self.opened.add(rank)
        return self.trees[rank]

    def weights_under(self, prefix, rank):
        return {}

    def tensor(self, name, rank):
        if (name, rank) not in self.values:
            raise CorruptCheckpointError(f"no tensor {name!r}")
        value = self.values[name, rank]
        dtype = str(value.dtype).removeprefix("torch.")
        return TensorEntry(dtype, tuple(value.shape), [], None, self.placements.get((name, rank)))

    def plan(self, objs, rank=0, world_size=1, strict=True, allow_pickle=False):
        return plan_restore(
            objs, self, rank=rank, world_size=world_size, strict=strict, allow_pickle=allow_pickle
        )

    def resume(self, *ranks, strict=True, allow_pickle=False):
        plans = [self.plan(o, at, len(ranks), strict, allow_pickle) for at, o in enumerate(ranks)]
        judge([through_json(plan.report) for plan in plans], strict=strict, path=self.path)
        for plan in plans:
            self.finish(plan)
        return ranks[0]

    def load(self, keys=None, allow_pickle=False):
        return self.finish(plan_load(self, keys=keys, allow_pickle=allow_pickle))

    def finish(self, plan):
        with torch.inference_mode():
            for target in plan.targets:
                for offset, block in target.blocks:
                    saved = region(self.values[target.name, target.rank], offset, block)
                    block.detach().copy_(saved)
        with tempfile.TemporaryDirectory() as root:
            folders = {wanted: Path(tempfile.mkdtemp(dir=root)) for wanted in plan.folders}
            for wanted, folder in folders.items():
                for name, data in self.files.items():
                    if name.startswith(wanted.prefix):
                        file = folder / name.removeprefix(wanted.prefix)
                        file.parent.mkdir(parents=True, exist_ok=True)
                        file.write_bytes(data)
            return plan.apply(folders)
