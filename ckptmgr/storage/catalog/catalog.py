"""The status of each number of a run, in one location."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    UnsupportedFormatError,
)
from ckptmgr.format.checkpoint import Checkpoint, checkpoint_of
from ckptmgr.format.event import Emit, ignore
from ckptmgr.format.late_metrics import with_records
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.damage import Damage
from ckptmgr.storage.catalog.late_metrics import LateMetrics, read_late_metrics
from ckptmgr.storage.catalog.names import (
    CLAIM,
    PINNED,
    Names,
    RunLayout,
    has_marker,
    is_data,
    is_marker,
    manifest_among,
    number_in_name,
)
from ckptmgr.storage.catalog.relisting import Relisting
from ckptmgr.storage.catalog.replica import Replica, open_replica

if TYPE_CHECKING:
    from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

Status = Literal["ok", "unfinished", "damaged", "newer format", "absent"]

# A save and then a deletion of one folder can each look like damage once, but not three times.
_LOOKS = 3
# Up to this many calls to a local disk take less time than handing them to threads.
_FEW = 64
# How many cached entries `refresh` reads again at a time.
_REFRESH = 8


@dataclass(frozen=True, kw_only=True)
class CatalogEntry:
    """The state of one number. `checkpoint` is set wherever the manifest is readable."""

    number: int
    path: str
    status: Status
    reason: str = ""
    checkpoint: Checkpoint | None = None
    replica: Replica | None = field(default=None, repr=False)
    pinned: bool = False
    #: It has a claim: its writer has not confirmed the commit yet, or died before it cleaned up.
    claimed: bool = False
    #: It has a `remove` marker: a removal has begun.
    condemned: bool = False
    #: It is on a losing branch. Only a comparison of histories sets this, and no plain look.
    losing: bool = False
    #: It is a node's part, or parts that make no whole. It counts in no rule, and is not mirrored.
    partial: bool = False
    #: The records in its folder. `checkpoint` includes their metrics.
    late: LateMetrics = field(default=LateMetrics(), repr=False)

    @property
    def exists(self) -> bool:
        return self.status not in ("absent", "unfinished")

    @property
    def is_plain(self) -> bool:
        """A whole checkpoint with no late metrics, to which nothing is being done."""
        is_busy = self.claimed or self.condemned
        return self.status == "ok" and not (is_busy or self.partial or self.late.files)

    @property
    def half_removed(self) -> bool:
        return self.status == "unfinished" and self.condemned

    def require(self, asked: object = None) -> "CatalogEntry":
        """This entry. Raises if it is no checkpoint, or `asked` is the record of another one."""
        if not self.exists:
            raise self.error()
        if isinstance(asked, Checkpoint) and self.checkpoint and self.checkpoint.id != asked.id:
            raise CheckpointNotFoundError(
                f"{self.path} is another checkpoint than {asked.path}. "
                "Open the run that it belongs to, or pass a plain number"
            )
        return self

    def open(self) -> Replica:
        """The replica to read. Raises unless the status is "ok"."""
        if self.replica is None or self.status != "ok":
            raise self.error()
        return self.replica

    def error(self) -> CheckpointError:
        """The error for a load of this entry, if its status is not "ok"."""
        if self.status == "damaged":
            return CorruptCheckpointError(self.reason)
        if self.status == "newer format":
            return UnsupportedFormatError(self.reason)
        why = f": {self.reason}" if self.reason else ". List the run to see what it holds"
        return CheckpointNotFoundError(f"There is no checkpoint at {self.path}{why}")


class Catalog:
    """Lists a run and inspects its folders. Any thread may use it.

    `last` and `known` cache what it saw, and may be stale. They save requests, but nothing is
    removed on their evidence alone.
    """

    def __init__(self, backend: Backend, prefix: str, config: CheckpointConfig) -> None:
        self.backend = backend
        self.layout = RunLayout(prefix)
        self.config = config
        self.relisting = Relisting(backend, self.layout)
        #: The last listing, and the last entry seen for each number in it.
        self.last: Names | None = None
        self.known: dict[int, CatalogEntry] = {}
        #: Holds each number of `known` whose entry is not plain. Even a long run has few.
        self.unusual: set[int] = set()
        self.damage = Damage()
        #: Where the work in this location reports its events.
        self.emit: Emit = ignore
        #: By id, whether this version knows all of an index's tags and dtypes, if it has seen them.
        self.supported: dict[str, bool] = {}
        self._warned: set[str] = set()
        self._pool: Pool | None = None

    def names(self, *, run_only: bool = True, again: bool = False) -> Names:
        """List the run, in one request. Each save does so `again`, which spares what it can."""
        names = self._listing(again)
        if names.is_checkpoint and run_only:
            raise ConfigError(
                f"{self.backend.url} is a checkpoint's own folder, not a run. Open the folder "
                "above it, or read it with ckptmgr.load or ckptmgr.restore"
            )
        self.last = names
        for number in set(self.known) - names.finals:
            self.known.pop(number, None)
        return names

    def markers(self, number: int) -> set[str]:
        """The names in the `.tmp` folder of `number`."""
        return {file.name for file in self.backend.list(self.layout.tmp(number))}

    def look(self, number: int, names: Names | None = None) -> CatalogEntry:
        """Ask the store about `number`. A recent listing saves a request."""
        has_tmp = names is None or number in names.tmps
        for _ in range(_LOOKS):
            entry, sure = self._look_once(number, has_tmp)
            if sure:
                break
            has_tmp = True
        self.known.pop(number, None)  # Keeps the keys ordered by when they were last seen.
        self._remember(entry)
        return entry

    def look_all(self, numbers: Iterable[int], names: Names) -> list[CatalogEntry]:
        return self.each(partial(self.look, names=names), list(numbers))

    def refresh(
        self, numbers: Iterable[int], names: Names, is_due: Callable[[Checkpoint], bool]
    ) -> list[CatalogEntry]:
        """Look for late metrics in a few of the cached `numbers`, and return those entries.

        No listing of the run shows a new record. So it takes those that it saw longest ago, and
        the oldest that are due a score, where an evaluator works. It goes on while it finds news.
        """
        among = set(numbers)
        cached = {n: e for n, e in self.known.copy().items() if n in among and e.checkpoint}
        due = sorted(n for n, e in cached.items() if e.checkpoint and is_due(e.checkpoint))
        fresh: dict[int, CatalogEntry] = {}
        for order in (due, list(cached)):
            unseen = [number for number in order if number not in fresh]
            for at in range(0, len(unseen), _REFRESH):
                entries = self.look_all(unseen[at : at + _REFRESH], names)
                fresh.update((entry.number, entry) for entry in entries)
                if all(entry.late.files == cached[entry.number].late.files for entry in entries):
                    break
        return list(fresh.values())

    def survey(self) -> list[CatalogEntry]:
        """One entry for each number, oldest first: unfinished and damaged ones too."""
        seen: dict[int, CatalogEntry] = {}
        names = self.names()
        while True:
            entries = self.look_all(sorted(names.finals | names.tmps), names)
            seen.update((entry.number, entry) for entry in entries)
            if any(entry.status == "ok" for entry in entries):
                break
            # A writer may have replaced the only checkpoint between the listing and the look.
            before, names = names, self.names()
            if names == before:
                break
        return [seen[number] for number in sorted(seen) if seen[number].status != "absent"]

    def own_folder(self) -> CatalogEntry | None:
        """The checkpoint, if the path is its own folder and no run. Its number defaults to 0."""
        if not self.names(run_only=False).is_checkpoint:
            return None
        url, files = self.backend.url, {file.name for file in self.backend.list("")}
        number = number_in_name(url) or 0
        entry = CatalogEntry(number=number, path=url, status="absent", pinned=PINNED in files)
        return self._with_late(self._read_manifest(entry, "", files, "is missing")[0], files)

    def entry_of(self, number: int, replica: Replica, pinned: bool) -> CatalogEntry:
        """The entry of a checkpoint whose manifest is at hand."""
        checkpoint = checkpoint_of(replica.manifest, number, replica.url, pinned)
        return CatalogEntry(
            number=number,
            path=replica.url,
            status="ok",
            checkpoint=checkpoint,
            replica=replace(replica, damage=self.damage),
            pinned=pinned,
            partial=replica.is_part,
        )

    def note_commit(self, number: int, replica: Replica, pinned: bool) -> None:
        self._remember(self.entry_of(number, replica, pinned))
        self.damage.forget(number, replica.folder)
        self.supported[replica.manifest.id] = True

    def note_damage(self, number: int, why: object) -> None:
        """Record that a read found a checkpoint damaged, and report it the first time."""
        if number not in self.damage.numbers:
            self.emit("damaged", self.record_of(number), str(why))
        self.damage.add(number)

    def record_of(self, number: int) -> Checkpoint | None:
        """The checkpoint as it was last seen, with no request."""
        entry = self.known.get(number)
        return None if entry is None else entry.checkpoint

    def is_link(self, number: int) -> bool:
        """Whether the folder is a symbolic link, which may lead to another run."""
        root = self.backend.local_path
        if root is None:
            return self._broken_link(number) is not None
        return (root / self.layout.final(number)).is_symlink()

    def each(self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`call` for each item, several at once."""
        if len(items) <= (1 if self.backend.local_path is None else _FEW):
            return [call(item) for item in items]
        from ckptmgr_aio.pool import Pool, run_all

        limit = self.config.max_requests
        self._pool = self._pool or Pool(limit, "ckptmgr-catalog")
        return run_all(self._pool, [partial(call, item) for item in items], limit=limit)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def _listing(self, again: bool) -> Names:
        names = self.relisting.after(self.last) if again else None
        return names or self.layout.parse(self.backend.list(""))

    def _remember(self, entry: CatalogEntry) -> None:
        # First, and for good: whoever copies `known` and then `unusual` misses none.
        if not entry.is_plain:
            self.unusual.add(entry.number)
        self.known[entry.number] = entry

    def _broken_link(self, number: int) -> str | None:
        """The target, if the folder is a link that leads nowhere. If remote, as last listed."""
        if (root := self.backend.local_path) is not None:
            path = root / self.layout.final(number)
            return os.readlink(path) if os.path.islink(path) and not os.path.exists(path) else None
        return dict(self.last.broken_links).get(number) if self.last else None

    def _look_once(self, number: int, has_tmp: bool) -> tuple[CatalogEntry, bool]:
        """The entry, and whether it is certain: a listing may catch a save or deletion halfway."""
        folder = self.layout.final(number)
        url = self.backend.url_of(folder)
        files = {file.name for file in self.backend.list(folder)}
        has_data = any(map(is_data, files))
        if has_data and not manifest_among(files) and {*filter(is_data, files)} == {"files"}:
            # Some stores go on listing a folder whose files are gone.
            has_data = any(is_data(e.name) for e in self.backend.list(folder, recursive=True))
        markers = self.markers(number) if has_tmp else set()
        entry = CatalogEntry(
            number=number,
            path=url,
            status="absent",
            pinned=PINNED in files,
            claimed=CLAIM in markers,
            condemned=has_marker(markers),
        )
        if manifest_among(files):
            return self._read(entry, files)
        if not files and (target := self._broken_link(number)) is not None:
            reason = f"{url} is a link to {target}, which is not there"
            return replace(entry, status="damaged", reason=reason), True
        if markers:
            return _under_way(entry, has_data, markers), True
        if has_data:
            return replace(entry, status="damaged", reason=f"{url}/{MANIFEST} is missing"), False
        return entry, True

    def _read_manifest(
        self, entry: CatalogEntry, folder: str, files: set[str], if_missing: str
    ) -> tuple[CatalogEntry, bool]:
        name = manifest_among(files) or MANIFEST
        try:
            replica = open_replica(self.backend, folder, name)
        except CheckpointNotFoundError:
            reason = f"{entry.path}/{name} {if_missing}"
            return replace(entry, status="damaged", reason=reason), False
        except CorruptCheckpointError as error:
            # Without an atomic create, a manifest can be seen while it is being written.
            return replace(entry, status="damaged", reason=str(error)), not entry.claimed
        except UnsupportedFormatError as error:
            return replace(entry, status="newer format", reason=str(error)), True
        found = self.entry_of(entry.number, replica, entry.pinned)
        return replace(found, claimed=entry.claimed, condemned=entry.condemned), True

    def _read(self, entry: CatalogEntry, files: set[str]) -> tuple[CatalogEntry, bool]:
        unreadable = "is listed, but is not a readable file"
        found, sure = self._read_manifest(entry, self.layout.final(entry.number), files, unreadable)
        if found.replica is None:
            return found, sure
        index = found.replica.manifest.index.name
        if index.partition("/")[0] in files:
            return self._with_late(found, files), True
        if entry.condemned:
            # A writer published after gc had collected its save. gc removes the index first.
            return replace(entry, status="unfinished", reason="its save was collected"), True
        found = self._with_late(found, files)
        return replace(found, status="damaged", reason=f"{entry.path}/{index} is missing"), False

    def _with_late(self, entry: CatalogEntry, files: set[str]) -> CatalogEntry:
        if entry.replica is None or entry.checkpoint is None:
            return entry
        late = read_late_metrics(entry.replica, files)
        if not late.files:
            return entry
        for problem in set(late.problems) - self._warned:
            self._warned.add(problem)
            logger.warning("%s. Its metrics are lost, and no prune removes the checkpoint", problem)
        metrics = with_records(entry.replica.manifest.metrics, late.records.values())
        return replace(entry, late=late, checkpoint=replace(entry.checkpoint, metrics=metrics))


def _under_way(entry: CatalogEntry, has_data: bool, markers: set[str]) -> CatalogEntry:
    if not entry.condemned:
        return replace(entry, status="unfinished", reason="a save is under way, or was killed")
    if has_data or any(name != CLAIM and not is_marker(name) for name in markers):
        return replace(entry, status="unfinished", reason="a removal is under way, or was killed")
    return entry
