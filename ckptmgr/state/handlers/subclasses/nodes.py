"""Takes a tensor subclass apart through `__tensor_flatten__`, and puts it together again."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.boxes import Shape
from ckptmgr.state.handler import BY_TAG, type_name
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan
from ckptmgr.state.handlers.dtensors import is_dtensor
from ckptmgr.state.handlers.instances import classes_in
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.tensors import DTYPE_NAMES, PLAIN, dtype_name

logger = logging.getLogger(__name__)

# In a context this stands for the tensor's own device, which differs between ranks and runs.
_OWN_DEVICE = ["torch_device", "meta"]


def is_subclass(value: Any) -> bool:
    """Whether `value` is a tensor made of inner tensors and a *context* of plain values."""
    return (
        isinstance(value, torch.Tensor)
        and _can_flatten(type(value))
        and not (is_dtensor(value) or value.is_nested)
    )


def _can_flatten(cls: type) -> bool:
    has_both = hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")
    # The inner tensor of this one has no values until a collective has ended.
    return has_both and cls.__name__ != "AsyncCollectiveTensor"


def flatten(value: Any) -> tuple[dict[str, Any], Any]:
    """The inner tensors by name, and the context."""
    names, context = value.__tensor_flatten__()
    return {name: getattr(value, name) for name in names}, context


def subclass_node(encoder: Encoder, value: Any, path: str, frozen: bool) -> Node:
    """With `frozen`, the inner tensors count as those of a parameter that needs no gradient."""
    name = type_name(type(value))
    try:
        inner, context = flatten(value)
        saved = encoder.key(context, f"{path}/context")
    except (NotImplementedError, UnsupportedTypeError) as error:
        raise UnsupportedTypeError(
            f"Cannot save {path!r}: the __tensor_flatten__ of {name} does not give tensors and "
            f"plain values. {error}"
        ) from error
    parts = {
        key: encoder.tensor(part, f"{path}/{key}", False, frozen) for key, part in inner.items()
    }
    fields = {
        "dtype": dtype_name(value.dtype),
        "stride": ["list", list(value.stride())],
        "context": _replaced(saved, [(["torch_device", str(value.device)], _OWN_DEVICE)]),
    }
    return ["subclass", name, list(value.shape), parts, fields]


def _replaced(node: Any, pairs: list[tuple[Node, Node]]) -> Any:
    if type(node) is dict:
        return {key: _replaced(item, pairs) for key, item in node.items()}
    if type(node) is not list:
        return node
    new = next((new for old, new in pairs if old == node), None)
    return new or [_replaced(item, pairs) for item in node]


def with_shape(node: Node, shape: Shape) -> Node:
    """The node of a tensor like this one, of another shape. Its context may name the shape."""

    def spellings(sizes: Any) -> list[Node]:
        text = " ".join(map(str, sizes))
        return [["torch_size", text], ["tuple", list(sizes)], ["list", list(sizes)]]

    pairs = list(zip(spellings(node[2]), spellings(shape), strict=True))
    fields = node[4] | {
        "context": _replaced(node[4].get("context"), pairs),
        "stride": ["list", list(torch.empty(shape, device="meta").stride())],
    }
    return [*node[:2], list(shape), node[3], fields]


def is_instance_of(value: Any, name: str) -> bool:
    """Whether `value` is of the class with that name, which may have moved to another module."""
    return is_subclass(value) and name.endswith(f".{type(value).__qualname__}")


def find_class(decoder: Decoder, name: str, path: str, live: Any) -> type:
    """The live tensor's class, or else the imported subclass of `torch.Tensor` of that name."""
    if is_instance_of(live, name):
        return type(live)
    stack: list[type] = [torch.Tensor]
    while stack:
        cls = stack.pop()  # the latest definition first
        if type_name(cls) == name and _can_flatten(cls):
            return cls
        stack += type.__subclasses__(cls)
    raise UnsupportedTypeError(
        f"{decoder.where(path)} is a {name[:200]!r}, a tensor subclass that is not imported here. "
        "Import its module first."
    )


def _in_package(package: str, name: str) -> Any:
    """What has that full name within the imported modules of a package. It imports nothing."""
    words = name.split(".")
    for at in range(len(words) - 1, 0, -1) if words[0] == package else ():
        if (found := sys.modules.get(".".join(words[:at]))) is not None:
            for word in words[at:]:
                found = getattr(found, "__dict__", {}).get(word)
            return found
    return None


def context_of(
    decoder: Decoder, node: Node, path: str, cls: type, live: Any, device: torch.device
) -> Any:
    """The saved context. Its classes are those of the live one, or of the package of `cls`."""
    saved = _replaced(node[4].get("context"), [(_OWN_DEVICE, ["torch_device", str(device)])])
    if any(each[0] in ("tensor", "files", "per_rank") for each in tree.nodes(saved)):
        raise tree.malformed(decoder.where(path), "a context refers to a tensor or a file")
    own = Decoder(decoder.saved, allow_pickle=decoder.allow_pickle)
    own.needs_types, own.classes = True, {}
    package = type_name(cls).partition(".")[0]
    for each in tree.nodes(saved):
        found = _in_package(package, each[2]) if each[0] == "instance" else None
        if isinstance(found, type) and type_name(found) == each[2]:
            own.classes[each[2]] = found
    if is_subclass(live):
        own.classes |= classes_in(flatten(live)[1])
    return own.value(saved, f"{path}/context")


