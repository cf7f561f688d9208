"""`Trainable`, and what this process remembers of each module that one has wrapped."""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ckptmgr._compat import torch as compat
from ckptmgr.errors import ConfigError
from ckptmgr.format import tree
from ckptmgr.state.handler import is_tensor, type_name
from ckptmgr.state.handlers.trainable.fingerprint import fingerprint
from ckptmgr.state.load.bases import Fingerprint
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.tensors import ordinary_mode


class Trainable:
    """Saves a module's buffers and the parameters that have been trainable, as for an adapter.

    Of the other parameters, the base, a checkpoint has only a fingerprint. A save raises if the
    base has changed, and so does a strict resume onto another base. Create it once the base is
    loaded and frozen.
    """

    __slots__ = ("_first_base", "module")

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"Trainable takes a module, not a {type_name(type(module))}.")
        self.module = module
        view = ModuleView(module)
        if not isinstance(view.raw_state, dict):
            raise ConfigError("Trainable takes a module whose state_dict gives a dict.")
        memory = memory_of(view)
        with ordinary_mode():
            self._first_base = {} if memory.base else memory.take_base(view, per_rank=False)

    def __repr__(self) -> str:
        return f"Trainable(<{type(self.module).__name__}>)"


def first_base(live: Trainable) -> dict[str, Fingerprint]:
    """The base when `live` was created. It may have been cast or sharded since."""
    return live._first_base


class Memory:
    """It belongs to the module and not to a `Trainable`, since a caller may make one for each save.

    It refers to modules only weakly, and is used on the training's thread.
    """

    def __init__(self) -> None:
        #: The keys of the parameters that have been trainable.
        self.trained: set[str] = set()
        #: This rank's part of the base, as of the last save or resume.
        self.base: dict[str, Fingerprint] = {}
        self._frozen: list[tuple[str, weakref.ref[nn.Module], str]] = []

    def look_at(self, view: ModuleView) -> None:
        """Note which parameters are trainable, and which to watch."""
        self.trained.update(key for key, p in view.parameters.items() if p.requires_grad)
        self._frozen = [
            (part.clean + name, weakref.ref(part.module), name)
            for part in view.parts
            for name in compat.parameters(part.module)
            if part.clean + name not in self.trained
        ]

    def note_unfrozen(self) -> None:
        """For a parameter that is trained between two saves, and frozen at both."""
        for key, owner, name in self._frozen:
            parameter = None if (module := owner()) is None else compat.parameters(module).get(name)
            if parameter is not None and parameter.requires_grad:
                self.trained.add(key)

    def take_base(self, view: ModuleView, *, per_rank: bool) -> dict[str, Fingerprint]:
        """The fingerprints of what is not stored. What can have none is stored."""
        frozen = view.parameters.keys() - self.trained
        keys = [key for key in view.state if _belongs_to(key, frozen)]
        return fingerprints(view, keys, per_rank=per_rank)


def fingerprints(
    view: ModuleView, keys: Iterable[str], *, per_rank: bool
) -> dict[str, Fingerprint]:
    """Those of a module's keys that have one. A tied parameter is read once."""
    tensors = {key: view.state[key] for key in keys if is_tensor(view.state[key])}
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    found = {at: fingerprint(tensor, per_rank=per_rank) for at, tensor in distinct.items()}
    return {key: each for key, tensor in tensors.items() if (each := found[id(tensor)])}


def _belongs_to(key: Any, frozen: set[str]) -> bool:
    """A quantized parameter may add keys below its own, such as `weight.absmax`."""
    if type(key) is not str or not tree.is_text(key):
        return False
    while key and key not in frozen:
        key = key.rpartition(".")[0]
    return bool(key)


_MEMORIES: Any = WeakIdKeyDictionary()


def memory_of(view: ModuleView) -> Memory:
    """The module's memory, brought up to date. DDP and `torch.compile` share their module's."""
    _watch_optimizers()
    memory: Memory = _MEMORIES.setdefault(view.module, Memory())
    memory.look_at(view)
    return memory


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        for memory in list(_MEMORIES.values()):
            memory.note_unfrozen()
