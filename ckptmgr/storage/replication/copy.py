"""Copies checkpoints between stores: verified, atomic, and byte for byte."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from ckptmgr.config import read_config
from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedFormatError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.storage.backends.paths import Location, Options, normalize_url
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.names import ALIVE, CLAIM, number_in_name
from ckptmgr.storage.commit.claim import claim_owner
from ckptmgr.storage.commit.removal import remove_tmp
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.replication.merging import carry
from ckptmgr.storage.run.run import Run, open_run
from ckptmgr.storage.run.scores import write_records
from ckptmgr.storage.run.space import make_room, with_room
from ckptmgr_aio.forks import ForkSafe

logger = logging.getLogger(__name__)


class ConflictError(StorageError):
    """The target holds something else under the number, and trying again will not change that."""


def copy_checkpoints(
    source: Location,
    target: Location,
    *,
    number: int | Checkpoint | None = None,
    prefix: str = "checkpoint",
    source_options: Options | None = None,
    target_options: Options | None = None,
    source_backend: str | None = None,
    target_backend: str | None = None,
    config: Any = None,
    progress: bool = False,
) -> list[Checkpoint]:
    """Copy a run, its checkpoint `number`, or one checkpoint's folder into the run `target`.

    Returns the checkpoints that it copied, oldest first; those already there are skipped. Each
    keeps its number, its id, its pin and its late metrics. A folder whose name has no number gets
    the next one. A damaged checkpoint raises, once the others are copied. A `target` such as
    `dst/checkpoint.3` takes one checkpoint, which becomes number 3 of the run `dst`.
    """
    config = read_config(config)
    with (
        open_run(source, prefix, source_options, source_backend, config) as source_run,
        open_run(target, prefix, target_options, target_backend, config) as run,
        closing(Transfer(config)) as transfer,
    ):
        copier, selection = Copier(run, transfer), source_run.select(number, or_folder=True)
        if place := _place_in_run(target, run, takes_one=not selection.falls_back):
            with open_run(place[0], prefix, target_options, target_backend, config) as parent:
                entry = replace(selection.choose().best, number=place[1])
                return _copy_all([entry], Copier(parent, transfer), progress, may_vanish=False)
        if selection.falls_back:
            return _copy_run(source_run, copier, progress)
        entry = selection.choose().best
        if number is None and number_in_name(entry.path) is None:
            return _copy_unnumbered(entry, copier, progress)
        return _copy_all([entry], copier, progress, may_vanish=False)


class Copier(ForkSafe):
    """Commits copies in `target`. A file that an earlier copy there holds is not sent again.

    It reuses files as a save does, and each copy counts as one save towards `reverify_every`.
    What the target held before this copier's first copy is reused only if it `trusts_target`.
    """

    def __init__(self, target: Run, transfer: Transfer, *, trusts_target: bool = False) -> None:
        self.target = target
        self._transfer = transfer
        self._trusts_target = trusts_target
        super().__init__()

    def _reset(self) -> None:
        #: Its copy with the highest number, and its most recent one. A new checkpoint resembles
        #: the first, and an older one that it catches up on resembles the second.
        self._made: dict[int, Previous] = {}

    def copy(
        self,
        source: CatalogEntry,
        number: int | None,
        progress: Progress,
        free: Callable[[], bool] | None = None,
    ) -> Checkpoint:
        """Commit the bytes of `source` under `number`, or else under the next one.

        If the target is full, it tries again once `free` has made room: by default, by collecting.
        """
        copy = partial(self._copy, source, number, progress)
        return with_room(self.target, copy, free or partial(make_room, self.target))

    def _copy(self, source: CatalogEntry, number: int | None, progress: Progress) -> Checkpoint:
        replica, target = source.open(), self.target
        if (damage := target.catalog.damage).forbids_reuse:
            damage.forbids_reuse, self._trusts_target, self._made = False, False, {}
        reader = self._transfer.reader([replica], progress)
        records = reader.files()
        reuse = Reuse(self._previous(source.number) if target.config.incremental else None)
        claim = target.claim(replica.manifest.id, number=number)
        try:
            sources = [reader.source(record) for record in records]
            self._transfer.write(target.backend, claim.folder, claim.id, sources, progress, reuse)
            write_records(target.backend, claim.folder, source.late.records.values())
            sizes = {record.name: record.size for record in records}
            copied = claim.publish(replica.manifest_bytes, sizes, pinned=source.pinned)
        except BaseException:
            claim.abandon()
            raise
        made = reuse.committed(target.catalog.layout.final(claim.number), claim.id, records)
        self._made = {**dict(sorted(self._made.items())[-1:]), claim.number: made}
        if source.late.records and source.checkpoint:
            target.catalog.look(claim.number)  # The commit has cached only the manifest's metrics.
            return replace(copied, metrics=source.checkpoint.metrics)
        return copied

    def check_sizes(self, there: CatalogEntry) -> None:
        """Raise if files are missing or short, as after another tool's interrupted copy."""
        if there.replica is not None:
            self._transfer.reader([there.replica], Progress()).check_sizes()

    def _previous(self, number: int) -> Previous | None:
        if self._made:
            return self._made[min(self._made, key=lambda made: abs(made - number))]
        replica = self.target.previous() if self._trusts_target else None
        if replica is None:
            return None
        try:
            files = self._transfer.reader([replica], Progress()).files()
        except (CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError) as error:
            logger.warning("Reusing nothing of %s: %s", replica.url, error)
            return None
        return Previous(replica.folder, replica.manifest.id, files)


