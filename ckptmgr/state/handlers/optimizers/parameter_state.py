"""One parameter's optimizer state: live tensors are filled, new ones follow the parameter."""

from typing import Any

import torch

from ckptmgr._compat import torch as compat
from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.boxes import Shape
from ckptmgr.format.index import Node, TensorEntry
from ckptmgr.state.handler import is_tensor
from ckptmgr.state.handlers import containers, subclasses
from ckptmgr.state.handlers.dtensors import is_dtensor, replicated_like, sharded_like
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.tensors import DTYPE_NAMES, PLAIN, local_part


class ParameterState:
    """`saved_dtype` is the parameter's at the save, or "" if unknown. `options` are its group's.

    `saved_shape` is the parameter's at the save if that was another, for `on_shape="overlap"`.
    """

    __slots__ = ("_parameter", "_plan", "_saved_dtype", "_saved_shape", "_steps_on_device")

    def __init__(
        self,
        plan: RestorePlan,
        parameter: torch.Tensor,
        saved_dtype: str,
        options: dict[str, Node],
        saved_shape: Shape | None = None,
    ) -> None:
        self._saved_shape = saved_shape
        self._plan, self._parameter, self._saved_dtype = plan, parameter, saved_dtype
        self._steps_on_device = options.get("fused") is True or options.get("capturable") is True

    def value(self, node: Node, path: str, live: Any) -> Any:
        """As `RestorePlan.value`."""
        plan, tag = self._plan, node[0] if type(node) is list else None
        if self._saved_shape is not None and tag in tree.TENSORS:
            if tag != "tensor":
                raise self._cannot_resize(path)
            if plan.tensors.entry(node[1]).shape:
                return self._resized(node[1], path, live, self._saved_shape)
        if tag == "tensor":
            return self._tensor(node[1], path, live)
        if tag in ("dict", "list", "tuple"):
            return containers.decode_with(self.value, plan, node, path, live)
        if tag in subclasses.TAGS and not subclasses.is_like(live, node):
            return subclasses.new_like(plan, node, path, self._parameter, None)
        value = plan.value(node, path, live)
        if tag in tree.TENSORS and tag not in subclasses.TAGS:
            return Deferred(lambda: now(value).to(self._parameter.device))
        return value

    def _tensor(self, name: str, path: str, live: Any) -> Any:
        tensors, parameter = self._plan.tensors, self._parameter
        is_step = path.endswith("/step")
        if type(live) in PLAIN or (live is not None and is_tensor(live)):
            must_move = (
                is_step and self._steps_on_device and local_part(live).device != parameter.device
            )
            if not must_move and tensors.fill(name, live, path, must=False):
                return live
        if is_step and not self._steps_on_device:
            return tensors.private(name)
        entry = tensors.entry(name)
        if is_step or (not entry.shape and parameter.dim()):
            return tensors.private(name, parameter.device)
        tensor = self._empty(entry.shape, self._dtype(name, entry, live))
        tensors.adopt(name, tensor)
        return tensor

    def _resized(self, name: str, path: str, live: Any, saved_shape: Shape) -> Any:
        """Zeros, with the saved values in the leading box. Factored state has sizes of 1."""
        tensors, parameter = self._plan.tensors, self._parameter
        entry = tensors.entry(name)
        sizes = list(zip(entry.shape, saved_shape, parameter.shape, strict=False))
        if len(entry.shape) != parameter.dim() or any(own not in (1, old) for own, old, _ in sizes):
            raise self._cannot_resize(path)
        shape = tuple(new if own == old else 1 for own, old, new in sizes)
        tensor = self._empty(shape, self._dtype(name, entry, live))
        local_part(tensor).zero_()
        tensors.adopt_overlap(name, tensor)
        return tensor

    def _cannot_resize(self, path: str) -> StateMismatchError:
        return StateMismatchError(
            f"{self._plan.where(path)} does not have the shape of its parameter, so it cannot be "
            "resized with it. Leave the optimizer out, or map that parameter's state to None in "
            "rename."
        )

    def _dtype(self, name: str, entry: TensorEntry, live: Any) -> torch.dtype:
        """State that had its parameter's dtype takes the live one. Other state keeps its own."""
        dtype, parameter = self._plan.tensors.dtype(name, entry), self._parameter
        if self._saved_dtype == DTYPE_NAMES.get(parameter.dtype):
            return dtype
        follows = self._saved_dtype in (entry.dtype, "")
        if follows and dtype.is_floating_point and parameter.is_floating_point():
            return live.dtype if isinstance(live, torch.Tensor) else parameter.dtype
        return dtype

    def _empty(self, shape: Shape, dtype: torch.dtype) -> Any:
        parameter = self._parameter
        like = parameter if self._plan.tensors.rank is None else local_part(parameter)
        is_dense = (type(like) in PLAIN or is_dtensor(like)) and like.layout is torch.strided
        if is_dense and like.shape == shape:
            if is_dtensor(parameter) and type(local := compat.local_tensor(parameter)) not in PLAIN:
                # The state is plain, but `empty_like` may keep the parameter's subclass.
                plain = torch.empty(local.shape, dtype=dtype, device=local.device)
                return sharded_like(parameter, plain)
            return torch.empty_like(parameter, dtype=dtype)
        tensor = torch.empty(shape, dtype=dtype, device=parameter.device)
        return replicated_like(parameter, tensor) if is_dtensor(parameter) else tensor
