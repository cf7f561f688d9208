"""Lets an operation that failed or was interrupted call off the retries of its other threads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from ckptmgr_aio.pool import Pool

T = TypeVar("T")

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


def run_requests(pool: "Pool", jobs: Iterable[Callable[[], T]], limit: int) -> list[T]:
    """`run_all`, but after a failure or a Ctrl-C the other jobs wait out no outage."""
    from ckptmgr_aio.pool import run_all

    ended: list[bool] = []
    outer = _condition.get()

    def run(job: Callable[[], T]) -> T:
        with give_up_when(lambda: ended or outer()):
            return job()

    calls = [partial(run, job) for job in jobs]
    return run_all(pool, calls, limit=limit, call_off=lambda _: ended.append(True))


def should_give_up() -> bool:
    """Whether the operation that this thread works for has ended."""
    return bool(_condition.get()())
