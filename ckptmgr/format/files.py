"""The record of one file of a checkpoint: its name, its size and the checksums of its blocks."""

from collections.abc import Iterator

import msgspec
from xxhash import xxh3_128_digest

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.frames import Frames, frames_problem

Buffer = bytes | bytearray | memoryview

# Small enough that a resharding rank reads little beyond its own part. It is also the largest
# input that xxhash digests without giving up the GIL, which a busy training loop is slow to return.
BLOCK = 1 << 16
MAX_BLOCK = 1 << 23
DIGEST_SIZE = 16
MAX_NAME = 1024


class FileRecord(msgspec.Struct, frozen=True, gc=False):
    """`sums` joins the XXH3-128 digest of each `block` bytes; the last block may be short.

    These describe the stored bytes, also of a compressed shard. Only such a one has `frames`.
    """

    name: str
    size: int
    sums: bytes
    block: int = BLOCK
    frames: Frames | msgspec.UnsetType = msgspec.UNSET

    @property
    def is_compressed(self) -> bool:
        return isinstance(self.frames, Frames)

    @property
    def plain(self) -> "FileRecord":
        """The record of the bytes before any compression, in which the pieces lie."""
        if isinstance(frames := self.frames, Frames):
            return FileRecord(self.name, frames.size, frames.sums, frames.block)
        return self


def block_sums(data: Buffer, block: int = BLOCK) -> bytes:
    """The joined digests of `data`, which starts at a block boundary of its file."""
    view = memoryview(data)
    return b"".join([xxh3_128_digest(view[at : at + block]) for at in range(0, len(view), block)])


def describe(name: str, data: Buffer) -> FileRecord:
    """The record of a file that is whole in memory."""
    return FileRecord(name, len(data), block_sums(data))


def covering(record: FileRecord, start: int, stop: int) -> tuple[int, int]:
    """The smallest range of whole blocks that holds the bytes from `start` to `stop`."""
    return start - start % record.block, min(stop + -stop % record.block, record.size)


def spans(record: FileRecord, start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut a range of whole blocks into ranges of whole blocks, each of about `size` at most."""
    size = max(size - size % record.block, record.block)
    return ((at, min(at + size, stop)) for at in range(start, stop, size))


def check_range(record: FileRecord, start: int, stop: int, data: Buffer, where: str) -> None:
    """Raise unless `data` is what the file holds in that range of whole blocks."""
    if len(data) != stop - start:
        raise CorruptCheckpointError(
            f"{where}/{record.name} is cut short: it should have {record.size} bytes, but the "
            f"read at byte {start} gave {len(data)} of {stop - start}"
        )
    found = block_sums(data, record.block)
    first = start // record.block * DIGEST_SIZE
    expected = record.sums[first : first + len(found)]
    if found != expected:
        bad = next(i for i in range(len(found)) if found[i : i + 1] != expected[i : i + 1])
        raise CorruptCheckpointError(
            f"{where}/{record.name} fails its checksum in the block at byte "
            f"{start + bad // DIGEST_SIZE * record.block}"
        )


def name_problem(name: str) -> str | None:
    """Why `name` cannot be a file within a checkpoint's folder, or None if it can."""
    if len(name.encode(errors="replace")) > MAX_NAME:
        return f"it is longer than {MAX_NAME} bytes"
    if "\\" in name or any(c < " " or "\ud800" <= c <= "\udfff" for c in name):
        return "it has a backslash, a control character or bytes that are not UTF-8"
    if any(part in ("", ".", "..") for part in name.split("/")) or name[1:2] == ":":
        return "it leads outside the checkpoint's folder"
    return None


def check_record(record: FileRecord, where: str) -> None:
    """Raise unless a record that was read from `where` is safe to act on."""
    problem = name_problem(record.name)
    block = record.block
    if not problem and (not 4096 <= block <= MAX_BLOCK or block & (block - 1)):
        problem = f"its block size {block} is no power of two from 4096 to {MAX_BLOCK}"
    if not problem and (
        record.size < 0 or len(record.sums) != -(-record.size // block) * DIGEST_SIZE
    ):
        problem = f"its size {record.size} does not fit the number of its checksums"
    if not problem and isinstance(record.frames, Frames):
        check_record(record.plain, where)
        problem = frames_problem(record.frames, record.size)
    if problem:
        raise CorruptCheckpointError(f"{where} has a bad file {record.name[:200]!r}: {problem}")
