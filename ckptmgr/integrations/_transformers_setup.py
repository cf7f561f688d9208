"""The setups of a Transformers `Trainer` that the adapter refuses."""

from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from ckptmgr._compat.transformers import is_overridden
from ckptmgr.errors import ConfigError
from ckptmgr.integrations._transformers_state import (
    is_sharded,
)


def check_setup(trainer: Trainer) -> None:
    """Refuse what would save or resume wrongly."""
    args = trainer.args
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    sharded = {
        "FSDP1": trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2,
        "FSDP on XLA": trainer.is_fsdp_xla_enabled,
        "a model that Transformers has sharded": trainer.is_distributed_loading_by_transformers,
        "parallelism_config": getattr(trainer.accelerator, "parallelism_config", None),
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        "XLA": is_torch_xla_available(),
    }
    for name, used in sharded.items():
        if used:
            raise ConfigError(
                f"ckptmgr's adapter for the Trainer does not support {name}, whose checkpoints are "
                "laid out in their own way. Use DDP, FSDP2, DeepSpeed or the Trainer's own saves."
            )
    if args.save_only_model:
        raise ConfigError(
            "With save_only_model, a resume would go on with a fresh optimizer. Switch it off, and "
            "export the weights with trainer.save_model."
        )
    if args.enable_jit_checkpoint and args.world_size > 1:
        raise ConfigError(
            "enable_jit_checkpoint works on one process only: a save needs every rank at the same "
            "step, and each has its own timer. Switch it off."
        )
    if not is_sharded(trainer):
        return
    if args.push_to_hub and args.hub_strategy != "end":
        raise ConfigError(
            "Under FSDP2 and DeepSpeed a local checkpoint folder has no weights to push. Set "
            'hub_strategy="end".'
        )
    if any(each.is_prompt_learning for each in getattr(trainer.model, "peft_config", {}).values()):
        raise ConfigError(
            "PEFT computes a learned prompt from whole parameters, which no rank has under FSDP2 "
            "and DeepSpeed. Use DDP, or the Trainer's own saves."
        )
    if is_overridden(trainer, "write_optimizer"):
        raise ConfigError(
            f"{type(trainer).__name__} saves its optimizer in its own way, which ckptmgr would "
            "pass over under FSDP2 and DeepSpeed. Use the Trainer's own saves."
        )
