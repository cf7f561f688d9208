"""Finds each wanted block: on a local disk, in the cache, at a peer or in a remote store."""

import errno
import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.format.files import FileRecord, spans
from ckptmgr.format.manifest import MANIFEST, MAX_MANIFEST, decode_manifest
from ckptmgr.storage.backends.os_errors import storage_error
from ckptmgr.storage.cache.entry import CachedFiles
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.progress import ByteCounter, Progress
from ckptmgr.storage.io.requests import ReadRequest, Sink
from ckptmgr.storage.io.resources import SLACK, IOResources
from ckptmgr_aio.buffers import copy_bytes
from ckptmgr_aio.cancel import check_cancelled, is_cancelled

log = logging.getLogger(__name__)

_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class _Lacking(Exception):
    """One copy cannot give a file. Errors of the sink are never wrapped in this."""

    def __init__(self, error: CheckpointError) -> None:
        self.error = error


class Copies:
    """The places that hold one checkpoint, and what a reader has learnt about them."""

    def __init__(self, copies: Sequence[Replica], damaged_files: set[str]) -> None:
        self.all = list(copies)
        self._damaged_files = damaged_files
        self._down: set[int] = set()
        self._reported: dict[tuple[int, str], object] = {}

    def best_first(self) -> list[Replica]:
        """All copies. One that gave no answer comes last, so that its timeouts are paid once."""
        return sorted(self.all, key=lambda copy: id(copy) in self._down)

    def damaged(self) -> list[Replica]:
        """The copies in which a read has found a file damaged or missing."""
        found = {copy for copy, name in list(self._reported) if name}
        return [copy for copy in self.all if id(copy) in found]

    def failed(self, copy: Replica, name: str, error: CheckpointError) -> None:
        """Note that `copy` could not give a file."""
        outage = isinstance(error, StorageError)
        if outage:
            self._down.add(id(copy))
        else:
            self._damaged_files.add(copy.backend.url_of(copy.path(name)))
        key = id(copy), "" if outage else name
        mine = object()
        if self._reported.setdefault(key, mine) is mine and len(self.all) > 1:
            log.warning("%s. Looking in the other copies.", str(error).rstrip("."))


def verdict(problems: Sequence[tuple[Replica, CheckpointError]]) -> CheckpointError:
    """What it means that every copy has failed. It is damage only if all of them answered."""
    for copy, error in problems:
        # NFS calls a file stale once another machine has removed it.
        if isinstance(error, OSError) and (error.errno != errno.ESTALE or _still_there(copy)):
            return error
    for copy, error in problems:
        if _still_there(copy):
            return error
    return CheckpointNotFoundError(f"{problems[0][0].url} was removed while it was being read")


def _still_there(copy: Replica) -> bool:
    try:
        data = copy.backend.read(copy.path(MANIFEST), 0, MAX_MANIFEST + 1)
    except FileNotFoundError:
        return False
    with suppress(CheckpointError):
        return decode_manifest(data, copy.url).id == copy.manifest.id
    return True


def missing_file(where: str, name: str) -> CorruptCheckpointError:
    """The error for a file that the manifest leads to, and that is not there."""
    return CorruptCheckpointError(f"{where}/{name} is missing")


