"""Whether a second process could open a store, and would do there what this one does."""

import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path, PurePath

from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends import Backend

# Any other backend or driver may count on state that only the trainer's process has.
_SELF_CONTAINED = {
    f"ckptmgr.storage.backends.{name}"
    for name in ("disk", "mount", "s3", "gcs", "azure", "sftp", "webdav", "ftp")
}


def check_reachable(backend: Backend) -> None:
    """Raise unless another process can open the same store."""
    problem = None
    if backend.url.startswith("memory:"):
        problem = "a memory:// store lives in this process alone"
    elif type(backend).__module__ == "__main__":
        problem = "its backend is defined in the main script, which that process does not run"
    else:
        try:
            pickle.dumps(backend)
        except (pickle.PicklingError, TypeError, AttributeError):
            problem = "its backend or its storage_options cannot be pickled"
    if problem:
        raise ConfigError(f"writer.decoupled needs a second process on {backend.url}: {problem}")


def doubt_about(backend: Backend) -> str | None:
    """Why not to use a second process that the user did not ask for, or None."""
    if not hasattr(os, "memfd_create"):
        return "this system has no anonymous memory files"
    # In a frozen or an embedded interpreter, the executable is the user's program.
    name = os.path.basename(sys.executable or "").lower()
    if getattr(sys, "frozen", False) or not name.startswith(("python", "pypy")):
        return "this program does not run in a plain Python interpreter"
    if type(backend).__module__ not in _SELF_CONTAINED:
        return "its backend or driver is not one of ckptmgr's own"
    options = getattr(backend, "_options", {})
    if backend.local_path is None and not _is_plain([options]):
        return "its storage_options hold an object"
    if options.get("token") == "browser":
        return "the user would be asked to log in again"
    if not _is_plain(fsspec_settings(backend)):
        return "fsspec's settings hold an object"
    return None


def fsspec_settings(backend: Backend) -> list[object]:
    """The defaults that a program may have given fsspec's drivers, if the store could use any."""
    module = sys.modules.get("fsspec.config")
    return [module.conf] if module is not None and backend.local_path is None else []


def inheritance(backend: Backend) -> list[object]:
    """What a process takes from this one when it starts, and what decides how it stores files."""
    found: list[object] = [os.getuid(), os.geteuid(), os.getegid(), os.getgroups()]
    with suppress(OSError):  # `os.umask` cannot read the mask without changing it for all threads.
        status = Path("/proc/self/status").read_bytes().splitlines()
        found += [line for line in status if line.startswith(b"Umask:")]
    # The variables may hold credentials.
    return found if backend.local_path else [*found, dict(os.environ)]


def _is_plain(value: object) -> bool:
    """Whether a copy of `value` is as good as `value`, unlike that of a session or a token."""
    if isinstance(value, dict):
        return type(value) is dict and _is_plain([*value, *value.values()])
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(_is_plain, value))
    return type(value) in (str, bytes, int, float, bool, type(None)) or isinstance(value, PurePath)
