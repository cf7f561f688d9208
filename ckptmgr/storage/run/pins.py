"""Pins. A pin is written first, and then checked against a `remove` marker and the manifest."""

import time

from ckptmgr.errors import CheckpointNotFoundError, StorageError
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.names import PINNED, is_marker, manifest_among
from ckptmgr.storage.commit.sweep import Sweep

# A remover that sees the pin withdraws within two requests.
_PAUSES = (0.02, 0.05, 0.1, 0.3, 0.5, 0.0)


def pin(catalog: Catalog, entry: CatalogEntry, sweep: Sweep) -> None:
    """Return only if no prune, under way or to come, will remove the checkpoint."""
    number = entry.number
    backend, folder = catalog.backend, catalog.layout.final(number)
    gone = CheckpointNotFoundError(f"{entry.path} was removed while it was being pinned")
    try:
        backend.write(f"{folder}/{PINNED}", b"", parents=False)
    except FileNotFoundError:
        raise gone from None
    # In this order: a remover deletes the manifest before its own marker.
    is_safe = wait_for_removers(catalog, number, sweep)
    files = {file.name for file in backend.list(folder)}
    catalog.known.pop(number, None)
    if not manifest_among(files):
        backend.remove(f"{folder}/{PINNED}")
        backend.remove_folder(folder)
        raise entry.error() if entry.status == "damaged" else gone
    # The file stays, because another caller may have pinned it successfully.
    if not is_safe:
        raise StorageError(
            f"Cannot pin {entry.path}: it is being removed. If whoever began that has died, "
            "run gc(older_than=0) while nothing else uses the run, and pin it again"
        )


def unpin(catalog: Catalog, entry: CatalogEntry) -> None:
    catalog.backend.remove(f"{catalog.layout.final(entry.number)}/{PINNED}")
    catalog.known.pop(entry.number, None)


def wait_for_removers(catalog: Catalog, number: int, sweep: Sweep) -> bool:
    """False if a removal of `number` is still announced after a short wait."""
    for pause in _PAUSES:
        listed = catalog.backend.list(catalog.layout.tmp(number))
        markers = [entry for entry in listed if is_marker(entry.name)]
        if not markers or sweep.is_stale(markers):
            return True
        time.sleep(pause)
    return False
