"""Safetensors files that other tools read and write. A header is checked before it is believed."""

import json
import mmap
import os
import warnings
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from ckptmgr.errors import CorruptCheckpointError, UnsupportedTypeError
from ckptmgr.format.dtypes import DTYPES
from ckptmgr.format.index import MAX_DIMS, MAX_EXTENT
from ckptmgr.pipeline.load.contents import SavedTensor
from ckptmgr.pipeline.memory import TORCH_DTYPES

METADATA = "__metadata__"
CODES = {name: code for name, (_, code) in DTYPES.items() if code} | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}

_DTYPES = {code: TORCH_DTYPES[name] for name, code in CODES.items() if name in TORCH_DTYPES}
_MAX_HEADER = 100_000_000
_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_EXTENT)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=MAX_DIMS)]
    data_offsets: tuple[_Size, _Size]


def encode_header(tensors: Mapping[str, SavedTensor], ties: Mapping[str, str]) -> bytes:
    """The start of a file whose bytes follow in this order.

    `ties` names, for a key, the key that it is tied to, as `safetensors.torch.save_model` does.
    """
    header: dict[str, Any] = {METADATA: {**ties, "format": "pt"}}
    at = 0
    for key, tensor in tensors.items():
        header[key] = _Entry(CODES[tensor.dtype], list(tensor.shape), (at, at + tensor.nbytes))
        at += tensor.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def looks_like_safetensors(head: bytes) -> bool:
    """Whether a file that starts with these bytes is of this format."""
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _MAX_HEADER


def map_file(path: Path, where: str) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors of a file as read-only views of it, and its metadata. `where` names it."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, _MAX_HEADER):
            raise _bad(where, "its header is longer than the file, or than the format allows")
        entries, metadata = _parse(file.read(length), where)
        _check_layout(entries, size - 8 - length, where)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        for key, entry in entries.items():
            dtype, count = _DTYPES[entry.dtype], prod(entry.shape)
            if count:
                start = 8 + length + entry.data_offsets[0]
                flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=start)
                tensors[key] = flat.view(entry.shape)
            else:
                tensors[key] = torch.empty(entry.shape, dtype=dtype)
    return tensors, metadata


def _parse(text: bytes, where: str) -> tuple[dict[str, _Entry], dict[str, str]]:
    try:
        header = json.loads(text.decode(), object_pairs_hook=_distinct)
        if type(header) is not dict:
            raise ValueError("it is no JSON object")
        metadata = msgspec.convert(header.pop(METADATA, None) or {}, dict[str, str])
        return msgspec.convert(header, dict[str, _Entry]), metadata
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _bad(where, f"its header is malformed ({str(error)[:200]})") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("it has a key twice")
    return found


def _check_layout(entries: Mapping[str, _Entry], size: int, where: str) -> None:
    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        name, (start, stop) = repr(key[:200]), entry.data_offsets
        if entry.dtype not in _DTYPES:
            raise UnsupportedTypeError(
                f"{name} in {where} has the dtype {entry.dtype[:20]!r}, which cannot be imported. "
                "Load it with its own library, and save it with a CheckpointManager"
            )
        if prod(filter(None, entry.shape)) > MAX_EXTENT:
            raise _bad(where, f"{name} has an impossible shape")
        if stop - start != prod(entry.shape) * _DTYPES[entry.dtype].itemsize:
            raise _bad(where, f"the bytes of {name} do not fit its shape")
        if start != end:
            raise _bad(where, f"{name} overlaps another tensor, or a gap lies before it")
        end = stop
    if end != size:
        problem = "it is cut short" if end > size else "it is too long"
        raise _bad(where, f"{problem}: its tensors have {end} bytes, and it has {size} for them")


def _bad(where: str, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{where} is no valid safetensors file: {problem}. Get it again")
