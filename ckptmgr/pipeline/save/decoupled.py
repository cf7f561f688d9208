"""The trainer's side of the writer process, which stores shards from the staging buffer."""

import copy
import errno
import logging
import math
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ckptmgr.config import MIB
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.save.commit import Commit
from ckptmgr.pipeline.save.reachability import (
    check_reachable,
    doubt_about,
    fsspec_settings,
    inheritance,
)
from ckptmgr.pipeline.save.staging import Extent, StagingBuffer
from ckptmgr.pipeline.save.worker import READY, STOP, Job, Moved, Retried
from ckptmgr.storage.backends import Backend
from ckptmgr_aio.cancel import Cancelled, check_cancelled, is_cancelled
from ckptmgr_aio.forks import Creator, no_forks

logger = logging.getLogger(__name__)

#: A smaller snapshot costs the training too little to pay for a process.
LARGE = 128 * MIB
# Not multiprocessing: its spawn runs the script's main module again, and its fork is unsafe.
_START = (
    "import sys; sys.path[:] = sys.argv[4:]; import ckptmgr.pipeline.save.worker as w; w.main()"
)
# How long a save waits for a process that is starting. Then threads store that one save.
_START_SECONDS = 5.0
# The same for its first look at the store. No timeout covers a driver's search for credentials.
_CONNECT_SECONDS = 15.0
_MOST_FAILURES = 3
# Faults of the store or the network, which threads would meet too, after retries of their own.
_OF_THE_STORE = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ETIMEDOUT)