class Fetcher:
    """Does the jobs of one read, from any number of threads."""

    def __init__(
        self,
        resources: IOResources,
        progress: Progress,
        copies: Copies,
        slot: CachedFiles | None,
        sink: Sink,
        share: bool,
    ) -> None:
        self._resources = resources
        self._progress = progress
        self._copies = copies
        self._slot = slot
        self._sink = sink
        self._share = share

    def get(self, request: ReadRequest, *, wait: bool) -> None:
        """Hand all of `request` to the sink. Without `wait`, leave what a peer is fetching."""
        problems = []
        for copy in self._copies.best_first():
            try:
                root = copy.backend.local_path
                if root is not None:
                    self._from_disk(
                        request, root / copy.path(request.record.name), copy.url, "read"
                    )
                elif not self._from_remote(request, copy, wait):
                    return
                if not request.missing:
                    return
                error: CheckpointError = request.damage or missing_file(
                    copy.url, request.record.name
                )
            except _Lacking as lacking:
                error = lacking.error
                # A request that was given up says nothing about its copy.
                if is_cancelled():
                    raise error from None
            self._copies.failed(copy, request.record.name, error)
            problems.append((copy, error))
        raise verdict(problems)

    def _from_remote(self, request: ReadRequest, copy: Replica, wait: bool) -> bool:
        """False if the rest of `request` was left to a peer."""
        self._from_cache(request)
        # A peer that is alive but stuck gets as long as one request does.
        deadline = time.monotonic() + self._resources.config.request_timeout
        while request.missing and self._slot and self._share and time.monotonic() < deadline:
            with self._slot.turn(request.key) as won:
                if won:
                    self._from_cache(request)
                    self._download(request, copy)
                    return True
            if not wait:
                return False
            check_cancelled()
            time.sleep(0.02)
        self._download(request, copy)
        return True

    def _from_cache(self, request: ReadRequest) -> None:
        if self._slot is None or not request.missing:
            return
        start, stop = request.missing[0][0], request.missing[-1][1]
        for path in self._slot.holders(request.record.name, start, stop, peers=self._share):
            with suppress(_Lacking):
                self._from_disk(request, path, "the cache", "from_cache")
            if not request.missing:
                return

    def _from_disk(self, request: ReadRequest, path: Path, where: str, kind: ByteCounter) -> None:
        record = request.record
        with ExitStack() as stack:
            with _reading(where, record):
                # Opening a pipe would wait forever.
                if not stat.S_ISREG(os.stat(path).st_mode):
                    raise _Lacking(CorruptCheckpointError(f"{where}/{record.name} is not a file"))
                file = stack.enter_context(self._resources.block_io.open(path))
            for missing in request.missing:
                for start, stop in spans(record, *missing, self._resources.chunk):
                    check_cancelled()
                    with self._resources.chunks.take(stop - start + SLACK) as buffer:
                        with _reading(where, record):
                            view = file.read(buffer, start, stop)
                        self._progress.count(
                            kind, request.offer(start, stop, view, self._sink, where)
                        )

    def _download(self, request: ReadRequest, copy: Replica) -> None:
        # Bytes can go bad on the way. Only those that are bad twice are bad in the store.
        for _ in range(2):
            for start, stop in request.missing:
                with self._resources.downloads.take(
                    0, extra=copy.backend.memory_to_read(stop - start)
                ):
                    check_cancelled()
                    self._request(request, copy, start, stop)

    def _request(self, request: ReadRequest, copy: Replica, start: int, stop: int) -> None:
        record = request.record
        with _reading(copy.url, record):
            data = memoryview(copy.backend.read(copy.path(record.name), start, stop))
        self._progress.count("downloaded", len(data))
        for at, end in spans(record, start, stop, self._resources.chunk):
            # The copy is aligned for the cache, writable for the sink, and warm for both.
            part = data[at - start : end - start]
            with self._resources.chunks.take(end - at + SLACK) as buffer:
                copy_bytes(buffer[: len(part)], part)
                request.offer(at, end, buffer[: len(part)], self._keep_and_sink, copy.url)

    def _keep_and_sink(self, record: FileRecord, offset: int, view: memoryview) -> None:
        if self._slot and self._slot.put(record.name, offset, view):
            self._progress.count("written", len(view))
        self._sink(record, offset, view)


@contextmanager
def _reading(where: str, record: FileRecord) -> Iterator[None]:
    """Tell a file that is not there, which is damage, from a store that fails, which is not."""
    try:
        yield
    except StorageError as error:
        raise _Lacking(error) from None
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in _NO_SUCH_FILE:
            raise _Lacking(missing_file(where, record.name)) from None
        raise _Lacking(storage_error("read", f"{where}/{record.name}", error)) from None
