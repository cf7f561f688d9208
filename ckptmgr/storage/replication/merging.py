"""Late metrics in several locations: a new record goes to all, and a merge carries the others."""

import logging
from collections.abc import Iterable, Mapping

from ckptmgr.errors import CheckpointNotFoundError, StorageError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.late_metrics import new_record
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.selection import Found
from ckptmgr.storage.run.run import Run

logger = logging.getLogger(__name__)


def set_metrics(holders: Mapping[Run, CatalogEntry], metrics: dict[str, float]) -> Checkpoint:
    """Add one record to each replica. The first that still exists must take it."""
    checkpoint = Found({run.catalog: entry for run, entry in holders.items()}).open()[0]
    if not metrics:
        return checkpoint
    readable = {run: entry for run, entry in holders.items() if entry.status == "ok"}
    seen = [record for entry in readable.values() for record in entry.late.records.values()]
    record = new_record(checkpoint.id, metrics, seen)
    done, lost = {}, []
    for run, entry in readable.items():
        try:
            done[run.catalog] = run.add_records(entry, [record])
        except CheckpointNotFoundError as error:
            lost.append(error)
        except StorageError as error:
            if not done:
                raise
            logger.warning("A mirror gets the metrics when it catches up: %s", error)
    if not done:
        raise lost[0]
    return Found(done).open()[0]


def carry(source: CatalogEntry, there: CatalogEntry, target: Run) -> bool:
    """Give `there` the records of `source` that it lacks. True if there were any."""
    missing = source.late.missing_from(there.late) if are_copies(source, there) else []
    if missing:
        target.add_records(there, missing)
    return bool(missing)


def merge(primary: Run, mirror: Run, numbers: Iterable[int]) -> bool:
    """Merge both ways where the cached entries differ. True if the primary got a record."""
    has_news = False
    for number in numbers:
        ours, theirs = primary.catalog.known.get(number), mirror.catalog.known.get(number)
        if ours is None or not ours.late.records:
            if theirs is None or not theirs.late.records:
                continue
        elif theirs is not None and ours.late.records.keys() == theirs.late.records.keys():
            continue
        ours, theirs = primary.catalog.look(number), mirror.catalog.look(number)
        # One that is being removed would keep each merge waiting for its remover.
        try:
            has_news |= not ours.condemned and carry(theirs, ours, primary)
            if not theirs.condemned:
                carry(ours, theirs, mirror)
        except CheckpointNotFoundError:
            logger.debug("Checkpoint %d was removed during the merge of its metrics", number)
    return has_news


def are_copies(one: CatalogEntry, other: CatalogEntry) -> bool:
    """Whether both are readable replicas of one checkpoint."""
    if one.checkpoint is None or other.checkpoint is None:
        return False
    return one.status == other.status == "ok" and one.checkpoint.id == other.checkpoint.id
