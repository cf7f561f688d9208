"""The private names of Lightning Fabric's wrappers. This module imports no Lightning."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptmgr._compat.torch import private

_PACKAGES = ("lightning.fabric", "lightning_fabric")

#: The attribute in which Fabric's module keeps the one that it calls, which may be a DDP.
FORWARD_ATTRIBUTE = "_forward_module"
#: Of a wrapped loader: the loader within it, and how many loops over it have begun.
base_loader = private("_dataloader", "Lightning")
loops_begun = private("_num_iter_calls", "Lightning")
#: Of a `DistributedSamplerWrapper`: the sampler within it, and all that it gave for this epoch.
inner_sampler = private("dataset._sampler", "Lightning")
drawn_order = private("dataset._sampler_list", "Lightning")
_original = private("_original_module", "Lightning")


def _is(value: Any, module: str, name: str) -> bool:
    for package in _PACKAGES:
        found = sys.modules.get(f"{package}.{module}")
        if found is not None and issubclass(type(value), getattr(found, name, ())):
            return True
    return False


def is_module(value: Any) -> bool:
    return _is(value, "wrappers", "_FabricModule")


def is_loader(value: Any) -> bool:
    return _is(value, "wrappers", "_FabricDataLoader")


def is_sampler(value: Any) -> bool:
    return _is(value, "utilities.distributed", "DistributedSamplerWrapper")


def unwrapped(module: Any) -> Any:
    """The module whose state dict Fabric's wrapper gives as its own. Any other module itself."""
    return _original(module) if is_module(module) else module


def set_loops_begun(loader: Any, count: int) -> None:
    """The next loop passes this number to `set_epoch`."""
    loops_begun(loader)  # setting it would never fail
    loader._num_iter_calls = count


@contextmanager
def keeping_order(sampler: Any, order: list[Any]) -> Iterator[None]:
    """An iterator of a `DistributedSamplerWrapper` that is made within draws no new order."""
    drawn_order(sampler)  # setting it would never fail
    sampler.dataset._sampler_list, sampler.dataset.reset = order, lambda: None
    try:
        yield
    finally:
        del sampler.dataset.reset
