"""Taking checkpoints and unfinished saves away.

Whoever removes writes `remove` first and then looks again: for a pin, new metrics or a manifest.
Whoever adds one of those acts first and then looks for `remove`. So at least one sees the other.
"""

import os
from collections.abc import Collection, Set
from contextlib import suppress

from ckptmgr.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedFormatError,
)
from ckptmgr.format.index import INDEX
from ckptmgr.format.late_metrics import record_names
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.os_errors import is_full
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry
from ckptmgr.storage.catalog.names import (
    CLAIM,
    PINNED,
    REMOVE,
    Names,
    has_marker,
    is_marker,
    is_ours,
    manifest_among,
)
from ckptmgr.storage.io.contents import reading

_TRASH = "removing."


def remove_checkpoint(
    catalog: Catalog, slot: CatalogEntry, names: Names, decided_on: Set[str] | None = None
) -> bool:
    """Delete a checkpoint, unless it turns out to be pinned. `names` was listed before `slot`.

    A prune passes the records of late metrics that it `decided_on`, and withdraws if there is more.
    """
    number = slot.number
    marker = _mark(catalog, number)
    files = files_in(catalog, catalog.layout.final(number))
    if PINNED in files or (decided_on is not None and not record_names(files) <= decided_on):
        catalog.known.pop(number, None)
        _withdraw(catalog, number, marker)
        return False
    # A pin that comes from now on sees the marker and raises, but leaves its file.
    _empty_final(catalog, number, [*_owned(catalog, slot, files), PINNED])
    if number < names.top and number not in names.tmps and marker.endswith(f"/{REMOVE}"):
        _withdraw(catalog, number, marker)
    else:
        _finish(catalog, number, highest=number >= names.top)
    return True


def collect(catalog: Catalog, number: int, *, highest: bool) -> bool:
    """Delete an unfinished save, or finish a deletion. False if a checkpoint appeared meanwhile."""
    try:
        marker = _mark(catalog, number)
    except StorageError as error:
        if not is_full(error) or not catalog.backend.renames:
            raise
        # No room for the marker. Staged files need none: once renamed, they cannot be published.
        remove_staged(catalog, number)
        marker = _mark(catalog, number)
    markers = _set_staged_aside(catalog, number)
    files = files_in(catalog, catalog.layout.final(number))
    if manifest_among(files):
        _withdraw(catalog, number, marker)
        return False
    # A folder that was never published holds nothing of the user's.
    unpublished = CLAIM in markers and not catalog.backend.renames
    _empty_final(catalog, number, [name for name in files if unpublished or is_ours(name)])
    if unpublished and INDEX in files:
        # Its writer may have published since the look, and found the files still there.
        catalog.backend.remove(f"{catalog.layout.final(number)}/{MANIFEST}")
    _finish(catalog, number, highest=highest)
    return True


def remove_unwhole(catalog: Catalog, number: int) -> None:
    """Delete a folder whose manifest was published after a collector had begun to empty it."""
    files = files_in(catalog, catalog.layout.final(number))
    _empty_final(catalog, number, [name for name in files if is_ours(name)])


def remove_staged(catalog: Catalog, number: int) -> None:
    """Delete what writers have put into the `.tmp` folder, and leave the claim and any `remove`."""
    _set_staged_aside(catalog, number)
    tmp = catalog.layout.tmp(number)
    for entry in catalog.backend.list(tmp):
        path = f"{tmp}/{entry.name}"
        if not entry.is_folder:
            if not only_markers([entry.name]):
                catalog.backend.remove(path)
        elif entry.name.startswith(_TRASH) or not catalog.backend.renames:
            remove_tree(catalog, path)


def remove_tree(catalog: Catalog, folder: str) -> None:
    remove_files(catalog, folder, files_in(catalog, folder))
    catalog.backend.remove_folder(folder)


