"""A saved state dict into a live module."""

import logging
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handlers.modules import (
    ModuleView,
    Part,
    accepts,
    is_extra_state,
    loads_its_own_way,
)
from ckptmgr.state.kinds import Kind, kind_of
from ckptmgr.state.load.deferred import now
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.load.strict import listed
from ckptmgr.state.tensors import local_part
from ckptmgr.state.wrappers import Sharded

logger = logging.getLogger(__name__)


def plan_module(plan: RestorePlan, node: Node, path: str, view: ModuleView) -> None:
    """`node` may also be any mapping, such as a state dict that was imported."""
    if tree.tag_of(node) not in tree.MAPPINGS:
        raise plan.mismatch(path, "is no state dict, but the target is a module")
    if view.has_wrappers and any(map(_gathers_on_rank_0, view.parts)):
        raise UnsupportedTypeError(
            f"Cannot resume into {path!r}: its FullyShardedDataParallel (FSDP1) gives a state dict "
            "on rank 0 only, so the others would load nothing. Resume with rank0_only=False."
        )
    saved = node[1]
    if type(saved) is not dict:
        saved = {plan.key(key, path): item for key, item in tree.pairs(saved)}
    if node[0] != "module":
        saved = view.without_wrappers(saved)
    live = view.state
    values, fill = {}, plan.tensors.fill
    for key, target in live.items():
        if key not in saved:
            continue
        item = saved[key]
        if type(target) is nn.Parameter and type(item) is list and item[0] == "tensor":
            fill(item[1], target, f"{path}/{key}", must=True)
            values[key] = target
        else:
            values[key] = _entry(plan, item, f"{path}/{key}", view, key)
    missing = [key for key in live if key not in saved] if len(values) < len(live) else []
    extra = [key for key in saved if key not in live] if len(values) < len(saved) else []
    plan.matched(path, "keys", len(values), missing, extra)
    if view.is_passive() and all(value is live[key] for key, value in values.items()):
        return
    if view.has_wrappers:
        values = {view.raw_keys[key]: value for key, value in values.items()}
    for key in extra:
        # Such a module may know the key by an older name. Others' keys are other stages' tensors.
        prefix, dot, name = str(key).rpartition(".")
        part = view.by_clean.get(prefix + dot)
        if part is not None and loads_its_own_way(part.module):
            values[part.raw + name] = plan.value(saved[key], f"{path}/{key}")
    has_metadata = node[0] in ("module", "ordered_dict")
    metadata = plan.value(node[2], f"{path}/_metadata") if has_metadata else None
    if metadata is not None and not isinstance(metadata, dict):
        raise plan.mismatch(path, "has a _metadata that is no dict")
    plan.actions.append(lambda: _load(view, values, metadata, path))


def _gathers_on_rank_0(part: Part) -> bool:
    return getattr(vars(part.module).get("_state_dict_config"), "rank0_only", False)


def _entry(plan: RestorePlan, node: Node, path: str, view: ModuleView, key: Any) -> Any:
    target = view.state[key]
    if kind_of(target) is not Kind.TENSOR or is_extra_state(key):
        return plan.value(node, path, target)
    if tree.tag_of(node) not in ("tensor", "sparse"):
        if tree.tag_of(node) == "pickle":
            return plan.value(node, path)
        raise plan.mismatch(path, "is no tensor, but the module has one there")
    return plan.live_tensor(node, path, target, must=not _resizes_itself(view, key, target))


def _resizes_itself(view: ModuleView, key: Any, target: Any) -> bool:
    """Whether a tensor takes its shape from what it loads, as in observers and in metrics."""
    prefix, dot, name = str(key).rpartition(".")
    part = view.by_clean.get(prefix + dot)
    if part is None or torch.nn.parameter.is_lazy(target):
        return False
    module = part.module
    if key not in view.buffer_keys:
        # A plain attribute, which the module itself adds to its state dict and takes from it.
        adds = any(
            getattr(type(module), method) is not getattr(nn.Module, method)
            for method in ("state_dict", "_save_to_state_dict")
        )
        return adds and name in vars(module) and loads_its_own_way(module)
    return loads_its_own_way(module) and (
        not local_part(target).numel()
        or any(cls.__module__.startswith("torch.ao.") for cls in type(module).__mro__)
    )


def _load(view: ModuleView, values: dict[Any, Any], metadata: Any, path: str) -> None:
    module = view.module
    is_torchs = type(module).load_state_dict is nn.Module.load_state_dict
    state: Any = OrderedDict(
        (key, value.tensor if is_torchs and type(value) is Sharded else now(value))
        for key, value in values.items()
    )
    if metadata is not None:
        state._metadata = view.raw_metadata(metadata)
    # Keys have been judged already, on the union over ranks.
    lenient = {"strict": False} if accepts(module.load_state_dict, "strict") else {}
    is_inference = any(
        type(value) in (torch.Tensor, nn.Parameter) and value.is_inference()
        for value in state.values()
    )
    with torch.inference_mode(is_inference), torch.no_grad():
        result = module.load_state_dict(state, **lenient)
    if refused := [key for key in getattr(result, "unexpected_keys", ()) if key in view.raw_state]:
        logger.warning("%r gives the keys %s, but does not load them", path, listed(refused))
