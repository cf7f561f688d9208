"""Tensor subclasses with `__tensor_flatten__`, alone and within a DTensor. The handlers are here.

- `nodes`: takes one apart into inner tensors and a context, and puts it together again.
- `resharding`: cuts the inner tensors for another layout.

Each shard of a DTensor is saved as a subclass of its own, since only its class knows what the
inner tensors mean. torchao's training weights are an exception: they wrap their plain values, and
are saved and filled as those.
"""

from math import prod
from typing import Any

import torch

from ckptmgr._compat import torchao
from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.boxes import Box, whole
from ckptmgr.state.handler import Unsupported, type_name
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.dtensors import DTensorHandler, is_dtensor, sharded_like
from ckptmgr.state.handlers.subclasses import nodes, resharding
from ckptmgr.state.handlers.subclasses.resharding import CannotReshard, Resharding, box_key
from ckptmgr.state.handlers.tensors import TensorHandler, role_of, with_role
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.records import Block
from ckptmgr.state.save.merge import NodesByRank, argument, merge_entries, require_same
from ckptmgr.state.tensors import local_part

TAGS = ("subclass", "subclass_shards")
_CPU = torch.device("cpu")


@register
class SubclassHandler(TensorHandler):
    tags = TAGS
    priority = 45
    prefers_pickle = True

    def claims(self, value: Any) -> bool:
        return nodes.is_subclass(value)

    def local_part(self, value: Any) -> Any:
        return torchao.wrapped_weight(value)

    def blocks(self, value: Any, local: Any) -> list[Block]:
        return [((0,) * local.dim(), local)] if local.numel() else []

    def filled(self, live: Any) -> None:
        torchao.forget_derived(live)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        node = super().encode(encoder, value, path)
        if node[0] == "subclass" and (role := role_of(value)):
            node[4]["role"] = role
        return node

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        frozen = role_of(value) == "frozen_parameter"
        return encoder.within(
            value, path, lambda: nodes.subclass_node(encoder, value, path, frozen), self.levels
        )

    def merge(self, held: NodesByRank, path: str) -> Node:
        first = held[0][1]
        if first[0] == "subclass":
            return None
        require_same(held, path, [node[:3] for _, node in held])
        merged = [*first[:3], merge_entries(argument(held, 3), path, union=True)]
        try:
            resharding.shards_of(merged)
        except ValueError as problem:
            raise StateMismatchError(
                f"The ranks' shards of {path!r} do not make up the whole: {problem}. "
                "Save on all ranks of its mesh."
            ) from None
        return merged

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        try:
            value = new_like(decoder, node, path, None, None)
        except (UnsupportedTypeError, StateMismatchError) as why:
            if decoder.needs_types:
                raise
            return nodes.encoded_form(decoder, node, path, why)
        return _in_role(decoder, node, path, value)

    def fill(self, plan: RestorePlan, node: Node, path: str, live: Any, must: bool) -> Any:
        local = local_part(live)
        if not is_like(live, node):
            if must:
                raise StateMismatchError(
                    f"{plan.where(path)} is a {node[1][:200]}, but the target is a "
                    f"{type_name(type(local))}. Convert or quantize it as it was when saved, "
                    "before the resume."
                )
            like = live if isinstance(live, torch.Tensor) else None
            return _in_role(plan, node, path, new_like(plan, node, path, like, None))
        _check_placement(plan, node, path, live)
        must = must or local is not live
        is_whole = local is live or plan.tensors.rank is not None
        shape = tuple((local if is_whole else live).shape)
        if plan.tensors.skips(path, live, tuple(node[2]), shape):
            return live
        if not must and not _is_the_same_kind(plan, node, path, live):
            return _in_role(plan, node, path, new_like(plan, node, path, live, live))
        plan.tensors.check_fit(path, (tuple(node[2]), live.dtype), (shape, live.dtype))
        if (box := whole(shape) if is_whole else _box_of(live, path)) is None:
            return live
        with plan.parsing(path):
            shards = resharding.shards_of(node)
        if (own := dict(shards).get(box)) is None:
            try:
                Resharding(plan, shards, box, path, type(local)).into(local)
            except CannotReshard as why:
                raise resharding.refusal(plan, path, why) from None
        elif problem := nodes.misfit(plan, own, local):
            raise plan.mismatch(path, problem)
        else:
            nodes.fill_in_place(plan, own, path, local)
        return live


