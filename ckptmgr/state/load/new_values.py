"""Builds a checkpoint's objects as new values, for `load`."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ckptmgr.errors import ConfigError, StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.load.deferred import now
from ckptmgr.state.load.strict import names_in
from ckptmgr.state.modes import remember_modes
from ckptmgr.state.records import Saved, WantedFolder
from ckptmgr.state.tensors import no_collection, ordinary_mode


class Load:
    """Making one calls `decode`. Then fill `targets`, fetch `folders`, and call `apply`."""

    def __init__(
        self, saved: Saved, allow_pickle: bool, decode: Callable[[Decoder], dict[str, Any]]
    ) -> None:
        self._decoder = decoder = Decoder(saved, allow_pickle=allow_pickle)
        with remember_modes(), ordinary_mode(), no_collection():
            self._values = decode(decoder)
        self.targets = decoder.tensors.all
        self.folders = decoder.folders

    def apply(self, folders: Mapping[WantedFolder, Path]) -> dict[str, Any]:
        """The objects by name. Those of a list are named by their positions, as strings."""
        self._decoder.local_folders.update(folders)
        with remember_modes(), ordinary_mode():
            return {name: now(value) for name, value in self._values.items()}


def plan_load(saved: Saved, *, keys: Iterable[str | int] | None, allow_pickle: bool) -> Load:
    """Plan to load the objects named in `keys`, or all, with whole tensors on the CPU."""
    trees = {tree.object_name(key): node for key, node in saved.objects(None).items()}
    names = list(trees) if keys is None else names_in(keys)
    if names is None:
        raise ConfigError(f"keys must be names of objects, such as ['model'], and not {keys!r}.")
    if absent := [name for name in names if name not in trees]:
        raise StateMismatchError(
            f"{saved.path} has no object named {listed(absent)}. It has {listed(list(trees))}."
        )

    def decode(decoder: Decoder) -> dict[str, Any]:
        return {name: decoder.value(decoder.checked(trees[name], name), name) for name in names}

    return Load(saved, allow_pickle, decode)
