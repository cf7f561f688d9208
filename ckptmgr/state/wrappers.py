"""The wrappers with which a caller says how a value is spread over ranks."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

import torch

from ckptmgr.errors import ConfigError
from ckptmgr.format.boxes import Shape, inside

T = TypeVar("T")
OnResize = Literal["raise", "keep"] | Callable[[Any], Any]
Key = str | int | tuple[str | int, ...]


class PerRank(Generic[T]):
    """A value of which each rank saves, and gets back, its own.

    `on_resize` says what a resume on another number of ranks does: "raise", "keep" the value as it
    is, or call a function that takes the saved states of all ranks and returns this rank's.
    A resume puts a plain value, such as a number, into `value`.

    With `key`, the ranks that pass the same key share one copy, and a resume finds it by that key
    on any number of ranks. `on_resize` then applies if the keys have changed, and a function takes
    a dict of the states by key.
    """

    __slots__ = ("key", "on_resize", "value")

    def __init__(self, value: T, on_resize: OnResize = "raise", key: Key | None = None) -> None:
        if not callable(on_resize) and on_resize not in ("raise", "keep"):
            raise ConfigError(f"on_resize is {on_resize!r}. Pass 'raise', 'keep' or a function.")
        self.value = value
        self.on_resize = on_resize
        self.key = None if key is None else _key(key)

    def __repr__(self) -> str:
        key = "" if self.key is None else f", key={self.key!r}"
        return f"PerRank({self.value!r}, on_resize={self.on_resize!r}{key})"


class RNGState:
    """The global random generators of Python, NumPy, torch and the accelerator, for each rank.

    It holds nothing itself: a save reads the generators, and a resume sets them as its last act.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return "RNGState()"


class Sharded:
    """Declares `tensor` to be the box at `offset` within a larger tensor of `shape`.

    The boxes of all ranks must cover the whole. A resume fills `tensor` in place, however the
    whole was divided when it was saved.
    """

    __slots__ = ("offset", "shape", "start", "tensor")

    def __init__(
        self, tensor: torch.Tensor, *, shape: Iterable[int], offset: Iterable[int]
    ) -> None:
        self.tensor = _plain(tensor)
        self.shape = _sizes(shape, "shape")
        self.offset: Shape | None = _sizes(offset, "offset")
        self.start: int | None = None
        self._check()

    @classmethod
    def flat(cls, tensor: torch.Tensor, *, shape: Iterable[int], start: int) -> "Sharded":
        """Declares a 1-D `tensor` to be the elements from `start` on of the flattened whole.

        Elements past the end of the whole are padding, which is neither saved nor changed.
        """
        self = cls.__new__(cls)
        self.tensor = _plain(tensor)
        self.shape = _sizes(shape, "shape")
        self.offset = None
        (self.start,) = _sizes([start], "start")
        self._check()
        return self

    def _check(self) -> None:
        local = tuple(self.tensor.shape)
        if self.offset is None:
            if len(local) != 1:
                raise ConfigError(f"Sharded.flat takes a 1-D tensor, not one of shape {local}.")
        elif len(self.offset) != len(self.shape) or (
            0 not in local and not inside((self.offset, local), self.shape)
        ):
            raise ConfigError(
                f"A tensor of shape {local} at offset {self.offset} does not lie within the shape "
                f"{self.shape}. Pass the shape of the whole, and the offset of this rank's part."
            )

    def __repr__(self) -> str:
        local = f"<{self.tensor.dtype} {tuple(self.tensor.shape)}>"
        if self.offset is None:
            return f"Sharded.flat({local}, shape={self.shape}, start={self.start})"
        return f"Sharded({local}, shape={self.shape}, offset={self.offset})"


def _key(key: Any) -> Key:
    def part(value: Any) -> str | int:
        if isinstance(value, str):
            return str.__str__(value)
        try:
            return int(operator.index(value))
        except TypeError:
            raise ConfigError(
                f"The key of a PerRank is a string, an integer or a tuple of those, not {key!r}."
            ) from None

    return tuple(map(part, key)) if isinstance(key, tuple) else part(key)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise ConfigError(f"Sharded takes a plain, dense tensor, not this {type(tensor).__name__}.")
    return tensor


def _sizes(values: Iterable[int], what: str) -> Shape:
    try:
        sizes = tuple(map(operator.index, values))
    except TypeError:
        sizes = (-1,)
    if min(sizes, default=0) < 0:
        raise ConfigError(f"The {what} of a Sharded takes integers from 0 up, not {values!r}.")
    return sizes
