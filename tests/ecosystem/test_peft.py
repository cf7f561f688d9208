"""PEFT's adapters, and the layers and optimizers of bitsandbytes."""

from functools import partial

import bitsandbytes as bnb
import peft
import torch

from tests.support.resuming import assert_exact_resumes, mlp


def adapted(config):
    model = peft.get_peft_model(mlp(), config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(trained), "config": config}


def of_peft():
    layers = {"target_modules": ["0", "2"]}
    configs = {
        "lora": peft.LoraConfig(lora_dropout=0.1, **layers),
        "dora": peft.LoraConfig(use_dora=True, **layers),
        "ia3": peft.IA3Config(feedforward_modules=["2"], **layers),
        "loha": peft.LoHaConfig(**layers),
    }
    return {name: partial(adapted, config) for name, config in configs.items()}


def test_adapters_and_their_configs_resume_exactly(tmp_path):
    assert_exact_resumes(of_peft, tmp_path)


def on_a_quantized_base(cls, **options):
    model = mlp()
    model[0] = cls(64, 256, bias=False, **options).to("cpu")
    return {"model": model, "optimizer": torch.optim.AdamW(model[2].parameters())}


def with_optimizer(cls):
    model = mlp()
    return {"model": model, "optimizer": cls(model.parameters())}


def of_bitsandbytes():
    return {
        "nf4": partial(on_a_quantized_base, bnb.nn.LinearNF4, compress_statistics=False),
        "nested": partial(on_a_quantized_base, bnb.nn.LinearNF4, compress_statistics=True),
        "int8": partial(on_a_quantized_base, bnb.nn.Linear8bitLt, has_fp16_weights=False),
        "adamw": partial(with_optimizer, bnb.optim.AdamW8bit),
    }


def test_quantized_layers_resume_exactly_onto_other_weights_and_without_a_warning(tmp_path):
    assert_exact_resumes(of_bitsandbytes, tmp_path)
