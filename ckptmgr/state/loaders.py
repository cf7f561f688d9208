"""Stateful data loaders, whose `state_dict` and `load_state_dict` alone give no exact resume.

Both are tied to making an iterator, which draws from the loader's generator or the global one.
"""

from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader


class LoaderState(NamedTuple):
    """`generators` are those whose states `state` does not bring back."""

    state: Any
    started: bool
    generators: dict[str, torch.Generator]


def is_loader(value: Any) -> bool:
    """Whether this is torchdata's StatefulDataLoader, or works as it does."""
    return isinstance(value, DataLoader) and hasattr(value, "next_iter_state")


def generators_of(loader: Any) -> dict[str, torch.Generator]:
    """The generators that a loader draws from as an epoch starts, the global one aside."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    found = {"loader": loader.generator, "sampler": getattr(sampler, "generator", None)}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def read_loader(loader: Any) -> LoaderState:
    """Take a loader's state, and leave the loader and the generators as they were."""
    generators = generators_of(loader)
    if loader._iterator is not None or loader.next_iter_state is not None:
        generators.pop("sampler", None)
        return LoaderState(loader.state_dict(), True, generators)
    before = [(each, each.get_state()) for each in (torch.default_generator, *generators.values())]
    state = loader.state_dict()
    drop_iterator(loader)
    for generator, generator_state in before:
        generator.set_state(generator_state)
    return LoaderState(state, False, generators)


def drop_iterator(loader: Any) -> None:
    """Undo the start of an epoch that `state_dict` made on its own."""
    loader._iterator = None
    loader._initial_iter_for_state_dict = False
