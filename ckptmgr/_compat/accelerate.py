"""The undocumented parts of Accelerate's prepared loaders. This module imports no Accelerate."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ckptmgr._compat.torch import private

_MODULE = "accelerate.data_loader"

#: Of a prepared loader: the loader within it.
base_loader = private("base_dataloader", "Accelerate")
#: Of a prepared loader: the number that its next or present epoch passes to `set_epoch`.
epoch = private("iteration", "Accelerate")
_running = private("gradient_state.dataloader_references", "Accelerate")


def is_imported() -> bool:
    return _MODULE in sys.modules


def _is(value: Any, name: str) -> bool:
    # By `type`, since a prepared loader's `__class__` is that of the loader within it.
    return issubclass(type(value), getattr(sys.modules.get(_MODULE), name, ()))


def is_prepared_loader(value: Any) -> bool:
    return _is(value, "DataLoaderShard") or is_dispatcher(value)


def is_dispatcher(loader: Any) -> bool:
    """Whether the first process reads all batches, and sends the others theirs."""
    return _is(loader, "DataLoaderDispatcher")


def is_seedable(sampler: Any) -> bool:
    """Whether its order follows from its `initial_seed` and its epoch."""
    return _is(sampler, "SeedableRandomSampler")


def is_in_epoch(loader: Any) -> bool:
    """Whether a loop over it has begun, and has not run to its end."""
    return any(each is loader for each in _running(loader))


def set_position(loader: Any, state: Any, number: int) -> None:
    """Leave the loader outside any loop, with this state dict and this epoch."""
    loader.end()
    loader.reset()
    loader.dl_state_dict, loader.iteration = state, number


def supply_batches(loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
    """Make each epoch take its batches from `begin()`.

    Accelerate calls `base_dataloader.__iter__()` by name, which finds an instance's attribute.
    """
    vars(base_loader(loader))["__iter__"] = begin


def supplier(loader: Any) -> Any:
    """What was given to `supply_batches`, or None."""
    return vars(base_loader(loader)).get("__iter__")
