"""Puts what an `on_resize` function returned into the value of its `PerRank`."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptmgr.errors import StateMismatchError
from ckptmgr.state.handlers import generators
from ckptmgr.state.handlers.containers import as_sequence, refill
from ckptmgr.state.handlers.modules import ModuleView
from ckptmgr.state.handlers.user_files import deserialize_bytes
from ckptmgr.state.kinds import Kind, kind_of
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.tensors import local_part


def put(plan: RestorePlan, live: Any, state: Any, path: str) -> Any:
    """`state` has the form that `load` gives. Returns what stands in the place of `live` now."""
    kind = kind_of(live)
    if kind is Kind.PLAIN:
        return _put_plain(plan, live, state, path)
    if kind is Kind.TENSOR:
        local = local_part(live)
        if not isinstance(state, torch.Tensor) or state.shape != local.shape:
            raise StateMismatchError(
                f"The on_resize of {path!r} must give a tensor of shape {tuple(local.shape)}."
            )
        local.copy_(state)
    elif kind is Kind.PER_RANK:
        live.value = put(plan, live.value, state, path)
    elif kind is Kind.FILES:
        deserialize_bytes(live, state, path)
    elif kind is Kind.GENERATOR:
        plan.last_actions.append(lambda: generators.set_state(live, state))
    elif kind is Kind.RNG:
        plan.last_actions.append(lambda: generators.set_global_states(state))
    elif kind is Kind.MODULE:
        view = ModuleView(live)
        view.module.load_state_dict(view.with_wrappers(state))
    else:
        live.load_state_dict(state)
        if not isinstance(live, torch.optim.Optimizer):
            live.state_dict()  # a loader applies its state now, before the generators are set
    return live


def _put_plain(plan: RestorePlan, live: Any, state: Any, path: str) -> Any:
    if isinstance(live, dict) and isinstance(state, Mapping):
        refill(live, {k: put(plan, live.get(k), v, f"{path}/{k}") for k, v in state.items()})
        return live
    if type(live) not in (list, tuple) or type(state) not in (list, tuple):
        return state
    old = as_sequence(live)
    items = [
        put(plan, old[at], v, f"{path}/{at}") if at < len(old) else v for at, v in enumerate(state)
    ]
    if type(live) is tuple:
        return type(state)(items)
    refill(live, items)
    return live
