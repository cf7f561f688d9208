"""Modules. Keys are saved without the prefixes of wrappers, and tensors are filled in place."""

import logging
from collections import OrderedDict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptmgr._compat import bitsandbytes
from ckptmgr._compat import torch as compat
from ckptmgr.errors import UnsupportedTypeError, listed
from ckptmgr.format import tree
from ckptmgr.format.engines import WEIGHTS, engine_parts
from ckptmgr.state.handler import BY_TAG, is_tensor
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.state_dicts import StateDictHandler, refuse_deepspeed
from ckptmgr.state.handlers.user_files import as_state_dict
from ckptmgr.state.load.deferred import now
from ckptmgr.state.modes import as_caller
from ckptmgr.state.module_view import ModuleView, accepts
from ckptmgr.state.objects import Objects
from ckptmgr.state.save.encode import are_plain_keys
from ckptmgr.state.save.merge import NodesByRank, argument, merge_entries, merge_metadata
from ckptmgr.state.tensors import DTYPE_NAMES, PLAIN, is_ordinary, local_part, same_bits
from ckptmgr.state.wrappers import Sharded

logger = logging.getLogger(__name__)


@register
class ModuleHandler(StateDictHandler):
    description = "a module"
    tags = ("module",)
    priority = 30

    def claims(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        return module_node(encoder, encoder.objects.view(value), path)

    def merge(self, held: NodesByRank, path: str) -> Node:
        entries = merge_entries(argument(held, 1), path, union=True)
        return ["module", entries, merge_metadata(argument(held, 2))]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return BY_TAG["ordered_dict"].decode(decoder, node, path, live)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        return BY_TAG["ordered_dict"].update(plan, node, path, live, is_top)

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return objects.view(live).state if is_divided else None

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        if tree.tag_of(node) == "files":
            node = as_state_dict(plan, node, plan.objects.view(live))
        super().restore(plan, node, path, live)

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        view = plan.objects.view(live)
        if isinstance(view.raw_state, Mapping):
            refuse_deepspeed([part.module for part in view.parts], path)
            if tree.tag_of(node) == "trainable":
                BY_TAG["trainable"].restore(plan, node, path, live)
                return
            if engine := engine_parts(node):
                node = engine[WEIGHTS]
            plan_module(plan, node[1] if tree.tag_of(node) == "state" else node, path, view)
        else:
            super().plan_load(plan, node, path, live)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        view = ModuleView(live)
        as_caller(view.module.load_state_dict, view.with_wrappers(state), inference=False)


def module_node(encoder: Encoder, view: ModuleView, path: str, base: Collection[str] = ()) -> Node:
    """The node of a module's state dict, without the keys in `base`."""
    if not isinstance(view.raw_state, Mapping):
        return ["state", encoder.node(view.raw_state, path)]
    state, metadata, nodes = view.state, view.clean_metadata(), []
    if base:
        state = {key: item for key, item in state.items() if key not in base}
        metadata = metadata and _of_owners(metadata, state, view)
    is_plain = are_plain_keys(state)
    keys = state if is_plain else [encoder.key(key, path) for key in state]
    for key, item in zip(keys, state.values(), strict=True):
        at = f"{path}/{key if type(key) is str else tree.escape(tree.label(key))}"
        if type(item) is torch.nn.Parameter:
            nodes.append(encoder.tensor(item, at, False, not item.requires_grad))
        elif is_tensor(item) and type(key) is str and not compat.is_extra_state(key):
            frozen = key in view.parameters and not view.parameters[key].requires_grad
            nodes.append(encoder.tensor(item, at, key in view.buffer_keys, frozen))
        else:
            nodes.append(encoder.node(item, at))
    items = zip(keys, nodes, strict=True)
    entries = dict(items) if is_plain else tree.entries_of(list(items))
    return ["module", entries, _encode_metadata(encoder, metadata, path)]


def _of_owners(metadata: Any, state: Mapping[Any, Any], view: ModuleView) -> Any:
    """The versions that a load of `state` may read. The others could outweigh a small adapter."""
    owners = {str(key).rpartition(".")[0] for key in state}
    owners.update(part.clean[:-1] for part in view.parts if compat.customizes_load(part.module))
    return OrderedDict((key, value) for key, value in metadata.items() if key in owners)


def _encode_metadata(encoder: Encoder, metadata: Any, path: str) -> Node:
    """With a fast path for the usual entry, a version, of which there is one for each module."""
    if metadata is None or not are_plain_keys(metadata):
        return encoder.node(metadata, f"{path}/_metadata")
    entries = {
        key: ["dict", {"version": value["version"]}]
        if type(value) is dict and len(value) == 1 and _is_version(value.get("version"))
        else encoder.node(value, f"{path}/_metadata/{key}")
        for key, value in metadata.items()
    }
    return ["ordered_dict", entries, None]


def _is_version(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31


def plan_module(
    plan: RestorePlan, node: Node, path: str, view: ModuleView, base: Collection[str] = ()
) -> None:
    """`node` may also be any mapping, such as a state dict that was imported.

    `base` has the keys that a `Trainable` did not store. They count as saved.
    """
    if tree.tag_of(node) not in tree.MAPPINGS:
        raise plan.mismatch(path, "is not a state dict, but the target is a module")
    if view.has_wrappers and any(compat.gathers_on_rank_0(part.module) for part in view.parts):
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
    missing = [k for k in missing if k not in base and not plan.is_left_alone(f"{path}/{k}")]
    unused = [key for key in base if key not in live]
    plan.matched(path, "keys", len(values) + len(base) - len(unused), missing, extra + unused)
    if view.only_copies() and all(value is live[key] for key, value in values.items()):
        return
    if view.partitions:  # they are filled, and the module would copy them into placeholders
        values = {key: value for key, value in values.items() if key not in view.partitions}
    if view.has_wrappers:
        values = {view.raw_keys[key]: value for key, value in values.items()}
    for key in extra:
        # A module with its own loading may rename an old key. Other extra keys are never read.
        prefix, dot, name = str(key).rpartition(".")
        part = view.by_clean.get(prefix + dot)
        if part is not None and compat.customizes_load(part.module):
            values[part.raw + name] = plan.value(saved[key], f"{path}/{key}")
    has_metadata = node[0] in ("module", "ordered_dict")
    metadata = plan.value(node[2], f"{path}/_metadata") if has_metadata else None
    if metadata is not None and not isinstance(metadata, dict):
        raise plan.mismatch(path, "has a _metadata that is not a dict")
    plan.actions.append(lambda: _load(view, values, metadata, path))


def _entry(plan: RestorePlan, node: Node, path: str, view: ModuleView, key: Any) -> Any:
    target = view.state[key]
    if not is_tensor(target) or compat.is_extra_state(key):
        with plan.tensors.resizing.suspended():
            return plan.value(node, path, target)
    if tree.tag_of(node) not in tree.TENSORS:
        if tree.tag_of(node) == "pickle":
            return plan.value(node, path)
        raise plan.mismatch(path, "is not a tensor, but the module has one there")
    if not _resizes_itself(view, key, target):
        return BY_TAG[node[0]].fill(plan, node, path, target, True)
    with plan.tensors.resizing.suspended():
        return BY_TAG[node[0]].fill(plan, node, path, target, False)


def _resizes_itself(view: ModuleView, key: Any, target: Any) -> bool:
    """Whether a tensor takes its shape from what it loads, as in observers and in metrics."""
    prefix, dot, name = str(key).rpartition(".")
    part = view.by_clean.get(prefix + dot)
    if bitsandbytes.is_packed_state(key):
        return True
    if part is None or torch.nn.parameter.is_lazy(target):
        return False
    module = part.module
    if key not in view.buffer_keys:
        # A plain attribute, which the module itself adds to its state dict and takes from it.
        adds = compat.customizes_save(module)
        return adds and name in vars(module) and compat.customizes_load(module)
    return compat.customizes_load(module) and (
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
        compat.set_metadata(state, view.raw_metadata(metadata))
    # The keys were already checked, over all ranks.
    lenient: dict[str, Any] = {"strict": False} if accepts(module.load_state_dict, "strict") else {}
    is_inference = any(
        type(value) in (torch.Tensor, nn.Parameter) and value.is_inference()
        for value in state.values()
    )
    result = as_caller(partial(module.load_state_dict, **lenient), state, inference=is_inference)
    if refused := [key for key in getattr(result, "unexpected_keys", ()) if key in view.raw_state]:
        bitsandbytes.load_quant_states({part.raw: part.module for part in view.parts}, state)
        # A tensor that was filled in place is loaded, whatever `load_state_dict` says.
        held = as_caller(module.state_dict)
        if lost := [key for key in refused if not _is_equal(held.get(key), state.get(key))]:
            logger.warning("%r gives the keys %s, but does not load them", path, listed(lost))


def _is_equal(held: Any, loaded: Any) -> bool:
    a, b = local_part(held), local_part(loaded)
    if type(a) in PLAIN and type(b) in PLAIN and a.dtype in DTYPE_NAMES:
        is_alike = is_ordinary(a) and is_ordinary(b) and (a.dtype, a.shape) == (b.dtype, b.shape)
        return is_alike and same_bits(a, b)
    return type(a) is type(b) and type(a) in tree.SCALARS and a == b
