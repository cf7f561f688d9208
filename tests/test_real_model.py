"""distilgpt2, with its tied weights, trains on exactly after a resume from MinIO on a new node."""

import os

import torch

from ckptmgr import CheckpointManager, RNGState
from tests.support.processes import run_process

NAME = "distilbert/distilgpt2"


def train(objs, steps):
    losses = []
    for _ in range(steps):
        tokens = torch.randint(0, 50_000, (1, 8))
        loss = objs["model"](tokens, labels=tokens).loss
        objs["optimizer"].zero_grad()
        loss.backward()
        objs["optimizer"].step()
        objs["scheduler"].step()
        losses.append(loss.item())
    return losses


def _run(store, cache, resumes):
    from transformers import AutoConfig, AutoModelForCausalLM, get_linear_schedule_with_warmup

    torch.manual_seed(os.getpid())
    if resumes:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME))
    else:
        model = AutoModelForCausalLM.from_pretrained(NAME)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, 10)
    objs = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": RNGState()}
    with CheckpointManager(store.url, **store.kwargs, cache_dir=cache) as manager:
        if resumes:
            checkpoint = manager.resume(objs)
            assert checkpoint.stats.bytes_downloaded > 0.99 * checkpoint.nbytes
            manager.delete(checkpoint)
        else:
            train(objs, 3)
            checkpoint = manager.save(objs, step=3)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert checkpoint.nbytes < 1.01 * 3 * sum(p.nbytes for p in model.parameters())
    return train(objs, 3)


def test_the_next_three_losses_are_identical(s3_store, tmp_path):
    unbroken = run_process(_run, s3_store, False, False)
    assert run_process(_run, s3_store, tmp_path, True) == unbroken
    assert len(set(unbroken)) == 3
