"""The checkpoints that a training went through on its way to one, which an export averages."""

import logging
from collections.abc import Iterator, Sequence

from ckptmgr.errors import CheckpointNotFoundError, ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.ranking import Branches, history_of
from ckptmgr.storage.run.run import Run

logger = logging.getLogger(__name__)


def earlier_checkpoints(run: Run, last: Checkpoint, count: int) -> list[Checkpoint]:
    """The checkpoints that led to `last` and make `count` with it, oldest first. Damage raises."""
    if count == 1:
        return []
    if run.catalog.own_folder() is not None:
        raise ConfigError(
            f"{last.path} is one checkpoint's folder. To average, name its run, and its number"
        )
    survey = run.survey()
    branches = Branches(history_of(next((e for e in survey if e.number == last.number), None)))
    older = [e for e in survey if e.exists and e.number < last.number and not branches.is_losing(e)]
    found: list[Checkpoint] = []
    for entry in _way_back(last, older):
        found.insert(0, run.select(entry.number).choose().open()[0])
        if len(found) == count - 1:
            break
    numbers = [checkpoint.number for checkpoint in found]
    start = numbers[0] if len(found) == count - 1 else 0
    passed = [str(e.number) for e in older if e.number >= start and e.number not in numbers]
    shown = ", ".join(passed[:10]) + ", ..." * (len(passed) > 10)
    note = f"checkpoints that the run went back from, or has twice: {shown}"
    if len(found) < count - 1:
        raise CheckpointNotFoundError(
            f"Cannot average {count} checkpoints: {run.backend.url} has only {len(found) + 1} "
            f"up to number {last.number}" + f", without the {note}" * bool(passed)
        )
    if passed:
        logger.warning("The average leaves out the %s", note)
    return found


def _way_back(last: Checkpoint, older: Sequence[CatalogEntry]) -> Iterator[CatalogEntry]:
    """Newest first. A rollback goes on below the save that it repeats, and steps must fall.

    The steps show what no manifest records: a resume of an older number, or a pruned rollback.
    """
    below, step = _start_of(last, older), last.step
    for entry in reversed(older):
        if entry.number >= below:
            continue
        own = entry.checkpoint
        if own is None or own.step is None or step is None or own.step < step:
            yield entry
            if own is not None:
                below, step = _start_of(own, older), step if own.step is None else own.step


def _start_of(checkpoint: Checkpoint, older: Sequence[CatalogEntry]) -> int:
    """The lowest number under which the run still holds this checkpoint's files."""
    if (original := checkpoint.rollback_of) is None:
        return checkpoint.number
    known = [entry.checkpoint for entry in older if entry.checkpoint]
    first = next((c for c in known if original in (c.id, c.rollback_of)), checkpoint)
    if first.id != original and first.step is None:
        raise CheckpointNotFoundError(
            f"Cannot average past {checkpoint.path}: it is a rollback to a checkpoint that is "
            "gone, and it has no step to tell which ones came before that. Average fewer"
        )
    return first.number
