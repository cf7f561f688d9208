"""A loader that Fabric set up: the node of the loader within it, with Fabric's count of epochs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ckptmgr._compat import fabric, torchdata
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handlers.base import Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.loaders import (
    LOSES_ORDER,
    PREPARED,
    LoaderHandler,
    loses_order,
    sampler_of,
)
from ckptmgr.state.load.deferred import now

_KIND = "fabric"
#: The field with the number that the next loop will pass to `set_epoch`.
_EPOCH = "fabric_epoch"


@register
class FabricLoaderHandler(LoaderHandler):
    priority = 26

    def claims(self, value: Any) -> bool:
        return fabric.is_loader(value) and super().claims(fabric.base_loader(value))

    def in_own_section(self, encoder: Encoder, value: Any) -> bool:
        return encoder.world_size > 1 and not encoder.is_keyed

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        base = fabric.base_loader(value)
        if loses_order(base):
            raise UnsupportedTypeError(f"Cannot save {path!r}: {LOSES_ORDER}")
        is_within = torchdata.iterator(base) is not None and not torchdata.is_finished(base)
        # The loop that takes up this epoch after a resume must not count as another.
        is_counted = is_within and not torchdata.has_unused_iterator(base)
        node = super().encode(encoder, base, path)
        node[3][_EPOCH] = fabric.loops_begun(value) - is_counted
        if is_within and fabric.is_sampler(sampler := sampler_of(base)):
            order = encoder.node(_as_tensor(fabric.drawn_order(sampler), path), f"{path}/order")
            node[3][PREPARED] = ["prepared", _KIND, order]
        return node

    def state_dict(self, live: Any) -> Any:
        return super().state_dict(fabric.base_loader(live) if fabric.is_loader(live) else live)

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        base = fabric.base_loader(live)
        fields: dict[str, Node] = node[3] if tree.tag_of(node) == "loader" else {}
        own: Node = fields.get(PREPARED)
        sampler, order = sampler_of(base), None
        if tree.tag_of(own) == "prepared" and own[1] == _KIND and fabric.is_sampler(sampler):
            order = plan.value(own, f"{path}/order")
            node = [*node[:3], {name: field for name, field in fields.items() if name != PREPARED}]

        def around() -> AbstractContextManager[None]:
            if order is None:
                return nullcontext()
            return fabric.keeping_order(sampler, now(order).tolist())

        def count_epochs() -> None:
            is_over = torchdata.iterator(base) is not None and torchdata.is_finished(base)
            of_bare = fields.get("sampler_epoch", 0) + is_over
            fabric.set_loops_begun(live, fields.get(_EPOCH, of_bare))

        self.plan_loader(plan, node, path, base, around)
        plan.actions.append(count_epochs)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        super().assign(plan, state, path, fabric.base_loader(live))


def _as_tensor(order: list[Any], path: str) -> torch.Tensor:
    """Fabric draws a whole epoch from a sampler that it wraps, from a state that is gone since."""
    try:
        return torch.tensor(order, dtype=torch.int64)
    except (TypeError, ValueError, RuntimeError):
        raise UnsupportedTypeError(
            f"Cannot save {path!r}: its sampler gives keys that are not integers. Make it a "
            "DistributedSampler, or set setup_dataloaders(use_distributed_sampler=False)."
        ) from None
