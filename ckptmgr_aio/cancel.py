"""Cooperative cancellation: the one way in which work learns that it should stop.

Whoever starts the work runs it in a `CancelScope`. Loops call `check_cancelled` between blocks.
A request that fails or stalls asks `is_cancelled`, and then gives up its retries; one that makes
progress goes on, so that cleaning up still works. The threads of `run_all` inherit the scope.
"""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

#: How often a waiting thread asks `is_cancelled`, in seconds.
POLL_SECONDS = 0.25

_current: ContextVar["CancelScope | None"] = ContextVar("cancel_scope", default=None)


class Cancelled(Exception):
    """Ends work whose scope was cancelled. The owner of the scope reports the cause instead."""


class CancelScope:
    """Cancelled once `when()` is true or raises, or once the enclosing scope is cancelled.

    `when` is called often and from any thread, so it must be cheap. If it raises, `run` raises
    that error in place of the failures that follow from it. `shield` ignores the enclosing scope.
    """

    def __init__(self, when: Callable[[], object], *, shield: bool = False) -> None:
        self._when = when
        self._outer = None if shield else _current.get()
        self._cause: Exception | None = None

    def run(self, call: Callable[..., T], *args: Any) -> T:
        """Call `call(*args)` within this scope."""
        # Not a `with` block: a Ctrl-C at its end could leave the thread in the scope for good.
        context = copy_context()
        context.run(_current.set, self)
        try:
            return context.run(call, *args)
        except Exception as error:
            raise self._cause or error  # noqa: B904
        finally:
            # Its traceback leads back here, and the cycle would keep the caller's memory alive.
            self._cause = None

    def _is_cancelled(self) -> bool:
        try:
            if self._cause is not None or self._when():
                return True
        except Exception as error:
            self._cause = error
            return True
        return self._outer is not None and self._outer._is_cancelled()


def is_cancelled() -> bool:
    """Whether the work of this thread should stop."""
    scope = _current.get()
    return scope is not None and scope._is_cancelled()


def check_cancelled() -> None:
    """Raise `Cancelled` if the work of this thread should stop."""
    if is_cancelled():
        raise Cancelled