def remove_tmp(catalog: Catalog, number: int, markers: Collection[str]) -> None:
    """Delete a `.tmp` folder of which a listing showed `markers`. One that came later stays."""
    backend, tmp = catalog.backend, catalog.layout.tmp(number)
    if not only_markers(markers):
        remove_staged(catalog, number)
    # The claim goes first: a writer that still finds its claim must also find the `remove`.
    for name in (CLAIM, *filter(is_marker, markers)):
        if name in markers:
            backend.remove(f"{tmp}/{name}")
    backend.remove_folder(tmp)


def remove_files(catalog: Catalog, folder: str, names: Collection[str]) -> None:
    backend = catalog.backend
    catalog.each(backend.remove, backend.remove_batch([f"{folder}/{name}" for name in names]))


def files_in(catalog: Catalog, folder: str) -> list[str]:
    return [entry.name for entry in catalog.backend.list(folder, recursive=True)]


def only_markers(names: Collection[str]) -> bool:
    return all(name == CLAIM or is_marker(name) for name in names)


def _mark(catalog: Catalog, number: int) -> str:
    """Announce a removal. Each remover has a marker of its own, so none withdraws another's."""
    backend, path = catalog.backend, f"{catalog.layout.tmp(number)}/{REMOVE}"
    token = os.urandom(8).hex()
    try:
        backend.create(path, token.encode())
    except FileExistsError:
        with suppress(FileNotFoundError):
            if backend.read(path, 0, 64) == token.encode():
                return path
    except StorageError as error:
        if not is_full(error):
            raise
    else:
        return path
    # Its name tells it from the others. Empty, it also fits on a full disk, which needs removals.
    backend.write(path := f"{path}.{token}", b"")
    return path


def _withdraw(catalog: Catalog, number: int, marker: str) -> None:
    catalog.backend.remove(marker)
    catalog.backend.remove_folder(catalog.layout.tmp(number))


def _set_staged_aside(catalog: Catalog, number: int) -> set[str]:
    """Rename each folder of staged files, so that its writer can no longer publish it."""
    backend, tmp = catalog.backend, catalog.layout.tmp(number)
    entries = backend.list(tmp)
    for entry in entries:
        if entry.is_folder and backend.renames and not entry.name.startswith(_TRASH):
            with suppress(FileNotFoundError):
                backend.rename(f"{tmp}/{entry.name}", f"{tmp}/{_TRASH}{os.urandom(8).hex()}")
    return {entry.name for entry in entries}


def _owned(catalog: Catalog, slot: CatalogEntry, files: list[str]) -> list[str]:
    """The files of a checkpoint's folder, less those that someone else put there."""
    recorded = set()
    if slot.replica is not None and not all(map(is_ours, files)):
        with (
            suppress(CorruptCheckpointError, CheckpointNotFoundError, UnsupportedFormatError),
            reading(slot.replica, catalog.config) as reader,
        ):
            recorded = {record.name for record in reader.files()}
    return [name for name in files if is_ours(name) or name in recorded]


def _empty_final(catalog: Catalog, number: int, files: Collection[str]) -> None:
    folder = catalog.layout.final(number)
    catalog.known.pop(number, None)
    # The manifest goes first. Where there is none yet, the index does: should a stalled writer
    # publish after all, a listing then shows that the checkpoint is not whole.
    first = manifest_among(files) or INDEX
    if first in files:
        catalog.backend.remove(f"{folder}/{first}")
    remove_files(catalog, folder, [name for name in files if name != first])
    catalog.backend.remove_folder(folder)


def _finish(catalog: Catalog, number: int, *, highest: bool) -> None:
    """The highest name stays, emptied of data, so that its number is not used again."""
    markers = catalog.markers(number)
    if not highest:
        remove_tmp(catalog, number, markers)
        return
    if not has_marker(markers):
        # A gc took the marker for a dead remover's, and removed it.
        _mark(catalog, number)
    if not only_markers(markers):
        remove_staged(catalog, number)
