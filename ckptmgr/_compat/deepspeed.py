"""The marks that DeepSpeed leaves on a module and its parameters. This never imports it."""

import sys
from collections.abc import Iterable
from math import prod
from typing import Any

from ckptmgr._compat import torch as compat

#: On a parameter of ZeRO-3: its true shape.
FULL_SHAPE = "ds_shape"
#: On a parameter of which an optimizer has a float32 copy: at ZeRO-1 and 2 or in bf16; at ZeRO-3.
COPIED, COPIED_AT_STAGE_3 = "_hp_mapping", "_z3_optimizer"


def is_imported() -> bool:
    return "deepspeed" in sys.modules


def is_partitioned(tensor: Any) -> bool:
    """Whether this is what ZeRO-3 leaves in a module in place of a parameter."""
    marks = getattr(tensor, "__dict__", {})
    if FULL_SHAPE in marks:
        return bool(tensor.numel() != prod(marks[FULL_SHAPE]))
    return "ds_id" in marks and not tensor.numel()


def manages_weights(modules: Iterable[Any]) -> bool:
    """Whether what counts for any of these modules' own parameters lies in DeepSpeed's hands."""
    return any(
        _is_engine_with_copies(module) or any(map(_is_managed, compat.parameters(module).values()))
        for module in modules
    )


def _is_managed(parameter: Any) -> bool:
    marks = getattr(parameter, "__dict__", None)
    if not marks:
        return False
    return COPIED in marks or marks.get(COPIED_AT_STAGE_3) is not None or is_partitioned(parameter)


def _is_engine_with_copies(module: Any) -> bool:
    if not hasattr(type(module), "zero_optimization_stage"):
        return False
    optimizer = getattr(module, "optimizer", None)
    return module.zero_optimization_stage() > 0 or hasattr(optimizer, "refresh_fp32_params")
