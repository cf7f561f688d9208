"""The header of a safetensors file that another tool wrote. It is checked before it is believed."""

import json
from collections.abc import Callable, Mapping
from math import prod
from typing import Annotated, Any, NamedTuple

import msgspec

from ckptmgr.errors import CorruptCheckpointError, UnsupportedTypeError
from ckptmgr.format.dtypes import DTYPES, ITEMSIZE
from ckptmgr.format.index import MAX_DIMS, MAX_EXTENT

METADATA = "__metadata__"
CODES = {name: code for name, (_, code) in DTYPES.items() if code} | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
NAMES = {code: name for name, code in CODES.items()}
MAX_HEADER = 100_000_000

_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_EXTENT)]


class Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=MAX_DIMS)]
    data_offsets: tuple[_Size, _Size]


class Header(NamedTuple):
    """The offsets of `entries` count from byte `start` of the file."""

    entries: dict[str, Entry]
    metadata: dict[str, str]
    start: int


def read_header(read: Callable[[int, int], bytes], size: int, where: str) -> Header:
    """`read(start, stop)` gives bytes of the file, which has `size`. `where` names it."""
    length = int.from_bytes(read(0, min(size, 8)), "little")
    if length > min(size - 8, MAX_HEADER):
        raise _bad(where, "its header is longer than the file, or than the format allows")
    entries, metadata = _parse(read(8, 8 + length), where)
    _check_layout(entries, size - 8 - length, where)
    return Header(entries, metadata, 8 + length)


def _parse(text: bytes, where: str) -> tuple[dict[str, Entry], dict[str, str]]:
    try:
        header = json.loads(text.decode(), object_pairs_hook=_distinct)
        if type(header) is not dict:
            raise ValueError("it is no JSON object")
        metadata = msgspec.convert(header.pop(METADATA, None) or {}, dict[str, str])
        return msgspec.convert(header, dict[str, Entry]), metadata
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _bad(where, f"its header is malformed ({str(error)[:200]})") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it has a key twice")
    return found


def _check_layout(entries: Mapping[str, Entry], size: int, where: str) -> None:
    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        name, (start, stop) = repr(key[:200]), entry.data_offsets
        if entry.dtype not in NAMES:
            raise UnsupportedTypeError(
                f"{name} in {where} has the dtype {entry.dtype[:20]!r}, which cannot be imported. "
                "Load it with its own library, and save it with a CheckpointManager"
            )
        if prod(filter(None, entry.shape)) > MAX_EXTENT:
            raise _bad(where, f"{name} has an impossible shape")
        if stop - start != prod(entry.shape) * ITEMSIZE[NAMES[entry.dtype]]:
            raise _bad(where, f"the bytes of {name} do not fit its shape")
        if start != end:
            raise _bad(where, f"{name} overlaps another tensor, or a gap lies before it")
        end = stop
    if end != size:
        problem = "it is cut short" if end > size else "it is too long"
        raise _bad(where, f"{problem}: its tensors have {end} bytes, and it has {size} for them")


def _bad(where: str, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{where} is no valid safetensors file: {problem}. Get it again")
