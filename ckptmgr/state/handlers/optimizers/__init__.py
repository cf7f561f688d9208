"""Optimizers, whose state is saved and matched by parameter name. The handler is here.

- `nodes`: converts between torch's state dict and the optimizer node, and merges ranks' groups.
- `restore`: plans and loads the state of a live optimizer.
- `matching`: pairs saved parameters with live ones.
- `renamed`: makes the saved state follow its parameters through a `rename`.
- `parameter_state`: chooses the memory for one parameter's state.
- `zero`: `ZeroRedundancyOptimizer`.
"""

from typing import Any

import torch

from ckptmgr._compat import torch as compat
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.optimizers import nodes, zero
from ckptmgr.state.handlers.optimizers.restore import OptimizerPlan
from ckptmgr.state.handlers.state_dicts import StateDictHandler
from ckptmgr.state.modes import as_caller
from ckptmgr.state.objects import Objects
from ckptmgr.state.save.merge import NodesByRank, argument, merge_entries


@register
class OptimizerHandler(StateDictHandler):
    tags = ("optimizer",)
    priority = 24

    def claims(self, value: Any) -> bool:
        return super().claims(value) and (
            isinstance(value, torch.optim.Optimizer) or hasattr(value, "param_groups")
        )

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        # A rank that saves alone has the others' state only if the caller has gathered it.
        in_parts = zero.is_zero(value) and value.world_size <= encoder.world_size
        state = zero.own_state_dict(value) if in_parts else as_caller(value.state_dict)
        for inner in map(_innermost, (value, *_contained(value))):
            if inner is not None and inner not in encoder.result.optimizers:
                encoder.result.optimizers.append(inner)
        groups = _live_groups(value)
        if groups and not encoder.tensors.per_rank and compat.has_flat_parameters(groups):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: FullyShardedDataParallel (FSDP1) has flattened its "
                "parameters, in a layout that is not supported. Wrap it in PerRank to resume on "
                "the same ranks, or shard the model with fully_shard."
            )
        if groups is not None and nodes.is_standard(state, groups):
            return nodes.optimizer_node(encoder, state, groups, path)
        return self.state_node(encoder, value, state, path)

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        if node[0] == "optimizer":  # it is matched by parameter
            return None
        return super().held_state(objects, node, live, is_divided)

    def merge(self, held: NodesByRank, path: str) -> Node:
        state = merge_entries(argument(held, 2), f"{path}/state", union=True)
        groups = nodes.merge_groups(argument(held, 1), path)
        return ["optimizer", groups, state, merge_entries(argument(held, 3), path)]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return decoder.value(nodes.positional_node(node, decoder.where(path)), path, live)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        return plan.owned(nodes.positional_node(node, plan.where(path)), path, live, is_top)

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        tag, groups = tree.tag_of(node), _live_groups(live)
        named = node if tag == "optimizer" else nodes.named_node(node)
        if groups is not None and named is not None:
            present = self.present_state(plan.objects, live)
            OptimizerPlan(plan, path, live, groups, present).add(named)
        elif isinstance(live, torch.optim.Optimizer) and tag != "state":
            raise plan.mismatch(path, "is not an optimizer's state")
        else:
            super().plan_load(plan, node, path, live)

    def state_dict(self, live: Any) -> Any:
        return zero.own_state_dict(live) if zero.is_zero(live) else live.state_dict()


def _contained(value: Any) -> list[Any]:
    """The optimizers that a container steps, as torchtitan's does. The state is theirs."""
    held = getattr(value, "optimizers", None)
    return held if isinstance(held, list) else []


def _innermost(value: Any) -> torch.optim.Optimizer | None:
    """The optimizer that runs step hooks. Accelerate's and Lightning's wrappers keep it inside."""
    for _ in range(8):
        if not isinstance(value, torch.optim.Optimizer):
            break
        if compat.runs_step_hooks(value):
            return value
        value = compat.wrapped_optimizer(value)
    return None


def _live_groups(optimizer: Any) -> list[list[torch.Tensor]] | None:
    """The parameters of each group, for an optimizer or anything that wraps one as its own."""
    groups = getattr(optimizer, "param_groups", None)
    if not isinstance(groups, list) or not all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    ):
        return None
    parameters = [group["params"] for group in groups]
    types = {type(parameter) for group in parameters for parameter in group}
    return parameters if all(issubclass(cls, torch.Tensor) for cls in types) else None
