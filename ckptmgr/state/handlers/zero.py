"""ZeroRedundancyOptimizer, whose ranks each keep the state of some parameters, as stages do.

Its own `state_dict` raises, or gives what `consolidate_state_dict` gathered, however long ago.
"""

import sys
from typing import Any

import torch


def is_zero(value: Any) -> bool:
    """Never imports the package. False for one that has no ordinary optimizer inside."""
    cls = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    return (
        cls is not None
        and getattr(type(value), "state_dict", None) is cls.state_dict
        and not value._overlap_with_ddp
    )


def own_parameters(zero: Any) -> set[int]:
    """The ids of the parameters whose state this rank keeps."""
    return {id(parameter) for group in zero.optim.param_groups for parameter in group["params"]}


def own_state_dict(zero: Any) -> dict[str, Any]:
    """A state dict with all the groups, and the state that this rank keeps."""
    parameters = [parameter for group in zero.param_groups for parameter in group["params"]]
    numbers = {id(parameter): at for at, parameter in enumerate(parameters)}
    state = {numbers.get(id(key), key): value for key, value in zero.optim.state.items()}
    return torch.optim.Optimizer.state_dict(zero) | {"state": state}


def pass_options_on(zero: Any) -> None:
    """Give the optimizer inside the options of the groups, as each step does."""
    for outer, inner in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        inner.update({key: value for key, value in outer.items() if key != "params"})
