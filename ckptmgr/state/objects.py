"""The caller's `objs`: its names, and the modules and parameters within it."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Any

from torch import nn

from ckptmgr.errors import ConfigError
from ckptmgr.format.index import MAX_DEPTH
from ckptmgr.format.tree import SCALARS, escape, is_text
from ckptmgr.state.handlers.containers import as_mapping, as_sequence
from ckptmgr.state.handlers.modules import ModuleView
from ckptmgr.state.kinds import REGISTERED, Kind, kind_of, type_name
from ckptmgr.state.tensors import PLAIN

_LEAVES = SCALARS | PLAIN


class Objects:
    """`values` by name, where the names of a list's items are their positions."""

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

    def view(self, module: nn.Module) -> ModuleView:
        """The one view of that module in this save or resume."""
        if id(module) not in self._views:
            self._views[id(module)] = module, ModuleView(module)
        return self._views[id(module)][1]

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
        return names


def live_objects(value: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What within `value` is neither a plain value nor a tensor, with its key path."""
    kind = kind_of(value)
    if kind is Kind.TENSOR or id(value) in above or len(above) > MAX_DEPTH:
        return
    above = (*above, id(value))
    if kind is Kind.PER_RANK:
        yield from live_objects(value.value, path, above)
    elif kind is not Kind.PLAIN:
        yield path, value
    elif type(value) in REGISTERED and is_dataclass(value):
        found = {field.name: getattr(value, field.name, None) for field in fields(value)}
        yield from live_objects(found, path, above)
    elif type(value) in REGISTERED and hasattr(value, "_asdict"):
        yield from live_objects(value._asdict(), path, above)
    else:
        for key, item in as_mapping(value).items() or enumerate(as_sequence(value)):
            if type(item) not in _LEAVES:
                yield from live_objects(item, f"{path}/{escape(str(key))}", above)