@register
class ShardedSubclassHandler(DTensorHandler):
    """Saves a DTensor whose local tensor is a subclass. `SubclassHandler` loads its node."""

    priority = 55

    def claims(self, value: Any) -> bool:
        return is_dtensor(value) and nodes.is_subclass(self.local_part(value))

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        local, frozen = self.local_part(value), role_of(value) == "frozen_parameter"

        def encode(at: str) -> Node:
            return encoder.within(
                value, path, lambda: nodes.subclass_node(encoder, local, at, frozen), self.levels
            )

        if encoder.tensors.per_rank:
            node = encode(path)
            node[4]["placement"] = self.placement(value)
            return node
        box, mesh = _box_of(value, path), value.device_mesh
        cuts = [mesh.size(at) for at, p in enumerate(value.placements) if not p.is_replicate()]
        if prod(cuts) > encoder.world_size:
            raise StateMismatchError(
                f"{path!r} has {prod(cuts)} shards, but only {encoder.world_size} ranks save. "
                "Save on all ranks of its mesh."
            )
        if not cuts and box is not None:
            return encode(path)
        shards = {} if box is None else {box_key(box): encode(f"{path}/{box_key(box)}")}
        return ["subclass_shards", type_name(type(local)), list(value.shape), shards]


def is_like(value: Any, node: Node) -> bool:
    """Whether `value`, or its local tensor, is of the subclass that `node` names."""
    return nodes.is_instance_of(local_part(value), node[1])


def new_like(decoder: Decoder, node: Node, path: str, like: Any, live: Any) -> Any:
    """A `Deferred` of a new tensor with the device of `like` and, for a DTensor, its layout.

    `live` only lends its classes. Both may be None.
    """
    device, shape = _CPU if like is None else like.device, tuple(node[2])
    box: Box | None = whole(shape)
    is_sharded = False
    if is_dtensor(like) and decoder.tensors.rank is not None:
        _check_placement(decoder, node, path, like)
        is_sharded = local_part(like).shape == shape
    elif is_dtensor(like):
        if like.shape != shape:
            raise resharding.refusal(decoder, path, f"its shape is not {tuple(like.shape)}")
        is_sharded, box = True, _box_of(like, path)
    if box is None:
        return torch.zeros_like(like)
    with decoder.parsing(path):
        shards = resharding.shards_of(node)
    if (own := dict(shards).get(box)) is not None:
        local = nodes.new_tensor(decoder, own, path, live, device)
    else:
        cls = nodes.find_class(decoder, node[1], path, live)
        try:
            local = Resharding(decoder, shards, box, path, cls).new(live, device)
        except CannotReshard as why:
            raise resharding.refusal(decoder, path, why) from None
    return Deferred(lambda: sharded_like(like, now(local))) if is_sharded else local


def _check_placement(decoder: Decoder, node: Node, path: str, live: Any) -> None:
    if node[0] == "subclass":
        decoder.tensors.check_placement(node[4].get("placement"), live, path)


def _is_the_same_kind(plan: RestorePlan, node: Node, path: str, live: Any) -> bool:
    """Whether only the values of the inner tensors differ between `live` and what was saved."""
    if node[0] != "subclass":
        return tuple(node[2]) == tuple(live.shape)
    return nodes.misfit(plan, node, live) is None and nodes.has_context(
        live, nodes.context_of(plan, node, path, type(live), live, live.device)
    )


def _box_of(dtensor: Any, path: str) -> Box | None:
    """The box that this rank holds, or None if it holds no element."""
    stand_in = torch.empty(local_part(dtensor).shape, device="meta")
    try:
        blocks = DTensorHandler().blocks(dtensor, stand_in)
        if len(blocks) > 1:
            raise Unsupported("its local tensor is a subclass that holds several boxes")
    except Unsupported as why:
        raise UnsupportedTypeError(
            f"Cannot shard {path!r}: {why}. Wrap it in PerRank to resume on the same layout."
        ) from None
    return (blocks[0][0], tuple(stand_in.shape)) if blocks and stand_in.numel() else None


def _in_role(decoder: Decoder, node: Node, path: str, value: Any) -> Any:
    role = node[4].get("role") if tree.tag_of(node) == "subclass" else None

    def build() -> Any:
        with decoder.parsing(path):
            return with_role(now(value), role)

    return Deferred(build) if role else value
