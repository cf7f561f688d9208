"""A tiny Transformers training, with dropout, shuffling and a schedule."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from ckptmgr import CheckpointManager, keep_best, keep_last
from ckptmgr.integrations.transformers import attach
from tests.integrations.launcher import die, note

BEST = {
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}


def score(step):
    """An evaluation metric that is best at step 4."""
    return abs(step - 4.0)


class AtStep(TrainerCallback):
    """Calls `action` as that step begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            self.action()


class Subclass(Trainer):
    """Keeps this rank's own losses."""

    def training_step(self, *args):
        loss = super().training_step(*args)
        self.losses[self.state.global_step + 1] = loss.item()
        return loss


def rows(count):
    tokens = torch.randint(16, (count, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


def build(manager, *callbacks, init_from=None, **options):
    """An epoch has 4 steps."""
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "max_steps": 8,
        "logging_steps": 1,
        "save_steps": 2,
    }
    args = TrainingArguments(**defaults | options)
    # Each rank draws its own dropout, so one that got another's generator would show.
    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = BertConfig(vocab_size=16, num_hidden_layers=1, num_attention_heads=1, **sizes)
    trainer = Subclass(
        BertForSequenceClassification(config),
        args,
        train_dataset=rows(8 * args.world_size),
        eval_dataset=rows(2),
        compute_metrics=lambda _: {"score": score(trainer.state.global_step)},
        callbacks=list(callbacks),
    )
    torch.manual_seed(args.process_index)
    trainer.losses = {}
    if manager is not None:
        attach(trainer, manager, init_from=init_from)
    return trainer


def job(disk, *, store, kill_at=None):
    """With no `store` it uses the Trainer's own checkpoints."""
    keep = keep_last(1) | keep_best("eval_score")
    manager = store and CheckpointManager(store.url, **store.kwargs, keep=keep)
    kill = AtStep(kill_at, lambda: die(manager))
    trainer = build(manager, kill, max_steps=10, eval_strategy="steps", eval_steps=2, **BEST)
    trainer.train(resume_from_checkpoint=None if store or kill_at else True)
    for item in trainer.losses.items():
        note(disk, "losses", item)
    note(disk, "best", trainer.model.classifier.weight.tolist())
