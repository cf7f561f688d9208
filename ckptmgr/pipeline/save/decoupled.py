"""The trainer's side of the writer process, which stores shards from the staging buffer."""

import logging
import os
import pickle
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.save.commit import Commit
from ckptmgr.pipeline.save.staging import Extent, StagingBuffer
from ckptmgr.pipeline.save.worker import STOP, Job, Retried
from ckptmgr.storage.backends import Backend
from ckptmgr_aio.cancel import Cancelled, is_cancelled

# Not multiprocessing: its spawn runs the script's main module again, and its fork is unsafe.
_START = "from ckptmgr.pipeline.save.worker import main; main()"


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


class WriterProcess:
    """The writer process. It starts at the first save, and at the next one if it died."""

    def __init__(self, context: Context, backend: Backend, staging: StagingBuffer) -> None:
        self._context, self._backend, self._staging = context, backend, staging
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def write(self, extents: list[Extent], commit: Commit) -> None:
        """Store files of the staging buffer. No write outlives this."""
        if self._running is not None and self._running[0].poll() is not None:
            logging.getLogger(__name__).warning("The writer process died while idle; restarting")
            self.close()
        try:
            process, connection = self._running or self._start()
            connection.send(Job(commit.folder, commit.checkpoint_id, extents, commit.reuse))
            outcome = self._await(process, connection)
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
        records, checks, stats, damage = outcome
        commit.progress.damage += damage
        commit.reuse.checks |= checks
        commit.progress.count("written", stats.bytes_written)
        commit.progress.count("uploaded", stats.bytes_uploaded)
        commit.progress.count("reused", stats.bytes_reused)
        commit.progress.count("read", stats.bytes_read)
        commit.progress.count("downloaded", stats.bytes_downloaded)
        commit.files += records

    def close(self) -> int | None:
        """End the process, and give its exit status."""
        if self._running is None:
            return None
        (process, connection), self._running = self._running, None
        connection.close()
        process.kill()
        return process.wait()

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            descriptors = theirs.fileno(), self._staging.descriptor
            process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (os.getpid(), *descriptors))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the trainer to handle.
            )
            self._running = process, Connection(ours.detach())
        level = logging.getLogger("ckptmgr").getEffectiveLevel()
        self._running[1].send((self._backend, self._context.config, self._context.cache, level))
        return self._running

    def _await(self, process: "subprocess.Popen[bytes]", connection: Connection) -> Any:
        stopped: Exception | None = None
        while True:
            if connection.poll(0.1):
                message = connection.recv()
                if isinstance(message, logging.LogRecord):
                    logging.getLogger(message.name).handle(message)
                elif isinstance(message, Retried):
                    self._context.events.emit("retried", None, message.detail)
                else:
                    return stopped or message
            elif process.poll() is not None:
                raise EOFError
            if stopped is None and is_cancelled():
                stopped = Cancelled()
                connection.send(STOP)
