"""`Trainable`: a module without its frozen base. The handler is here.

- `wrapper`: the class, and the memory of which parameters have been trainable.
- `fingerprint`: what stands for the base in a checkpoint.
"""

import logging
from collections import OrderedDict
from functools import partial
from typing import Any

from torch import nn

from ckptmgr.errors import StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.state.handler import BY_TAG
from ckptmgr.state.handlers.base import Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.modules import module_node, plan_module
from ckptmgr.state.handlers.state_dicts import StateDictHandler, refuse_deepspeed
from ckptmgr.state.handlers.trainable.wrapper import Trainable, fingerprints, first_base, memory_of
from ckptmgr.state.load.bases import Fingerprint, joined
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.objects import Objects
from ckptmgr.state.save.merge import NodesByRank, argument, by_key, merge_nodes

__all__ = ["Trainable"]

logger = logging.getLogger(__name__)


@register
class TrainableHandler(StateDictHandler):
    """A module that is not wrapped takes its node too, and has its base checked alike."""

    description = "a Trainable"
    tags = ("trainable",)
    priority = 50

    def claims(self, value: Any) -> bool:
        return isinstance(value, Trainable)

    def contents(self, value: Any) -> Any:
        return value.module

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return objects.view(live.module).state if is_divided else None

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        view = encoder.objects.view(value.module)
        memory = memory_of(view)
        base = memory.take_base(view, per_rank=encoder.tensors.per_rank)
        if changed := _changed(base, memory.base, first_base(value)):
            raise StateMismatchError(
                f"The base of {path!r} has changed at {listed(changed, 3)}, which Trainable does "
                "not store, so a resume could not bring it back. Save the module itself. If that "
                "was only the loading of the base, create the Trainable after it."
            )
        if encoder.world_size == 1:
            base = {key: _whole([each], f"{path}/{key}") for key, each in base.items()}
        node = module_node(encoder, view, path, base)
        encoder.actions.append(partial(setattr, memory, "base", base))
        return ["trainable", node, base]

    def merge(self, held: NodesByRank, path: str) -> Node:
        module = merge_nodes(argument(held, 1), path)
        found = by_key((ranks, node[2].items()) for ranks, node in held)
        base = {key: _whole([each for _, each in own], f"{path}/{key}") for key, own in found}
        if both := [key for key, _ in tree.pairs(module[1]) if type(key) is str and key in base]:
            raise StateMismatchError(
                f"{path!r} has parameters that are trainable on some ranks only: {listed(both, 3)}."
            )
        return ["trainable", module, base]

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        module = live if isinstance(live, nn.Module) else live.module
        view, per_rank = plan.objects.view(module), plan.tensors.rank is not None
        if tree.tag_of(node) != "trainable":
            BY_TAG["module"].restore(plan, node, path, module)
            plan.actions.append(partial(_adopt_base, live, view, plan.where(path), per_rank))
            return
        refuse_deepspeed([part.module for part in view.parts], path)
        saved = node[2]
        plan_module(plan, node[1], path, view, base=saved.keys())
        keys = [key for key in saved if key in view.state]
        base = fingerprints(view, keys, per_rank=per_rank)
        place = f"{path}/rank {plan.rank}" if per_rank else path
        plan.report["bases"] += [[plan.owner, place, k, saved[k], base.get(k)] for k in keys]
        stored = {key for key, _ in tree.pairs(node[1][1]) if type(key) is str}
        plan.actions.append(partial(_remember, view, stored, base))

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        whole = OrderedDict(ModuleView(live.module).state) | state
        BY_TAG["module"].assign(plan, whole, path, live.module)


def _whole(parts: list[Fingerprint], path: str) -> Fingerprint:
    if (whole := joined(parts)) is None:
        raise StateMismatchError(
            f"The frozen {path!r} differs between ranks, or their parts do not make up the whole. "
            "Load the same base on each rank, and save on all ranks that hold a part."
        )
    return whole


def _changed(
    base: dict[str, Fingerprint], last: dict[str, Fingerprint], first: dict[str, Fingerprint]
) -> list[str]:
    """Only the same boxes can be compared. Until the first save, the base may also be cast."""

    def differs(key: str, new: Fingerprint) -> bool:
        old = last.get(key) or first.get(key, new)
        if old[:2] != new[:2]:
            return key in last
        return old != new and [p[:2] for p in old[2]] == [p[:2] for p in new[2]]

    return [key for key, new in base.items() if differs(key, new)]


def _remember(view: ModuleView, stored: set[str], base: dict[str, Fingerprint]) -> None:
    memory = memory_of(view)
    memory.trained |= stored & view.parameters.keys()
    memory.base = base


def _adopt_base(live: Trainable, old: ModuleView, where: str, per_rank: bool) -> None:
    """After the load of a whole module. That load may have replaced its tensors."""
    view = old if old.only_copies() else ModuleView(live.module)
    memory = memory_of(view)
    base = memory.take_base(view, per_rank=per_rank)
    if _changed(base, memory.base, first_base(live)):
        logger.warning(
            "%s has replaced the base of a Trainable. Keep that checkpoint: later ones do not "
            "store the base, and resume only onto this one",
            where,
        )
    memory.base = base
