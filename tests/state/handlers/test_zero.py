"""ZeroRedundancyOptimizer. Mostly, a fake process group plays one rank at a time."""

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from ckptmgr import CheckpointManager
from tests.state.compare import assert_same
from tests.state.handlers.test_dtensors import as_rank
from tests.state.memory import Memory
from tests.support.processes import run_ranks


def build(*, zero):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 4))
    if zero:
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def step(model, optimizer):
    for at, parameter in enumerate(model.parameters()):
        parameter.grad = torch.full_like(parameter, at + 1)
    optimizer.step()
    optimizer.param_groups[0]["lr"] /= 2
    return optimizer


def test_the_state_of_all_ranks_is_saved_without_consolidating():
    def in_turn():
        for rank in range(2):
            with as_rank(rank, 2):
                yield {"optimizer": step(*build(zero=True))}

    _, fresh = build(zero=False)
    Memory.of_ranks(in_turn(), 2).resume({"optimizer": fresh})
    assert_same(fresh.state_dict()["state"], step(*build(zero=False)).state_dict()["state"])
    assert fresh.param_groups[0]["lr"] == 0.05


def test_each_rank_reads_only_the_state_that_it_keeps():
    model, plain = build(zero=False)
    saved, read = Memory({"optimizer": step(model, plain)}), []
    step(model, plain)
    for rank in range(3):
        with as_rank(rank, 3):
            own, zero = build(zero=True)
            plan = saved.plan({"optimizer": zero}, rank=rank, world_size=3)
            read += [target.name for target in plan.targets]
            saved.finish(plan)
            assert zero.optim.param_groups[0]["lr"] == 0.05
            step(own, zero)
            for ours, theirs in zip(own.parameters(), model.parameters(), strict=True):
                if ours in zero.optim.state:
                    assert_same(zero.optim.state[ours], plain.state[theirs])
    assert sorted(read) == sorted(name for name, _ in saved.values)


def test_a_rank_that_saves_alone_does_not_pass_its_part_off_as_the_whole():
    with as_rank(0, 2), pytest.raises(RuntimeError, match="consolidate"):
        Memory({"optimizer": step(*build(zero=True))})


def save_and_resume(rank, path):
    unbroken, resumed = build(zero=True), build(zero=True)
    step(*unbroken).consolidate_state_dict()  # stale after the next step
    step(*unbroken)
    with CheckpointManager(path) as manager:
        manager.save(list(unbroken))
        manager.resume(list(resumed))
    assert_same(step(*resumed).optim.state_dict(), step(*unbroken).optim.state_dict())
    assert_same(resumed[0].state_dict(), unbroken[0].state_dict())
    return "done"


def test_real_ranks_go_on_exactly(tmp_path):
    assert run_ranks(2, save_and_resume, tmp_path) == ["done", "done"]
