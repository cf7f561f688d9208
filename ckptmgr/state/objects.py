"""The caller's `objs`: its names, and the modules and parameters within it."""

from argparse import Namespace
from collections import ChainMap, UserList, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from ckptmgr._compat import fabric
from ckptmgr.errors import ConfigError
from ckptmgr.format.index import MAX_DEPTH
from ckptmgr.format.tree import escape, is_text
from ckptmgr.state.handler import handler_of, type_name
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.tensors import LEAVES


class Objects:
    """The `objs` of one save or resume. `values` has them by name, or for a list by position."""

    def __init__(self, objs: Any) -> None:
        self.is_list = isinstance(objs, list | tuple)
        if not (self.is_list or isinstance(objs, Mapping)):
            raise ConfigError(
                f"objs is a {type_name(type(objs))}, but must be a mapping from names to objects, "
                'or a list. Pass, for example, {"model": model}.'
            )
        self.values: dict[str, Any] = {}
        for name, value in enumerate(objs) if self.is_list else objs.items():
            if not (self.is_list or isinstance(name, str)):
                raise ConfigError(
                    f"The names in objs must be strings, and {name!r} is a {type_name(type(name))}."
                )
            self.values[str(name) if self.is_list else str.__str__(name)] = value
        self._views: dict[int, tuple[nn.Module, ModuleView]] = {}
        #: By an object's id, that object and the state that it gave before a resume.
        self.states: dict[int, tuple[Any, Any]] = {}

    @property
    def views(self) -> list[ModuleView]:
        """The views that were taken so far."""
        return [view for _, view in self._views.values()]

    def view(self, module: nn.Module) -> ModuleView:
        """A module's view. It is cached, so `state_dict` is called once for each save or resume."""
        if id(module) not in self._views:
            self._views[id(module)] = module, ModuleView(module)
        return self._views[id(module)][1]

    def take_views(self) -> None:
        """Call each module's `state_dict` in one order on all ranks: it may hold a collective."""
        for _, module in sorted(self.modules, key=lambda found: found[0]):
            self.view(module)

    @cached_property
    def modules(self) -> list[tuple[str, nn.Module]]:
        """The modules at any depth, each with its key path."""
        return [
            found
            for name, value in self.values.items()
            for found in live_objects(value, escape(name))
            if isinstance(found[1], nn.Module)
        ]

    @cached_property
    def parameter_names(self) -> dict[int, list[str]]:
        """By a parameter's id, its names, each "<the module's key path>/<its key>"."""
        names: dict[int, list[str]] = {}
        for path, module in self.modules:
            for key, parameter in self.view(module).parameters.items():
                name = f"{path}/{key if is_text(key) else escape(key)}"
                names.setdefault(id(parameter), []).append(name)
                if self.view(module).is_fabrics:  # The first release's name for it.
                    alias = f"{path}/{fabric.FORWARD_ATTRIBUTE}.{name.removeprefix(f'{path}/')}"
                    names[id(parameter)].append(alias)
        return names


def live_objects(value: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The stateful objects within `value`, at any depth, each with its key path."""
    handler = handler_of(value)
    if handler.family == "tensor" or id(value) in above or len(above) > MAX_DEPTH:
        return
    above, contents = (*above, id(value)), handler.contents(value)
    if contents is None and handler.family == "object":
        yield path, value
    elif contents is not value:
        yield from live_objects(contents, path, above)
    elif not holds_only(value, LEAVES):
        for key, item in as_mapping(value).items() or enumerate(as_sequence(value)):
            if type(item) not in LEAVES:
                yield from live_objects(item, f"{path}/{escape(str(key))}", above)


def holds_only(value: Any, types: frozenset[type]) -> bool:
    """Whether all items of a container have one of these types. Quick for a long one."""
    items = value if type(value) is list else as_mapping(value).values() or as_sequence(value)
    return types.issuperset(map(type, items))


def as_mapping(value: Any) -> Mapping[Any, Any]:
    """The entries of a mapping or a namespace; empty for anything else."""
    if isinstance(value, Mapping):
        return value
    return vars(value) if type(value) in (Namespace, SimpleNamespace) else {}


def as_sequence(value: Any) -> Sequence[Any]:
    """The items of a sequence, in order; empty for a set or anything else."""
    if type(value) is ChainMap:
        return value.maps
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) is np.ndarray and value.dtype == object:
        return list(value.flat)
    return list(value) if isinstance(value, list | tuple | deque | UserList) else ()
