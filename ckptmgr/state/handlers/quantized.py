"""torch's quantized tensors, as their integers, scales and zero points."""

from functools import partial
from typing import Any

import torch

from ckptmgr._compat import torch as compat
from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.tensors import TensorHandler
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.tensors import PLAIN, dtype_name

_DTYPES: dict[str, Any] = {
    name: getattr(torch, name, None)
    for name in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")
}


@register
class QuantizedHandler(TensorHandler):
    tags = ("quantized",)
    priority = 50
    prefers_pickle = True

    def claims(self, value: Any) -> bool:
        return type(value) in PLAIN and value.is_quantized

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        parts = encoder.within(value, path, lambda: encoder.entries(_take_apart(value), path))
        return ["quantized", dtype_name(value.dtype), list(value.shape), parts]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        parts = decoder.value(["dict", node[3]], path)

        def build() -> torch.Tensor:
            with decoder.parsing(path):
                tensor = _put_together(_DTYPES[node[1]], node[2], now(parts))
            return tensor if live is None else tensor.to(live.device)

        return Deferred(build)

    def fill(self, plan: RestorePlan, node: Node, path: str, live: Any, must: bool) -> Any:
        if not must:
            return self.decode(plan, node, path, live if self.claims(live) else None)
        if not self.claims(live) or dtype_name(live.dtype) != node[1]:
            raise plan.mismatch(path, f"is a quantized tensor ({node[1][:10]}), unlike the target")
        if plan.tensors.skips(path, live, tuple(node[2]), tuple(live.shape)):
            return live
        plan.tensors.check_fit(path, (tuple(node[2]), live.dtype), (tuple(live.shape), live.dtype))
        plan.after(self.decode(plan, node, path, live), partial(_overwrite, live))
        return live


def _take_apart(tensor: torch.Tensor) -> dict[str, Any]:
    parts = {"values": tensor.int_repr(), "parameter": isinstance(tensor, torch.nn.Parameter)}
    if tensor.qscheme() == torch.per_tensor_affine:
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _put_together(dtype: Any, shape: list[int], parts: dict[str, Any]) -> torch.Tensor:
    """Checks the sizes, because torch's kernels trust them."""
    scale, zero_point = parts["scale"], parts["zero_point"]
    options = {"dtype": dtype, "device": "cpu"}
    if "axis" in parts:
        axis = parts["axis"]
        if axis < 0 or not scale.shape == zero_point.shape == (shape[axis],):
            raise ValueError("the scales of a quantized tensor do not fit its shape")
        options |= {"scales": scale, "zero_points": zero_point, "axis": axis}
        tensor = compat.empty_per_channel_quantized(torch)(shape, **options)
    else:
        tensor = compat.empty_quantized(torch)(shape, scale=scale, zero_point=zero_point, **options)
    # As bytes: the narrowest dtypes pack several values into one.
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    data = parts["values"].reshape(-1).view(torch.uint8)
    if data.shape != memory.shape:
        raise ValueError("the values of a quantized tensor do not fit its shape")
    memory.copy_(data)
    return torch.nn.Parameter(tensor, False) if parts["parameter"] else tensor


def _overwrite(live: torch.Tensor, saved: torch.Tensor) -> None:
    """`copy_` also sets the scales, but cannot change the scheme."""
    if live.qscheme() == saved.qscheme() == torch.per_tensor_affine:
        live.copy_(saved)
    else:
        live.data = saved
