"""`PerRank`: a value that each rank saves in its own section, and its `on_resize`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.state.handler import GIVEN
from ckptmgr.state.handlers import containers
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.decode import needs_bytes
from ckptmgr.state.load.deferred import Deferred, combine, now
from ckptmgr.state.wrappers import PerRank, RNGState


@register
class PerRankHandler(Handler):
    family = "object"
    description = "a PerRank"
    tags = ("per_rank",)
    types = (PerRank,)
    is_per_rank = True

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        return encoder.node(value.value, path)

    def contents(self, value: Any) -> Any:
        return () if value.value is None else value.value

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if isinstance(decoder, RestorePlan):
            return _restore_own(decoder, node, path, live, decoder.value, wrap=live is None)
        states = []
        for rank in range(decoder.saved.world_size):
            found = _own_tree(decoder, node, path, rank)
            with decoder.scope(rank):
                states.append(decoder.value(found[0], path) if found else None)
        return combine(states, list)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        walk = partial(plan.owned, is_top=is_top)
        return _restore_own(plan, node, path, live, walk, wrap=live is None and not is_top)

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        plan.after(plan.owned(node, path, live.value, is_top=True), partial(setattr, live, "value"))

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        live.value = plan.owned([GIVEN, state], path, live.value)


@register
class GivenHandler(Handler):
    """Presents what `on_resize` returned to the restore walk as nodes, one level at a time."""

    tags = (GIVEN,)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        state = node[1]
        if isinstance(live, dict) and isinstance(state, Mapping):
            node = ["dict", {key: [GIVEN, item] for key, item in state.items()}]
        elif type(live) in (list, tuple) and type(state) in (list, tuple):
            node = [type(state).__name__, [[GIVEN, item] for item in state]]
        else:
            return state
        value = containers.decode_with(plan.owned, plan, node, path, live)
        if type(live) is tuple:
            return value
        containers.refill(live, value)
        return live


def _own_tree(decoder: Decoder, node: Node, path: str, rank: int) -> list[Node]:
    """A list of the one tree that `node` refers to on `rank`. Empty if that rank saved none."""
    if decoder.tensors.rank is not None:
        raise tree.malformed(decoder.where(path), "a rank's own tree refers to another")
    trees = decoder.saved.objects(rank)
    return [decoder.checked(trees[node[1]], path)] if node[1] in trees else []


def _restore_own(plan: RestorePlan, node: Node, path: str, live: Any, walk: Any, wrap: bool) -> Any:
    """Walk this rank's tree. With `wrap`, a new value comes back in a `PerRank`."""
    if plan.saved.world_size != plan.world_size:
        _resize(plan, node, path, live)
        return live
    found = _own_tree(plan, node, path, plan.rank)
    if not found:
        plan.problem(f"the checkpoint has no object {path!r} for rank {plan.rank}")
        return live
    with plan.scope(plan.rank):
        value = walk(found[0], path, live)
    if wrap and tree.tag_of(found[0]) != "rng":
        return combine([value], lambda values: PerRank(values[0]))
    return value


def _resize(plan: RestorePlan, node: Node, path: str, live: Any) -> None:
    """Follow `on_resize`. Only here are the sections of other ranks opened."""
    on_resize = live.on_resize if type(live) is PerRank else "raise"
    sizes = f"was saved by {plan.saved.world_size} ranks, and there are {plan.world_size} now"
    if callable(on_resize):
        states = plan.as_load().value(node, path)
        state = Deferred(lambda: on_resize(now(states)))
        trees = (plan.saved.objects(rank).get(node[1]) for rank in range(plan.saved.world_size))
        if not any(map(needs_bytes, trees)):
            state.get()  # called early, so that an error comes before any change
        plan.after(state, lambda state: plan.owned([GIVEN, state], path, live))
    elif on_resize == "keep" or type(getattr(live, "value", live)) is RNGState:
        plan.warn(f"{plan.where(path)} {sizes}: it stays as it is")
    else:
        raise StateMismatchError(
            f"{plan.where(path)} has a copy for each rank. It {sizes}. Leave it out, or pass "
            "PerRank(value, on_resize=...) with 'keep' or a function of all saved states."
        )
