"""Values that can only be built once the bytes have been read."""

from collections.abc import Callable
from typing import Any


class Deferred:
    """Stands for a value in a plan. It is built once, when first asked for."""

    __slots__ = ("_build", "_value")

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build: Callable[[], Any] | None = build
        self._value: Any = None

    def get(self) -> Any:
        """The value."""
        if self._build is not None:
            self._value, self._build = self._build(), None
        return self._value


def now(value: Any) -> Any:
    """The value itself, or the one that a `Deferred` stands for."""
    return value.get() if type(value) is Deferred else value


def combine(items: list[Any], build: Callable[[list[Any]], Any]) -> Any:
    """`build(items)`: at once, or as a `Deferred` if any item is one."""
    if Deferred in map(type, items):
        return Deferred(lambda: build([now(item) for item in items]))
    return build(items)
