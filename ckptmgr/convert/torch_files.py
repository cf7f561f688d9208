"""Reads what torch wrote: a `torch.save` file, and a folder of torch.distributed.checkpoint."""

import mmap
import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ckptmgr.convert.inputs import Inputs
from ckptmgr.errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError
from ckptmgr.storage.sources import as_storage_error
from ckptmgr_aio.buffers import round_up
from ckptmgr_aio.system import preallocate

DCP_METADATA = ".metadata"

_ZIP = b"PK\x03\x04"
_TRUST = "Pass allow_pickle=True if you trust it"


def load_torch_file(path: Path, head: bytes, where: str, allow_pickle: bool) -> Any:
    """What a file that starts with `head` holds. Only the zip form can be mapped into memory."""
    is_zip = head.startswith(_ZIP)
    if not is_zip and not head.startswith(pickle.PROTO):
        raise CorruptCheckpointError(
            f"{where} is neither a torch.save file nor a safetensors file. Check the path"
        )
    with _parsing(where, "torch.save file"):
        try:
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=is_zip)
        except pickle.UnpicklingError as error:
            if allow_pickle:
                raise
            named = re.search(r"GLOBAL (\S{1,200})", str(error))
            what = named[1] if named else "more than tensors and plain values, or is damaged"
            raise UnsupportedTypeError(
                f"Safe loading refuses {where}: it holds {what}. Unpickling can run any code. "
                f"{_TRUST}"
            ) from None


def load_dcp(inputs: Inputs, allow_pickle: bool) -> Any:
    """The nested state dict of a DCP folder, with whole tensors."""
    where = inputs.backend.url
    if not allow_pickle:
        raise UnsupportedTypeError(
            f"{where} is a DCP folder, whose metadata is a pickle, and unpickling can run any "
            f"code. {_TRUST}"
        )
    from torch.distributed import checkpoint as dcp

    inputs.fetch(DCP_METADATA)
    reader = dcp.FileSystemReader(inputs.folder)  # type: ignore[attr-defined]
    with _parsing(where, "DCP folder"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        metadata = reader.read_metadata()
        for name in sorted({info.relative_path for info in metadata.storage_data.values()}):
            inputs.fetch(name)
        flat = _allocate(metadata.state_dict_metadata, inputs)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)  # type: ignore[attr-defined]
        try:
            dcp.load(flat, storage_reader=reader, planner=planner, no_dist=True)  # type: ignore[attr-defined]
        except dcp.CheckpointException as error:  # type: ignore[attr-defined]
            # That one is no Exception, and its text is a traceback.
            raise next(iter(error.failures.values()))[0] from None
        return _nest(flat, metadata.planner_data or {})


def _allocate(entries: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """A tensor for each that DCP will fill. Past the budget they lie in a temporary file."""
    starts, end = {}, 0
    for key, entry in entries.items():
        if hasattr(entry, "properties"):
            starts[key] = end
            end = round_up(end + entry.size.numel() * entry.properties.dtype.itemsize, 64)
    if end <= inputs.config.memory_budget // 2:
        memory = torch.empty(end, dtype=torch.uint8)
    else:
        path = inputs.scratch / "tensors"
        with as_storage_error("write", path), open(path, "x+b") as file:
            # A full disk must fail here: under a mapping it would kill the process.
            preallocate(file.fileno(), 0, end)
            file.truncate(end)
            memory = torch.frombuffer(mmap.mmap(file.fileno(), end), dtype=torch.uint8)
    flat: dict[str, Any] = dict.fromkeys(entries)
    for key, start in starts.items():
        shape, dtype = entries[key].size, entries[key].properties.dtype
        flat[key] = memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
    return flat


def _nest(flat: dict[str, Any], paths: dict[str, tuple[str | int, ...]]) -> Any:
    """Undo DCP's flattening. In a path, a string is a key and an integer is a position."""
    top: dict[Any, Any] = {}
    for key, value in flat.items():
        *above, last = paths.get(key, (key,))
        holder = top
        for part in above:
            holder = holder.setdefault(part, _Branch())
        holder[last] = value
    return {key: _settle(value) for key, value in top.items()}


class _Branch(dict[Any, Any]):
    """A container that the flattening took apart, unlike one that was stored whole."""


def _settle(value: Any) -> Any:
    if type(value) is not _Branch:
        return value
    items = {key: _settle(child) for key, child in value.items()}
    if all(type(key) is int for key in items):
        return [items.get(at) for at in range(max(items) + 1)]
    if "param_groups" in items:
        items.setdefault("state", {})  # DCP drops the empty state of an optimizer with no step yet.
    return items


@contextmanager
def _parsing(where: str, what: str) -> Iterator[None]:
    """torch fails on a bad file in many ways, and a pickle in any way at all."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except (ImportError, AttributeError) as error:
        raise UnsupportedTypeError(
            f"{where} cannot be unpickled: {error}. Make the classes that it names importable"
        ) from error
    except Exception as error:
        cause = str(error).split(". ")[0].partition("\n")[0][:300]
        raise CorruptCheckpointError(
            f"{where} cannot be read as a {what}: {type(error).__name__}: {cause}"
        ) from error
