"""How long a save holds the loop of Transformers' Trainer under FSDP2, against its own saves."""

import os
import shutil
import time
from pathlib import Path

import torch.distributed as dist

from benchmarks.harness import OURS, emptied, ratio
from ckptmgr import CheckpointManager
from tests.support.processes import run_ranks

RANKS = 2


def _train(rank, folder, scale, rounds, contender):
    """For each save but the first, the seconds from the end of its step to the next one's start."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    os.environ.update({name: str(value) for name, value in ranks.items()}, MASTER_ADDR="127.0.0.1")
    os.chdir(folder)

    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback

    from ckptmgr.integrations.transformers import attach
    from tests.integrations.transformers_sharded_job import arguments, rows

    manager = CheckpointManager("run", keep=1) if contender == OURS else None
    ended, seconds = [], []

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            dist.barrier()
            ended.append(time.perf_counter())

        def on_step_begin(self, args, state, control, **kwargs):
            dist.barrier()
            seconds.extend(time.perf_counter() - end for end in ended[-1:])
            # Saves are minutes apart in a real job, so none waits for the one before it.
            if manager is not None:
                manager.wait()
            elif rank == 0:
                shutil.rmtree(Path(args.output_dir, f"checkpoint-{state.global_step}"), True)
            os.sync()

    args = arguments("fsdp2", max_steps=rounds + 2, save_steps=1, per_device_train_batch_size=1)
    # As many parameters as GPT-2 has, which with AdamW makes the reference state.
    width = max(int(48 * scale**0.5), 1) * 16
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": 4}
    config = LlamaConfig(
        vocab_size=66 * width, num_hidden_layers=12, tie_word_embeddings=True, **sizes
    )
    trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=rows(1000), callbacks=[Clock()])
    if manager is None:
        plugin = trainer.accelerator.state.fsdp_plugin
        plugin.state_dict_config = plugin.optim_state_dict_config = None  # Those of another type.
        plugin.set_state_dict_type(contender)
    else:
        attach(trainer, manager)
    trainer.train()
    return seconds[1:]


def trainer(bench):
    names = {
        OURS: OURS,
        "Trainer, full state": "FULL_STATE_DICT",
        "Trainer, sharded state": "SHARDED_STATE_DICT",
    }
    seconds = {
        name: run_ranks(
            RANKS, _train, emptied(bench.folder / "job"), bench.scale, bench.rounds, contender
        )[0]
        for name, contender in names.items()
    }
    bench.table("Trainer with FSDP2 on 2 ranks: the loop is held", seconds)
    for own in list(names)[1:]:
        bench.figure(
            f"A save holds the loop, against {own}", ratio(seconds, OURS, own), "x", at_most=0.5
        )
