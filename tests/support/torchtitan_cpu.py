"""torchtitan's own trainer on a CPU, with a tiny Llama. Import this before torchtitan.

The trainer assumes an accelerator. Here it gets a stand-in for `torch.cuda`, and attention that
needs no compiler.
"""

import json
import multiprocessing
import os
import random
import signal
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="disabled")
DEVICE = SimpleNamespace(
    current_device=lambda: 0,
    device_count=lambda: 1,
    empty_cache=lambda: None,
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    set_device=lambda device: None,
    synchronize=lambda: None,
)
with (
    mock.patch("torch._utils._get_available_device_type", lambda: "cpu"),
    mock.patch("torch._utils._get_device_module", lambda kind: DEVICE),
):
    import torchtitan.tools.utils

import datasets  # noqa: E402
import tokenizers  # noqa: E402
import torchtitan.trainer  # noqa: E402
from torchtitan.components.loss import CrossEntropyLoss  # noqa: E402
from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.hf_datasets import DatasetConfig, text_datasets  # noqa: E402
from torchtitan.models import llama3  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402

from ckptmgr.integrations.torchtitan import Checkpointer  # noqa: E402

VOCABULARY, WIDTH, HEADS, LAYERS, HIDDEN, STEPS = 64, 32, 4, 4, 48, 6
TOKENS = torch.arange(16)[None] * 3
FSDP = ["--parallelism.data_parallel_shard_degree=2"]
TENSOR = ["--parallelism.tensor_parallel_degree=2"]
PIPELINE = ["--parallelism.pipeline_parallel_degree=2"]

torchtitan.tools.utils.get_local_device = lambda: torch.device("cpu")
torchtitan.trainer.dist_utils.set_pg_timeouts = lambda **_: None
torchtitan.trainer.time = SimpleNamespace(
    perf_counter=torchtitan.trainer.time.perf_counter, sleep=lambda seconds: None
)


def documents(path):
    words = random.Random(0)
    sizes = [words.randint(5, 40) for _ in range(24)]  # so few that training starts an epoch anew
    texts = [" ".join(f"w{words.randrange(VOCABULARY - 2)}" for _ in range(n)) for n in sizes]
    return datasets.Dataset.from_dict({"text": texts})


text_datasets.DATASETS["made_up"] = DatasetConfig("", documents, itemgetter("text"))


def write_tokenizer(folder):
    words = ["<s>", "</s>", *(f"w{n}" for n in range(VOCABULARY - 2))]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def model_spec():
    spec = llama3.model_registry("debugmodel")
    model = spec.model
    model.dim = model.norm.normalized_shape = WIDTH
    model.tok_embeddings.embedding_dim = model.lm_head.in_features = WIDTH
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = VOCABULARY
    rope = llama3.ComplexRoPE.Config(dim=WIDTH // HEADS, max_seq_len=16, theta=10000)
    with mock.patch.object(llama3, "get_attention_config") as attention:
        attention.return_value = ScaledDotProductAttention.Config()
        model.layers = llama3._build_llama3_layers(
            n_layers=LAYERS, dim=WIDTH, n_heads=HEADS, hidden_dim=HIDDEN, rope=rope, attn_backend=""
        )
    return spec


def build(assets, dump, flags=(), manager=Checkpointer, **checkpoint):
    """The trainer, from a recipe and a command line, as `torchtitan.train` makes it."""
    os.environ.update(LOCAL_RANK="0", WORLD_SIZE=str(dist.get_world_size()))
    config = llama3_debugmodel()
    config.model_spec = model_spec()
    config.loss = CrossEntropyLoss.Config(global_vocab_size=VOCABULARY)
    config.hf_assets_path, config.dump_folder = str(assets), str(dump)
    config.dataloader.dataset = "made_up"
    config.activation_checkpoint = None
    config.debug.seed = 0
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a later torch
    config.optimizer.param_groups[0].optimizer_kwargs["lr"] = 0.01
    training = config.training
    training.steps, training.local_batch_size, training.seq_len = STEPS, 4, 16
    training.disable_cuda_graphs, training.mixed_precision_param = True, "float32"
    defaults = {"enable": True, "interval": 2, "last_save_model_only": False}
    config.checkpoint = manager.Config(**defaults | checkpoint)
    with mock.patch.dict("sys.modules", recipes=SimpleNamespace(tiny=lambda: config)):
        trainer = ConfigManager().parse_args(["--module=recipes", "--config=tiny", *flags]).build()
    for module in (module for part in trainer.model_parts for module in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # all that gloo has
    if trainer.parallel_dims.pp_enabled:
        trainer.pp_schedule.step = partial(step_on_whole_batch, trainer.pp_schedule.step)
    return trainer


def step_on_whole_batch(step, arg_mbs, kwarg_mbs, target_mbs, **options):
    """The trainer passes microbatches, which only a later torch's schedules take."""
    args = [torch.cat(each) for each in zip(*arg_mbs or (), strict=True)]
    kwargs = {name: torch.cat([each[name] for each in kwarg_mbs]) for name in kwarg_mbs[0]}
    return step(*args, target=target_mbs and torch.cat(target_mbs), **options, **kwargs)


def train(trainer, killed_at=None):
    """The losses by step. Of a pipeline, only the last stage's are real."""
    losses = {}

    def log(step, loss, *_, **__):
        losses[step] = loss
        if step == killed_at:
            trainer.checkpointer.maybe_wait_for_saving()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.metrics_processor.log = log
    try:
        trainer.train()
    finally:
        trainer.close()
    return losses


def run(rank, assets, dump, flags=(), checkpoint=None, killed_at=None):
    """For `run_ranks`. `dump` stands for the node's disk, and so holds the cache too."""
    multiprocessing.set_start_method("fork", force=True)  # for a loader's workers
    os.environ["CKPTMGR_CACHE_DIR"] = str(dump / "cache")
    trainer = build(assets, dump, flags, **checkpoint or {})
    return SimpleNamespace(losses=train(trainer, killed_at), weights=weights_of(trainer))


def load(rank, assets, dump, flags, checkpoint):
    """For `run_ranks`: all that this rank holds after a load, with whole tensors."""
    trainer = build(assets, dump, flags, **checkpoint)
    assert trainer.checkpointer.load(trainer.config.checkpoint.load_step)
    trainer.close()
    return {
        "model": weights_of(trainer),
        "optimizer": whole(trainer.optimizers.state_dict()),
        "lr_scheduler": trainer.lr_schedulers.state_dict(),
        "step": trainer.step,
    }


def whole(state):
    return {
        key: value.full_tensor() if hasattr(value, "full_tensor") else value
        for key, value in state.items()
    }


def weights_of(trainer):
    state = {key: value for part in trainer.model_parts for key, value in part.state_dict().items()}
    return {key: value.detach().clone() for key, value in whole(state).items()}


def logits_of(weights):
    model = model_spec().model.build()
    model.init_weights()
    model.load_state_dict(weights)
    with torch.no_grad():
        return model(TOKENS)
