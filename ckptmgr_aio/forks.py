"""The one way to survive a fork: derive from `ForkSafe`."""

import ctypes
import os
import threading
import weakref


class Creator:
    """The process that made this object.

    A forked child inherits files, claims and connections that remain the parent's: check
    `is_other` before using them or cleaning them up.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_other(self) -> bool:
        # Not a flag that the hook below sets: a signal handler can run before the hook does.
        return self._pid != os.getpid()


class ForkSafe:
    """An object that knows its `Creator`, and can rebuild its state in a forked child.

    A child inherits locks in whatever state they were, and none of the threads that held them:
    make both in `_reset`.
    """

    def __init__(self) -> None:
        self._creator = Creator()
        self._reset()
        _living.add(self)

    def _reset(self) -> None:
        """Build the state of one process. Called by `__init__`, and in each forked child."""


def keep_forever(value: object) -> None:
    """Never free `value`, even at exit. In a child, its cleanup would harm the parent."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


_living: weakref.WeakSet[ForkSafe] = weakref.WeakSet()


def _reset_all() -> None:
    for owner in list(_living):  # The list keeps each alive until it is reset.
        owner._reset()


os.register_at_fork(after_in_child=_reset_all)

#: No other thread forks while this is held. For descriptors that a child must never inherit.
no_forks = threading.RLock()
# The lock's own methods, since a Ctrl-C could strike within a function of ours.
os.register_at_fork(
    before=no_forks.acquire, after_in_parent=no_forks.release, after_in_child=no_forks.release
)
