"""A small model under FSDP2 with tensor, pipeline and expert parallelism, behind DCP's wrappers."""

from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ckptmgr import CheckpointManager
from tests.support.processes import run_ranks
from tests.support.training import assert_same
from tests.support.wrappers import AppState

WIDTH, BLOCKS = 8, 2


class Layout(NamedTuple):
    """`inner` ranks divide each block: its dense layers with `tp`, and its experts with `ep`."""

    pp: int = 1
    dp: int = 1
    inner: int = 1
    tp: bool = False
    ep: bool = False

    @property
    def size(self):
        return self.pp * self.dp * self.inner


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        if not isinstance(self.experts, DTensor):
            return x + (x @ self.experts).tanh().sum(0)
        mesh = self.experts.device_mesh
        own = DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        part = (own @ self.experts.to_local()).tanh().sum(0)
        return x + DTensor.from_local(part, mesh, [Partial()]).full_tensor()


class Job:
    def __init__(self, layout, seed, flat):
        mesh = init_device_mesh("cpu", layout[:3], mesh_dim_names=("pp", "dp", "inner"))
        self.layout, self.stage = layout, mesh["pp"].get_local_rank()
        torch.manual_seed(seed)
        blocks = {str(at): Block() for at in range(BLOCKS)}
        own = {name: block for name, block in blocks.items() if int(name) % layout.pp == self.stage}
        self.model = nn.ModuleDict(own)
        for block in own.values():
            if layout.tp:
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh["inner"], plan)
            if layout.ep:
                experts = distribute_tensor(block.experts.detach(), mesh["inner"], [Shard(0)])
                block.experts = nn.Parameter(experts)
            fully_shard(block, mesh=mesh["dp"])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * (seed + 1))
        self.objs = {"app": AppState(self.model, self.optimizer, flatten_optimizer_state_dict=flat)}

    def step(self, number):
        """The loss, on the last stage. All data ranks get one batch, so that layouts compare."""
        rank, apart = dist.get_rank(), self.layout.size // self.layout.pp
        x = first = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(number))
        if self.stage:
            dist.recv(first, rank - apart)
            first.requires_grad_()
        for block in self.model.values():
            x = block(x)
        loss = x.square().mean()
        if self.stage < self.layout.pp - 1:
            dist.send(x.detach(), rank + apart)
            dist.recv(gradient := torch.empty(x.shape), rank + apart)
            x.backward(gradient)
        else:
            loss.backward()
        if self.stage:
            dist.send(first.grad, rank - apart)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def outcome(self):
        """This stage's whole state, and then the losses of two more steps."""
        state = {
            f"{name} {key}": (value.full_tensor() if key != "step" else value).detach().clone()
            for name, p in self.model.named_parameters()
            for key, value in {"value": p, **self.optimizer.state[p]}.items()
        }
        return state, [self.step(2), self.step(3)]


def _train(rank, run, layout, flat):
    job = Job(layout, 0, flat)
    job.step(0), job.step(1)
    CheckpointManager(run).save(job.objs)
    return job.outcome()


def _resume(rank, run, layout, flat):
    job = Job(layout, 1, flat)
    assert CheckpointManager(run).resume(job.objs)
    return job.outcome()


def _joined(outcomes):
    state = {key: value for own, _ in outcomes for key, value in own.items()}
    return dict(sorted(state.items())), outcomes[-1][1]


def assert_resumes(run, saved, resumed, flat=False):
    """New processes on each layout of `resumed` go on as the unbroken run on `saved` does."""
    state, losses = _joined(run_ranks(saved.size, _train, run, saved, flat))
    assert len(state) == BLOCKS * 5 * 4
    for layout in resumed:
        found, later = _joined(run_ranks(layout.size, _resume, run, layout, flat))
        assert_same(found, state)
        assert later == (losses if layout == saved else pytest.approx(losses, rel=1e-4))
