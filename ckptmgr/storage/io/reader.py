"""Verified reads of one checkpoint. Every byte that it returns has passed its checksum."""

import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from ckptmgr.config import MIB
from ckptmgr.errors import CheckpointError, CorruptCheckpointError, StorageError
from ckptmgr.format import tree
from ckptmgr.format.files import FileRecord, name_problem
from ckptmgr.format.index import Index, Section, decode_index, decode_section
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.cache.cache import Cache
from ckptmgr.storage.cache.entry import CachedFiles
from ckptmgr.storage.cache.folders import make_private
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.block_sources import (
    BlockSource,
    CacheSource,
    DiskSource,
    Sharing,
    StoreSource,
    missing_file,
)
from ckptmgr.storage.io.fetcher import Copies, fetch, not_in_part, verdict
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.requests import ReadRequests, Sink, cut, whole_block_ranges
from ckptmgr.storage.io.resources import DRIVER_COPIES, IOResources, whole_blocks
from ckptmgr.storage.io.scaling import requests_in_flight
from ckptmgr.storage.io.sources import Source, StoredSource


class Reader:
    """Reads one checkpoint, taking each block from the first of its copies that has it intact.

    A file that is missing or damaged in every copy raises `CorruptCheckpointError`, unless the
    manifest went too: that is `CheckpointNotFoundError`. If a copy gave no answer, it is
    `StorageError`.
    """

    def __init__(
        self,
        resources: IOResources,
        copies: Sequence[Replica],
        progress: Progress,
        cache: Cache | None,
        *,
        share: bool = False,
        peers: Sharing | None = None,
    ) -> None:
        self.manifest = copies[0].manifest
        self.url = copies[0].url
        #: The bytes of a series of reads that run side by side. Requests are sized for them all.
        self.series_bytes = 0
        #: How many ranks read at once. They share a bound on their requests.
        self.ranks = 1
        self._resources = resources
        self._copies = Copies(copies)
        self._progress = progress
        self._cache = cache if any(c.backend.local_path is None for c in copies) else None
        self._share = share
        self._peers = peers
        self._index: Index | None = None
        self._sections: dict[int, Section] = {}

    @property
    def damaged(self) -> list[Replica]:
        """The copies that reads have found damaged, also where another copy made up for it."""
        return [copy for copy in self._copies.all if copy.damage.files_in(copy.folder)]

    def index(self) -> Index:
        """The checked content of index.json."""
        if self._index is None:
            record = self.manifest.index
            self._index = decode_index(self._contents([record])[record], self.manifest, self.url)
        return self._index

    def section(self, rank: int) -> Section:
        """The section of the index that `rank` wrote."""
        return self.sections([rank])[rank]

    def sections(self, ranks: Iterable[int]) -> dict[int, Section]:
        """The sections of several ranks, read concurrently."""
        index = self.index()
        entries = {rank: index.ranks[rank] for rank in ranks}
        unread = {rank: entry for rank, entry in entries.items() if rank not in self._sections}
        contents = self._contents([entry.file for entry in unread.values() if entry.file])
        for rank, entry in unread.items():
            if entry.file is None:
                self._sections[rank] = entry.section or Section()
            else:
                path = f"{self.url}/{entry.file.name}"
                self._sections[rank] = decode_section(contents[entry.file], index, path)
        return {rank: self._sections[rank] for rank in entries}

    def unread_sections(self, ranks: Iterable[int]) -> ReadRequests:
        """What `sections` would read."""
        files = (self.index().ranks[rank].file for rank in ranks if rank not in self._sections)
        return all_of(filter(None, files))

    def files(self) -> list[FileRecord]:
        """Every file that the manifest leads to, index files included.

        An unknown tag raises `UnsupportedFormatError`, as it does in a load.
        """
        index = self.index()
        records = [self.manifest.index, *(entry.file for entry in index.ranks if entry.file)]
        for section in (index.shared, *self.sections(range(len(index.ranks))).values()):
            records += section.files
            for name, root in section.objects.items():
                with suppress(CorruptCheckpointError):  # The other objects can still be loaded.
                    tree.check(root, f"{name[:300]!r} in {self.url}")
        return _distinct(records, self.url)

    def read(self, wanted: ReadRequests, sink: Sink) -> None:
        """Call `sink(record, offset, view)` with the whole blocks that cover the wanted ranges.

        Each block comes once and verified, from several threads and in any order. The view is
        writable, and valid during the call only.
        """
        self._read(wanted, sink, label="Loading")

    def read_bytes(self, record: FileRecord, start: int = 0, stop: int | None = None) -> bytes:
        """One file, or a range of it."""
        stop = record.size if stop is None else stop
        parts: dict[int, bytes] = {}

        def collect(record: FileRecord, offset: int, view: memoryview) -> None:
            parts[offset] = bytes(view[max(start - offset, 0) : max(stop - offset, 0)])

        if start < stop:
            self.read([(record, [(start, stop)])], collect)
        return b"".join(parts[offset] for offset in sorted(parts))

    def fetch(self, records: Sequence[FileRecord], prefix: str, folder: Path) -> None:
        """Make private copies of files in `folder`, each named by what follows `prefix`."""
        paths = {
            record.name: _make_empty(folder, _after(prefix, record.name, self.url))
            for record in _distinct(records, self.url)
        }

        def write(record: FileRecord, offset: int, view: memoryview) -> None:
            path = paths[record.name]
            with as_storage_error("write", path), open(path, "r+b", opener=_private) as file:
                file.seek(offset)
                file.write(view)

        self.read(all_of(records), write)
        # No read notices that a file without bytes is missing.
        if empty := [record for record in records if not record.size]:
            self.check_sizes(empty)

    def source(self, record: FileRecord) -> Source:
        """One file as a source of verified bytes, for a copy to another place."""
        is_remote = self._copies.all[0].backend.local_path is None
        return StoredSource(record, partial(self._read, copying=True), is_remote)

    def check_sizes(self, records: Sequence[FileRecord] | None = None) -> None:
        """Raise unless some copy has each file, by default all of them, at exactly its size."""
        unseen = list(self.files() if records is None else records)
        problems: list[tuple[Replica, CheckpointError]] = []
        for copy in self._copies.best_first():
            try:
                with as_storage_error("list", copy.url):
                    listed = () if copy.spread else copy.backend.list(copy.folder, recursive=True)
            except StorageError as error:
                problems.append((copy, error))
                continue
            sizes = {entry.name: entry.size for entry in listed if not entry.is_folder}
            sizes |= copy.spread.sizes if copy.spread else {}
            unseen = [record for record in unseen if sizes.get(record.name) != record.size]
            if not unseen:
                return
            if copy.is_part and unseen[0].name not in sizes:
                problems.append((copy, not_in_part(copy, unseen[0].name)))
            else:
                problems.append((copy, _wrong_size(copy.url, unseen[0], sizes.get(unseen[0].name))))
        # The last copy's complaint is about a file that no earlier one had either.
        raise verdict(problems[::-1])

    def verify(self) -> None:
        """Check every byte of every copy, in its store. The cache is not used."""
        for copy in self._copies.all:
            alone = Reader(self._resources, [copy], self._progress, None)
            records = alone.files()
            alone.check_sizes(records)
            alone._read(all_of(records), lambda record, offset, view: None, label="Verifying")

    def _contents(self, records: Sequence[FileRecord]) -> dict[FileRecord, bytes]:
        """Whole files. Memory grows with the bytes that arrive, not with what a record claims."""
        parts: dict[FileRecord, dict[int, bytes]] = {record: {} for record in records}

        def collect(record: FileRecord, offset: int, view: memoryview) -> None:
            parts[record][offset] = bytes(view)

        self._read(all_of(records), collect)
        return {r: b"".join([found[at] for at in sorted(found)]) for r, found in parts.items()}

    def _read(
        self, wanted: ReadRequests, sink: Sink, *, label: str | None = None, copying: bool = False
    ) -> None:
        """`read`, which shows a progress bar if it has a `label`.

        A read that is `copying` is one of a writer's jobs: it stays on the calling thread, and
        takes what the cache has but adds nothing to it.
        """
        blocks = whole_block_ranges(wanted)
        total = sum(stop - start for ranges in blocks.values() for start, stop in ranges)
        if not total:
            return
        resources = self._resources
        share = self._share and self._cache is not None and not copying
        sources, keep = self._sources(0 if copying else total, share)
        if self._copies.best_first()[0].backend.local_path is not None:
            size, limit = resources.chunk, resources.depth
        else:
            # Trainers that share must cut alike, so they go by the size of the whole checkpoint.
            expected = self.manifest.nbytes if share else max(total, self.series_bytes)
            size = _request_size(resources, expected, copying)
            limit = requests_in_flight(resources.config, self.ranks)
            if not copying:
                # The idle buffers of the last save stay only as far as this read leaves room.
                needed = DRIVER_COPIES * min(limit * size, total) + min(
                    resources.chunks.total, total
                )
                if self._peers is not None:
                    needed += min(resources.downloads.total // 2, 2 * total)
                resources.uploads.trim(resources.config.memory_budget - needed)

        def counted(record: FileRecord, offset: int, view: memoryview) -> None:
            sink(record, offset, view)
            self._progress.advance(len(view))

        take = counted if label else sink
        serve = partial(fetch, sources=sources, copies=self._copies)
        with self._progress.bar(label, total) if label else nullcontext():
            if self._peers is not None:
                blocks = self._peers.read(blocks, take, serve, keep, limit)
            requests = cut(blocks, size, take, on_grid=share)
            # The second round takes the requests that the first left to other trainers.
            while requests:
                jobs = [partial(serve, request) for request in requests]
                resources.run(jobs, 1 if copying else limit)
                requests = [request for request in requests if request.missing]

    def _sources(self, to_cache: int, share: bool) -> tuple[list[BlockSource], Sink | None]:
        """The sources in the order to try, and what adds blocks to the cache.

        The cache and then the other nodes come before the first remote copy, or last if there is
        none. In a node-local run they follow this node's part. `to_cache` is how many bytes the
        read may add to the cache.
        """
        common = self._resources, self._progress
        sources: list[BlockSource] = []
        cache = None
        for copy in self._copies.all:
            if root := copy.backend.local_path:
                sources.append(DiskSource(*common, copy, root))
                continue
            if self._cache and not cache:
                direct = self._resources.config.writer.type != "python"
                files = CachedFiles(self._cache, self.manifest.id, to_cache, direct=direct)
                sources.append(cache := CacheSource(*common, files, share))
            sources.append(StoreSource(*common, copy, cache))
        keep = cache.keep if cache else None
        if self._peers is not None:
            remote = (i for i, source in enumerate(sources) if isinstance(source, StoreSource))
            is_spread = self._copies.all[0].spread is not None
            sources.insert(1 if is_spread else next(remote, len(sources)), self._peers.source(keep))
        return sources, keep


def _request_size(resources: IOResources, total: int, copying: bool) -> int:
    """Large enough that a request's own cost is small, and small enough to use every connection."""
    requests = 1 if copying else resources.config.max_requests
    size = min(max(total // requests, 2 * MIB), 16 * MIB)
    in_flight = min(resources.config.max_requests, 8)
    return whole_blocks(min(size, resources.downloads.total // (DRIVER_COPIES * in_flight)))


def all_of(records: Iterable[FileRecord]) -> ReadRequests:
    """A read of these files, each whole."""
    return [(record, [(0, record.size)]) for record in records]


def _distinct(records: Iterable[FileRecord], where: str) -> list[FileRecord]:
    """Each file once. Raises if they could not all lie in one folder."""
    by_name: dict[str, FileRecord] = {}
    for record in records:
        if by_name.setdefault(record.name, record) != record or record.name == MANIFEST:
            raise CorruptCheckpointError(f"{where} lists two different files as {record.name!r}")
    for name in by_name:
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in by_name:
                raise CorruptCheckpointError(f"{where} lists {folder!r} as a file and as a folder")
    return list(by_name.values())


def _wrong_size(where: str, record: FileRecord, size: int | None) -> CorruptCheckpointError:
    if size is None:
        return missing_file(where, record.name)
    return CorruptCheckpointError(
        f"{where}/{record.name} is {'cut short' if size < record.size else 'too long'}: "
        f"it should have {record.size} bytes, but has {size}"
    )


def _after(prefix: str, name: str, where: str) -> str:
    rest = name.removeprefix(prefix)
    rest = rest.removeprefix("/") if prefix and not prefix.endswith("/") else rest
    if not name.startswith(prefix) or name_problem(f"x/{rest}"):
        raise CorruptCheckpointError(f"{where} has the file {name!r}, which is not in {prefix!r}")
    return rest


def _make_empty(folder: Path, name: str) -> Path:
    """A new empty file below `folder`, on a path that goes through no link."""
    path = folder / name
    with as_storage_error("create", path):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for parent in reversed(Path(name).parents[:-1]):
            make_private(folder / parent)
        path.unlink(missing_ok=True)
        open(path, "xb", opener=_private).close()
    return path


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
