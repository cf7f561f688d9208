"""Sparse tensors, as the dense tensors that they are made of."""

from functools import partial
from typing import Any

import torch

from ckptmgr._compat import torch as compat
from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers.base import Decoder, Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.tensors import TensorHandler
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.tensors import PLAIN, TORCH_DTYPES

_LAYOUTS = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}
_NAMES = {layout: name for name, layout in _LAYOUTS.items()}


@register
class SparseHandler(TensorHandler):
    tags = ("sparse",)
    priority = 50

    def claims(self, value: Any) -> bool:
        return type(value) in PLAIN and value.layout in _NAMES

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        parts = encoder.within(value, path, lambda: encoder.entries(_take_apart(value), path))
        return ["sparse", _NAMES[value.layout], list(value.shape), parts]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        parts = decoder.value(["dict", node[3]], path)

        def build() -> torch.Tensor:
            with decoder.parsing(path):
                return _put_together(node[1], node[2], now(parts))

        return Deferred(build)

    def fill(self, plan: RestorePlan, node: Node, path: str, live: Any, must: bool) -> Any:
        if not must:
            return self.decode(plan, node, path, None)
        if type(live) not in PLAIN or _NAMES.get(live.layout) != node[1]:
            raise plan.mismatch(path, f"is a sparse tensor ({node[1][:10]}), unlike the target")
        with plan.parsing(path):
            dtype = TORCH_DTYPES[plan.tensors.entry(node[3]["values"][1]).dtype]
        if plan.tensors.skips(path, live, tuple(node[2]), tuple(live.shape)):
            return live
        plan.tensors.check_fit(path, (tuple(node[2]), dtype), (tuple(live.shape), live.dtype))
        plan.after(self.decode(plan, node, path, None), partial(_overwrite, live))
        return live


def _take_apart(tensor: torch.Tensor) -> dict[str, Any]:
    """The parts from which `_put_together` makes the same tensor."""
    parts: dict[str, Any] = {
        "parameter": isinstance(tensor, torch.nn.Parameter),
        "requires_grad": tensor.requires_grad,
    }
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        indices, values = compat.coo_indices(tensor)(), compat.coo_values(tensor)()
        return parts | {"indices": indices, "values": values, "coalesced": tensor.is_coalesced()}
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return parts | {
        "compressed": tensor.crow_indices() if by_row else tensor.ccol_indices(),
        "indices": tensor.col_indices() if by_row else tensor.row_indices(),
        "values": tensor.values(),
    }


def _put_together(layout: str, shape: list[int], parts: dict[str, Any]) -> torch.Tensor:
    """Checks the indices, because torch's kernels trust them."""
    dense = parts["indices"], parts["values"], shape
    checked: dict[str, Any] = {"device": "cpu", "check_invariants": True}
    if layout == "coo":
        tensor = torch.sparse_coo_tensor(*dense, is_coalesced=parts["coalesced"], **checked)
    else:
        compressed, kind = parts["compressed"], _LAYOUTS[layout]
        tensor = torch.sparse_compressed_tensor(compressed, *dense, layout=kind, **checked)
    if parts["parameter"]:
        return torch.nn.Parameter(tensor, parts["requires_grad"])
    return tensor.requires_grad_(parts["requires_grad"])


def _overwrite(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Give `live` the values of `saved`, which may have more or fewer of them."""
    saved = saved.detach().to(live.device, live.dtype)
    if live.layout is not torch.sparse_coo:
        live.resize_as_sparse_(saved)
    live.copy_(saved)
