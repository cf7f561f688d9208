"""What one node holds of a run, and how the parts of all nodes join. Needs no torch."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.files import FileRecord
from ckptmgr.format.late_metrics import MetricsRecord
from ckptmgr.storage.catalog.catalog import Catalog, CatalogEntry, Status
from ckptmgr.storage.catalog.names import UNCONFIRMED, is_data
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reader import all_of
from ckptmgr.storage.io.transfer import Transfer

logger = logging.getLogger(__name__)

#: What `UNCONFIRMED` holds if the nodes had no checkpoint before this one.
FIRST = b"first"


class Part(Struct, frozen=True):
    """One node's part of a checkpoint, or the parts of several nodes joined."""

    number: int
    #: Both are empty if the manifest cannot be read. Then `status` and `reason` say why.
    id: str
    manifest: bytes
    status: Status
    reason: str
    sizes: dict[str, int]
    pinned: bool
    records: list[MetricsRecord]
    problems: list[str]
    #: A node has learned that every node published its part.
    confirmed: bool
    #: A node has not, so the save never returned.
    unacknowledged: bool
    is_first: bool
    #: Some node's part lacks one of the `records`.
    needs_records: bool = False


class Inventory(Struct):
    """One node's answer. `top` is the highest number in any of its names."""

    top: int
    parts: list[Part]


def take_inventory(catalog: Catalog, since: int | None) -> Inventory:
    """This node's parts from the number `since` on; none for None."""
    names = catalog.names()
    numbers = [n for n in sorted(names.finals) if since is not None and n >= since]
    entries = catalog.look_all(numbers, names)
    return Inventory(names.top, [_part(catalog, entry) for entry in entries if entry.exists])


def _part(catalog: Catalog, entry: CatalogEntry) -> Part:
    replica, marker = entry.replica, None
    with suppress(FileNotFoundError):
        marker = catalog.backend.read(f"{catalog.layout.final(entry.number)}/{UNCONFIRMED}", 0, 16)
    return Part(
        number=entry.number,
        id=replica.manifest.id if replica else "",
        manifest=replica.manifest_bytes if replica else b"",
        status="ok" if replica else entry.status,
        reason="" if replica else entry.reason,
        sizes=sizes_in(catalog, entry.number),
        pinned=entry.pinned,
        records=list(entry.late.records.values()),
        problems=list(entry.late.problems),
        confirmed=replica is not None and marker is None,
        unacknowledged=marker is not None,
        is_first=marker == FIRST,
    )


def sizes_in(catalog: Catalog, number: int) -> dict[str, int]:
    """The files of a checkpoint that this node has."""
    listed = catalog.backend.list(catalog.layout.final(number), recursive=True)
    return {entry.name: entry.size for entry in listed if is_data(entry.name)}


def join(parts: Iterable[Part]) -> list[Part]:
    """One for each checkpoint. Parts join by id, since two histories may share a number.

    A part whose manifest is damaged has no id. Its files may still serve the one checkpoint that
    others know under its number: the checksums will tell.
    """
    groups: dict[tuple[int, str], list[Part]] = {}
    for part in parts:
        groups.setdefault((part.number, part.id), []).append(part)
    for number in [number for number, checkpoint_id in groups if not checkpoint_id]:
        known = [key for key in groups if key[0] == number and key[1]]
        if len(known) == 1:
            groups[known[0]] += groups.pop((number, ""))
    return [_joined(group) for group in groups.values()]


def _joined(parts: Sequence[Part]) -> Part:
    sizes: dict[str, int] = {}
    for part in parts:
        sizes |= {name: max(size, sizes.get(name, 0)) for name, size in part.sizes.items()}
    records = {record.call: record for part in parts for record in part.records}
    return replace(
        min(parts, key=lambda part: ("ok", "newer format", "damaged").index(part.status)),
        sizes=sizes,
        pinned=any(part.pinned for part in parts),
        records=list(records.values()),
        needs_records=any(part.id and len(part.records) < len(records) for part in parts),
        problems=[problem for part in parts for problem in part.problems],
        confirmed=any(part.confirmed for part in parts),
        unacknowledged=any(part.unacknowledged for part in parts),
        is_first=any(part.is_first for part in parts),
    )


def own_part(catalog: Catalog, number: int, checkpoint_id: str) -> CatalogEntry | None:
    """This node's part of a checkpoint, or a folder under its number whose id cannot be read."""
    entry = catalog.look(number)
    is_other = entry.replica is not None and entry.replica.manifest.id != checkpoint_id
    return entry if entry.exists and not is_other else None


def held_files(
    transfer: Transfer, part: Replica, progress: Progress, *, verify: bool = False
) -> list[FileRecord]:
    """The files that a part has at their sizes, and in which no read has found damage.

    With `verify`, it reads them all.
    """
    reader = transfer.reader([part], progress)
    sizes = {entry.name: entry.size for entry in part.backend.list(part.folder, recursive=True)}
    records: list[FileRecord] = []
    with suppress(CorruptCheckpointError):
        index = reader.index()
        records += [part.manifest.index, *index.shared.files]
        for rank, entry in enumerate(index.ranks):
            with suppress(CorruptCheckpointError):
                if entry.file is None or entry.file.name in sizes:
                    records += [*reader.section(rank).files, *filter(None, [entry.file])]
    held = {record.name: record for record in records if record.name in sizes}
    for record in held.values():
        try:
            if sizes[record.name] != record.size:
                part.damage.files.add((part.folder, record.name))
            elif verify:
                reader.read(all_of([record]), lambda record, offset, view: None)
        except CorruptCheckpointError as error:
            logger.warning("This node's copy is damaged: %s", error)
    return part.damage.intact(part.folder, held.values())


def divide(offers: Sequence[Mapping[str, int]]) -> list[list[str]]:
    """For each node, its share of the files that the nodes offer. The shares are about equal."""
    holders: dict[tuple[int, str], list[int]] = {}
    for node, sizes in enumerate(offers):
        for name, size in sizes.items():
            holders.setdefault((size, name), []).append(node)
    shares: list[list[str]] = [[] for _ in offers]
    loads = [0] * len(offers)
    for (size, name), nodes in sorted(holders.items(), reverse=True):
        node = min(nodes, key=loads.__getitem__)
        shares[node].append(name)
        loads[node] += size
    return shares


def union(offers: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return {name: size for sizes in offers for name, size in sizes.items()}
