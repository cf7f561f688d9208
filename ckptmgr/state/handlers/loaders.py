"""Stateful data loaders.

Their `state_dict` and `load_state_dict` alone do not resume exactly: both make an iterator, which
draws from a generator. So the node also has the loader's generators and epoch numbers.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Integral
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ckptmgr._compat import fabric, torchdata
from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.handlers.state_dicts import StateDictHandler
from ckptmgr.state.modes import as_caller
from ckptmgr.state.objects import Objects
from ckptmgr.state.save.merge import NodesByRank, argument, merge_entries, merge_nodes, require_same

logger = logging.getLogger(__name__)

#: The field of a loader node with what only the same kind of prepared loader can take.
PREPARED = "prepared"
_USE_STATEFUL = "Use torchdata.stateful_dataloader.StatefulDataLoader, which takes its arguments."
LOSES_ORDER = (
    "its sampler keeps no state, so a resume within an epoch shuffles the rest of it anew, and "
    "repeats some samples. Use shuffle=True or a sampler with a state_dict, or save between epochs."
)
_DRAWING = [cls.__iter__ for cls in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)]
_WARNED_OF: WeakSet[Any] = WeakSet()


@register
class LoaderHandler(StateDictHandler):
    """For torchdata's StatefulDataLoader, and loaders that work like it."""

    tags = ("loader",)
    priority = 25

    def claims(self, value: Any) -> bool:
        is_loader = isinstance(value, DataLoader) and hasattr(value, "next_iter_state")
        return is_loader and super().claims(value)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        generators = _generators(value)
        epochs = {name: int(part.epoch) for name, part in _epoch_keepers(value).items()}
        started = _has_started(value)
        if started and not _draws_without_state(value):
            generators.pop("sampler", None)
        if loses_order(value) and value not in _WARNED_OF:
            _WARNED_OF.add(value)
            logger.warning("%r is saved, but %s", path, LOSES_ORDER)
        node = encoder.node(as_caller(self.state_dict, value), path)
        return ["loader", node, started, encoder.entries(generators | epochs, path)]

    def merge(self, held: NodesByRank, path: str) -> Node:
        require_same(held, path, [node[2] for _, node in held])
        state, fields = merge_nodes(argument(held, 1), path), merge_entries(argument(held, 3), path)
        return ["loader", state, held[0][1][2], fields]

    def state_dict(self, live: Any) -> Any:
        return live.state_dict() if _has_started(live) else _initial_state(live)

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return self.present_state(objects, live) if is_divided else None  # it starts the workers

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        if isinstance(live, DataLoader):
            raise StateMismatchError(
                f"{plan.where(path)} is the state of a loader, but the target is a plain "
                f"DataLoader, which cannot take it. {_USE_STATEFUL}"
            )
        return plan.replacement(node, path, live)

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        self.plan_loader(plan, node, path, live, nullcontext)

    def plan_loader(
        self,
        plan: RestorePlan,
        node: Node,
        path: str,
        live: Any,
        around: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Plan to load a loader's state, within `around()`."""
        tag = tree.tag_of(node)
        if tag in ("module", "optimizer"):
            super().plan_load(plan, node, path, live)
            return
        saved: Node = node if tag == "loader" else ["loader", node, True, {}]
        _, state, started, own = saved
        if tree.tag_of(own.get(PREPARED)) == "prepared":
            raise StateMismatchError(
                f"{plan.where(path)} is the state of a loader that {own[PREPARED][1][:20]!r} "
                "prepared. Prepare the target in the same way, or leave it out of objs."
            )
        epochs = {name: epoch for name, epoch in own.items() if type(epoch) is int}

        def load(value: Any) -> None:
            with around():
                _load(live, started, epochs, value)
            if loses_order(live):
                logger.warning("%r is resumed, but %s", path, LOSES_ORDER)

        plan.after(plan.value(state, path), partial(as_caller, load))
        for name, generator in _generators(live).items():
            if name in own:
                plan.value(own[name], f"{path}/{name}", generator)


@register
class PreparedHandler(Handler):
    """The field `PREPARED`, which the handlers in `prepared/` write."""

    tags = ("prepared",)

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return decoder.value(node[2], path)


@register
class PlainLoaderHandler(Handler):
    """A loader without a state dict, or its iterator. Neither tells how far it has come."""

    priority = 5

    def claims(self, value: Any) -> bool:
        is_iterator = type(value).__module__ == DataLoader.__module__ and hasattr(value, "__next__")
        return is_iterator or isinstance(value, DataLoader) or fabric.is_loader(value)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        problem = f"a plain DataLoader does not keep its position. {_USE_STATEFUL}"
        if encoder.allow_pickle and not hasattr(value, "__next__"):
            logger.warning("%r is pickled, but %s", path, problem)
            raise Unsupported("it is a plain DataLoader")
        raise UnsupportedTypeError(f"Cannot save {path!r}: {problem}")


def _has_started(loader: Any) -> bool:
    return torchdata.iterator(loader) is not None or loader.next_iter_state is not None


def sampler_of(loader: Any) -> Any:
    """The sampler of single indices."""
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def loses_order(loader: Any) -> bool:
    """Whether the loader is within an epoch whose order its state does not hold."""
    if not _draws_without_state(loader) or torchdata.iterator(loader) is None:
        return False
    return not torchdata.is_finished(loader) and 0 < torchdata.batches_given(loader) < len(loader)


def _draws_without_state(loader: Any) -> bool:
    sampler, is_hidden = torchdata.index_sampler(loader), False
    while isinstance(sampler, BatchSampler) and not hasattr(sampler, "state_dict"):
        # Unlike torchdata's, torch's own does not ask the sampler within it for its state.
        is_hidden |= type(sampler).__iter__ is BatchSampler.__iter__
        sampler = getattr(sampler, "sampler", None)
    if is_hidden:
        return hasattr(sampler, "generator")
    is_drawing = getattr(type(sampler), "__iter__", None) in _DRAWING
    return is_drawing and not hasattr(sampler, "state_dict")


def _epoch_keepers(loader: Any) -> dict[str, Any]:
    """The parts that have `set_epoch`. The resume makes an iterator before the script calls it."""
    parts = {
        "sampler_epoch": sampler_of(loader),
        "batch_sampler_epoch": loader.batch_sampler,
        "dataset_epoch": loader.dataset,
    }
    return {name: part for name, part in parts.items() if has_epoch(part)}


def has_epoch(part: Any) -> bool:
    """Whether a sampler or a dataset shows the number that `set_epoch` gave it."""
    return hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), Integral)


