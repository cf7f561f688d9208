"""A tiny causal model under the Trainer with FSDP2 or DeepSpeed, on the CPU."""

import os
from importlib.util import find_spec

import torch
from accelerate import DistributedType, PartialState
from tokenizers import Tokenizer, models
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    TrainingArguments,
    set_seed,
)

from ckptmgr import CheckpointManager, export_checkpoint, keep_best, keep_last
from ckptmgr.integrations.transformers import attach
from tests.integrations.launcher import die, note
from tests.integrations.transformers_job import BEST, AtStep, Subclass, score
from tests.support.deepspeed_cpu import import_deepspeed

if find_spec("deepspeed"):  # Here, so that the launcher imports it once for all ranks.
    import_deepspeed()

PROBE = torch.arange(6)[None]


def tokenizer():
    words = models.WordLevel({f"w{at}": at for at in range(17)}, unk_token="w0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def model(lora=False, seed=0):
    """With dropout, a tied weight, and a vocabulary that two ranks do not divide."""
    set_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=17, num_hidden_layers=2, attention_dropout=0.2, tie_word_embeddings=True, **sizes
    )
    built = LlamaForCausalLM(config)
    if not lora:
        return built
    from peft import LoraConfig, get_peft_model

    return get_peft_model(built, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def arguments(strategy, **options):
    """`strategy` is None, "fsdp2", or a stage of ZeRO."""
    if strategy == "fsdp2":
        options |= {"fsdp": True, "fsdp_config": {"version": 2}}
    if isinstance(strategy, int):
        os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
        torch.distributed.init_process_group("gloo")
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size"), "auto")
        sizes["gradient_accumulation_steps"] = "auto"
        zero = {"stage": strategy, "reduce_bucket_size": 1000}
        options |= {"deepspeed": {"zero_optimization": zero, **sizes}}
    defaults = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "optim": "adamw_torch"}
    args = TrainingArguments("out", **defaults | options)
    if strategy == "fsdp2":
        # Accelerate turns FSDP on for accelerators only.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    return args


def rows(count):
    tokens = torch.randint(17, (count, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def job(disk, *, store, strategy, kill_at=None, lora=False, resume=None, init_from=None, **options):
    """With no `store` it uses the Trainer's own checkpoints. An epoch on two ranks has 4 steps."""
    defaults = {"max_steps": 10, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, **BEST}
    sizes = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1}
    args = arguments(strategy, **defaults | sizes | options)
    keep = keep_last(2) | keep_best("eval_score")
    manager = store and CheckpointManager(store.url, **store.kwargs, keep=keep)
    trainer = Subclass(
        model(lora),
        args,
        train_dataset=rows(16),
        eval_dataset=rows(4),
        processing_class=tokenizer(),
        data_collator=torch.utils.data.default_collate,
        compute_metrics=lambda _: {"score": score(trainer.state.global_step)},
        callbacks=[AtStep(kill_at, lambda: die(manager))],
    )
    assert trainer.is_fsdp_enabled == (strategy == "fsdp2")
    assert trainer.is_deepspeed_enabled == isinstance(strategy, int)
    torch.manual_seed(args.process_index)
    trainer.losses = {}
    if manager is not None:
        attach(trainer, manager, init_from=init_from)
    trainer.train(resume_from_checkpoint=resume)
    for item in trainer.losses.items():
        note(disk, "losses", item)
    trainer.model_wrapped.eval()
    with torch.no_grad():
        note(disk, "logits", trainer.model_wrapped(PROBE).logits.tolist())


def exported_logits(store, folder, lora=False):
    """Of the best checkpoint, through `export` and the library's own loading."""
    with CheckpointManager(store.url, **store.kwargs) as manager:
        best = manager.best("eval_score")
    options = store.kwargs.get("storage_options")
    export_checkpoint(store.url, folder, number=best, source_options=options)
    assert AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("w3") == 3
    if lora:
        from peft import PeftModel

        loaded = PeftModel.from_pretrained(model(), folder)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return loaded.eval()(PROBE).logits
