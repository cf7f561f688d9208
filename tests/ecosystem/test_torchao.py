"""torchao's low-bit optimizers, float8 training and quantized weights, alone and under FSDP2."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torchao import optim, quantization
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, StateMismatchError
from tests.support.processes import run_ranks
from tests.support.resuming import assert_exact_resumes, mlp, train

OPTIMIZERS = ("AdamW8bit", "AdamW4bit", "AdamWFp8")
WEIGHTS = ("Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig", "nf4")


def float8(model):
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(model, config=config)


def training(name, convert=None, shard=False):
    model = convert(mlp()) if convert else mlp()
    if shard:
        fully_shard(model)
    cls = getattr(optim, name, torch.optim.AdamW)
    return {"model": model, "optimizer": cls(model.parameters())}


def on_a_quantized_base(name):
    model = mlp()
    if name == "nf4":
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

        model[0] = torch.nn.Linear(64, 256, bias=False)
        model[0].weight = torch.nn.Parameter(to_nf4(model[0].weight.detach()), False)
    else:
        quantization.quantize_(model[0].requires_grad_(False), getattr(quantization, name)())
    return {"model": model, "optimizer": torch.optim.AdamW(model[2].parameters())}


def trainings(shard=False):
    return {name: partial(training, name, shard=shard) for name in OPTIMIZERS} | {
        "float8": partial(training, "AdamW", float8, shard),
        "float8_8bit": partial(training, "AdamW8bit", float8, shard),
    }


def alone():
    return trainings() | {name: partial(on_a_quantized_base, name) for name in WEIGHTS}


def test_each_resumes_exactly(tmp_path):
    assert_exact_resumes(alone, tmp_path)


def test_each_resumes_exactly_under_fsdp2(tmp_path):
    assert_exact_resumes(partial(trainings, shard=True), tmp_path, ranks=2)


class AppState:
    """The wrapper of the tutorial of torch.distributed.checkpoint."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        with torch.compiler.set_stance("force_eager"):  # it may step, to make the state
            return {"both": list(get_state_dict(self.model, self.optimizer))}

    def load_state_dict(self, state):
        weights, moments = state["both"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=weights, optim_state_dict=moments
        )


def behind_a_wrapper(rank, folder, resumes):
    torch.manual_seed(int(resumes))
    objs = training("AdamW8bit", float8, shard=True)
    saved = {"app": AppState(**objs), "rng": ckptmgr.RNGState()}
    if resumes:
        CheckpointManager(folder).resume(saved)
    else:
        train(objs, 2)
        CheckpointManager(folder).save(saved)
    return train(objs, 3)


def test_float8_with_8_bit_state_resumes_exactly_behind_a_wrapper(tmp_path):
    unbroken = run_ranks(2, behind_a_wrapper, tmp_path, False)
    assert run_ranks(2, behind_a_wrapper, tmp_path, True) == unbroken


def moments(objs):
    """This rank's part of the second moment of each weight."""
    states = [objs["optimizer"].state[objs["model"][at].weight]["exp_avg_sq"] for at in (0, 2)]
    return [getattr(state, "_local_tensor", state).dequantize() for state in states]


def reshard(rank, folder):
    found = {}
    for name in OPTIMIZERS:
        objs = training(name, shard=True)
        for _ in range(2):  # without any state, and with it
            CheckpointManager(folder / name).resume(objs)
            found.setdefault(name, []).append(moments(objs))
            train(objs, 1)
        CheckpointManager(folder / f"{name}-sharded").save(objs)
        found[name].append(moments(objs))

    objs = training("AdamW", float8, shard=True)
    CheckpointManager(folder / "float8").save(objs)
    precompute_float8_dynamic_scale_for_fsdp(objs["model"])
    CheckpointManager(folder / "float8").resume(objs)
    assert objs["model"][0].weight._local_tensor._precomputed_scale is None

    model = fully_shard(torch.nn.Linear(64, 68))
    optimizer = optim.AdamW8bit(model.parameters())
    with pytest.raises(StateMismatchError, match="cut through the blocks"):
        CheckpointManager(folder / "odd").resume({"model": model, "optimizer": optimizer})
    return found


def test_low_bit_state_reshards_where_its_blocks_allow(tmp_path):
    saved = {}
    for name in OPTIMIZERS:
        train(objs := training(name), 2)
        CheckpointManager(tmp_path / name).save(objs)
        saved[name] = moments(objs)
    model = torch.nn.Linear(64, 68)  # half of it is 8.5 blocks
    train(odd := {"model": model, "optimizer": optim.AdamW8bit(model.parameters())}, 1)
    CheckpointManager(tmp_path / "odd").save(odd)
    ranks = run_ranks(2, reshard, tmp_path)
    for name in OPTIMIZERS:
        new, filled, later = (
            [torch.cat(parts) for parts in zip(*each, strict=True)]
            for each in zip(*(rank[name] for rank in ranks), strict=True)
        )
        CheckpointManager(tmp_path / f"{name}-sharded").resume(objs := training(name))
        loaded = ckptmgr.load(tmp_path / f"{name}-sharded")["optimizer"]["state"]
        whole = [loaded[at]["exp_avg_sq"].dequantize() for at in (0, 2)]
        found, expected = [new, filled, moments(objs), whole], [saved[name]] * 2 + [later] * 2
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def in_per_rank(rank, folder, resumes):
    def build(rows, dim=0):
        model = torch.nn.Linear(64, rows, bias=False)
        fully_shard(model, shard_placement_fn=lambda parameter: Shard(dim))
        return {"model": model, "optimizer": optim.AdamW8bit(model.parameters())}

    def per_rank(objs):
        return objs | {"optimizer": PerRank(objs["optimizer"]), "rng": ckptmgr.RNGState()}

    torch.manual_seed(int(resumes))
    uneven = build(129)  # only a shard of 64 rows is a whole number of blocks
    if resumes:
        with pytest.raises(StateMismatchError, match=r"Shard\(1\).*PerRank saved.*Shard\(0\)"):
            CheckpointManager(folder / "even").resume(per_rank(build(128, dim=1)))
        CheckpointManager(folder / "uneven").resume(per_rank(uneven))
    else:
        train(even := build(128), 1)
        CheckpointManager(folder / "even").save(per_rank(even))
        train(uneven, 2)
        with pytest.raises(StateMismatchError, match="PerRank"):
            CheckpointManager(folder / "uneven").save(uneven)
        CheckpointManager(folder / "uneven").save(per_rank(uneven))
    return train(uneven, 3)


def test_state_that_only_some_ranks_quantize_resumes_in_per_rank_on_its_own_layout(tmp_path):
    unbroken = run_ranks(2, in_per_rank, tmp_path, False)
    assert run_ranks(2, in_per_rank, tmp_path, True) == unbroken


def test_float8_weights_are_plain_weights_in_a_checkpoint(tmp_path):
    manager, model, plain = CheckpointManager(tmp_path / "run"), float8(mlp()), mlp()
    manager.save({"model": model})
    manager.resume({"model": plain})
    ckptmgr.export_checkpoint(tmp_path / "run", tmp_path / "model.safetensors")
    assert torch.equal(plain[0].weight, model[0].weight._tensor)
    assert torch.equal(plain[0].weight, load_file(tmp_path / "model.safetensors")["0.weight"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_what_allow_pickle_saves_resumes(tmp_path, name):
    manager = CheckpointManager(tmp_path, allow_pickle=True)
    train(objs := training(name), 2)
    manager.save(objs)
    manager.resume(fresh := training(name))
    torch.testing.assert_close(moments(fresh), moments(objs), rtol=0, atol=0)
