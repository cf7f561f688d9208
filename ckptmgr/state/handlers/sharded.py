"""`Sharded`: a tensor whose place in the whole the caller declares."""

from math import prod
from typing import Any

from ckptmgr.format.boxes import flat_boxes
from ckptmgr.state.handlers.base import register
from ckptmgr.state.handlers.tensors import TensorHandler
from ckptmgr.state.records import Block
from ckptmgr.state.wrappers import Sharded


@register
class ShardedHandler(TensorHandler):
    types = (Sharded,)

    def claims(self, value: Any) -> bool:
        return type(value) is Sharded

    def local_part(self, value: Any) -> Any:
        return value.tensor

    def placement(self, value: Any) -> str | None:
        part = f"flat from {value.start}" if value.offset is None else f"at {list(value.offset)}"
        return f"Sharded {part} of the shape {list(value.shape)}"

    def blocks(self, value: Any, local: Any) -> list[Block]:
        value._check()
        if value.offset is not None:
            return [(value.offset, local)] if local.numel() else []
        start, at, blocks = value.start or 0, 0, []
        end = min(start + len(local), prod(value.shape))
        for offset, shape in flat_boxes(value.shape, start, end):
            blocks.append((offset, local.detach()[at : at + prod(shape)].view(shape)))
            at += prod(shape)
        return blocks