def is_there(source: CatalogEntry, there: CatalogEntry) -> bool:
    """Whether `there` is a copy of `source`. Raises if it is something else."""
    if not there.exists:
        return False
    if there.checkpoint is None or there.status != "ok":
        raise ConflictError(
            f"{there.path} cannot be read, and is never overwritten: {there.reason}. "
            "To have it copied again, move it out of the run"
        )
    if source.checkpoint is not None and source.checkpoint.id != there.checkpoint.id:
        raise ConflictError(
            f"{there.path} is another checkpoint than {source.path}: its id is "
            f"{there.checkpoint.id}, not {source.checkpoint.id}. It is never overwritten. "
            "Choose another target, or move it out of the run"
        )
    return True


def complete(source: CatalogEntry, there: CatalogEntry, target: Run) -> None:
    """Finish a copy that exists: carry over the pin and late metrics, and release its claim."""
    carry(source, there, target)
    if source.pinned and not there.pinned:
        target.pin(there.number)
    if there.claimed and there.checkpoint and not there.condemned:
        owner = claim_owner(target.backend, target.catalog.layout.tmp(there.number))
        if owner == there.checkpoint.id:
            remove_tmp(target.catalog, there.number, {CLAIM, ALIVE})


def _place_in_run(target: Location, run: Run, takes_one: bool) -> tuple[str, int] | None:
    """The run and the number that `target` names, if it has the name of a checkpoint's folder."""
    pattern = rf"(.*)/{re.escape(run.prefix)}\.(0|[1-9][0-9]*)(\.tmp)?/*"
    found = re.fullmatch(pattern, normalize_url(target), re.DOTALL)
    is_bucket = found and found[1].endswith(":/") and found[1] != "memory:/"
    if not found or is_bucket or run.catalog.names(run_only=False).finals:
        return None  # A run that has such a name already stays a run.
    if found[3] or not takes_one:
        raise ConfigError(
            f"{run.backend.url} has the name of one checkpoint's folder, and a run inside it would "
            "be hidden. Copy into the folder above it, or choose one checkpoint by its number"
        )
    return f"{found[1]}/", int(found[2])


def _copy_run(source_run: Run, copier: Copier, progress: bool) -> list[Checkpoint]:
    # A live run may prune all that was listed. Then what has replaced it is copied.
    while entries := [entry for entry in source_run.survey() if entry.exists]:
        try:
            return _copy_all(entries, copier, progress, may_vanish=True)
        except CheckpointNotFoundError:
            continue
    raise source_run.select().empty_error()


def _copy_unnumbered(entry: CatalogEntry, copier: Copier, progress: bool) -> list[Checkpoint]:
    target, checkpoint_id = copier.target, entry.open().manifest.id
    for there in target.survey():
        if there.status == "ok" and there.checkpoint and there.checkpoint.id == checkpoint_id:
            copier.check_sizes(there)
            complete(entry, there, target)
            return []
    return [copier.copy(entry, None, Progress(progress))]


def _copy_all(
    entries: Sequence[CatalogEntry], copier: Copier, show_bar: bool, may_vanish: bool
) -> list[Checkpoint]:
    """Newest first, so that a copy that is cut short has what a resume wants."""
    target = copier.target
    names = target.catalog.names()
    pairs = list(
        zip(entries, target.catalog.look_all([e.number for e in entries], names), strict=True)
    )
    # Every conflict is found before anything is written.
    present = {e.number for e, there in pairs if e.status == "ok" and is_there(e, there)}
    total = sum(e.checkpoint.nbytes for e in entries if e.checkpoint and e.number not in present)
    progress, copied, vanished = Progress(show_bar), [], 0
    failure: CheckpointError | None = None
    with progress.bar("Copying", total):
        for entry, there in reversed(pairs):
            try:
                if entry.number in present:
                    copier.check_sizes(there)
                    complete(entry, there, target)
                elif entry.status == "ok":
                    copied.append(copier.copy(entry, entry.number, progress))
                else:
                    logger.warning("Cannot copy checkpoint %d: %s", entry.number, entry.error())
                    failure = failure or entry.error()
            except (CorruptCheckpointError, UnsupportedFormatError) as error:
                logger.warning("Cannot copy checkpoint %d: %s", entry.number, error)
                failure = failure or error
            except CheckpointNotFoundError:
                vanished += 1
                if not may_vanish or vanished == len(pairs):
                    raise
    if failure is not None:
        raise failure
    return copied[::-1]
