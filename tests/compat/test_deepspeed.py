"""The names of DeepSpeed that ckptmgr/_compat/deepspeed.py relies on."""

import importlib.util
import inspect
import pkgutil
import re

import pytest

from ckptmgr._compat import deepspeed as compat
from tests.support.deepspeed_cpu import import_deepspeed

if importlib.util.find_spec("deepspeed") is None:
    pytest.skip("DeepSpeed is in its own environment", allow_module_level=True)

_LINKS = "_hp_optimizer_states_linked _lazy_init_hp_params_optimizer_state real_dp_process_group"
NAMES = {
    "engine:DeepSpeedEngine": """basic_optimizer pipeline_parallelism mp_world_size has_moe_layers
        autotp_size is_deepcompile_enabled curriculum_learning_enabled random_ltd_enabled
        _is_gradient_accumulation_boundary managed_gradient_accumulation _unmanaged_backward_count
        torch_autocast_z0_gradscaler""",
    "zero.stage_1_and_2:DeepSpeedZeroOptimizer": f"""single_partition_of_fp32_groups bit16_groups
        bit16_groups_flat loss_scaler torch_autocast_gradscaler offloaded_states {_LINKS}""",
    "zero.stage3:DeepSpeedZeroOptimizer_Stage3": """fp32_partitioned_groups_flat fp16_groups
        sub_group_to_group_id loss_scaler torch_autocast_gradscaler offloaded_states""",
    "bf16_optimizer:BF16_Optimizer": f"""fp32_groups_flat_partition bf16_groups bf16_groups_flat
        {_LINKS}""",
    "fp16.unfused_optimizer:FP16_UnfusedOptimizer": "fp32_groups fp16_groups loss_scale_config",
    "fp16.loss_scaler:DynamicLossScaler": " ".join(["dynamic", *compat.LOSS_SCALE]),
    "fp16.loss_scaler:LossScaleConfig": " ".join(["dynamic_loss_scale", *compat.LOSS_SCALE]),
    "zero.partition_parameters:Init": f"ds_tensor ds_process_group {compat.FULL_SHAPE}",
}


@pytest.mark.parametrize("place", NAMES)
def test_a_class_defines_or_sets_these_names(place):
    import_deepspeed()
    cls = pkgutil.resolve_name(f"deepspeed.runtime.{place}")
    source = "".join(inspect.getsource(base) for base in cls.__mro__[:2] if base is not object)
    defined = {*dir(cls), *re.findall(r"\.(\w+)(?=(?:: [^=\n]+)? = )", source)}
    assert set(NAMES[place].split()) - defined == set()
