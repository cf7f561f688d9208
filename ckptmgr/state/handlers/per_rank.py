"""`PerRank`: a value that each rank saves in its own section, or that each key has once."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptmgr.errors import StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.state.handler import GIVEN
from ckptmgr.state.handlers import containers
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.decode import needs_bytes
from ckptmgr.state.load.deferred import Deferred, combine, now
from ckptmgr.state.modes import as_caller
from ckptmgr.state.objects import Objects, live_objects
from ckptmgr.state.save.merge import NodesByRank, argument, merge_entries
from ckptmgr.state.wrappers import PerRank, RNGState


@register
class PerRankHandler(Handler):
    family = "object"
    description = "a PerRank"
    tags = ("per_rank",)
    types = (PerRank,)
    is_per_rank = True

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        if value.key is None:
            return encoder.node(value.value, path)
        before, encoder.is_keyed = encoder.is_keyed, True
        entries = encoder.entries({value.key: value.value}, path)
        encoder.is_keyed = before
        return ["keyed", entries]

    def in_own_section(self, encoder: Encoder, value: Any) -> bool:
        return value.key is None

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return live.value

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
        if tree.tag_of(node) == "keyed":
            _restore_keyed(plan, node, path, live)
        else:
            _restore_value(plan, node, path, live)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        live.value = plan.owned([GIVEN, state], path, live.value)


@register
class KeyedHandler(Handler):
    """The copies of a `PerRank` with a key. They are in the shared section, as a mapping."""

    family = "object"
    tags = ("keyed",)

    def merge(self, held: NodesByRank, path: str) -> Node:
        return ["keyed", merge_entries(argument(held, 1), path, union=True)]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if isinstance(decoder, RestorePlan):
            raise _needs_key(decoder, node, path)
        return decoder.value(["dict", node[1]], path)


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
            _left_out(plan, None, path, live)
            return state
        kept = _left_out(plan, node, path, live)
        value = containers.keep(containers.decode_with(plan.owned, plan, node, path, live), kept)
        if type(live) is tuple:
            return value
        containers.refill(live, value)
        return live


def _left_out(plan: RestorePlan, node: Node, path: str, live: Any) -> dict[Any, Any]:
    """The stateful objects in `live` for which `on_resize` gave no state. They stay as they are."""
    if node is None:
        if found := next(live_objects(live, path), None):
            raise StateMismatchError(
                f"The on_resize of {path!r} gave nothing that fits a {type(live).__name__}, which "
                f"holds {found[0]!r}. Return a state of the form that was saved."
            )
        return {}
    given = node[1] if node[0] == "dict" else range(len(node[1]))
    items = live.items() if node[0] == "dict" else enumerate(live)
    kept = {key: item for key, item in items if key not in given and containers.holds_object(item)}
    for key in kept:
        plan.problem(f"the on_resize gave no state for {f'{path}/{key}'!r}")
    return kept


def _restore_value(plan: RestorePlan, node: Node, path: str, live: PerRank[Any]) -> None:
    plan.after(plan.owned(node, path, live.value, is_top=True), partial(setattr, live, "value"))


def _restore_keyed(plan: RestorePlan, node: Node, path: str, live: PerRank[Any]) -> None:
    if live.key is None:
        raise _needs_key(plan, node, path)
    saved = {plan.key(key, path): item for key, item in tree.pairs(node[1])}
    live_keys = plan.live_keys.get(id(node), {repr(live.key)})
    unused = [key for key in saved if repr(key) not in live_keys]
    has = f"{plan.where(path)} has copies for the keys {listed(list(saved))}"
    if callable(live.on_resize) and (unused or len(live_keys) > len(saved)):
        _redistribute(plan, node, path, live, needs_bytes(node))
    elif live.key in saved:
        if unused:
            plan.warn(f"{has}, and no rank takes {listed(unused)}")
        _restore_value(plan, saved[live.key], path, live)
    elif live.on_resize == "keep" or type(live.value) is RNGState:
        plan.warn(f"{has}, but not for {live.key!r}: it stays as it is")
    else:
        raise StateMismatchError(
            f"{has}, but not for {live.key!r}. Leave it out, or pass PerRank(value, key=..., "
            "on_resize=...) with 'keep' or a function of all saved states."
        )


def _needs_key(plan: RestorePlan, node: Node, path: str) -> StateMismatchError:
    keys = [plan.key(key, path) for key, _ in tree.pairs(node[1])]
    return StateMismatchError(
        f"{plan.where(path)} has a copy for each of the keys {listed(keys)}. "
        "Pass PerRank(value, key=...) to say which is this rank's."
    )


def _redistribute(plan: RestorePlan, node: Node, path: str, live: Any, has_bytes: bool) -> None:
    """Plan to give `live` what its `on_resize` makes of all saved states."""
    states = plan.as_load().value(node, path)
    state = Deferred(lambda: as_caller(live.on_resize, now(states)))
    if not has_bytes:
        state.get()  # called early, so that an error comes before any change
    plan.after(state, lambda state: plan.owned([GIVEN, state], path, live))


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
        trees = (plan.saved.objects(rank).get(node[1]) for rank in range(plan.saved.world_size))
        _redistribute(plan, node, path, live, any(map(needs_bytes, trees)))
    elif on_resize == "keep" or type(getattr(live, "value", live)) is RNGState:
        plan.warn(f"{plan.where(path)} {sizes}: it stays as it is")
    else:
        raise StateMismatchError(
            f"{plan.where(path)} has a copy for each rank. It {sizes}. Leave it out, or pass "
            "PerRank(value, on_resize=...) with 'keep' or a function of all saved states."
        )
