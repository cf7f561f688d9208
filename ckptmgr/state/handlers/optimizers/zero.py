"""ZeroRedundancyOptimizer, in which each rank keeps the state of only some parameters.

Its own `state_dict` raises, or returns what `consolidate_state_dict` last gathered: stale state.
"""

import sys
from typing import Any

import torch

from ckptmgr._compat import torch as compat


def is_zero(value: Any) -> bool:
    """Never imports the package. False for one that has no ordinary optimizer inside."""
    cls = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    return (
        cls is not None
        and getattr(type(value), "state_dict", None) is cls.state_dict
        and not compat.zero_overlaps_with_ddp(value)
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
    """Copy the groups' options to the inner optimizer, as each step does."""
    for outer, inner in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        inner.update({key: value for key, value in outer.items() if key != "params"})
