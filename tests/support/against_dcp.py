"""Saves and resumes seeded random cases with both DCP and ckptmgr, on two real ranks."""

import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ckptmgr import CheckpointError, CheckpointManager, StateMismatchError
from tests.support.wrappers import AppState, CachingWrapper, StrictWrapper, Wrapper, layers

LAYOUTS = ("replicated", "stages", "rows", "columns")
KINDS = ("lenient", "strict", "caching", "plain", "app")
CHANGES = ("none", "none", "none", "added", "renamed", "removed")


class Position:
    """Has a key for this rank alone, as a loader does."""

    def __init__(self, rank, seed):
        own = random.Random(seed * 2 + rank)
        self.state = {f"dp_rank_{rank}": [own.random(), own.randbytes(5)], "epoch": seed}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


def build(kind, layout, names, width, seed, mesh):
    rank = dist.get_rank()
    if layout == "stages":
        names = random.Random(seed).sample(names, len(names))[rank::2]
    model = layers(names, seed, width)
    for layer in model.values() if layout in ("rows", "columns") else ():
        for name, parameter in list(layer.named_parameters()):
            dim = int(layout == "columns")
            placement = Shard(dim) if dim < parameter.dim() else Replicate()
            setattr(layer, name, nn.Parameter(distribute_tensor(parameter.data, mesh, [placement])))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / (seed + 1))
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    optimizer.zero_grad()
    wrap = {
        "lenient": Wrapper,
        "strict": StrictWrapper,
        "caching": CachingWrapper,
        "plain": nn.Module.state_dict,
        "app": lambda model: AppState(model, optimizer, flatten_optimizer_state_dict=True),
    }[kind]
    return {"model": wrap(model), "position": Position(rank, seed)}, model, optimizer


def values(objs, model, optimizer):
    tensors = [
        t
        for p in model.parameters()
        for t in (p, *dict(sorted(optimizer.state[p].items())).values())
    ]
    local = [(t.to_local() if isinstance(t, DTensor) else t).tolist() for t in tensors]
    return local, optimizer.param_groups[0]["lr"], objs["position"].state


def compare_cases(rank, folder, seeds):
    """How many cases had each outcome."""
    mesh = init_device_mesh("cpu", (2,))
    return Counter(_compare(folder / str(seed), seed, mesh) for seed in seeds)


def _compare(folder, seed, mesh):
    draw = random.Random(seed)
    kind, change = KINDS[seed % len(KINDS)], draw.choice(CHANGES)
    before, after, width = draw.choice(LAYOUTS), draw.choice(LAYOUTS), draw.randint(1, 7)
    names = draw.sample("abcdefgh", draw.randint(3, 5))
    case = f"seed {seed}: {kind}, {before} to {after}, {change}"
    saved = build(kind, before, names, width, seed, mesh)
    dcp.save(saved[0], checkpoint_id=folder / "dcp")
    manager = CheckpointManager(folder / "ours")
    manager.save(saved[0])
    names = {"added": [*names, "z"], "renamed": [*names[1:], "z"], "removed": names[1:]}.get(
        change, names
    )
    theirs, ours = (build(kind, after, names, width, seed + 1, mesh) for _ in range(2))
    try:
        dcp.load(theirs[0], checkpoint_id=folder / "dcp")
    except dcp.CheckpointException as error:
        assert "Missing key" in str(error), case
        # Where keys are left over, a strict wrapper raises first, and maybe on another rank.
        by_wrapper = change == "renamed" and kind in ("strict", "app")
        # A rank whose shards of the new layer are empty then has only the wrapper's own error.
        named = None if by_wrapper and width == 1 else r"z\."
        with pytest.raises(CheckpointError if by_wrapper else StateMismatchError, match=named):
            manager.resume(ours[0])
        return "both raise"
    if change == "removed" and kind in ("strict", "app"):
        # An intended difference: a key that no rank holds reaches the object, which refuses it.
        with pytest.raises(CheckpointError, match="Unexpected key"):
            manager.resume(ours[0])
        return "the wrapper raises"
    assert values(*ours) != values(*theirs), case
    manager.resume(ours[0])
    assert values(*ours) == values(*theirs), case
    return "both resume"
