"""File descriptors that no Ctrl-C can lose."""

import os
import weakref


class Descriptors:
    """Owns what it opens, until `close`.

    Ctrl-C can also strike just before the block that would call `close`, or as that call begins.
    For those cases only, the descriptors go with the last reference to this object.
    """

    def __init__(self) -> None:
        self._open: list[int] = []
        self._last_resort = weakref.finalize(self, _close_all, self._open)
        self._last_resort.atexit = False  # A save may still be running then.

    def open(self, path: str, flags: int, mode: int = 0o666) -> int:
        """`os.open`."""
        # A signal that comes during a call is raised as the call returns, and its result is lost.
        # Here the result is stored before any Python code runs.
        self._open.extend(map(os.open, [path], [flags], [mode]))
        return self._open[-1]

    def close(self) -> None:
        """Close all, even if one fails. A second call does nothing."""
        _close_all(self._open)
        self._last_resort.detach()

    def __enter__(self) -> "Descriptors":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_all(fds: list[int]) -> None:
    if fds:
        fd = fds[-1]
        del fds[-1]  # Not `pop`, which is a call.
        try:
            os.close(fd)
        finally:
            _close_all(fds)
