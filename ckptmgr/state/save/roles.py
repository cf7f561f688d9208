"""Finds what a state dict does not say: its parameters, and where ranks may differ."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ckptmgr._compat import torch as compat
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.reachable import address_of, reachable, weights_of
from ckptmgr.state.records import Captured
from ckptmgr.state.tensors import PLAIN


def mark_roles(captured: Captured, modules: Iterable[nn.Module], wrappers: Iterable[Any]) -> None:
    """Mark the buffers behind `wrappers`, and what DDP ignores, with its optimizer state."""
    hidden: dict[int, nn.Module] = {}
    optimizers = list(captured.optimizers)
    for wrapper in wrappers:
        found, more = reachable(wrapper)
        hidden.update((id(module), module) for module in found)
        optimizers += more
    buffers = {address_of(w.tensor) for w in weights_of(hidden.values()) if not w.is_parameter}
    ignored = [tensor for module in (*modules, *hidden.values()) for tensor in _ignored(module)]
    unsynced = set(map(address_of, [*ignored, *_state_of(ignored, optimizers)]))
    for tensor in captured.tensors if buffers or unsynced else ():
        if address := address_of(tensor.live):
            tensor.is_buffer |= address in buffers
            is_whole = len(tensor.blocks) == 1 and tensor.blocks[0][1].shape == tensor.shape
            tensor.may_differ = address in unsynced and is_whole and not tensor.per_rank


def mark_parameters(
    captured: Captured, views: Iterable[ModuleView], wrappers: Iterable[Any]
) -> None:
    """Mark the parameters behind `wrappers`, and the tensors within those of a subclass."""
    hidden = {id(module): module for each in wrappers for module in reachable(each)[0]}
    parameters = [w.tensor for w in weights_of(hidden.values()) if w.is_parameter]
    for view in views:
        # A module of plain tensors, the usual kind, gives its parameters as they are.
        if isinstance(view.raw_state, dict) and set(map(type, view.raw_state.values())) - PLAIN:
            parameters += view.parameters.values()
    addresses = set(map(address_of, parameters)) - {0}
    for tensor in captured.tensors if addresses else ():
        tensor.is_parameter = address_of(tensor.live) in addresses


def _ignored(root: nn.Module) -> Iterator[torch.Tensor]:
    for module in root.modules():
        if names := compat.ignored_by_ddp(module):
            for weight in weights_of([module]):
                if weight.key.lstrip(".") in names and type(weight.tensor) in PLAIN:
                    yield weight.tensor


def _state_of(parameters: list[torch.Tensor], optimizers: list[Any]) -> Iterator[torch.Tensor]:
    for optimizer in optimizers if parameters else ():
        state = getattr(optimizer, "state", None)
        for own in map(state.get, parameters) if isinstance(state, dict) else ():
            if isinstance(own, dict):
                yield from (value for value in own.values() if type(value) in PLAIN)
