"""File descriptors that a Ctrl-C does not leak."""

import os
import weakref


class Descriptors:
    """Owns what it opens until `close`, or until it is freed if a Ctrl-C prevents that call.

    Python runs signal handlers only in Python code. `map` makes each system call and notes it with
    no Python code in between, so a descriptor is neither lost nor closed twice.
    """

    def __init__(self) -> None:
        self._opened: list[int] = []
        self._unclosed = iter(self._opened)
        self._finalizer = weakref.finalize(self, list, map(os.close, self._unclosed))
        self._finalizer.atexit = False  # A save may still be running at exit.

    def open(self, path: str, flags: int, mode: int = 0o666) -> int:
        """`os.open`. Not to be called after `close`."""
        self._opened.extend(map(os.open, [path], [flags], [mode]))
        return self._opened[-1]

    def close(self) -> None:
        """Close all, even if one fails. A second call does nothing."""
        try:
            list(map(os.close, self._unclosed))
        except OSError:
            self.close()
            raise
        self._finalizer.detach()
