"""A saved tensor without its values: its dtype and shape, and reads of a part of it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ckptmgr.format import tree
from ckptmgr.pipeline.load.contents import SavedTensor, SavedValue
from ckptmgr.pipeline.load.read_plan import ReadPlan
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.handlers.scalars import parse_dtype
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.records import Target
from ckptmgr.state.tensors import TORCH_DTYPES, ordinary_mode, torch_dtype


@dataclass(frozen=True)
class ValueInfo:
    """What the index says of a value. Only tensors and arrays have a `dtype` and a `shape`.

    `kind` is a word such as "tensor", "sparse", "ndarray", "file" or "int". `nbytes` is what a read
    of the value takes from the checkpoint's files.
    """

    kind: str
    dtype: Any
    shape: torch.Size | None
    nbytes: int


def info_of(saved: SavedCheckpoint, value: SavedValue) -> ValueInfo:
    node, leaf, key = tree.unwrapped(value.node), value.leaves[0], "/".join(value.path)
    kind = tree.tag_of(node)
    dtype: Any = None
    shape = None
    if kind == "tensor" and leaf.tensor:
        dtype, shape = torch_dtype(leaf.tensor.dtype, key, saved), torch.Size(leaf.tensor.shape)
    elif kind in tree.TENSORS:
        dtype, shape = _dtype_in_parts(saved, node, value.rank), torch.Size(node[2])
    elif kind == "ndarray":
        with Decoder(saved, allow_pickle=False).parsing(key):
            dtype, shape = parse_dtype(node[1]), torch.Size(node[2])
    else:
        kind = leaf.kind
    return ValueInfo(kind or leaf.kind, dtype, shape, value.nbytes)


def _dtype_in_parts(saved: SavedCheckpoint, node: Any, rank: int | None) -> torch.dtype | None:
    """A tensor in parts names its dtype first or in a field, or else it has that of its values."""
    if node[1] in TORCH_DTYPES:
        return TORCH_DTYPES[node[1]]
    for each in tree.nodes(node):
        if each[0] in tree.TENSORS and each[0] != "tensor":
            for fields in each[3:]:
                if name := fields.get("dtype"):
                    return TORCH_DTYPES.get(str(name[-1] if type(name) is list else name))
    values = node[3].get("values")
    is_dense = tree.tag_of(values) == "tensor"
    return TORCH_DTYPES.get(saved.tensor(values[1], rank).dtype) if is_dense else None


class TensorSlice:
    """Indexing it with integers, slices and `...` reads that part of a dense tensor."""

    def __init__(self, saved: Callable[[], SavedCheckpoint], tensor: SavedTensor) -> None:
        self._saved, self._tensor = saved, tensor
        self.shape = torch.Size(tensor.shape)
        self.dtype = torch_dtype(tensor.dtype, tensor.name, saved())

    def __getitem__(self, index: Any) -> torch.Tensor:
        saved, items = self._saved(), _one_for_each_dimension(index, len(self.shape))
        spans = [_span(item, size) for item, size in zip(items, self.shape, strict=True)]
        with ordinary_mode():
            box = torch.empty([s[-1] + 1 - s[0] if s else 0 for s in spans], dtype=self.dtype)
            if box.numel():
                blocks = [(tuple(span.start for span in spans), box)]
                ReadPlan(saved, [Target(self._tensor.name, self._tensor.rank, blocks, False)]).run()
            within = [slice(None, None, i.step) if type(i) is slice else 0 for i in items]
            return box[tuple(within)].contiguous()


def _one_for_each_dimension(index: Any, dimensions: int) -> list[Any]:
    items = list(index) if type(index) is tuple else [index]
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    before, after = items[:at], items[at + 1 :]
    if (rest := dimensions - len(before) - len(after)) < 0:
        raise IndexError(f"Too many indices for a tensor of {dimensions} dimensions")
    return [*before, *[slice(None)] * rest, *after]


def _span(item: Any, size: int) -> range:
    if type(item) is slice:
        span = range(size)[item]
        if span.step < 0:
            raise ValueError("The step of a slice must be greater than zero")
        return span
    # For torch, a bool and a tensor of one element mean something else than the integer.
    is_array = getattr(item, "ndim", 0) > 0
    if isinstance(item, bool) or is_array or not hasattr(item, "__index__"):
        raise TypeError(f"A slice takes integers, slices and one `...`, not {item!r}")
    if not -size <= (at := operator.index(item)) < size:
        raise IndexError(f"The index {at} is out of range for a dimension of size {size}")
    return range(at % size, at % size + 1)
