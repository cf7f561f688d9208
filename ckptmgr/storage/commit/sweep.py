"""gc: finds what dead writers and removers left behind, and has it removed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from ckptmgr.format.late_metrics import record_names
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.catalog.catalog import Catalog
from ckptmgr.storage.catalog.names import (
    ALIVE,
    CLAIM,
    Names,
    has_marker,
    is_data,
    is_marker,
    is_ours,
    manifest_among,
)
from ckptmgr.storage.commit.clock import StoreClock
from ckptmgr.storage.commit.removal import collect, only_markers, remove_tmp, remove_unwhole


@dataclass(frozen=True)
class Sweep:
    """One pass over the `.tmp` folders. A heartbeat older than `timeout` seconds is stale.

    The claims numbered in `dead` are collected whatever their age.
    """

    catalog: Catalog
    clock: StoreClock
    timeout: float
    dry_run: bool = False
    dead: Collection[int] = ()

    def run(self, names: Names, spare: Collection[int] = ()) -> list[str]:
        """Returns the folders that it cleared. `spare` are the claims of this very process."""
        numbers = sorted(names.tmps.difference(spare))
        cleared = self.catalog.each(partial(self._sweep, names), numbers)
        layout = self.catalog.layout
        folders = [layout.tmp(n) for n, done in zip(numbers, cleared, strict=True) if done]
        if names.has_clock:
            folders.append(layout.clock)
            if not self.dry_run:
                self.clock.remove_probe()
        return [self.catalog.backend.url_of(folder) for folder in folders]

    def orphaned_metrics(self, names: Names) -> list[str]:
        """Clear the folders that hold late metrics but no checkpoint. It lists every folder.

        The first release's prune leaves those, and so does a `set_metrics` that was killed.
        """
        catalog = self.catalog

        def clear(number: int) -> bool:
            files = [entry.name for entry in catalog.backend.list(catalog.layout.final(number))]
            if manifest_among(files) or not record_names(files) or any(map(is_data, files)):
                return False
            # A folder with markers is the business of `run`.
            if catalog.markers(number):
                return False
            return self.dry_run or collect(catalog, number, highest=number >= names.top)

        numbers = sorted(names.finals)
        cleared = zip(numbers, catalog.each(clear, numbers), strict=True)
        return [catalog.backend.url_of(catalog.layout.final(n)) for n, done in cleared if done]

    def is_stale(self, entries: Sequence[Entry]) -> bool:
        """Whether the `.tmp` folder with these entries shows no recent heartbeat."""
        if self.timeout <= 0:
            return True
        beats = [e for e in entries if e.name in (CLAIM, ALIVE) or is_marker(e.name)] or entries
        times = [entry.modified for entry in beats if entry.modified is not None]
        # A store that tells no times cannot show that a writer is dead.
        if not times:
            return False
        return self.clock.now(may_write=not self.dry_run) - max(times) >= self.timeout

    def _sweep(self, names: Names, number: int) -> bool:
        catalog, highest = self.catalog, number >= names.top
        entries = catalog.backend.list(catalog.layout.tmp(number))
        markers = {entry.name for entry in entries}
        may_live = markers and not has_marker(markers) and number not in self.dead
        if may_live and not self.is_stale(entries):
            return False
        files = {entry.name for entry in catalog.backend.list(catalog.layout.final(number))}
        if manifest_among(files):
            return self._beside_manifest(number, entries, highest)
        # Data goes only if a file in the `.tmp` folder says that it is unfinished.
        has_data = bool(markers) and any(CLAIM in markers or is_ours(name) for name in files)
        if has_data or not only_markers(markers) or (markers and not has_marker(markers)):
            return self.dry_run or collect(catalog, number, highest=highest)
        if not self.dry_run:
            if markers and number in names.finals:
                catalog.backend.remove_folder(catalog.layout.final(number))
            if not highest:
                remove_tmp(catalog, number, markers)
        return bool(markers) and not highest

    def _beside_manifest(self, number: int, entries: Sequence[Entry], highest: bool) -> bool:
        markers = {entry.name for entry in entries}
        if has_marker(markers):
            slot = self.catalog.look(number)
            if not slot.exists:
                if not self.dry_run:
                    remove_unwhole(self.catalog, number)
                    collect(self.catalog, number, highest=highest)
                return True
            # Its remover may be alive, and about to take the manifest.
            if not self.is_stale(entries):
                return False
        if not self.dry_run:
            remove_tmp(self.catalog, number, markers)
        return bool(markers)
