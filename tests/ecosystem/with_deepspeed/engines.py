"""Small engines in each of DeepSpeed's layouts, and what its own accessors say that they hold."""

import gc
import os
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from tests.support.deepspeed_cpu import import_deepspeed

BATCH = 12


class Net(nn.Module):
    """Sizes that no number of ranks divides, and a tied, a frozen and a scalar parameter."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 7)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.hidden = nn.Linear(5, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.randn(7))

    def forward(self, tokens):
        hidden = self.hidden(self.frozen(self.embed(tokens)).tanh())
        return self.head(hidden + self.shift.to(hidden.dtype)) * self.scale


@dataclass(frozen=True)
class Setup:
    stage: int
    precision: str = "fp32"
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    optimizer: object = partial(torch.optim.AdamW, lr=0.05)
    accumulation: int = 1


_PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}},
}


def start():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    deepspeed = import_deepspeed()
    # DeepSpeed asks for a CPU with float16 instructions, which torch does not need.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    gc.freeze()  # it collects many times for each engine
    return deepspeed


def make_engine(setup, seed, model=None):
    torch.manual_seed(seed)
    model = model or Net()
    parameters = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in parameters if each.dim() > 1]},
        {"params": [each for each in parameters if each.dim() < 2], "weight_decay": 0.0},
    ]
    config = {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": setup.accumulation,
        # Without ZeRO, DeepSpeed cannot clip a scalar's gradient.
        "gradient_clipping": 1.0 if setup.stage else 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": setup.stage, "reduce_bucket_size": 1000, **setup.zero},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05}},
        **_PRECISIONS[setup.precision],
        **setup.config,
    }
    return start().initialize(model=model, optimizer=setup.optimizer(groups), config=config)[0]


def micro_step(engine, part=0):
    """The loss on this rank's share of the step's batch, which is the same on any layout."""
    generator = torch.Generator().manual_seed(engine.global_steps)
    tokens = torch.randint(11, (BATCH, 6), generator=generator)
    own = tokens.chunk(dist.get_world_size())[dist.get_rank()]
    own = own.chunk(engine.gradient_accumulation_steps())[part]
    output = engine(own)
    logits = getattr(output, "logits", output).float()
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), (own.flatten() + 1) % 11)
    # On both sides of a save after 3 steps, so that the scale's hysteresis must be restored.
    overflows = engine.fp16_enabled() and engine.global_steps in (2, 3)
    engine.backward(loss * 1e6 if overflows else loss)
    engine.step()
    return loss.detach()


def train(engine, steps):
    """Each step's mean loss over all ranks."""
    parts = range(engine.gradient_accumulation_steps())
    losses = [sum(micro_step(engine, part) for part in parts) / len(parts) for _ in range(steps)]
    dist.all_reduce(total := torch.stack(losses))
    return (total / dist.get_world_size()).tolist()


def weights_of(engine):
    with start().zero.GatheredParameters(list(engine.module.parameters())):
        return {key: value.clone() for key, value in engine.module.state_dict().items()}


def whole_state(engine):
    """Of an engine with ZeRO and Adam."""
    utils, state = start().utils, weights_of(engine)
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            state[f"fp32/{name}"] = utils.safe_get_full_fp32_param(parameter).detach().clone()
            for key in ("exp_avg", "exp_avg_sq"):
                state[f"{key}/{name}"] = utils.safe_get_full_optimizer_state(parameter, key).clone()
    return state


def link_accessors(engine):
    """ZeRO-1 and 2 link them after the first group's step, when the others have no state yet."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()


def progress_of(engine):
    scale = getattr(engine.optimizer, "loss_scale", None)
    return engine.global_steps, engine.global_samples, engine.skipped_steps, engine.get_lr(), scale


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)