def _generators(loader: Any) -> dict[str, torch.Generator]:
    """The generators that a loader draws from as an epoch starts, the global one aside."""
    sampler = sampler_of(loader)
    found = {"loader": loader.generator, "sampler": getattr(sampler, "generator", None)}
    if fabric.is_sampler(sampler):
        found["inner_sampler"] = getattr(fabric.inner_sampler(sampler), "generator", None)
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def _initial_state(loader: Any) -> Any:
    """The state of a loader that has no iterator. Leaves it and the generators as they were."""
    generators = (torch.default_generator, *_generators(loader).values())
    before = [(each, each.get_state()) for each in generators]
    state = loader.state_dict()
    torchdata.drop_iterator(loader)
    for generator, generator_state in before:
        generator.set_state(generator_state)
    return state


def _load(loader: Any, started: bool, epochs: dict[str, int], state: Any) -> None:
    """Make a loader apply its state at once. Its generators are to be set afterwards."""
    for name, part in _epoch_keepers(loader).items():
        if name in epochs:
            part.set_epoch(epochs[name])
    loader.load_state_dict(state)
    loader.state_dict()
    _settle_sampler(loader)
    if not started:
        torchdata.drop_iterator(loader)


def _settle_sampler(loader: Any) -> None:
    """StatefulDistributedSampler takes up its position only when it is next asked for an index."""
    sampler = sampler_of(loader)
    if getattr(sampler, "next_yielded", None) is None:
        return
    sampler.yielded = sampler.next_yielded  # else a save before the next batch would say 0
    if torchdata.is_finished(loader):
        sampler.next_yielded = None  # else it would skip all of the next epoch
