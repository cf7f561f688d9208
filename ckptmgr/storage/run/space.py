"""What a writer does about a full disk: it frees what it safely can, and names the rest."""

import logging
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ckptmgr.errors import CheckpointError, StorageError
from ckptmgr.retention import Rule
from ckptmgr.storage.backends.os_errors import is_full
from ckptmgr.storage.catalog.names import CLAIM
from ckptmgr.storage.catalog.ranking import Branches
from ckptmgr.storage.commit.claim import read_claim
from ckptmgr.storage.commit.liveness import is_dead
from ckptmgr.storage.run.run import Run

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_NAMED = 5


@dataclass(frozen=True)
class _Leftover:
    """An unfinished save that holds data."""

    number: int
    nbytes: int
    claim: dict[str, Any]


def make_room(
    run: Run,
    rule: Rule | None = None,
    spare: Collection[int] = (),
    branches: Branches | None = None,
) -> bool:
    """Collect stale saves and those of dead writers, and apply `rule`. True if anything went.

    A writer that was killed between its commit and its prune left one checkpoint too many. The
    rule goes by a newest checkpoint of which every byte was read, since no new one replaces it.
    """
    freed: list[str] = []
    try:
        freed += run.gc(dead=dead_saves(run))
        prune = partial(run.prune, rule, spare=spare, branches=branches)
        if rule is not None and prune(dry_run=True):
            freed += [gone.path for gone in prune(verify=True)]
    except CheckpointError as error:
        logger.warning("Could not make room in %s: %s", run.backend.url, error)
    if freed:
        logger.warning("%s is full. Trying again without %s", run.backend.url, ", ".join(freed))
        run.catalog.emit("retried", None, f"{run.backend.url} is full. Trying again with more room")
    return bool(freed)


def dead_saves(run: Run) -> set[int]:
    """The numbers of the unfinished saves whose writers are provably gone."""
    tmp = run.catalog.layout.tmp
    return {
        left.number
        for left in _leftovers(run)
        if is_dead(run.backend, f"{tmp(left.number)}/{CLAIM}", left.claim)
    }


def with_room(run: Run, write: Callable[[], T], free: Callable[[], bool]) -> T:
    """Call `write`, which cleans up if it fails. On a full disk, call it again if `free` helps."""
    may_retry = True
    while True:
        try:
            return write()
        except StorageError as error:
            if not is_full(error):
                raise
            if not (may_retry and free()):
                raise full_error(error, describe_leftovers(run)) from error
        may_retry = False


def full_error(error: StorageError, leftovers: str) -> StorageError:
    """`error`, followed by what `describe_leftovers` said."""
    return StorageError(error.errno, f"{str(error.strerror).rstrip('.')}.{leftovers}")


def describe_leftovers(run: Run) -> str:
    """Sentences that name the unfinished saves and how to remove them, or "" if there are none."""
    found: list[_Leftover] = []
    with suppress(CheckpointError):
        found = sorted(_leftovers(run), key=lambda left: -left.nbytes)
    if not found:
        return ""
    names = [
        f"{run.backend.url_of(run.catalog.layout.tmp(left.number))} ({left.nbytes:,} bytes, "
        f"by process {left.claim.get('pid', '?')!s:.20} on {left.claim.get('host', '?')!s:.100})"
        for left in found[:_MOST_NAMED]
    ]
    more = f" and {len(found) - len(names)} more" if len(found) > len(names) else ""
    prefix = [] if run.prefix == "checkpoint" else ["--prefix", run.prefix]
    command = shlex.join(["ckptmgr", "gc", run.backend.url, *prefix, "--older-than", "0"])
    return (
        f" Unfinished saves take up space, and their writers may be alive: {', '.join(names)}"
        f"{more}. Once no other job writes to this run, `{command}` or gc(older_than=0) removes "
        "them."
    )


def _leftovers(run: Run) -> Iterator[_Leftover]:
    backend, layout = run.backend, run.catalog.layout
    for number in sorted(run.catalog.names().tmps):
        tmp = layout.tmp(number)
        if backend.renames:
            files = [e for e in backend.list(tmp, recursive=True) if "/" in e.name]
        elif run.catalog.look(number).status == "unfinished":
            files = list(backend.list(layout.final(number), recursive=True))
        else:
            continue
        if files:
            nbytes = sum(entry.size for entry in files)
            yield _Leftover(number, nbytes, read_claim(backend, tmp) or {})
