"""Adds late metrics to a checkpoint. As a pin, a record is written first and checked afterwards."""

from collections.abc import Iterable, Sequence

from ckptmgr.errors import CheckpointNotFoundError, StorageError
from ckptmgr.format.late_metrics import MetricsRecord, encode_record, record_name, sequence_of
from ckptmgr.format.manifest import MAX_MANIFEST
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.commit.removal import remove_files
from ckptmgr.storage.commit.sweep import Sweep
from ckptmgr.storage.run.pins import wait_for_removers

_TRIES = 1000


def add_records(
    catalog: Catalog, entry: CatalogEntry, records: Sequence[MetricsRecord], sweep: Sweep
) -> CatalogEntry:
    """Return the new entry, and only if no prune that has not seen `records` will remove it."""
    replica = entry.open()
    gone = CheckpointNotFoundError(f"{entry.path} was removed while its metrics were being set")
    try:
        written = write_records(catalog.backend, replica.folder, records, entry.late.files)
    except FileNotFoundError:
        raise gone from None
    # In this order: a remover deletes the manifest before its own marker.
    is_safe = wait_for_removers(catalog, entry.number, sweep)
    after = catalog.look(entry.number)
    if after.replica is None or after.replica.manifest.id != replica.manifest.id:
        remove_files(catalog, replica.folder, written)
        catalog.backend.remove_folder(replica.folder)
        raise gone
    if not is_safe:
        raise StorageError(
            f"Cannot set the metrics of {entry.path}: it is being removed. If whoever began that "
            "has died, run gc(older_than=0) while nothing else uses the run, and set them again"
        )
    if any(record.call not in after.late.records for record in records):
        raise StorageError(
            f"The metrics of {entry.path} do not read back as they were written. Set them again. "
            "`ckptmgr check` shows whether this store allows two writers at once"
        )
    return after


def write_records(
    backend: Backend, folder: str, records: Iterable[MetricsRecord], taken: Iterable[str] = ()
) -> list[str]:
    """Create each record under the next free number above those in `taken`. Returns the names."""
    sequence = max((n for n in map(sequence_of, taken) if n is not None), default=-1)
    names = []
    for record in records:
        sequence = _create(backend, folder, encode_record(record), sequence + 1)
        names.append(record_name(sequence))
    return names


def _create(backend: Backend, folder: str, data: bytes, first: int) -> int:
    for sequence in range(first, first + _TRIES):
        path = f"{folder}/{record_name(sequence)}"
        try:
            backend.create(path, data)
        except FileExistsError:
            # Either another call has this number, or the answer to this one was lost.
            if backend.read(path, 0, MAX_MANIFEST) != data:
                continue
        return sequence
    raise StorageError(
        f"Cannot add metrics to {backend.url_of(folder)}: other writers took {_TRIES} numbers "
        "in a row. Set them again"
    )
