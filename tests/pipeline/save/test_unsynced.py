"""The parameters and buffers that DDP is told to ignore."""

from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, StateMismatchError
from tests.state.compare import assert_same
from tests.state.test_routing import requires, resume, save
from tests.support.processes import run_ranks
from tests.support.wrappers import Wrapper, layers


def build(rank, wrap=lambda model: model, seed=0):
    """The ranks differ in one element of a table, which no sample meets, and in a buffer."""
    model = layers(["dense", "expert"], seed, width=100)
    model["expert"].register_buffer("tokens", torch.tensor(rank))
    ignored = ["expert.weight", "expert.bias", "expert.tokens"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    optimizer = torch.optim.Adam(model.parameters())
    if not seed:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        model["expert"].weight.grad[0, 1] = rank
        optimizer.step()
    return model, optimizer, {"model": wrap(model), "optimizer": optimizer}


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper])
def test_each_rank_gets_its_own_with_their_optimizer_state(tmp_path, wrap):
    saved, fresh = [build(0, wrap), build(1, wrap)], [build(5, wrap, seed=1) for _ in range(2)]
    save(tmp_path, *(each[2] for each in saved))
    resume(tmp_path, *(each[2] for each in fresh))
    for old, new in zip(saved, fresh, strict=True):
        assert_same(new[0].state_dict(), old[0].state_dict())
        assert_same(new[1].state_dict()["state"], old[1].state_dict()["state"])
    state = ckptmgr.load(tmp_path)["model"]
    assert [type(state[f"expert.{key}"]) for key in ("weight", "bias")] == [list, torch.Tensor]
    with pytest.raises(StateMismatchError, match=r"DDP was told to ignore.*Resume on 2 ranks"):
        resume(tmp_path, build(0, wrap)[2])


def test_those_that_are_equal_resume_on_any_number_of_ranks(tmp_path):
    save(tmp_path, build(1)[2], build(1)[2])
    model, _, objs = build(0, seed=1)
    resume(tmp_path, objs)
    assert_same(model.state_dict(), build(1)[0].state_dict())
    assert requires(tmp_path) is None


class Experts(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.dense = torch.nn.Linear(4, 4)
        self.tables = torch.nn.ModuleList(torch.nn.Embedding(rows, 4) for _ in range(2))

    def forward(self, expert):
        return self.dense(self.tables[expert](torch.arange(3))).square().mean()


class Both:
    def __init__(self, model, optimizer):
        self.parts = model, optimizer

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states):
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


#: The `objs` of a model and its optimizer, and how many more rows each further rank has.
FORMS = {
    "apart": (lambda model, optimizer: [model, optimizer], 0),
    "wrapped": (lambda model, optimizer: [Both(model, optimizer)], 1),
    "per rank": (lambda model, optimizer: [model, PerRank(optimizer)], 1),
}


def train_experts(rank, folder, resumes):
    """Rank 1 first uses its second expert after the save, so has no state for it until then."""
    losses = {}
    for name, (form, more_rows) in FORMS.items():
        torch.manual_seed(rank + 10 * resumes)
        net, ignored = Experts(5 + rank * more_rows), ["tables.0.weight", "tables.1.weight"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ignored)
        model = DistributedDataParallel(net)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        step, objs = partial(take_step, model, optimizer), form(model, optimizer)
        with CheckpointManager(folder / name) as manager:
            if resumes:
                manager.resume(objs)
            else:
                for expert in (0, 1 - rank, 0):
                    step(expert)
                manager.save(objs)
        losses[name] = [step(expert) for expert in (1, 0, 1, 0)]
    return losses


def take_step(model, optimizer, expert):
    optimizer.zero_grad()
    (loss := model(expert)).backward()
    optimizer.step()
    return loss.item()


def test_a_training_with_experts_resumes_exactly(tmp_path):
    unbroken = run_ranks(2, train_experts, tmp_path, False)
    assert unbroken[0] != unbroken[1]
    assert run_ranks(2, train_experts, tmp_path, True) == unbroken
    state = ckptmgr.load(tmp_path / "apart")["1"]["state"]
    assert [each is None for each in state[3]["exp_avg"]] == [False, True]
