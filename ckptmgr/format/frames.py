"""The layout of a compressed shard: frames that each hold 64 KiB of the plain one."""

import struct
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from ckptmgr.format.dtypes import ITEMSIZE

FRAME = 1 << 16
#: The width of a frame that is stored as it is.
AS_IS = 0
WIDTHS = bytes([AS_IS, 1, 2, 4, 8])
# No zstd frame that holds a byte is shorter.
_SHORTEST = 10


class Frames(msgspec.Struct, frozen=True, gc=False):
    """`size`, `block` and `sums` describe the plain shard, as a file record would.

    For each frame, `lengths` has its stored bytes as a little-endian uint32, and `widths` has a
    byte: into how many planes its elements were split before zstd got them, or `AS_IS`.
    """

    size: int
    block: int
    sums: bytes
    lengths: bytes
    widths: bytes


def pack_lengths(lengths: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(lengths)}I", *lengths)


def starts_of(frames: Frames) -> list[int]:
    """Where each frame starts in the stored file, and last the file's size."""
    return list(accumulate(_lengths(frames), initial=0))


def widths_for(dtypes: Sequence[str], bounds: Sequence[int]) -> bytes:
    """For each frame of a shard, the bytes of the number that lies in the middle of it.

    The piece with `dtypes[i]` starts at `bounds[i]`, and the last bound is the shard's size.
    """
    # A complex number is two floats. Before the first piece lies the header, which is text.
    widths = [1, *(ITEMSIZE[dtype] >> dtype.startswith("complex") for dtype in dtypes)]
    middles = ((at + min(at + FRAME, bounds[-1])) // 2 for at in range(0, bounds[-1], FRAME))
    return bytes(widths[bisect_right(bounds, middle)] for middle in middles)


def frames_problem(frames: Frames, stored: int) -> str | None:
    """Why `frames` cannot describe a file of `stored` bytes, or None if they can.

    They then bound the plain size by the stored one, and each frame by `FRAME`.
    """
    count = -(-frames.size // FRAME)
    if count < 1 or len(frames.widths) != count or len(frames.lengths) != 4 * count:
        return f"its plain size {frames.size} does not fit the number of its frames"
    last = frames.size - (count - 1) * FRAME
    if frames.widths.translate(None, WIDTHS) or last % (frames.widths[-1] or 1):
        return "a frame has an impossible width"
    lengths = _lengths(frames)
    if sum(lengths) != stored:
        return "its frames do not add up to its size"
    kinds = set(zip(frames.widths[:-1], lengths, strict=False))
    is_sound = all(_fits(width, length, FRAME) for width, length in kinds)
    if not is_sound or not _fits(frames.widths[-1], lengths[-1], last):
        return "a frame has an impossible length"
    return None


def _fits(width: int, length: int, plain: int) -> bool:
    return length == plain if width == AS_IS else _SHORTEST <= length < plain


def _lengths(frames: Frames) -> tuple[int, ...]:
    return struct.unpack(f"<{len(frames.widths)}I", frames.lengths)
