"""Jobs that resume in new processes: after a kill, and on other ranks and stages."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

import ckptmgr
from ckptmgr import CheckpointManager
from tests.ecosystem.with_deepspeed.engines import (
    Setup,
    assert_same,
    link_accessors,
    make_engine,
    progress_of,
    start,
    train,
    whole_state,
)
from tests.support.processes import Died, run_ranks

SMALL_GROUPS = {"sub_group_size": 20, "stage3_param_persistence_threshold": 10}
#: The saved setup, and the one that resumes it.
MOVES = [
    (Setup(1), Setup(1)),
    (
        Setup(2, "bf16", {"round_robin_gradients": True, "parameter_alignment": True}),
        Setup(2, "bf16"),
    ),
    (Setup(3, "fp16", SMALL_GROUPS), Setup(3, "fp16", SMALL_GROUPS)),
    (Setup(2), Setup(3, zero=SMALL_GROUPS, accumulation=2)),
    (Setup(3, zero=SMALL_GROUPS), Setup(1)),
]


def save_each(rank, root):
    results = []
    for at, (setup, _) in enumerate(MOVES):
        train(engine := make_engine(setup, seed=0), 3)
        link_accessors(engine)
        with CheckpointManager(root / str(at)) as manager:
            manager.save({"model": engine})
        results.append((whole_state(engine), progress_of(engine), train(engine, 2)))
    return results


def resume_each(rank, root):
    results = []
    for at, (_, setup) in enumerate(MOVES):
        with CheckpointManager(root / str(at)) as manager:
            manager.resume({"model": (engine := make_engine(setup, seed=1))})
        results.append((whole_state(engine), progress_of(engine), train(engine, 2)))
    return results


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("moves")
    return root, run_ranks(2, save_each, root)[0]


@pytest.mark.parametrize("size", [1, 3])
def test_other_ranks_and_stages_get_the_same_state(on_two_ranks, size):
    root, saved = on_two_ranks
    for results in run_ranks(size, resume_each, root):
        for (setup, _), before, after in zip(MOVES, saved, results, strict=True):
            assert_same(after[0], before[0])
            assert after[1] == before[1]
            # Other ranks sum the gradients in another order.
            rel = 1e-5 if setup.precision == "fp32" else 1e-2
            assert after[2] == pytest.approx(before[2], rel=rel)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=11, num_hidden_layers=1, attention_dropout=0.1, **sizes)
    return LlamaForCausalLM(config)


TOKENS = torch.arange(11).unsqueeze(0)


def job(store, cache, seed, dies_at=None):
    """The losses from where it resumed, and the logits at the end."""
    start()
    torch.manual_seed(seed)
    engine = make_engine(Setup(3, "bf16"), seed, llama())
    objs, losses = {"model": engine, "rng": ckptmgr.RNGState()}, []
    with CheckpointManager(store.url, **store.kwargs, cache_dir=cache) as manager:
        manager.resume(objs)
        while engine.global_steps < 6:
            losses += train(engine, 1)
            if engine.global_steps == dies_at:
                manager.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            if engine.global_steps % 3 == 0:
                manager.save_async(objs, step=engine.global_steps)
    engine.eval()
    with torch.no_grad():
        return losses, engine(TOKENS).logits


def unbroken_then_killed(rank, stores, folder):
    torch.save(job(stores[0], False, seed=0), folder / f"unbroken{rank}.pt")
    job(stores[1], folder / "disk", seed=0, dies_at=4)


def restarted(rank, store, folder):
    return job(store, folder / "disk", seed=1)


def test_a_killed_job_goes_on_from_s3_and_its_export_gives_its_logits(s3_store, tmp_path):
    from transformers import LlamaForCausalLM

    ended = run_ranks(2, unbroken_then_killed, (s3_store.sibling(), s3_store), tmp_path)
    assert ended == [Died(-signal.SIGKILL)] * 2
    shutil.rmtree(tmp_path / "disk")
    losses, logits = torch.load(tmp_path / "unbroken0.pt")
    for resumed, _ in run_ranks(2, restarted, s3_store, tmp_path):
        assert resumed == losses[3:]

    options = s3_store.storage_options
    ckptmgr.export_checkpoint(s3_store.url, tmp_path / "out", source_options=options)
    llama().config.save_pretrained(tmp_path / "out")
    exported = LlamaForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.bfloat16)
    assert torch.equal(exported(TOKENS).logits, logits)
