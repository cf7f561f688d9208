"""Dense tensors, and the base of the handlers of other tensors."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.state.handler import Unsupported, handler_of
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.tensors import PLAIN, local_part


@register
class TensorHandler(Handler):
    """A subclass either gives `local_part` and `blocks`, or has a tag of its own.

    For the latter, `encode_fallback` builds the node, since the tensor is not dense memory.
    """

    family = "tensor"
    description = "a tensor"
    tags: Collection[str] = ("tensor",)
    types: Collection[type] = PLAIN
    priority = 40

    def claims(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        role = role_of(value) if isinstance(value, torch.Tensor) else None
        node = encoder.tensor(value, path, False, role == "frozen_parameter")
        return [*node, role] if role and node[0] == "tensor" else node

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        if self.local_part(value) is not value or "Sharded" in type(value).__name__:
            # A pickle of one rank's part would pass for the whole.
            raise UnsupportedTypeError(f"Cannot save {path!r}: {why}.") from None
        return super().encode_fallback(encoder, value, path, why)

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return _in_role(decoder, node, path, decoder.tensors.new(node[1]))

    def fill(self, plan: RestorePlan, node: Node, path: str, live: Any, must: bool) -> Any:
        if torch.nn.parameter.is_lazy(live):
            return self.decode(plan, node, path, None)
        if plan.tensors.fill(node[1], live, path, must=must):
            if type(live) not in PLAIN:
                plan.actions.append(partial(handler_of(live).filled, live))
            return live
        return _in_role(plan, node, path, plan.tensors.private(node[1], local_part(live).device))

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        local = local_part(live)
        if not isinstance(state, torch.Tensor) or state.shape != local.shape:
            raise StateMismatchError(
                f"The on_resize of {path!r} must give a tensor of shape {tuple(local.shape)}."
            )
        local.copy_(state)


def role_of(tensor: torch.Tensor) -> str | None:
    """The *role* argument of a tensor's node."""
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter):
        return "parameter" if tensor.requires_grad else "frozen_parameter"
    return "grad" if tensor.requires_grad else None


def with_role(tensor: torch.Tensor, role: str | None) -> torch.Tensor:
    """An alias of `tensor` that has this role."""
    alias = tensor.detach().requires_grad_(role == "grad")
    is_parameter = role in ("parameter", "frozen_parameter")
    return torch.nn.Parameter(alias, role == "parameter") if is_parameter else alias


def _in_role(decoder: Decoder, node: Node, path: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or an alias of it that has the role in `node`. Tied nodes get the same alias."""
    role = node[2] if len(node) > 2 else None
    if role == role_of(tensor):
        return tensor
    if (key := (id(tensor), role)) not in decoder.aliases:
        with decoder.parsing(path):
            decoder.aliases[key] = tensor, with_role(tensor, role)
    return decoder.aliases[key][1]
