"""Any object with `state_dict` and `load_state_dict`, which gets this rank's saved state."""

import logging
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptmgr._compat import deepspeed
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handler import handler_for, has_methods
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.decode import needs_bytes
from ckptmgr.state.load.gaps import Gap
from ckptmgr.state.load.renaming import is_optimizer_state
from ckptmgr.state.modes import as_caller
from ckptmgr.state.objects import Objects
from ckptmgr.state.reachable import address_of, clean_key, holds_parameters, reachable, weights_of
from ckptmgr.state.save.merge import NodesByRank, merge_inner

logger = logging.getLogger(__name__)


@register
class StateDictHandler(Handler):
    """Also the base of the handlers of modules, optimizers and loaders."""

    family = "object"
    description = "an object with a state_dict"
    tags = ("state",)
    priority = 20

    def claims(self, value: Any) -> bool:
        return has_methods(value, "state_dict", "load_state_dict")

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        return self.state_node(encoder, value, as_caller(value.state_dict), path)

    def state_node(self, encoder: Encoder, value: Any, state: Any, path: str) -> Node:
        """The node of the `state` that `value` gave."""
        before = len(encoder.result.tensors)
        node = encoder.node(state, path)
        if len(encoder.result.tensors) > before:
            encoder.wrappers.append(value)
        return ["state", node]

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return self.present_state(objects, live) if is_divided or _has_use(node) else None

    def merge(self, held: NodesByRank, path: str) -> Node:
        return merge_inner(held, path) if held[0][1][0] == "state" else None

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return decoder.value(node[1], path, live)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        return plan.owned(node[1], path, live, is_top)

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        saved = handler_for(node)
        if tree.tag_of(node) == "keyed":
            saved.decode(plan, node, path, live)  # raises, and says what to pass
        if saved.family == "object" and not isinstance(saved, StateDictHandler):
            raise plan.mismatch(path, f"was not saved from {self.description}")
        self.plan_load(plan, node, path, live)

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        """Plan the call of `load_state_dict`, with the object's own tensors where they fit."""
        tag = tree.tag_of(node)
        if tag == "optimizer" and isinstance(live, LRScheduler):
            raise plan.mismatch(path, "is an optimizer's state, but the target is a scheduler")
        if not _is_object(node) and tag not in (*tree.MAPPINGS, "custom", "pickle"):
            raise plan.mismatch(path, f"is not a state dict, but the target is {self.description}")
        inner = node[1] if tag in ("state", "loader") else node
        # Only where needed: some loaders, once asked for their state, ignore the one they get.
        # It may hold a collective, so all ranks ask or none, though their own trees may differ.
        is_uneven = plan.tensors.rank is not None and plan.owner in plan.uneven
        asks = is_uneven or _has_use(node) or holds_parameters(live)
        asks = asks or (plan.renaming is not None and plan.renaming.reaches_into(path))
        present = self.present_state(plan.objects, live) if asks else None
        gap = plan.gap(inner, path, live, present)
        refuse_deepspeed(_modules_in(gap), path)
        if plan.renaming is None:
            _report_untrained(plan, gap)
        load = partial(plan.unloaded.load, gap, partial(_load, live))
        plan.after(plan.value(inner, path, present), load)
        plan.unloaded.add(gap)
        resizing = plan.tensors.resizing
        if resizing.on_shape != "raise" and any(map(is_optimizer_state, tree.nodes(inner))):
            plan.actions.append(partial(resizing.fit_state, reachable(live)[1]))
        if not isinstance(live, Optimizer | LRScheduler):
            plan.wake_ups.append(partial(as_caller, live.state_dict))

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        _load(live, state)
        if not isinstance(live, Optimizer):
            as_caller(live.state_dict)  # a loader applies its state before the generators are set

    def state_dict(self, live: Any) -> Any:
        """The state that this rank holds."""
        return live.state_dict()

    def present_state(self, objects: Objects, live: Any) -> Any:
        """The state dict before the resume, or None: some fresh objects cannot give one."""
        if id(live) not in objects.states:
            objects.states[id(live)] = live, self._try_state_dict(live)
        return objects.states[id(live)][1]

    def _try_state_dict(self, live: Any) -> Any:
        before = torch.get_rng_state()
        try:
            return as_caller(self.state_dict, live)
        except Exception as error:
            logger.debug("The state_dict of a %s raised %r", type(live).__name__, error)
            return None
        finally:
            torch.set_rng_state(before)


def refuse_deepspeed(modules: list[nn.Module], path: str) -> None:
    """Raise if DeepSpeed keeps the values of these modules' parameters elsewhere."""
    if deepspeed.manages_weights(modules):
        raise UnsupportedTypeError(
            f"Cannot resume into {path!r}: DeepSpeed keeps its own copies or partitions of these "
            "weights, and its next step would overwrite what a resume loads. Put the engine "
            "itself in objs, or resume into the module before deepspeed.initialize and outside "
            "zero.Init."
        )


def _modules_in(gap: Gap) -> list[nn.Module]:
    """The modules behind a wrapper, if its state has any of their weights."""
    roots = reachable(gap.holder)[0] if gap.matched else []
    held = {address_of(entry.tensor) for entry in gap.matched}
    if not any(address_of(weight.tensor) in held for weight in weights_of(roots)):
        return []
    return [module for root in roots for module in root.modules()]


def _report_untrained(plan: RestorePlan, gap: Gap) -> None:
    """Report the live parameters that a wrapper's optimizer trained, and that none trains now."""
    for path, names in gap.ungrouped.items():
        modules, optimizers = reachable(gap.holder) if names else ([], [])
        groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        weights = [weight for weight in weights_of(modules) if weight.is_parameter]
        idle = {clean_key(w.key) for w in weights if trained}
        idle -= {clean_key(w.key) for w in weights if id(w.tensor) in trained}
        plan.matched(path, "parameters", 1, [], [name for name in names if name in idle])


def _load(live: Any, state: Any) -> None:
    # An optimizer copies its state, and could not train on a copy made in inference mode.
    as_caller(live.load_state_dict, state, inference=False if isinstance(live, Optimizer) else None)


def _has_use(node: Node) -> bool:
    """Whether the state in `node` has tensors or objects, which live ones could take in place."""
    inner = node[1] if tree.tag_of(node) in ("state", "loader") else node
    return needs_bytes(inner) or any(
        _is_object(each) or each[0] == "instance" for each in tree.nodes(inner)
    )


def _is_object(node: Node) -> bool:
    return handler_for(node).family == "object"
