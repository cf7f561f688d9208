"""Helpers for the tests of ckptmgr_aio."""

import fcntl
import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings

from hypothesis import HealthCheck, settings

from ckptmgr_aio import native
from ckptmgr_aio.buffers import aligned_buffer

BLOCK = 64 * 1024
NOISE = random.Random(0).randbytes(4 << 20)

properties = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def placed(data, shift=0):
    """A copy of `data` that starts `shift` bytes after a page boundary."""
    view = aligned_buffer(len(data) + shift)[shift:]
    view[:] = data
    return view


def filler(data):
    def fill(view, offset):
        view[:] = data[offset : offset + len(view)]

    return fill


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def supports_direct(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        return False
    finally:
        (folder / "probe").unlink(missing_ok=True)
    return True


def fail_transfers(monkeypatch, code, *, direct_only=False, from_offset=0):
    """Make reads and writes fail with `code`, on both engines."""

    def check(fd, offset):
        is_direct = fcntl.fcntl(fd, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0)
        if offset >= from_offset and (is_direct or not direct_only):
            raise OSError(code, os.strerror(code))

    def failing(real):
        def call(fd, data, offset):
            check(fd, offset)
            return real(fd, data, offset)

        return call

    def submit(self, fd, write, requests, real=native.Context.submit):
        check(fd, requests[-1][2])
        return real(self, fd, write, requests)

    monkeypatch.setattr(os, "pwrite", failing(os.pwrite))
    monkeypatch.setattr(os, "preadv", failing(os.preadv))
    monkeypatch.setattr(native.Context, "submit", submit)


def record_syncs(monkeypatch):
    """A list that gets the inode of everything synced, and "replace" for each rename."""
    events = []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *a: (events.append("replace"), replace(*a)))
    return events


def succeeds_in_fork(call):
    """Whether `call` returns, in time, in a forked child."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return os.waitpid(pid, 0)[1] == 0
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        call()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def is_interrupted(stop, call, *args):
    """Run `call` with a Ctrl-C at its `stop`th chance. False if it has fewer."""
    events, struck = itertools.count(), []

    def interrupt(frame, event, arg):
        if event in ("call", "c_return") and next(events) == stop:
            struck.append(stop)
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        call(*args)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(struck)


def run_script(source, folder):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