def has_context(live: Any, context: Any) -> bool:
    """False also where the two cannot be compared."""
    with suppress(ValueError, RuntimeError):
        return bool(flatten(live)[1] == context)
    return False


def builder(
    decoder: Decoder, node: Node, path: str, live: Any, device: torch.device
) -> Callable[[dict[str, Any]], Any]:
    """A function from the inner tensors, once read, to the whole. A missing class raises now."""
    cls: Any = find_class(decoder, node[1], path, live)
    context = context_of(decoder, node, path, cls, live, device)
    with decoder.parsing(path):
        shape, stride = torch.Size(node[2]), tuple(map(int, node[4]["stride"][1]))

    def build(inner: dict[str, Any]) -> Any:
        try:
            tensor = cls.__tensor_unflatten__(inner, context, shape, stride)
            if tensor.shape != shape:
                raise ValueError(f"it has the shape {tuple(tensor.shape)}, not {tuple(shape)}")
            return tensor
        except Exception as error:
            raise StateMismatchError(
                f"{decoder.where(path)} does not fit the class {node[1]}: {error!r}. "
                "Use the version of its library that saved it."
            ) from error

    return build


def new_tensor(decoder: Decoder, node: Node, path: str, live: Any, device: torch.device) -> Any:
    """A `Deferred` of a new tensor on `device`. `live` only lends its classes."""
    build = builder(decoder, node, path, live, device)
    present = flatten(live)[0] if is_subclass(live) else {}
    inner = {}
    for key, part in node[3].items():
        at, old = f"{path}/{key}", present.get(key)
        if tree.tag_of(part) not in tree.TENSORS:
            inner[key] = decoder.value(part, at)
        elif is_dtensor(old) and isinstance(decoder, RestorePlan):
            inner[key] = BY_TAG[part[0]].fill(decoder, part, at, old, True)
        elif part[0] == "subclass":
            inner[key] = new_tensor(decoder, part, at, old, device)
        elif part[0] == "tensor":
            inner[key] = decoder.tensors.private(part[1], device)
        else:
            inner[key] = decoder.value(part, at)
    return Deferred(lambda: build({key: now(part) for key, part in inner.items()}))


def misfit(plan: RestorePlan, node: Node, live: Any) -> str | None:
    """Why `live` cannot take the inner tensors of a `subclass` node in place. None if it can."""
    if not is_instance_of(live, node[1]):
        return f"is a {node[1][:200]}, but the target is a {type_name(type(live))}"
    inner = flatten(live)[0]
    saved = [node[4].get("dtype"), node[2], sorted(node[3])]
    if saved != (here := [dtype_name(live.dtype), list(live.shape), sorted(inner)]):
        return f"has the dtype, shape and inner tensors {saved}, and the target {here}"
    for key, part in node[3].items():
        problem, tensor = None, inner[key]
        if tree.tag_of(part) == "subclass" and not is_dtensor(tensor):
            problem = misfit(plan, part, tensor)
        elif tree.tag_of(part) == "tensor" and type(tensor) in PLAIN:
            entry = plan.tensors.entry(part[1])
            found = DTYPE_NAMES.get(tensor.dtype), tuple(tensor.shape)
            if (entry.dtype, entry.shape) != found:
                problem = f"is {(entry.dtype, entry.shape)}, and the target's {found}"
        elif tree.tag_of(part) not in tree.TENSORS:
            problem = "is not saved as a tensor"
        if problem:
            return f"has an inner tensor {key!r} that {problem}"
    return None


def fill_in_place(plan: RestorePlan, node: Node, path: str, live: Any) -> None:
    """Plan to fill a tensor that has no `misfit`, and to give it the saved context."""
    inner = flatten(live)[0]
    for key, part in node[3].items():
        BY_TAG[part[0]].fill(plan, part, f"{path}/{key}", inner[key], True)
    context = context_of(plan, node, path, type(live), live, live.device)
    if has_context(live, context):
        return
    build = builder(plan, node, path, live, live.device)

    def take_context() -> None:
        twin = build(inner)
        vars(live).update({key: item for key, item in vars(twin).items() if key not in inner})
        if not has_context(live, flatten(twin)[1]):
            raise StateMismatchError(
                f"{plan.where(path)} has the context {context!r}, which the target cannot take. "
                "Build it as it was when saved, or take it from load()."
            )

    plan.actions.append(take_context)


def encoded_form(decoder: Decoder, node: Node, path: str, why: Exception) -> Any:
    """What `load` gives for a tensor that it cannot build: a dict of its parts."""
    _warn_once(decoder.saved.path, node[1][:200], isinstance(why, UnsupportedTypeError))
    context = {"context": node[4].get("context")} if node[0] == "subclass" else {}
    return decoder.value(["dict", context | node[3]], path)


@cache
def _warn_once(checkpoint: str, name: str, is_missing: bool) -> None:
    logger.warning(
        "The tensors of the class %s in %s are loaded as dicts of their parts, since %s",
        name,
        checkpoint,
        "a class is not imported. Import its module first." if is_missing else "they are sharded.",
    )
