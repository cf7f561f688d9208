"""What torchao's tensor subclasses do not say about themselves. This never imports torchao."""

from functools import cache
from typing import Any

from ckptmgr._compat.torch import private

#: Weights that only change how a layer computes, and the inner tensor that has their values.
WEIGHT_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "TrainingWeightWrapperBaseTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "BitNetTrainingLinearWeight": "_data",
}
#: What such a weight may have worked out from its values. It does so again if this is None.
DERIVED = "_precomputed_scale"
#: Optimizer states whose inner tensors follow the flattened outer one, but for a lookup table.
BLOCKWISE_STATES = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
LOOKUP_TABLE = "qmap"


@cache
def _own_names(cls: type) -> tuple[str, ...]:
    return tuple(base.__name__ for base in cls.__mro__ if base.__module__.startswith("torchao."))


def wrapped_weight(tensor: Any) -> Any:
    """The values within one of the `WEIGHT_WRAPPERS`. Any other tensor as it is."""
    cls: type = type(tensor)
    for name in _own_names(cls):
        if name in WEIGHT_WRAPPERS:
            return private(WEIGHT_WRAPPERS[name], "torchao")(tensor)
    return tensor


def forget_derived(tensor: Any) -> None:
    """Call this once the values within a weight have changed."""
    if wrapped_weight(tensor) is not tensor and hasattr(tensor, DERIVED):
        setattr(tensor, DERIVED, None)


def is_blockwise_state(cls: type) -> bool:
    """Whether `cls` is one of the `BLOCKWISE_STATES`."""
    return any(name in BLOCKWISE_STATES for name in _own_names(cls))
