"""A module's state dict without the prefixes that DDP, `torch.compile` and other wrappers add."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import msgspec
import torch
from torch import nn

from ckptmgr._compat import fabric
from ckptmgr._compat import torch as compat
from ckptmgr.state.modes import as_caller


class Part(msgspec.Struct):
    """A sub-module and three forms of its key prefix, each empty or ending in a dot."""

    module: nn.Module
    #: By attribute names, as `_metadata` has it.
    path: str
    #: As the keys of the state dict have it.
    raw: str
    #: Without wrappers, as a checkpoint has it.
    clean: str


class ModuleView:
    """A module's state dict, taken once. Its keys are "raw" with wrappers, and "clean" without."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes: dict[type, str | None] = {}
        self._outer = ""
        #: Whether Fabric had wrapped it. Fabric's wrapper adds nothing to the keys.
        self.is_fabrics = fabric.is_module(module)
        module = fabric.unwrapped(module)
        while (attribute := self._wrapped(module)) and _only_wraps(module, attribute):
            self.is_fabrics |= fabric.is_module(getattr(module, attribute))
            module = fabric.unwrapped(getattr(module, attribute))
            self._outer += f"{attribute}." * (attribute not in compat.HIDDEN_IN_KEYS)
        self.module = module
        # First, because `state_dict` makes FSDP2 put its sharded parameters back.
        keep = {"keep_vars": True} if accepts(module.state_dict, "keep_vars") else {}
        self.raw_state: Any = as_caller(partial(module.state_dict, **keep), inference=False)
        if isinstance(self.raw_state, dict):
            _detach(self.raw_state)
        self.parts = [Part(module, "", "", "")]
        self.has_wrappers = False
        self.partitions: Mapping[str, Any] = {}
        self._survey(module, "", "", "")

    def use_partitions(self, partitions: Mapping[str, Any]) -> None:
        """Put this rank's parts, by clean key, in place of parameters that are placeholders."""
        if partitions:
            self.partitions = partitions
            self.state = {key: partitions.get(key, value) for key, value in self.state.items()}

    def _wrapped(self, module: nn.Module) -> str | None:
        """The attribute in which a wrapper keeps its module."""
        cls = type(module)
        if cls not in self._attributes:
            self._attributes[cls] = compat.wrapped_attribute(cls)
        return self._attributes[cls]

    def _survey(self, module: nn.Module, path: str, raw: str, clean: str) -> None:
        wrapped = self._wrapped(module)
        for name, child in compat.submodules(module).items():
            if child is None:
                continue
            if name == wrapped:
                self.has_wrappers = True
                shown = "" if name in compat.HIDDEN_IN_KEYS else f"{name}."
                part = Part(child, f"{path}{name}.", raw + shown, clean)
            elif self.has_wrappers:
                part = Part(child, f"{path}{name}.", f"{raw}{name}.", f"{clean}{name}.")
            else:
                prefix = f"{path}{name}."
                part = Part(child, prefix, prefix, prefix)
            self.parts.append(part)
            if compat.submodules(child):
                self._survey(child, part.path, part.raw, part.clean)

    @cached_property
    def by_clean(self) -> dict[str, Part]:
        """The innermost part under each prefix of a checkpoint's keys."""
        return {part.clean: part for part in self.parts}

    @cached_property
    def state(self) -> Mapping[Any, Any]:
        """The state dict under clean keys."""
        if not self.has_wrappers:
            return self.raw_state  # type: ignore[no-any-return]
        return dict(zip(self.raw_keys, self.raw_state.values(), strict=True))

    @cached_property
    def raw_keys(self) -> dict[Any, Any]:
        """For each clean key, the key of the state dict."""
        prefixes = {part.raw: part.clean for part in self.parts}
        return {_reprefix(key, prefixes): key for key in self.raw_state}

    def without_wrappers(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Clean the keys of a state dict that the caller took from a module wrapped like this."""
        if not self.has_wrappers and not self._outer:
            return state
        clean = {f"{self._outer}{raw}": key for key, raw in self.raw_keys.items()}
        return {key if key in self.state else clean.get(key, key): v for key, v in state.items()}

    def with_wrappers(self, state: Any) -> Any:
        """Turn clean keys into the raw ones that `self.module` loads."""
        if not self.has_wrappers:
            return state
        raw: Any = OrderedDict((self.raw_keys.get(key, key), value) for key, value in state.items())
        compat.set_metadata(raw, self.raw_metadata(compat.metadata(state)))
        return raw

    def clean_metadata(self) -> Any:
        """The state dict's `_metadata` under clean prefixes, without that of the wrappers."""
        metadata = compat.metadata(self.raw_state)
        if not self.has_wrappers or metadata is None:
            return metadata
        parts = [part for part in self.by_clean.values() if part.path[:-1] in metadata]
        return type(metadata)((part.clean[:-1], metadata[part.path[:-1]]) for part in parts)

    def raw_metadata(self, metadata: Any) -> Any:
        """The inverse of `clean_metadata`."""
        if not self.has_wrappers or not isinstance(metadata, dict):
            return metadata
        parts = [part for part in self.by_clean.values() if part.clean[:-1] in metadata]
        return {part.path[:-1]: metadata[part.clean[:-1]] for part in parts}

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """By clean key. A tied parameter has several."""
        return {
            part.clean + name: parameter
            for part in self.parts
            for name, parameter in compat.parameters(part.module).items()
            if parameter is not None
        }

    @cached_property
    def buffer_keys(self) -> set[str]:
        """The clean keys of the buffers."""
        return {p.clean + name for p in self.parts for name, _ in compat.buffers(p.module).items()}

    def only_copies(self) -> bool:
        """Whether `load_state_dict` would only copy into the tensors of the state dict."""
        return compat.only_copies([part.module for part in self.parts])


def accepts(method: Callable[..., Any], keyword: str) -> bool:
    """Whether a module's method, which a subclass may have narrowed, takes that keyword."""
    if getattr(method, "__func__", None) in (nn.Module.state_dict, nn.Module.load_state_dict):
        return True
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _detach(state: dict[Any, Any]) -> None:
    """Detach what hooks derived from parameters, and subclasses of Parameter with attributes."""
    for key, value in state.items():
        cls = type(value)
        if cls is nn.Parameter or not issubclass(cls, torch.Tensor) or nn.parameter.is_lazy(value):
            continue
        if issubclass(cls, nn.Parameter) or not (value.is_leaf or compat.is_extra_state(key)):
            state[key] = value.detach()


def _only_wraps(wrapper: nn.Module, attribute: str) -> bool:
    """False for a wrapper with state of its own, and for FSDP1, which gathers its state."""
    return (
        attribute != compat.FSDP1_ATTRIBUTE
        and list(compat.submodules(wrapper)) == [attribute]
        and not (compat.parameters(wrapper) or compat.buffers(wrapper))
    )


def _reprefix(key: Any, prefixes: dict[str, str]) -> Any:
    if not isinstance(key, str):
        return key
    end = len(key)
    while end > 0:
        end = key.rfind(".", 0, end - 1) + 1
        if key[:end] in prefixes:
            return prefixes[key[:end]] + key[end:]
    return key
