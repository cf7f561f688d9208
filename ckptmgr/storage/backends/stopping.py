"""Lets an operation that failed or was interrupted call off the retries of its other threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: How often a waiting request looks, in seconds.
GLANCE = 0.25

_condition: ContextVar[Callable[[], object]] = ContextVar("stopping", default=bool)


@contextmanager
def give_up_when(condition: Callable[[], object]) -> Iterator[None]:
    """Once `condition()` is true, a request of this thread that fails or stalls raises soon.

    A request that makes progress goes on, so that cleaning up still works. The condition of an
    enclosing block holds too.
    """
    outer = _condition.get()
    token = _condition.set(lambda: outer() or condition())
    try:
        yield
    finally:
        _condition.reset(token)


def should_give_up() -> bool:
    """Whether the operation that this thread works for has ended."""
    return bool(_condition.get()())
