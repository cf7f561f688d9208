"""Reads a folder of torch.distributed.checkpoint. That runs its pickles."""

import io
import mmap
import warnings
from collections import Counter
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.state_dict_loader import load

from ckptmgr.convert.inputs import Inputs
from ckptmgr.convert.torch_file import ZIP, check_crcs, parsing
from ckptmgr.state.load.text_keys import as_integer
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr_aio.buffers import round_up
from ckptmgr_aio.system import preallocate


def load_dcp(inputs: Inputs, metadata_name: str) -> Any:
    """The nested state dict of a DCP folder, with whole tensors."""
    inputs.fetch(metadata_name)
    reader = FileSystemReader(inputs.folder)
    with parsing(inputs.backend.url, "DCP folder"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        metadata = reader.read_metadata()
        for name in sorted({info.relative_path for info in metadata.storage_data.values()}):
            inputs.fetch(name)
        for piece in metadata.storage_data.values():
            _check_piece(piece, inputs)
        flat = _allocate(metadata.state_dict_metadata, inputs)
        try:
            load(dict(flat), storage_reader=reader, planner=_Planner(flat), no_dist=True)
        except CheckpointException as error:
            # That class is not an Exception, and its text is a traceback.
            raise next(iter(error.failures.values()))[0] from None
        return _nest(flat, metadata.planner_data or {})


def _check_piece(piece: Any, inputs: Inputs) -> None:
    """Unless it is compressed or in safetensors, a piece is a `torch.save` file with CRCs."""
    with open(inputs.folder / piece.relative_path, "rb") as file:
        file.seek(piece.offset)
        if file.read(len(ZIP)) == ZIP:
            file.seek(piece.offset)
            where = inputs.backend.url_of(piece.relative_path)
            check_crcs(io.BytesIO(file.read(piece.length)), where)


class _Planner(DefaultLoadPlanner):
    """Puts other values than tensors into `flat`. Torch's planner may put them into a copy."""

    def __init__(self, flat: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._flat = flat

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        loaded = torch.load(value, map_location="cpu", weights_only=False)
        self._flat[read_item.dest_index.fqn] = loaded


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
    return _with_known_integers({key: _settle(value) for key, value in top.items()})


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
    return _with_known_integers(items)


def _with_known_integers(items: dict[Any, Any]) -> dict[Any, Any]:
    """DCP turns every key into text. Undo that in torch's own states, whose keys are known.

    For any other, only the live object can tell, at the resume.
    """
    state, groups, milestones = map(items.get, ("state", "param_groups", "milestones"))
    if type(state) is dict and type(groups) is list:
        lists = (group.get("params") for group in groups if type(group) is dict)
        numbers = {str(n): n for each in lists if type(each) is list for n in each}
        items["state"] = {numbers.get(key, key): value for key, value in state.items()}
    if type(milestones) is dict and {"last_epoch", "gamma"} <= items.keys():
        items["milestones"] = Counter({_number(key): n for key, n in milestones.items()})
    return items


def _number(key: str) -> Any:
    """A milestone is a float where it was computed, as in `0.5 * epochs`."""
    if (integer := as_integer(key)) is not None:
        return integer
    try:
        return float(key)
    except ValueError:
        return key
