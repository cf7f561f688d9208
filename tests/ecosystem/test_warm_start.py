"""A real model that is changed or adapted, and the same across numbers of ranks."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptmgr import CheckpointManager, RNGState, StateMismatchError, Trainable, restore
from tests.support.processes import run_process, run_ranks
from tests.test_real_model import NAME


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        tokens = torch.randint(0, 50_000, (1, 8))
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_distilgpt2_warm_starts_a_classifier_with_a_new_head_and_more_tokens(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM, GPT2ForSequenceClassification

    old = AutoModelForCausalLM.from_pretrained(NAME)
    with CheckpointManager(tmp_path) as manager:
        manager.save({"model": old})
    size = old.config.vocab_size
    config = AutoConfig.from_pretrained(NAME, vocab_size=size + 8, num_labels=3)
    new = GPT2ForSequenceClassification(config).eval()
    head, rows = new.score.weight.clone(), new.transformer.wte.weight[size:].clone()
    rename = {"model/lm_head": None, "model/score": None}

    report = restore(tmp_path, {"model": new}, rename=rename, on_shape="overlap").report

    assert (report.missing, report.unexpected) == ((), ())
    assert report.resized == ("model/transformer.wte.weight",)
    assert new.score.weight.equal(head) and new.transformer.wte.weight[size:].equal(rows)
    tokens = torch.tensor([[0, 464, size - 1]])
    assert new.transformer(tokens)[0].equal(old.transformer(tokens)[0])
    assert new(torch.tensor([[size + 7]])).logits.shape == (1, 3)


def _with_lora(folder, resumes):
    import peft
    from transformers import AutoModelForCausalLM

    torch.manual_seed(int(resumes))
    config = peft.LoraConfig(target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    objs = {"model": Trainable(model), "optimizer": optimizer, "rng": RNGState()}
    with CheckpointManager(folder) as manager:
        if resumes:
            checkpoint = manager.resume(objs)
        else:
            train(model, optimizer, 2)
            checkpoint = manager.save(objs)
    assert checkpoint.nbytes <= 0.02 * sum(p.nbytes for p in model.parameters())
    return train(model, optimizer, 3)


def test_a_lora_checkpoint_is_small_and_resumes_exactly(tmp_path):
    unbroken = run_process(_with_lora, tmp_path, False)
    assert run_process(_with_lora, tmp_path, True) == unbroken
    assert len(set(unbroken)) == 3


def sharded(name, width, base_seed=0):
    torch.manual_seed(base_seed)
    base = nn.Linear(4, 5).requires_grad_(False)
    torch.manual_seed(width)
    model = nn.Sequential(OrderedDict({"base": base, name: nn.Linear(5, width)}))
    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.AdamW(model[1].parameters())
    return model, {"model": Trainable(model), "optimizer": optimizer}


def whole(model, objs):
    state = objs["optimizer"].state[model[1].weight]
    return model[1].weight.detach().full_tensor(), state["exp_avg"].full_tensor()


def _save(rank, folder):
    model, objs = sharded("head", 7)
    model(torch.ones(2, 4)).square().sum().backward()
    objs["optimizer"].step()
    with CheckpointManager(folder) as manager:
        manager.save(objs)
    return whole(model, objs)


def _restore(rank, folder):
    options = {"rename": {"model/head": "model/top"}, "on_shape": "overlap"}
    with pytest.raises(StateMismatchError, match="not the base"):
        restore(folder, sharded("top", 13, base_seed=1)[1], **options)
    model, objs = sharded("top", 13)
    before = model[1].weight.detach().full_tensor()
    report = restore(folder, objs, **options).report
    found = whole(model, objs)
    model(torch.ones(2, 4)).sum().backward()
    objs["optimizer"].step()
    return before, *found, report.resized


def test_a_sharded_adapter_is_renamed_and_grown_on_another_number_of_ranks(tmp_path):
    weight, moment = run_ranks(2, _save, tmp_path)[0]
    for before, new_weight, new_moment, resized in run_ranks(3, _restore, tmp_path):
        assert new_weight.equal(torch.cat([weight, before[7:]]))
        assert new_moment.equal(torch.cat([moment, torch.zeros(6, 5)]))
        assert "model/top.weight" in resized


def stage(rank, name):
    torch.manual_seed(rank + len(name))
    model = nn.ModuleDict({f"{name}{rank}": nn.Linear(2, 2)})
    return model, torch.optim.AdamW(model.parameters())


def _as_stages(rank, folder):
    old, optimizer = stage(rank, "a")
    old[f"a{rank}"](torch.ones(2)).sum().backward()
    optimizer.step()
    with CheckpointManager(folder) as manager:
        manager.save({"model": old, "optimizer": optimizer})
    new, fresh = stage(1 - rank, "layer")
    if rank:
        new["head"] = nn.Linear(2, 1)
    rename = {"model/a0": "model/layer0", "model/a1": "model/layer1"}
    objs = {"model": new, "optimizer": fresh}
    missing = restore(folder, objs, rename=rename, strict=False).report.missing
    assert missing == ("model/head.weight", "model/head.bias")
    restore(folder, objs, rename=rename | {"model/head": None})
    return [
        torch.cat([weight.detach(), own.state[weight]["exp_avg"]]).tolist()
        for own in (optimizer, fresh)
        for weight in own.param_groups[0]["params"][:1]
    ]


def test_renamed_pipeline_stages_change_ranks_and_all_get_the_report(tmp_path):
    first, second = run_ranks(2, _as_stages, tmp_path)
    assert first == second[::-1] != second
