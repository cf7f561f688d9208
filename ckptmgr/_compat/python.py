"""Private names of Python's standard library."""

import atexit
import concurrent.futures.thread  # noqa: F401  (see `before_threads_end`)
import threading
from collections.abc import Callable
from contextlib import suppress


def before_threads_end(hook: Callable[[], None]) -> None:
    """Call `hook` when the interpreter exits, while `concurrent.futures` still takes work.

    These hooks run in reverse order. That module registers its own on import, so it comes later.
    Plain `atexit`, the fallback, runs after it, when the cloud drivers can no longer use its pools.
    """
    with suppress(RuntimeError):  # The interpreter is exiting already.
        getattr(threading, "_register_atexit", atexit.register)(hook)
