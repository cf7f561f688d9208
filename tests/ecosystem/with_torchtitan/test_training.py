"""torchtitan's own trainer on several ranks: kills, other layouts and exports."""

import signal

import pytest
import torch
from safetensors.torch import load_file
from torchtitan.components.checkpointer import ModelWrapper
from transformers import LlamaConfig, LlamaForCausalLM

from ckptmgr import CheckpointManager, StateMismatchError, export_checkpoint
from tests.support import torchtitan_cpu as titan
from tests.support.processes import Died, run_ranks
from tests.support.torchtitan_cpu import FSDP, PIPELINE, TENSOR


@pytest.fixture(scope="module")
def sharded(assets, tmp_path_factory):
    """An unbroken run under FSDP: its folder, and its losses and last weights."""
    dump = tmp_path_factory.mktemp("sharded")
    return dump / "checkpoint", run_ranks(2, titan.run, assets, dump, FSDP)[-1]


@pytest.fixture(scope="module")
def staged(assets, tmp_path_factory):
    """The same on two ranks with two pipeline stages each."""
    dump = tmp_path_factory.mktemp("staged")
    return dump / "checkpoint", run_ranks(2, titan.run, assets, dump, PIPELINE)[-1]


def after(step, losses):
    return {each: loss for each, loss in losses.items() if each > step}


def at_step_2(folder, **more):
    return {"folder": str(folder), "load_step": 2, "load_only": True, **more}


@pytest.mark.parametrize(
    ("unbroken", "flags", "mode"),
    [
        ("sharded", FSDP, "async_with_pinned_mem"),
        ("staged", PIPELINE, "async"),
    ],
)
def test_a_killed_job_goes_on_from_the_store_with_an_empty_disk(
    request, assets, s3_store, tmp_path, unbroken, flags, mode
):
    expected = request.getfixturevalue(unbroken)[1]
    options = {"folder": s3_store.url, "manager_options": s3_store.kwargs, "async_mode": mode}
    killed = run_ranks(2, titan.run, assets, tmp_path / "old", flags, options, 4)
    assert killed == [Died(-signal.SIGKILL)] * 2
    ranks = run_ranks(2, titan.run, assets, tmp_path / "new", flags, options)
    assert ranks[-1].losses == after(2, expected.losses)
    torch.testing.assert_close(ranks[-1].weights, expected.weights, rtol=0, atol=0)

    target = tmp_path / "model.safetensors"
    export_checkpoint(s3_store.url, target, source_options=s3_store.storage_options)
    trained = ranks[0].weights | ranks[1].weights
    assert torch.equal(titan.logits_of(load_file(target)), titan.logits_of(trained))


def test_stages_whose_loaders_have_workers_resume_exactly(assets, tmp_path):
    flags = [*PIPELINE, "--dataloader.num_workers=1"]  # each stage draws another seed for them
    unbroken = run_ranks(2, titan.run, assets, tmp_path, flags)[-1]
    options = at_step_2(tmp_path / "checkpoint")
    resumed = run_ranks(2, titan.run, assets, tmp_path, flags, options)[-1]
    assert resumed.losses == after(2, unbroken.losses)


@pytest.mark.parametrize(
    ("saved", "size", "flags"),
    [("staged", 2, TENSOR), ("staged", 1, []), ("sharded", 4, FSDP + PIPELINE)],
    ids=["stages to tensor", "stages to one", "fsdp to fsdp with stages"],
)
def test_another_layout_trains_on(request, assets, tmp_path, saved, size, flags):
    folder, unbroken = request.getfixturevalue(saved)
    resumed = run_ranks(size, titan.run, assets, tmp_path, flags, at_step_2(folder))[-1]
    assert resumed.losses == pytest.approx(after(2, unbroken.losses), abs=2e-5)


def refused_then_loaded(rank, assets, dump, folder):
    with pytest.raises(StateMismatchError, match=r"2 data-parallel ranks.*exclude_from_loading"):
        titan.load(rank, assets, dump, PIPELINE, at_step_2(folder))
    options = at_step_2(folder, exclude_from_loading=["dataloader"])
    return titan.load(rank, assets, dump, PIPELINE, options)


def test_another_data_parallel_degree_resumes_all_but_the_loader(assets, sharded, tmp_path):
    first, last = run_ranks(2, refused_then_loaded, assets, tmp_path, sharded[0])
    manager = CheckpointManager(sharded[0])
    saved = manager.load(manager.find(step=2))
    for name in ("model", "optimizer"):
        assert not first[name].keys() & last[name].keys()
        torch.testing.assert_close(first[name] | last[name], saved[name], rtol=0, atol=0)
    assert last["step"] == last["lr_scheduler"]["last_epoch"] == 2
    assert sorted(saved["dataloader"]) == [0, 1]
    assert saved["dataloader"][1]["dataset_state"]["sample_idx"] > 0  # plain values, no pickle


def test_the_last_save_in_hf_gives_transformers_the_same_logits(assets, sharded, tmp_path):
    options = {"last_save_model_only": True, "last_save_in_hf": True}
    run_ranks(2, titan.run, assets, tmp_path, FSDP, options)
    exported = tmp_path / "checkpoint" / f"step-{titan.STEPS}"
    config = LlamaConfig(
        vocab_size=titan.VOCABULARY,
        hidden_size=titan.WIDTH,
        intermediate_size=titan.HIDDEN,
        num_hidden_layers=titan.LAYERS,
        num_attention_heads=titan.HEADS,
        rms_norm_eps=1e-5,
    )
    config.save_pretrained(exported)
    logits = LlamaForCausalLM.from_pretrained(exported)(titan.TOKENS).logits
    torch.testing.assert_close(logits, titan.logits_of(sharded[1].weights), rtol=0, atol=1e-4)

    options = {"initial_load_path": str(exported), "initial_load_in_hf": True}
    (loaded,) = run_ranks(1, titan.load, assets, tmp_path / "next", [], options)
    torch.testing.assert_close(loaded["model"], sharded[1].weights, rtol=0, atol=0)


def resume_bare(rank, assets, dump, folder):
    trainer = titan.build(assets, dump, PIPELINE, enable=False)
    objs = {"model": ModelWrapper(trainer.model_parts), "optimizer": trainer.optimizers}
    CheckpointManager(folder).resume(objs)
    CheckpointManager(dump / "own").save(objs)


def test_its_containers_also_work_in_a_loop_of_ones_own(assets, sharded, tmp_path):
    run_ranks(2, resume_bare, assets, tmp_path, sharded[0])
    expected = CheckpointManager(sharded[0]).load(keys=["model", "optimizer"])
    torch.testing.assert_close(CheckpointManager(tmp_path / "own").load(), expected, rtol=0, atol=0)
