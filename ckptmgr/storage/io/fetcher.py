"""Serves a request from the first sources that have its blocks, and says why if none has."""

import errno
import logging
from collections.abc import Sequence
from contextlib import suppress

from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.format.manifest import MANIFEST, MAX_MANIFEST, PART, decode_manifest
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.names import UNCONFIRMED
from ckptmgr.storage.catalog.replica import LonePartError, Replica
from ckptmgr.storage.io.block_sources import BlockSource, Postponed, Unavailable, missing_file
from ckptmgr.storage.io.requests import ReadRequest
from ckptmgr_aio.cancel import is_cancelled

log = logging.getLogger(__name__)


class Copies:
    """The replicas of one checkpoint, and which of them a reader found down."""

    def __init__(self, copies: Sequence[Replica]) -> None:
        self.all = list(copies)
        self._down: set[int] = set()
        self._warned: dict[tuple[int, str], object] = {}

    def best_first(self) -> list[Replica]:
        """All copies. One that gave no answer comes last, so that its timeouts are paid once."""
        return sorted(self.all, key=self.is_down)

    def is_down(self, copy: Replica | None) -> bool:
        """Whether `copy` has failed to answer."""
        return id(copy) in self._down

    def failed(self, copy: Replica, name: str, error: CheckpointError) -> None:
        """Note that `copy` could not give a file."""
        outage = isinstance(error, StorageError)
        if not outage and copy.is_elsewhere(name):
            return
        if outage:
            self._down.add(id(copy))
        else:
            copy.damage.files.add((copy.folder, name))
        key = id(copy), "" if outage else name
        mine = object()
        if self._warned.setdefault(key, mine) is mine and len(self.all) > 1:
            log.warning("%s. Looking in the other copies.", str(error).rstrip("."))


def fetch(request: ReadRequest, sources: Sequence[BlockSource], copies: Copies) -> None:
    """Ask each source for what `request` still lacks, until it is complete or postponed."""
    problems = []
    for source in sorted(sources, key=lambda source: copies.is_down(source.replica)):
        error = None
        try:
            source.fetch(request)
        except Postponed:
            request.postponed = True
            return
        except Unavailable as failure:
            error = failure.error
            # A request that was given up says nothing about its copy.
            if is_cancelled():
                raise error from None
        if not request.missing:
            return
        if copy := source.replica:
            error = error or request.damage or missing_file(copy.url, request.record.name)
            if copy.is_elsewhere(request.record.name):
                error = not_in_part(copy, request.record.name)
            copies.failed(copy, request.record.name, error)
            problems.append((copy, error))
    raise verdict(problems)


def verdict(problems: Sequence[tuple[Replica, CheckpointError]]) -> CheckpointError:
    """The error to raise when every copy has failed. It is damage only if all of them answered."""
    for copy, error in problems:
        # NFS calls a file stale once another machine has removed it.
        if isinstance(error, OSError) and (error.errno != errno.ESTALE or _still_there(copy)):
            return error
    for copy, error in problems:
        if _still_there(copy):
            return error
    return CheckpointNotFoundError(f"{problems[0][0].url} was removed while it was being read")


def not_in_part(copy: Replica, name: str) -> CorruptCheckpointError:
    """The error for a file that a part does not hold, and that no other source gave."""
    if copy.spread is not None:
        return CorruptCheckpointError(
            f"No node of this job has an intact {copy.url}/{name}. If a node that saved it is "
            "only away, restart with that one"
        )
    lack = f"{copy.url} is a part of a node-local checkpoint, and lacks {name}"
    root = copy.backend.local_path
    if root is not None and (root / copy.path(UNCONFIRMED)).exists():
        return CorruptCheckpointError(f"{lack}. Its save did not finish")
    return LonePartError(
        f"{lack}. Resume with node_local=True on the nodes that have the other parts, copy all "
        "parts into one folder, or read a mirror by its own path"
    )


def _still_there(copy: Replica) -> bool:
    # The parts of a job go only within a collective call, so never during its resume.
    manifest = copy.path(copy.manifest_name)
    return copy.spread is not None or is_still_there(copy.backend, manifest, copy.manifest.id)


def is_still_there(backend: Backend, manifest: str, checkpoint_id: str) -> bool:
    """Whether the file `manifest` has been neither removed nor replaced by another checkpoint's."""
    try:
        data = backend.read(manifest, 0, MAX_MANIFEST + 1)
    except FileNotFoundError:
        may_be_part = backend.local_path is not None and manifest.endswith(MANIFEST)
        part = manifest.removesuffix(MANIFEST) + PART
        return may_be_part and is_still_there(backend, part, checkpoint_id)
    with suppress(CheckpointError):
        return decode_manifest(data, manifest).id == checkpoint_id
    return True
