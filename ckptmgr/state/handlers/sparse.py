"""Sparse tensors, as the dense tensors that they are made of."""

from typing import Any

import torch

_LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
LAYOUT_NAMES = {layout: name for name, layout in _LAYOUTS.items()}


def take_apart(tensor: torch.Tensor) -> dict[str, Any]:
    """The parts from which `put_together` makes the same tensor."""
    parts: dict[str, Any] = {
        "parameter": isinstance(tensor, torch.nn.Parameter),
        "requires_grad": tensor.requires_grad,
    }
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        coalesced = tensor.is_coalesced()
        return parts | {
            "indices": tensor._indices(),
            "values": tensor._values(),
            "coalesced": coalesced,
        }
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return parts | {
        "compressed": tensor.crow_indices() if by_row else tensor.ccol_indices(),
        "indices": tensor.col_indices() if by_row else tensor.row_indices(),
        "values": tensor.values(),
    }


def put_together(layout: str, shape: list[int], parts: dict[str, Any]) -> torch.Tensor:
    """Checks the indices, because torch's kernels trust them."""
    indices, values = parts["indices"], parts["values"]
    if layout == "coo":
        tensor = torch.sparse_coo_tensor(
            indices,
            values,
            shape,
            device="cpu",
            check_invariants=True,
            is_coalesced=parts["coalesced"],
        )
    else:
        tensor = torch.sparse_compressed_tensor(
            parts["compressed"], indices, values, shape,
            layout=_LAYOUTS[layout], device="cpu", check_invariants=True,
        )  # fmt: skip
    if parts["parameter"]:
        return torch.nn.Parameter(tensor, parts["requires_grad"])
    return tensor.requires_grad_(parts["requires_grad"])


def overwrite(live: torch.Tensor, saved: torch.Tensor) -> None:
    """Give `live` the values of `saved`, which may have more or fewer of them."""
    saved = saved.detach().to(live.device, live.dtype)
    if live.layout is not torch.sparse_coo:
        live.resize_as_sparse_(saved)
    live.copy_(saved)
