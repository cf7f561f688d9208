"""Incremental saves: which files of a save does the previous checkpoint hold already?"""

from collections.abc import Sequence
from functools import partial

import msgspec

from ckptmgr.config import MIB
from ckptmgr.format.files import BLOCK, DIGEST_SIZE, FileRecord, block_sums
from ckptmgr.storage.io.resources import IOResources, whole_blocks
from ckptmgr.storage.io.sources import Source, StoredSource, bytes_of, steps
from ckptmgr_aio.cancel import check_cancelled

# One thread's share at a time, and how much of it is filled at once. That stays in the CPU's last
# cache, and smaller steps lose more to passing the GIL around than they gain.
_SHARE = 16 * MIB
_STEP = 4 * MIB


class Previous(msgspec.Struct, frozen=True):
    """The checkpoint before this one: its folder in the same backend, its id and its files."""

    folder: str
    id: str
    files: Sequence[FileRecord]


def find_reusable(
    resources: IOResources, sources: Sequence[Source], previous: Previous
) -> dict[str, FileRecord]:
    """By the name of each source that equals a file of `previous`, that file's record.

    Two blocks of a source are hashed first. If all of it has changed, that is the whole cost.
    """
    by_sample: dict[tuple[int, bytes], list[FileRecord]] = {}
    for record in previous.files:
        if record.size and record.block == BLOCK:
            sample = b"".join(_sums(record, at, DIGEST_SIZE) for at in _samples(record.size))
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
        for start, stop in steps(0, source.size, _SHARE)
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
    # A stored file gives no bytes but those of its record, so it need not be fetched to compare.
    if isinstance(source, StoredSource) and source.record.block == BLOCK:
        return _sums(source.record, start, -((start - stop) // BLOCK) * DIGEST_SIZE)
    return block_sums(bytes_of(source, start, stop, buffer))


def _sums(record: FileRecord, offset: int, length: int) -> bytes:
    first = offset // BLOCK * DIGEST_SIZE
    return record.sums[first : first + length]


def _compare(
    resources: IOResources, source: Source, start: int, stop: int, reusable: set[FileRecord]
) -> None:
    """Drop the `reusable` that differ in a range. Other threads do the same with other ranges."""
    step = whole_blocks(min(_STEP, resources.uploads.total // 4))
    with resources.uploads.take(min(step, stop - start) if source.memory is None else 0) as buffer:
        for at, end in steps(start, stop, step):
            if not reusable:
                return
            check_cancelled()
            found = _hash(source, at, end, buffer)
            for reusable_shard in reusable.copy():
                if _sums(reusable_shard, at, len(found)) != found:
                    reusable.discard(reusable_shard)
