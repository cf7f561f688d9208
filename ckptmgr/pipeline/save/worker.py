"""The writer process: hashes, writes and uploads the staging buffer. It imports no torch."""

import logging
import logging.handlers
import mmap
import os
import queue
import signal
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from ckptmgr.errors import CheckpointError, ConfigError, StorageError
from ckptmgr.pipeline.save.compressing import to_store
from ckptmgr.pipeline.save.staging import Extent
from ckptmgr.storage.backends import Backend
from ckptmgr.storage.commit.claim import claim_visible
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Reuse
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr_aio.cancel import CancelScope

STOP = "stop"
#: The first message of the process. It must run the same code as the trainer.
READY = f"ckptmgr {sys.modules['ckptmgr'].__version__} in {os.path.realpath(__file__)}"
# How long the look for the trainer's claim is retried.
_LOOKING_SECONDS = 3.0


@dataclass(frozen=True)
class Job:
    """The files of one save, within the staging buffer.

    With `claim`, a prefix and a number, it writes only if it sees that claim of the trainer.
    """

    folder: str
    checkpoint_id: str
    extents: list[Extent]
    reuse: Reuse
    ranks: int
    claim: tuple[str, int] | None


@dataclass(frozen=True)
class Retried:
    """A request of the writer process is tried again."""

    detail: str


@dataclass(frozen=True)
class Moved:
    """The writer process is not stuck: it has begun a job, or moved more bytes."""


class _Worker:
    def __init__(self, parent: int, connection: Connection, staging: int) -> None:
        self._parent, self._connection, self._staging = parent, connection, staging
        self._memory = memoryview(b"")
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._sending = threading.Lock()
        self._progress = Progress()

    def run(self) -> None:
        if settings := self._connection.recv():
            import fsspec.config

            fsspec.config.conf.clear()
            fsspec.config.conf.update(settings[0])
        backend, config, cache, level = self._connection.recv()
        threading.Thread(target=self._listen, daemon=True).start()
        logger = logging.getLogger("ckptmgr")
        logger.setLevel(level)
        logger.addHandler(logging.handlers.QueueHandler(self))  # type: ignore[arg-type]
        backend._report_retries(lambda detail: self.put_nowait(Retried(detail)))
        transfer = Transfer(config, cache)
        self.put_nowait(READY)
        while True:
            job = self._jobs.get()
            try:
                outcome = self._write(transfer, backend, job)
            except CheckpointError as error:
                outcome = error
            except Exception as error:
                outcome = StorageError(
                    f"The writer process failed: {type(error).__name__}: {error}"
                )
            self.put_nowait(outcome)

    def put_nowait(self, message: object) -> None:
        """Send an outcome, a log record, a `Retried` or a `Moved` to the trainer."""
        with self._sending:
            self._connection.send(message)

    def _write(self, transfer: Transfer, backend: Backend, job: Job) -> Any:
        if job.claim is not None and not _sees_claim(backend, *job.claim, job.checkpoint_id):
            raise ConfigError(f"it does not see the trainer's files in {backend.url}")
        self.put_nowait(Moved())
        if (size := os.fstat(self._staging).st_size) != len(self._memory):
            self._memory = memoryview(mmap.mmap(self._staging, size))
        sources = [to_store(each.source(self._memory), each.widths) for each in job.extents]
        progress = self._progress = Progress()
        scope, to = CancelScope(self._stop.is_set), (backend, job.folder, job.checkpoint_id)
        records = scope.run(transfer.write, *to, sources, progress, job.reuse, job.ranks)
        return records, job.reuse.checks, progress.stats(), progress.damage

    def _listen(self) -> None:
        # The trainer's forked children inherit the socket, so its death may bring no end of file.
        try:
            moves = 0
            while os.getppid() == self._parent:
                if moves != self._progress.moves:
                    moves = self._progress.moves
                    self.put_nowait(Moved())
                if not self._connection.poll(0.1):
                    continue
                if isinstance(message := self._connection.recv(), Job):
                    self._stop.clear()
                    self._jobs.put(message)
                else:
                    self._stop.set()
        finally:
            os._exit(0)


def _sees_claim(backend: Backend, prefix: str, number: int, checkpoint_id: str) -> bool:
    deadline = time.monotonic() + _LOOKING_SECONDS
    try:
        scope = CancelScope(lambda: time.monotonic() > deadline)
        return scope.run(claim_visible, backend, prefix, number, checkpoint_id)
    except OSError:
        return False


def main() -> None:
    """Serve the trainer whose pid, socket and staging buffer are the arguments, until it goes."""
    # A scheduler signals every process of the job, and the trainer's last save is still to come.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    parent, connection, staging = map(int, sys.argv[1:4])
    _Worker(parent, Connection(connection), staging).run()
