"""Lets objects that own threads or locks start afresh in a forked child."""

import os
import weakref
from abc import ABC, abstractmethod


class ForkSafe(ABC):
    """Has `_reset` called when it is made, and again in every forked child.

    A child inherits locks in whatever state they were, and none of the threads that held them.
    """

    def __init__(self) -> None:
        self._reset()
        _living.add(self)

    @abstractmethod
    def _reset(self) -> None:
        """Build the state that belongs to one process."""


_living: weakref.WeakSet[ForkSafe] = weakref.WeakSet()


def _reset_all() -> None:
    for owner in list(_living):
        owner._reset()


os.register_at_fork(after_in_child=_reset_all)
