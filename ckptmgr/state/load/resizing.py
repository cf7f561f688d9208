"""The `on_shape` of a restore: what becomes of a tensor that was saved with another shape."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import torch

from ckptmgr.errors import ConfigError
from ckptmgr.format.boxes import Shape, intersect, slices, whole
from ckptmgr.state.reachable import address_of
from ckptmgr.state.records import Block
from ckptmgr.state.tensors import PLAIN, local_blocks

OnShape = Literal["raise", "skip", "overlap"]


def checked_on_shape(on_shape: OnShape) -> OnShape:
    """Raises `ConfigError` for any other value."""
    if not isinstance(on_shape, str) or on_shape not in get_args(OnShape):
        raise ConfigError(f"on_shape is {on_shape!r}. Pass 'raise', 'skip' or 'overlap'.")
    return on_shape


def overlapping(blocks: Iterable[Block], saved: Shape) -> list[Block]:
    """The parts of a live tensor's blocks that also lie within the saved shape."""
    return [
        (offset, block.detach()[slices(part, offset)])
        for offset, block in blocks
        if (part := intersect((offset, tuple(block.shape)), whole(saved)))
    ]


class Resizing:
    """The policy of one restore, and the tensors that it was applied to."""

    def __init__(self) -> None:
        self.on_shape: OnShape = "raise"
        self.paths: list[str] = []
        self._saved_shapes: dict[tuple[int, Shape], Shape] = {}

    def note(self, path: str, live: Any, saved: Shape) -> None:
        """Record that `live` was skipped, or filled in part."""
        self.paths.append(path)
        self._saved_shapes[address_of(live), tuple(live.shape)] = saved

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For state that takes the saved shape, as that of an observer or an optimizer does."""
        before, self.on_shape = self.on_shape, "raise"
        try:
            yield
        finally:
            self.on_shape = before

    def fit_state(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Treat the state that a wrapper has loaded into its optimizers as its parameters were."""
        for optimizer in optimizers if self._saved_shapes else ():
            for parameter, state in list(optimizer.state.items()):
                if not isinstance(parameter, torch.Tensor) or not isinstance(state, dict):
                    continue
                saved = self._saved_shapes.get((address_of(parameter), tuple(parameter.shape)))
                if saved is not None and self.on_shape == "skip":
                    del optimizer.state[parameter]
                elif saved is not None:
                    state.update({key: _fitted(v, parameter, saved) for key, v in state.items()})


def _fitted(value: Any, parameter: torch.Tensor, saved: Shape) -> Any:
    """`value` in the shape of its parameter, with zeros outside the saved shape."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.shape == parameter.shape:
        new = torch.zeros_like(value)
        old_parts, new_parts = (
            overlapping(local_blocks(each, per_rank=False).blocks, saved) for each in (value, new)
        )
        for (_, old), (_, part) in zip(old_parts, new_parts, strict=True):
            part.copy_(old)
        return new
    if value.shape != saved or type(value) not in PLAIN:
        return value
    new = torch.zeros_like(parameter, dtype=value.dtype)
    for offset, part in overlapping(local_blocks(new, per_rank=False).blocks, saved):
        part.copy_(value[slices((offset, tuple(part.shape)), (0,) * len(saved))])
    return new
