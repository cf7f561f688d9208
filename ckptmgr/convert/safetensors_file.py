"""Safetensors files that other tools read and write."""

import mmap
import os
import warnings
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format.safetensors_header import CODES, MAX_HEADER, METADATA, NAMES, Entry, read_header
from ckptmgr.pipeline.load.contents import SavedTensor
from ckptmgr.state.tensors import TORCH_DTYPES


def encode_header(tensors: Mapping[str, SavedTensor], ties: Mapping[str, str]) -> bytes:
    """The start of a file whose bytes follow in this order.

    `ties` names, for a key, the key that it is tied to, as `safetensors.torch.save_model` does.
    """
    header: dict[str, Any] = {METADATA: {**ties, "format": "pt"}}
    at = 0
    for key, tensor in tensors.items():
        header[key] = Entry(CODES[tensor.dtype], list(tensor.shape), (at, at + tensor.nbytes))
        at += tensor.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def looks_like_safetensors(head: bytes) -> bool:
    """Whether a file that starts with these bytes is of this format."""
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER


def map_file(path: Path, where: str) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors of a file as read-only views of it, and its metadata. `where` names it."""
    with open(path, "rb") as file:

        def read(start: int, stop: int) -> bytes:
            file.seek(start)
            return file.read(stop - start)

        entries, metadata, first = read_header(read, os.fstat(file.fileno()).st_size, where)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        for key, entry in entries.items():
            dtype, count = TORCH_DTYPES.get(NAMES[entry.dtype]), prod(entry.shape)
            if dtype is None:
                raise UnsupportedTypeError(f"{key[:200]!r} in {where} needs a newer torch")
            if count:
                start = first + entry.data_offsets[0]
                flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=start)
                tensors[key] = flat.view(entry.shape)
            else:
                tensors[key] = torch.empty(entry.shape, dtype=dtype)
    return tensors, metadata
