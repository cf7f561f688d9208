"""Finds what a state dict does not say: its parameters, and where ranks may differ."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ckptmgr._compat import deepspeed
from ckptmgr._compat import torch as compat
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.reachable import address_of, reachable, weights_of
from ckptmgr.state.records import Captured
from ckptmgr.state.tensors import PLAIN, local_part

logger = logging.getLogger(__name__)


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
    owners = {address_of(own): address_of(of) for of, own in _state_of(ignored, optimizers)}
    unsynced = {*map(address_of, ignored), *owners}
    names = {address_of(tensor.live): tensor.name for tensor in captured.tensors if owners}
    for tensor in captured.tensors if buffers or unsynced else ():
        if address := address_of(tensor.live):
            tensor.is_buffer |= address in buffers
            is_whole = len(tensor.blocks) == 1 and tensor.blocks[0][1].shape == tensor.shape
            tensor.may_differ = address in unsynced and is_whole and not tensor.per_rank
            tensor.state_of = names.get(owners[address], "") if address in owners else None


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
        tensor.is_parameter |= address_of(tensor.live) in addresses


def warn_of_hidden_engines(captured: Captured, holders: Iterable[Any]) -> None:
    """Warn if the weights of an engine with ZeRO were taken through a module or a wrapper."""
    roots = (root for each in holders for root in reachable(each)[0])
    engines = deepspeed.engines_among(module for root in roots for module in root.modules())
    hidden = [
        e for e in engines if id(e) not in captured.engines and deepspeed.manages_weights([e])
    ]
    weights = {address_of(w.tensor) for w in weights_of(hidden) if w.is_parameter} - {0}
    for tensor in captured.tensors if weights else ():
        if address_of(tensor.live) in weights:
            logger.warning(
                "%r has the weights of a DeepSpeed engine, but the engine's optimizer is not "
                "saved, and a resume into it will be refused. Put the engine itself in objs.",
                tensor.owner,
            )
            return


def _ignored(root: nn.Module) -> Iterator[torch.Tensor]:
    for module in root.modules():
        if names := compat.ignored_by_ddp(module):
            for weight in weights_of([module]):
                if weight.key.lstrip(".") in names and type(weight.tensor) in PLAIN:
                    yield weight.tensor


def _state_of(
    parameters: list[torch.Tensor], optimizers: list[Any]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each tensor of these parameters' state, after its parameter."""
    for optimizer in optimizers:
        if isinstance(state := getattr(optimizer, "state", None), dict):
            for parameter in parameters:
                yield from ((parameter, own) for own in _plain_tensors(state.get(parameter)))


def _plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    if type(value) in PLAIN:
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _plain_tensors(item)
    elif hasattr(value, "__tensor_flatten__") and local_part(value) is value:
        for name in value.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(value, name))
