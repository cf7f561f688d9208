"""A leaf of a checkpoint, in a few words and as JSON."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptmgr.cli.output import short
from ckptmgr.format.tree import TENSORS

if TYPE_CHECKING:
    from ckptmgr.pipeline.load.contents import SavedLeaf

_SELF_EVIDENT = ("none", "bool", "int", "float", "numpy_scalar")


def in_words(item: "SavedLeaf") -> str:
    """A tensor's dtype and shape, or a value."""
    if item.kind == "ndarray" and item.tensor:
        return f"ndarray {short(item.value[0], 30)} {_shape(item.value[1])}"
    if item.kind == "pickle" and item.tensor:
        return f"pickle {short(item.value[0], 50)}"
    if item.kind in TENSORS and item.tensor:
        of = f" of {item.kind} {_shape(item.value[1])}" if item.kind != "tensor" else ""
        return f"{item.tensor.dtype} {_shape(item.tensor.shape)}{of}"
    if item.tensor or item.file:
        return item.kind
    if item.kind == "str":
        return short(repr(item.value), 60)
    text = short(str(item.value), 60)
    if item.kind in _SELF_EVIDENT:
        return text
    return f"empty {item.kind}" if text == "empty" else f"{item.kind} {text}"


def as_record(item: "SavedLeaf") -> dict[str, Any]:
    """Its kind, and then its value, or else its size with what is known of dtype and shape."""
    record: dict[str, Any] = {"kind": item.kind}
    if item.kind == "ndarray" and item.tensor:
        record |= {"dtype": item.value[0], "shape": item.value[1]}
    elif item.kind in TENSORS and item.tensor:
        record |= {"dtype": item.tensor.dtype, "shape": item.tensor.shape}
    if item.tensor or item.file:
        return record | {"nbytes": item.nbytes}
    # The tree spells out what JSON has no number for.
    is_special = item.kind == "float" and isinstance(item.value, str)
    return record | {"value": None if is_special else item.value}


def _shape(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"
