"""Incremental saves: which files of a save does the previous checkpoint hold already?"""

from collections.abc import Sequence
from functools import partial

import msgspec

from ckptmgr.config import MIB
from ckptmgr.format.files import BLOCK, DIGEST_SIZE, FileRecord, block_sums
from ckptmgr.storage.io.resources import IOResources, whole_blocks
from ckptmgr.storage.io.sources import Source, StoredSource, bytes_of, steps
from ckptmgr_aio.cancel import check_cancelled

# The bytes that one job compares, and how many it hashes at once. A step fits in the CPU's last
# cache; smaller ones would spend more time on handing over the GIL.
_JOB = 16 * MIB
_STEP = 4 * MIB


class Previous(msgspec.Struct, frozen=True):
    """The checkpoint before this one: its folder in the same backend, its id and its files."""

    folder: str
    id: str
    files: Sequence[FileRecord]


def find_reusable(
    resources: IOResources, sources: Sequence[Source], previous: Previous
) -> dict[str, FileRecord]:
    """Map the name of each unchanged source to the record of the equal file in `previous`.

    Two sample blocks are compared first, so a source that has changed throughout costs little.
    """
    by_sample: dict[tuple[int, bytes], list[FileRecord]] = {}
    for record in previous.files:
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
