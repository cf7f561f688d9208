"""The value that a `.pt` export saves: a load in which `Weights` fills the converted tensors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ckptmgr.convert.lightning_state import Layout
from ckptmgr.convert.weights import Weights
from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import TensorEntry
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.load import key_paths
from ckptmgr.pipeline.load.contents import Contents, SavedLeaf, rank_key
from ckptmgr.pipeline.load.partial import plan_keys
from ckptmgr.pipeline.load.resume import load_alone
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.objects import as_mapping, as_sequence
from ckptmgr.state.records import WantedFolder
from ckptmgr.storage.catalog.selection import Selection

Blend = Callable[[Sequence[SavedLeaf]], Weights]


def load_for_export(
    context: Context, selection: Selection, contents: Contents, key: str | None, blend: Blend
) -> Any:
    """All objects, or what lies under `key`, with the tensors that `blend` makes of the leaves."""

    def load(chosen: list[str] | None, leaves: Sequence[SavedLeaf]) -> Any:
        weights = blend(leaves)
        return load_alone(
            context, selection, lambda saved: _Recipe(saved, chosen, weights, context)
        )

    if key is None:
        value = load(None, contents.leaves())
        return [value[str(at)] for at in range(len(value))] if contents.saved.is_list else value
    name, *below = key.split("/")
    if tree.tag_of(contents.objects.get(key)) == "files" and (
        weights := [leaf for leaf in contents.leaves(key) if leaf.tensor]
    ):
        # What `save_pretrained` wrote is exported as its state dict.
        return load([leaf.key for leaf in weights], weights)[key]
    try:
        leaves = contents.leaves(key)
    except StateMismatchError:
        if name not in contents.objects:
            raise
        # A path within the loaded value, such as an optimizer's state by the parameter's number.
        value = load([name], contents.leaves(name))[name]
        for part in below:
            if part not in (children := _children(value)):
                raise
            value = children[part]
        return value
    value = load([key], leaves)
    for _ in key_paths.root(key, [leaf.path for leaf in leaves]):
        value = next(iter(_children(value).values()))  # the only one that was loaded
    return value


def load_as_ckpt(
    context: Context, selection: Selection, contents: Contents, blend: Blend, weights_only: bool
) -> dict[str, Any] | None:
    """Lightning's dictionary, or None if it is no checkpoint of that. Only weights are blended."""
    if (layout := Layout.of(contents.objects)) is None:
        return None
    weights = blend(contents.leaves(layout.weights_key(contents.objects)))
    keys = layout.keys(contents.objects, weights_only=weights_only)
    objs = load_alone(context, selection, lambda saved: _Recipe(saved, keys, weights, context))
    return layout.checkpoint(objs, weights_only=weights_only)


def _children(value: Any) -> dict[str, Any]:
    children = {str(key): child for key, child in as_mapping(value).items()}
    for at, child in enumerate(as_sequence(value)):
        children[str(at)] = children[rank_key(at)] = child
    return children


class _Retyped(SavedCheckpoint):
    """A checkpoint whose index seems to have the dtypes of the export."""

    def __init__(self, saved: SavedCheckpoint, weights: Weights) -> None:
        super().__init__(saved.reader)
        self._dtypes = {(t.name, t.rank): weights.written(t).dtype for t in weights.converted}

    def tensor(self, name: str, rank: int | None) -> TensorEntry:
        entry = super().tensor(name, rank)
        dtype = self._dtypes.get((name, rank))
        return msgspec.structs.replace(entry, dtype=dtype) if dtype else entry


class _Recipe:
    """Leaves the load path the tensors that stay as they are, and fills the others itself."""

    def __init__(
        self, saved: SavedCheckpoint, keys: list[str] | None, weights: Weights, context: Context
    ) -> None:
        self._load = plan_keys(_Retyped(saved, weights), keys, context.allow_pickle)
        self._weights, self._share = weights, context.config.memory_budget // 2
        converted = {(tensor.name, tensor.rank): tensor for tensor in weights.converted}
        self.folders = self._load.folders
        self.targets = [t for t in self._load.targets if (t.name, t.rank) not in converted]
        self._own = [
            (converted[t.name, t.rank], t.blocks[0][1].view(-1))
            for t in self._load.targets
            if (t.name, t.rank) in converted
        ]

    def apply(self, folders: Mapping[WantedFolder, Path]) -> Any:
        tensors, weights = [tensor for tensor, _ in self._own], self._weights
        for (at, start, stop), flat in weights.read(tensors, weights.buffer(tensors, self._share)):
            self._own[at][1][start:stop] = flat
        weights.warn_of_overflow()
        return self._load.apply(folders)
