"""Any object with `state_dict` and `load_state_dict`, which gets its saved state unchanged."""

import logging
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptmgr.format import tree
from ckptmgr.state.handler import handler_for, has_methods
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.decode import needs_bytes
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
        return ["state", encoder.node(value.state_dict(), path)]

    def merge(self, held: NodesByRank, path: str) -> Node:
        return merge_inner(held, path) if held[0][1][0] == "state" else None

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return decoder.value(node[1], path, live)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        return plan.owned(node[1], path, live, is_top)

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        saved = handler_for(node)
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
        has_use = needs_bytes(inner) or any(
            _is_object(each) or each[0] == "instance" for each in tree.nodes(inner)
        )
        present = self.present_state(live) if has_use else None
        plan.after(plan.value(inner, path, present), live.load_state_dict)
        if not isinstance(live, Optimizer | LRScheduler):
            plan.wake_ups.append(live.state_dict)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        live.load_state_dict(state)
        if not isinstance(live, Optimizer):
            live.state_dict()  # a loader applies its state now, before the generators are set

    def state_dict(self, live: Any) -> Any:
        """The state that this rank holds."""
        return live.state_dict()

    def present_state(self, live: Any) -> Any:
        """The state dict before the resume, or None: some fresh objects cannot give one."""
        before = torch.get_rng_state()
        try:
            return self.state_dict(live)
        except Exception as error:
            logger.debug("The state_dict of a %s raised %r", type(live).__name__, error)
            return None
        finally:
            torch.set_rng_state(before)


def _is_object(node: Node) -> bool:
    return handler_for(node).family == "object"
