"""Incremental saves: which files does the previous checkpoint hold, and which are due a check?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.format.files import BLOCK, DIGEST_SIZE, FileRecord, block_sums
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.io.compressing import CompressedSource
from ckptmgr.storage.io.resources import IOResources, whole_blocks
from ckptmgr.storage.io.sources import Source, StoredSource, bytes_of, steps
from ckptmgr_aio.cancel import check_cancelled

# The bytes that one job compares, and how many it hashes at once. A step fits in the CPU's last
# cache; smaller ones would spend more time on handing over the GIL.
_JOB = 16 * MIB
_STEP = 4 * MIB
# The defaults of `reverify_every`. A check costs a read on a disk, and a transfer in a bucket.
_EVERY_ON_DISK = 8
_EVERY_IN_BUCKET = 100

#: Tells a local file from any other under its path: its inode, its size and when it last changed.
Stamp = tuple[int, int, int]


class Check(msgspec.Struct, frozen=True):
    """In which of its saves this process wrote a file or read it back, and which file that was."""

    save: int
    stamp: Stamp | None


class Previous(msgspec.Struct, frozen=True):
    """The checkpoint before this one: its folder in the same backend, its id and its files.

    One that this process made also has its place among the process's saves, and its files' checks.
    """

    folder: str
    id: str
    files: Sequence[FileRecord]
    save: int = -1
    checks: Mapping[str, Check] = {}


@dataclass
class Reuse:
    """What one save or copy may reuse. Its writes add a check for each file that they store."""

    previous: Previous | None = None
    checks: dict[str, Check] = field(default_factory=dict)

    @property
    def save(self) -> int:
        """How many saves of this process led up to this one."""
        return 0 if self.previous is None else self.previous.save + 1

    def committed(self, folder: str, checkpoint_id: str, files: Sequence[FileRecord]) -> Previous:
        """This save, as the previous one of the next."""
        return Previous(folder, checkpoint_id, files, self.save, self.checks)


def reverify_every(config: CheckpointConfig, backend: Backend) -> int:
    default = _EVERY_IN_BUCKET if backend.local_path is None else _EVERY_ON_DISK
    return config.reverify_every or default


def still_trusted(
    reusable: Mapping[str, FileRecord], previous: Previous, every: int
) -> dict[str, Check]:
    """The checks of those `reusable` files that may be reused unread. The others are due.

    Each file has its turn in a cycle of `every` saves, spaced by bytes, so that files which were
    written together are not all due together.
    """
    save, total, before = previous.save + 1, sum(old.size for old in reusable.values()), 0
    trusted = {}
    for name, old in sorted(reusable.items(), key=lambda item: (-item[1].size, item[0])):
        before += old.size
        turn = -(-before * every // total)
        check = previous.checks.get(old.name)
        if check is not None and save - check.save < every and (save - turn) % every:
            trusted[name] = check
    return trusted


def find_reusable(
    resources: IOResources, sources: Sequence[Source], previous: Previous
) -> dict[str, FileRecord]:
    """Map the name of each unchanged source to the record of the equal file in `previous`.

    A shard that is to be compressed is compared as it is, with what compressed files were before.
    """
    stored = {record.plain: record for record in previous.files if record.is_compressed}
    compressed = _equal(resources, [s for s in sources if isinstance(s, CompressedSource)], stored)
    others = [source for source in sources if not isinstance(source, CompressedSource)]
    found = _equal(resources, others, previous.files)
    return found | {name: stored[plain] for name, plain in compressed.items()}


def _equal(
    resources: IOResources, sources: Sequence[Source], candidates: Iterable[FileRecord]
) -> dict[str, FileRecord]:
    """Two sample blocks are compared first, so a source that changed throughout costs little."""
    by_sample: dict[tuple[int, bytes], list[FileRecord]] = {}
    for record in candidates:
        if record.size and record.block == BLOCK:
            sample = b"".join(_sums(record, at, at + 1) for at in _samples(record.size))
            by_sample.setdefault((record.size, sample), []).append(record)
    sizes = {size for size, _ in by_sample}
    sources = [source for source in sources if source.size in sizes]
    samples = resources.run([partial(_sample, resources, s) for s in sources], resources.cores)
    reusable = {
        source.name: set(by_sample.get((source.size, sample), ()))
        for source, sample in zip(sources, samples, strict=True)
    }
    jobs = [
        partial(_compare, resources, source, start, stop, reusable[source.name])
        for source in sources
        if reusable[source.name]
        for start, stop in steps(0, source.size, _JOB)
    ]
    resources.run(jobs, resources.cores)
    return {
        name: min(records, key=lambda record: (record.name != name, record.name))
        for name, records in reusable.items()
        if records
    }


def _samples(size: int) -> list[int]:
    """The middle block and the last. The first is a header, which stays when data changes."""
    last = (size - 1) // BLOCK
    return sorted({last // 2 * BLOCK, last * BLOCK})


def _sample(resources: IOResources, source: Source) -> bytes:
    with resources.uploads.take(BLOCK) as buffer:
        return b"".join(
            _hash(source, at, min(at + BLOCK, source.size), buffer) for at in _samples(source.size)
        )


def _hash(source: Source, start: int, stop: int, buffer: memoryview) -> bytes:
    # A stored file's record has its checksums, so it need not be downloaded to compare it.
    if isinstance(source, StoredSource) and source.record.block == BLOCK:
        return _sums(source.record, start, stop)
    return block_sums(bytes_of(source, start, stop, buffer))


def _sums(record: FileRecord, start: int, stop: int) -> bytes:
    """The recorded checksums of the blocks that cover a range."""
    return record.sums[start // BLOCK * DIGEST_SIZE : -(-stop // BLOCK) * DIGEST_SIZE]


def _compare(
    resources: IOResources, source: Source, start: int, stop: int, reusable: set[FileRecord]
) -> None:
    """Remove from `reusable` the files that differ in this range. Threads share the set."""
    step = whole_blocks(min(_STEP, resources.uploads.total // 4))
    with resources.uploads.take(min(step, stop - start) if source.memory is None else 0) as buffer:
        for at, end in steps(start, stop, step):
            if not reusable:
                return
            check_cancelled()
            found = _hash(source, at, end, buffer)
            reusable -= {old for old in reusable.copy() if _sums(old, at, end) != found}
