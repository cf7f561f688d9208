"""The modules and optimizers behind a wrapper, and which of their tensors a state dict holds.

A state dict holds detached tensors, which no longer say whose they are. Their addresses do.
"""

import gc
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ckptmgr._compat import torch as compat
from ckptmgr.state.tensors import PLAIN, local_part

# A wrapper keeps its model close by. These bounds keep the search out of datasets and loggers.
_MAX_DEPTH, _MAX_ITEMS, _MAX_VISITS = 6, 1024, 10_000
_WRAPPER_KEYS = frozenset(attribute for _, _, attribute in compat.WRAPPERS)


class Weight(NamedTuple):
    """A parameter or a buffer: `module` has it as `name`, and a state dict as `key`."""

    module: nn.Module
    name: str
    key: str
    tensor: torch.Tensor
    is_parameter: bool


def reachable(root: Any) -> tuple[list[nn.Module], list[Optimizer]]:
    """The modules and optimizers in the attributes, containers and closures of `root`."""
    modules: list[nn.Module] = []
    optimizers: list[Optimizer] = []
    queue, seen = deque([(root, 0)]), {id(root)}
    while queue and len(seen) < _MAX_VISITS:
        value, depth = queue.popleft()
        if issubclass(type(value), nn.Module):
            modules.append(value)
            continue
        if issubclass(type(value), Optimizer):
            optimizers.append(value)
        for item in _referents(value) if depth < _MAX_DEPTH else ():
            if gc.is_tracked(item) and id(item) not in seen:
                seen.add(id(item))
                queue.append((item, depth + 1))
    return modules, optimizers


def holds_parameters(wrapper: Any) -> bool:
    """Whether an attribute is a module with parameters, or a list of such."""
    for value in getattr(wrapper, "__dict__", {}).values():
        for item in value[:8] if type(value) in (list, tuple) else (value,):
            if isinstance(item, nn.Module) and next(item.parameters(), None) is not None:
                return True
    return False


def _referents(value: Any) -> Iterable[Any]:
    """Runs none of the value's own code, as properties and `__getattr__` are."""
    cls = type(value)
    if issubclass(cls, type | ModuleType | CodeType | torch.Tensor):
        return ()
    if issubclass(cls, Optimizer):
        return [item for key, item in vars(value).items() if key not in ("state", "param_groups")]
    if cls in (dict, list, tuple, set, deque) and len(value) > _MAX_ITEMS:
        return ()
    is_globals = cls is dict and "__builtins__" in value
    return () if is_globals else gc.get_referents(value)


def weights_of(roots: Iterable[nn.Module]) -> Iterator[Weight]:
    """The weights of these modules and of all within them."""
    for root in roots:
        for prefix, module in root.named_modules(remove_duplicate=False):
            yield from _own_weights(module, f"{prefix}.")


def all_weights() -> Iterator[Weight]:
    """The weights of every module in this process. Slow: it looks at every object there is."""
    for value in gc.get_objects():
        # Another thread may be in the middle of a module's constructor.
        if issubclass(type(value), nn.Module) and compat.is_initialized(value):
            yield from _own_weights(value, "")


def _own_weights(module: nn.Module, prefix: str) -> Iterator[Weight]:
    for is_parameter, own in (True, compat.parameters(module)), (False, compat.buffers(module)):
        for name, tensor in list(own.items()):
            if tensor is not None:
                yield Weight(module, name, prefix + name, tensor, is_parameter)


def clean_key(key: str) -> str:
    """A weight's key without whatever DDP and other wrappers may have added to it."""
    return ".".join(part for part in key.split(".") if part and part not in _WRAPPER_KEYS)


def dense_part(value: Any) -> Any:
    """The tensor that holds this rank's bytes of `value`. Of a subclass with several, the first."""
    local = local_part(value)
    while type(local) not in PLAIN and hasattr(local, "__tensor_flatten__"):
        local = local_part(getattr(local, local.__tensor_flatten__()[0][0]))
    return local


def address_of(value: Any) -> int:
    """Where a tensor's bytes start, or 0 if it has none."""
    try:
        return int(dense_part(value).data_ptr())
    except (RuntimeError, ValueError):  # sparse, lazy, or a subclass without storage
        return 0
