"""The parameters and buffers that DDP is told to ignore."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ckptmgr
from ckptmgr import StateMismatchError
from tests.state.compare import assert_same
from tests.state.test_routing import requires, resume, save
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
