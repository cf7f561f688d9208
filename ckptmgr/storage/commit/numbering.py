"""Taking a number.

A name is removed only while a higher one exists, so the highest number in a listing never falls.
A claim that is the highest name after it was made, with nothing beside it, has a number never used.
"""

import json
import random
import time

from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.catalog.catalog import Catalog
from ckptmgr.storage.catalog.names import ALIVE, CLAIM, PINNED, has_marker, is_ours
from ckptmgr.storage.commit.claim import claim_owner
from ckptmgr.storage.commit.removal import (
    collect,
    files_in,
    remove_files,
    remove_staged,
    remove_tmp,
)
from ckptmgr.storage.commit.sweep import Sweep

_TRIES = 200
_LONGEST_PAUSE = 1.0
# Not the global generator, whose state belongs to the training run.
_jitter = random.SystemRandom()


def take_next(sweep: Sweep, checkpoint_id: str, at_least: int) -> int:
    """Claim one more than the highest number in any name."""
    catalog = sweep.catalog
    for attempt in range(_TRIES):
        started = time.monotonic()
        # A guess is as good as a listing that has aged: the one after the claim decides.
        top = None if attempt else catalog.relisting.likely_top(catalog.last)
        number = max((catalog.names().top if top is None else top) + 1, at_least)
        if _create(catalog, number, checkpoint_id):
            names = catalog.names(again=True)
            if names.top <= number and number not in names.finals and _is_alone(sweep, number):
                return number
            catalog.backend.remove(f"{catalog.layout.tmp(number)}/{CLAIM}")
            if names.top > number or number in names.finals:
                catalog.backend.remove_folder(catalog.layout.tmp(number))
        # Racers overtake each other until they are spread out by more than a try takes.
        spread = (time.monotonic() - started) * 2 ** min(attempt, 4)
        time.sleep(_jitter.uniform(0, min(spread, _LONGEST_PAUSE)))
    raise StorageError(
        f"Cannot claim a number in {catalog.backend.url} after {_TRIES} tries. "
        "Too many jobs write there, or the store's listings lag behind its writes"
    )


def take_given(sweep: Sweep, checkpoint_id: str, number: int) -> None:
    """Claim `number` for a copy. What an earlier copy of the same id left is taken over."""
    catalog, backend = sweep.catalog, sweep.catalog.backend
    tmp, final = catalog.layout.tmp(number), catalog.layout.final(number)
    url = backend.url_of(final)
    slot = catalog.look(number)
    if slot.exists:
        raise StorageError(
            f"{url} is there already, and is never overwritten. Choose another target"
        )
    if not slot.claimed and not all(map(is_ours, files_in(catalog, final))):
        raise ConfigError(f"{url} holds files that belong to no checkpoint. Move them away first")
    _clear_the_way(sweep, checkpoint_id, number)
    if not _create(catalog, number, checkpoint_id):
        raise StorageError(f"Another writer has just claimed {url}. Try again when it has ended")
    if slot.claimed:
        remove_staged(catalog, number)
        backend.write(f"{tmp}/{ALIVE}", b"")
    files = files_in(catalog, final)
    if MANIFEST in files:
        remove_tmp(catalog, number, {CLAIM, ALIVE})
        raise StorageError(f"Another writer has just published {url}")
    # An object store replaces files, and another copy of the same id may still need them.
    replaces = backend.local_path is None and not backend.renames
    remove_files(catalog, final, [name for name in files if name == PINNED or not replaces])


def _clear_the_way(sweep: Sweep, checkpoint_id: str, number: int) -> None:
    catalog, tmp = sweep.catalog, sweep.catalog.layout.tmp(number)
    entries = catalog.backend.list(tmp)
    markers = {entry.name for entry in entries}
    if not markers:
        return
    if CLAIM in markers and not has_marker(markers):
        if claim_owner(catalog.backend, tmp) == checkpoint_id:
            return
        if not sweep.is_stale(entries):
            raise StorageError(
                f"Another save holds {catalog.backend.url_of(tmp)}. If its writer has died, "
                "run gc(older_than=0) there while nothing else writes, and try again"
            )
    if collect(catalog, number, highest=True):
        # The name must not vanish for a moment, since it may be the highest.
        catalog.backend.write(f"{tmp}/{ALIVE}", b"")
        remove_tmp(catalog, number, catalog.markers(number) - {ALIVE})


def _create(catalog: Catalog, number: int, checkpoint_id: str) -> bool:
    from ckptmgr.storage.commit.liveness import this_writer  # On demand: `ls` must start fast.

    tmp = catalog.layout.tmp(number)
    claim = {"id": checkpoint_id, **this_writer(catalog.backend)}
    try:
        catalog.backend.create(f"{tmp}/{CLAIM}", json.dumps(claim).encode())
    except FileExistsError:
        return claim_owner(catalog.backend, tmp) == checkpoint_id
    return True


def _is_alone(sweep: Sweep, number: int) -> bool:
    """False if `number` was saved and deleted between the first listing and the claim."""
    entries = {e.name: e for e in sweep.catalog.backend.list(sweep.catalog.layout.tmp(number))}
    if CLAIM not in entries or has_marker(entries):
        return False
    sweep.clock.learn(entries[CLAIM].modified)
    return True