class WriterProcess:
    """Gives shards to the writer process, which starts at the first save that uses it.

    With `writer.decoupled` true it takes every async save, and its failure is the save's. If that
    is unset it takes the large ones, and leaves to the caller any that it fails to store.
    """

    def __init__(self, context: Context, backend: Backend, staging: StagingBuffer) -> None:
        self._context, self._backend, self._staging = context, backend, staging
        self._is_required = context.config.writer.decoupled is True
        self._child: _Child | None = None
        self._failures = 0
        self._nbytes = 0

    def prepare(self, nbytes: int, may_pin: bool) -> None:
        """Called in the stall, before a snapshot of `nbytes`.

        Fresh shared memory is several times slower to touch than private memory, so as a rule the
        first snapshot moves there later. Memory that gets pinned for a device had better not move.
        """
        self._nbytes = nbytes
        if self._is_required:
            check_reachable(self._backend)
            self._staging.share(nbytes, keep=False)
        elif may_pin and self._is_chosen():
            with suppress(OSError):
                self._staging.share(nbytes, keep=False)

    def write(self, extents: list[Extent], commit: Commit) -> bool:
        """Store the files of the staging buffer, or return False. No write outlives this."""
        if self._is_required:
            self._write(self._running(), extents, commit)
            return True
        # Once the main thread has ended, there is no training to protect.
        if not self._is_chosen() or not threading.main_thread().is_alive():
            return False
        try:
            child = self._running()
            self._staging.share(self._nbytes, keep=True, moved=lambda: commit.progress.advance(0))
            if not child.is_ready_within(_START_SECONDS):
                return False
        except Exception as error:
            check_cancelled()
            self._give_up(error)
            return False
        try:
            self._write(child, extents, commit)
        except Exception as error:
            if is_cancelled() or (isinstance(error, OSError) and error.errno in _OF_THE_STORE):
                raise
            self._give_up(error)
            self._discard(extents, commit)
            return False
        self._failures = 0
        return True

    def close(self) -> int | None:
        """End the process, and give its exit status."""
        child, self._child = self._child, None
        return None if child is None else child.end()

    def _is_chosen(self) -> bool:
        writer = self._context.config.writer
        if writer.decoupled is False or writer.type == "mock":
            return False
        if self._nbytes < LARGE or self._failures >= _MOST_FAILURES:
            return False
        if doubt := doubt_about(self._backend):
            logger.debug("No writer process for %s: %s", self._backend.url, doubt)
        return not doubt

    def _give_up(self, error: Exception) -> None:
        self._failures += 1
        self.close()
        logger.info("Threads store this save, since the writer process failed: %r", error)

    def _discard(self, extents: list[Extent], commit: Commit) -> None:
        # One may be a link, and a write through it would change the previous checkpoint.
        for extent in extents:
            self._backend.remove(f"{commit.folder}/{extent.name}")
        if (cache := self._context.cache) is not None:
            cache.discard(commit.checkpoint_id)

    def _running(self) -> "_Child":
        # The program may have renewed its credentials, or given up privileges.
        settings = fsspec_settings(self._backend)
        inherited = [] if self._is_required else inheritance(self._backend)
        if (child := self._child) is not None:
            if child.process.poll() is not None:
                level = logging.WARNING if self._is_required else logging.INFO
                logger.log(level, "The writer process died while idle; restarting")
            elif self._is_required or child.began_with == (settings, inherited):
                return child
            self.close()
        try:
            child = self._child = _Child(self._staging.descriptor, is_quiet=not self._is_required)
            try:
                child.began_with = copy.deepcopy(settings), inherited
                child.connection.send(settings)
            except (pickle.PicklingError, TypeError, AttributeError):
                child.connection.send([])
            level = logging.getLogger("ckptmgr").getEffectiveLevel()
            child.connection.send((self._backend, self._context.config, self._context.cache, level))
        except (OSError, RuntimeError, ValueError) as error:
            self.close()
            raise StorageError(f"The writer process cannot be started: {error}") from error
        return child

    def _write(self, child: "_Child", extents: list[Extent], commit: Commit) -> None:
        is_trusted = self._is_required or child.sees_the_store
        claim = None if is_trusted else (self._context.prefix, commit.number)
        ranks = commit.collective.size
        job = Job(commit.folder, commit.checkpoint_id, extents, commit.reuse, ranks, claim)
        try:
            child.connection.send(job)
            outcome = self._await(child, commit, math.inf if is_trusted else _CONNECT_SECONDS)
        except (EOFError, OSError) as error:
            raise StorageError(
                f"The writer process died (exit status {self.close()}) while it stored "
                f"{self._backend.url_of(commit.folder)}, so nothing was committed. "
                "Was it out of memory? The next save starts a new one."
            ) from error
        except BaseException:
            self.close()
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        child.sees_the_store = True
        records, checks, stats, damage = outcome
        commit.progress.damage += damage
        commit.reuse.checks |= checks
        commit.progress.count("written", stats.bytes_written)
        commit.progress.count("uploaded", stats.bytes_uploaded)
        commit.progress.count("reused", stats.bytes_reused)
        commit.progress.count("read", stats.bytes_read)
        commit.progress.count("downloaded", stats.bytes_downloaded)
        commit.files += records

    def _await(self, child: "_Child", commit: Commit, seconds_to_begin: float) -> Any:
        stopped: Exception | None = None
        deadline = time.monotonic() + seconds_to_begin
        while True:
            message = child.receive()
            if isinstance(message, logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            elif isinstance(message, Moved):
                commit.progress.advance(0)
                deadline = math.inf
            elif isinstance(message, Retried):
                self._context.events.emit("retried", None, message.detail)
            elif not isinstance(message, str | None):  # The only text is `READY`.
                return stopped or message
            if message is None and time.monotonic() > deadline:
                raise ConfigError(f"it has not reached the store in {seconds_to_begin:g} s")
            if stopped is None and is_cancelled():
                stopped = Cancelled()
                child.connection.send(STOP)


class _Child:
    """One writer process, and the socket to it. It is ended when this is dropped, at the latest."""

    def __init__(self, staging: int, *, is_quiet: bool) -> None:
        # `Popen` waits for the end of a pipe, which a data loader's worker that was forked
        # meanwhile would hold open for all its life.
        with no_forks:
            self.process, self.connection = _start(staging, is_quiet)
        self.began_with: object = None
        self.sees_the_store = False
        self._is_ready = False
        self._end = weakref.finalize(self, _end, Creator(), self.process, self.connection)
        self._end.atexit = False  # An exit hook may still save, and it ends with its parent anyway.

    def is_ready_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_ready and time.monotonic() < deadline:
            check_cancelled()
            if isinstance(message := self.receive(), str):
                if message != READY:
                    raise StorageError(f"It runs {message}, and the trainer {READY}")
                self._is_ready = True
        return self._is_ready

    def receive(self) -> Any:
        """The next message, or None after a moment. Raises `EOFError` if the process has died."""
        if self.connection.poll(0.1):
            return self.connection.recv()
        if self.process.poll() is not None:
            raise EOFError
        return None

    def end(self) -> int | None:
        self._end()
        return self.process.returncode


def _start(staging: int, is_quiet: bool) -> "tuple[subprocess.Popen[bytes], Connection]":
    ours, theirs = socket.socketpair()
    with ours, theirs:
        # With `socket.setdefaulttimeout` they would not block, which `Connection` needs.
        ours.setblocking(True)
        theirs.setblocking(True)
        descriptors = theirs.fileno(), staging
        output = subprocess.DEVNULL if is_quiet else None
        process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, (os.getpid(), *descriptors, *sys.path))],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the trainer to handle.
        )
        return process, Connection(ours.detach())


def _end(creator: Creator, process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    with connection:
        if creator.is_other:
            process.returncode = 0  # Not this process's child, so nothing to wait for or warn of.
            return
        try:
            process.kill()
        except PermissionError:
            # The trainer has become another user. A mere `close` is lost on a forked descriptor.
            with socket.socket(fileno=os.dup(connection.fileno())) as ours:
                ours.shutdown(socket.SHUT_RDWR)
    process.wait()
