"""FullyShardedDataParallel, in real processes: it resumes exactly, or is refused by name."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

from ckptmgr import CheckpointManager, PerRank, UnsupportedTypeError
from tests.support.processes import run_ranks


def build(use_orig_params):
    model = FullyShardedDataParallel(
        nn.Linear(3, 5), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.ones(3)).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def resume_or_refuse(rank, path):
    with CheckpointManager(path) as manager:
        for use_orig_params in (False, True):
            model, optimizer = build(use_orig_params)
            train(model, optimizer)
            with pytest.raises(UnsupportedTypeError, match=r"'optimizer'.*FSDP1.*PerRank"):
                manager.save({"model": model, "optimizer": optimizer})
            manager.save({"model": model, "optimizer": PerRank(optimizer)})
            unbroken = train(model, optimizer)
            model, optimizer = build(use_orig_params)
            manager.resume({"model": model, "optimizer": PerRank(optimizer)})
            assert train(model, optimizer) == unbroken
        config = FullStateDictConfig(rank0_only=True)
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, config)
        with pytest.raises(UnsupportedTypeError, match=r"'model'.*FSDP1.*rank0_only"):
            manager.resume({"model": model})
    return "done"


def test_it_resumes_exactly_or_is_refused_by_name(tmp_path):
    assert run_ranks(2, resume_or_refuse, tmp_path) == ["done", "done"]
