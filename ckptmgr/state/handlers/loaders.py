"""Stateful data loaders, whose `state_dict` and `load_state_dict` alone give no exact resume.

Both are tied to making an iterator, which draws from the loader's generator or the global one.
"""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader


class LoaderState(NamedTuple):
    """`beside` has, by name, the generators and epoch numbers that `state` does not bring back."""

    state: Any
    started: bool
    beside: dict[str, Any]


def is_loader(value: Any) -> bool:
    """Whether this is torchdata's StatefulDataLoader, or works as it does."""
    return isinstance(value, DataLoader) and hasattr(value, "next_iter_state")


def _sampler(loader: Any) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _epoch_keepers(loader: Any) -> dict[str, Any]:
    """A script calls `set_epoch` after a resume, which is too late for the iterator made in it."""
    parts = {
        "sampler_epoch": _sampler(loader),
        "batch_sampler_epoch": loader.batch_sampler,
        "dataset_epoch": loader.dataset,
    }
    return {
        name: part
        for name, part in parts.items()
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), Integral)
    }


def generators_of(loader: Any) -> dict[str, torch.Generator]:
    """The generators that a loader draws from as an epoch starts, the global one aside."""
    found = {"loader": loader.generator, "sampler": getattr(_sampler(loader), "generator", None)}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def read_loader(loader: Any) -> LoaderState:
    """Take a loader's state, and leave the loader and the generators as they were."""
    generators = generators_of(loader)
    epochs = {name: int(part.epoch) for name, part in _epoch_keepers(loader).items()}
    if loader._iterator is not None or loader.next_iter_state is not None:
        generators.pop("sampler", None)
        return LoaderState(loader.state_dict(), True, {**generators, **epochs})
    before = [(each, each.get_state()) for each in (torch.default_generator, *generators.values())]
    state = loader.state_dict()
    _drop_iterator(loader)
    for generator, generator_state in before:
        generator.set_state(generator_state)
    return LoaderState(state, False, {**generators, **epochs})


def write_loader(loader: Any, started: bool, epochs: dict[str, int], state: Any) -> None:
    """Make a loader apply its state at once. Its generators are to be set afterwards."""
    for name, part in _epoch_keepers(loader).items():
        if name in epochs:
            part.set_epoch(epochs[name])
    loader.load_state_dict(state)
    loader.state_dict()
    _settle_sampler(loader)
    if not started:
        _drop_iterator(loader)


def _settle_sampler(loader: Any) -> None:
    """StatefulDistributedSampler takes up its position only when it is next asked for an index."""
    sampler = _sampler(loader)
    if getattr(sampler, "next_yielded", None) is None:
        return
    sampler.yielded = sampler.next_yielded  # else a save before the next batch would say 0
    if loader._iterator._finished:
        sampler.next_yielded = None  # else it would skip all of the next epoch


def _drop_iterator(loader: Any) -> None:
    """Undo the start of an epoch that `state_dict` made on its own."""
    loader._iterator = None
    loader._initial_iter_for_state_dict = False
