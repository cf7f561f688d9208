"""Copies checkpoints between stores: verified, atomic, and the same to the byte."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from ckptmgr.config import read_config
from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.retention import as_number
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.catalog import Slot
from ckptmgr.storage.claim import claim_owner
from ckptmgr.storage.finding import lone_slot, number_in_name
from ckptmgr.storage.layout import ALIVE, CLAIM
from ckptmgr.storage.meter import Meter
from ckptmgr.storage.removal import remove_tmp
from ckptmgr.storage.run import Run
from ckptmgr.storage.transfer import Transfer

logger = logging.getLogger(__name__)


class ConflictError(StorageError):
    """The target holds something else under the number, and trying again will not change that."""


def copy_checkpoints(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    number: int | Checkpoint | None = None,
    prefix: str = "checkpoint",
    source_options: Mapping[str, Any] | None = None,
    target_options: Mapping[str, Any] | None = None,
    source_backend: str | None = None,
    target_backend: str | None = None,
    config: Any = None,
    progress: bool = False,
) -> list[Checkpoint]:
    """Copy a run, its checkpoint `number`, or one checkpoint's folder into the run `target`.

    Returns the checkpoints that it copied, oldest first; those already there are skipped. Each
    keeps its number, its id and its pin. A folder whose name has no number gets the next one.
    A damaged checkpoint raises, once the others are copied.
    """
    config = read_config(config)
    number = None if number is None else as_number(number)
    with ExitStack() as stack:
        origin, run = (
            stack.enter_context(closing(Run(backend, prefix, config)))
            for backend in (
                open_backend(
                    source, storage_options=source_options, backend=source_backend, config=config
                ),
                open_backend(
                    target, storage_options=target_options, backend=target_backend, config=config
                ),
            )
        )
        transfer = stack.enter_context(closing(Transfer(config)))
        if not origin.catalog.names(run_only=False).is_checkpoint:
            return _copy_run(origin, run, number, transfer, progress)
        slot, named = lone_slot(origin.backend), number_in_name(origin.backend.url)
        if number is not None and number != named:
            raise ConfigError(f"{slot.path} is one checkpoint's folder. Leave the number out")
        if named is None:
            return _copy_unnumbered(slot, run, transfer, progress)
        return _copy_all([slot], run, transfer, progress, may_vanish=False)


def copy_one(
    source: Slot, target: Run, number: int | None, transfer: Transfer, meter: Meter
) -> Checkpoint:
    """Commit the bytes of `source` in `target`, under `number` or else the next one."""
    stored = source.stored
    if stored is None or source.status != "ok":
        raise source.error()
    reader = transfer.reader([stored], meter)
    records = reader.files()
    claim = target.claim(stored.manifest.id, number=number)
    try:
        sources = [reader.source(record) for record in records]
        transfer.write(target.backend, claim.folder, claim.id, sources, meter)
        sizes = {record.name: record.size for record in records}
        return claim.publish(stored.manifest_bytes, sizes, pinned=source.pinned)
    except BaseException:
        claim.abandon()
        raise


def is_there(source: Slot, there: Slot) -> bool:
    """Whether `there` is a copy of `source`. Raises if it is something else."""
    if not there.exists:
        return False
    if there.checkpoint is None or there.status != "ok":
        raise ConflictError(
            f"{there.path} cannot be read, and is never overwritten: {there.reason}. "
            "Delete it to have it copied again"
        )
    if source.checkpoint is not None and source.checkpoint.id != there.checkpoint.id:
        raise ConflictError(
            f"{there.path} is another checkpoint than {source.path}: its id is "
            f"{there.checkpoint.id}, not {source.checkpoint.id}. It is never overwritten. "
            "Delete it, or choose another place"
        )
    return True


def complete(source: Slot, there: Slot, target: Run) -> None:
    """Do for a copy that is there what is left: carry the pin, and release a killed claim."""
    if source.pinned and not there.pinned:
        target.pin(there.number)
    if there.claimed and there.checkpoint and not there.condemned:
        owner = claim_owner(target.backend, target.catalog.layout.tmp(there.number))
        if owner == there.checkpoint.id:
            remove_tmp(target.catalog, there.number, {CLAIM, ALIVE})


def _copy_run(
    origin: Run, target: Run, number: int | None, transfer: Transfer, progress: bool
) -> list[Checkpoint]:
    if number is not None:
        return _copy_all([origin.catalog.look(number)], target, transfer, progress, False)
    # A live run may prune all that was listed. Then what has replaced it is copied.
    while slots := [slot for slot in origin.survey() if slot.exists]:
        try:
            return _copy_all(slots, target, transfer, progress, may_vanish=True)
        except CheckpointNotFoundError:
            continue
    raise CheckpointNotFoundError(
        f"There is no checkpoint named {origin.prefix}.<number> in {origin.backend.url}. "
        "Check the path and the prefix"
    )


def _copy_unnumbered(
    slot: Slot, target: Run, transfer: Transfer, progress: bool
) -> list[Checkpoint]:
    if slot.checkpoint is None or slot.status != "ok":
        raise slot.error()
    for there in target.survey():
        if there.status == "ok" and there.checkpoint and there.checkpoint.id == slot.checkpoint.id:
            complete(slot, there, target)
            return []
    return [copy_one(slot, target, None, transfer, Meter(progress))]


def _copy_all(
    slots: Sequence[Slot], target: Run, transfer: Transfer, progress: bool, may_vanish: bool
) -> list[Checkpoint]:
    """Newest first, so that a copy that is cut short has what a resume wants."""
    names = target.catalog.names()
    pairs = list(zip(slots, target.catalog.look_all([s.number for s in slots], names), strict=True))
    # Every conflict is found before anything is written.
    present = {s.number for s, there in pairs if s.status == "ok" and is_there(s, there)}
    total = sum(s.checkpoint.nbytes for s in slots if s.checkpoint and s.number not in present)
    meter, copied, vanished = Meter(progress), [], 0
    failure: CheckpointError | None = None
    with meter.bar("Copying", total):
        for slot, there in reversed(pairs):
            try:
                if slot.number in present:
                    _check_sizes(there, transfer)
                    complete(slot, there, target)
                elif slot.status == "ok":
                    copied.append(copy_one(slot, target, slot.number, transfer, meter))
                else:
                    logger.warning("Cannot copy checkpoint %d: %s", slot.number, slot.error())
                    failure = failure or slot.error()
            except CorruptCheckpointError as error:
                logger.warning("Cannot copy checkpoint %d: %s", slot.number, error)
                failure = failure or error
            except CheckpointNotFoundError:
                vanished += 1
                if not may_vanish or vanished == len(pairs):
                    raise
    if failure is not None:
        raise failure
    return copied[::-1]


def _check_sizes(slot: Slot, transfer: Transfer) -> None:
    """Another tool may have been cut short after it had copied the manifest."""
    if slot.stored is not None:
        transfer.reader([slot.stored], Meter()).check_sizes()
