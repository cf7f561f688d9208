"""Proves that the writer of a claim is dead, without waiting for its heartbeat to grow stale.

A process id says something only within one boot of one machine and one PID namespace, and it is
given out again. So a claim records all of these, and when its process started. On a machine's own
disk the writer also holds a lock, which the kernel releases whatever container it ran in.
Whatever cannot be proved counts as alive: another host, a claim without these fields, no `/proc`.
"""

import fcntl
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptmgr.storage.backends.base import Backend
from ckptmgr_aio.forks import ForkSafe

# File systems that one kernel mounts at a time, so that its locks are the only ones.
_LOCAL = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs"})


def this_writer(backend: Backend) -> dict[str, Any]:
    """What a claim in `backend` records of this process."""
    writer: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid()}
    with suppress(OSError, ValueError, LookupError):
        writer |= {"space": _pid_space(), "started": _status(os.getpid())[0]}
    return writer | {"locks": _is_local_disk(backend)}


def is_dead(backend: Backend, path: str, claim: Mapping[str, Any]) -> bool:
    """Whether the writer of the claim file `path`, which has begun to write, is provably gone."""
    if claim.get("host") != socket.gethostname():
        return False
    try:
        if claim.get("locks") is True and backend.local_path and _is_local_disk(backend):
            with open(backend.local_path / path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
            return True
        return claim["space"] == _pid_space() and _has_ended(claim["pid"], claim["started"])
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        return False


class WriterLock(ForkSafe):
    """A shared lock on a claim's file, from before the first write until the claim ends."""

    _descriptor: int | None = None

    def __init__(self, backend: Backend, path: str) -> None:
        super().__init__()
        if backend.local_path and _is_local_disk(backend):
            with suppress(OSError):  # The claim is gone, and the next step says so.
                self._descriptor = os.open(backend.local_path / path, os.O_RDONLY)
                fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def _reset(self) -> None:
        self.close()  # A forked child, such as a loader's worker, may outlive the writer.

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def _has_ended(pid: int, started: int) -> bool:
    if pid <= 0:
        return False
    try:
        os.kill(pid, 0)  # Unlike `/proc`, this hides no other user's process. It sends nothing.
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    start, is_zombie = _status(pid)
    return start != started or is_zombie


def _status(pid: int) -> tuple[int, bool]:
    """When the process started, in ticks since the boot, and whether all its threads have ended."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[19]), fields[0] == b"Z" and int(fields[17]) <= 1


def _pid_space() -> str:
    """Names the processes whose ids and start times mean the same as this one's."""
    if os.readlink("/proc/self") != str(os.getpid()):
        raise ValueError("/proc shows another PID namespace")
    names = [Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
    names.append(os.readlink("/proc/self/ns/pid"))
    with suppress(FileNotFoundError):  # Linux has had time namespaces since 5.6.
        names.append(os.readlink("/proc/self/ns/time"))
    return " ".join(names)


def _is_local_disk(backend: Backend) -> bool:
    if (root := backend.local_path) is None or not backend.renames:
        return False
    with suppress(OSError, StopIteration):
        device = next(path for path in (root, *root.parents) if path.exists()).stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n"):
            mount, _, kind = line.partition(" - ")
            if mount.split(" ")[2:3] == [number]:
                return kind.partition(" ")[0] in _LOCAL
    return False
