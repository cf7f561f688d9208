"""Shards: safetensors files that hold pieces of one object's tensors."""

import re
from collections.abc import Iterable, Sequence
from math import prod

import msgspec
from xxhash import xxh3_64_hexdigest

from ckptmgr.format.boxes import Shape
from ckptmgr.format.dtypes import DTYPES

#: A compressed shard has another suffix, since no reader of safetensors could open it.
PLAIN_SUFFIX, COMPRESSED_SUFFIX = ".safetensors", ".zshard"
_PLAIN_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]{0,63}")


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def shard_name(owner: str, rank: int, number: int, compressed: bool = False) -> str:
    """The name of a rank's shard of the object `owner`.

    A name that some store would alter, or confuse with another, gets a hash as a suffix.
    """
    if not _PLAIN_NAME.fullmatch(owner):
        digest = xxh3_64_hexdigest(owner.encode(errors="surrogatepass"))
        owner = f"{re.sub(r'[^A-Za-z0-9_]', '_', owner)[:48]}-{digest}"
    suffix = COMPRESSED_SUFFIX if compressed else PLAIN_SUFFIX
    return f"{owner}{f'.rank{rank}' if rank else ''}.{number:05d}{suffix}"


def piece_label(key: str, offset: Shape, shape: Shape) -> str:
    """The name in a header of a piece that is not its whole tensor."""
    box = ",".join(f"{at}:{at + size}" for at, size in zip(offset, shape, strict=True))
    return f"{key}[{box}]"


def encode_header(entries: Iterable[tuple[str, str, Shape]]) -> tuple[bytes, Sequence[int]]:
    """The header for entries of (label, dtype, shape), whose bytes follow it in that order.

    Also gives where each entry starts in the file, and last the file's size.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    bounds = [0]
    at = 0
    for label, dtype, shape in entries:
        itemsize, code = DTYPES[dtype]
        stop = at + prod(shape) * itemsize
        while label in header:
            label += "'"
        if code is None:
            code, shape = "U8", (*shape, itemsize)
        header[label] = _Entry(code, shape, (at, stop))
        bounds.append(at := stop)
    text = msgspec.json.encode(header)
    # Large data starts on a page, for direct I/O; small data only where every element is aligned.
    text += b" " * (-(len(text) + 8) % (4096 if at >= 1 << 20 else 64))
    start = len(text) + 8
    return len(text).to_bytes(8, "little") + text, [start + bound for bound in bounds]
