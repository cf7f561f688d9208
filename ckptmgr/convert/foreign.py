"""Tells which foreign format a file or folder has, and reads it."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from ckptmgr.convert.inputs import Inputs
from ckptmgr.convert.safetensors_file import looks_like_safetensors, map_file
from ckptmgr.convert.shards import is_shard, whole_set
from ckptmgr.convert.torch_file import TRUST, load_torch_file
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    UnsupportedTypeError,
    listed,
)
from ckptmgr.format.files import name_problem
from ckptmgr.format.manifest import MANIFEST, parse_json
from ckptmgr.storage.backends.os_errors import as_storage_error

logger = logging.getLogger(__name__)

_DCP_METADATA = ".metadata"
# In a sharded checkpoint of Lightning: all but the weights and the optimizers.
_LIGHTNING_REST = "meta.pt"
_INDEX = ".index.json"
_MAX_INDEX = 256 << 20
# In the order in which `from_pretrained` looks for them.
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_COMPARED = 1 << 22


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_folder(inputs: Inputs, allow_pickle: bool) -> Any:
    """What a DCP folder, or a model's folder, holds."""
    url = inputs.backend.url
    names = [entry.name for entry in inputs.backend.list("")]
    if not names:
        raise CheckpointNotFoundError(f"There is nothing to import at {url}. Check the path")
    if _DCP_METADATA in names:
        if not allow_pickle:
            raise UnsupportedTypeError(
                f"{url} is a DCP folder, whose metadata is a pickle, and unpickling can run any "
                f"code. {TRUST}"
            )
        from ckptmgr.convert.dcp import load_dcp  # Slow to import.

        value = load_dcp(inputs, _DCP_METADATA)
        rest = read_file(inputs, _LIGHTNING_REST, True) if _LIGHTNING_REST in names else None
        return {**rest, **value} if isinstance(rest, Mapping) else value
    if MANIFEST in names and "index.json" in names:
        raise ConfigError(f"{url} is a checkpoint already. Copy it with `ckptmgr cp`")
    found = _candidates(names)
    if found and all(map(is_shard, found)):
        whole_set(found[0], names, url)
    if len(found) != 1:
        raise ConfigError(
            f"{url} is no DCP folder, and has no one safetensors file or index: it holds "
            f"{listed(found or names)}. Name the file to import"
        )
    return read_file(inputs, found[0], allow_pickle)


def weight_files(names: Sequence[str]) -> list[str]:
    """The file that has a folder's weights and, if that is an index, its shards. Or nothing."""
    if len(found := _candidates(names)) != 1:
        return []
    if not found[0].endswith(_INDEX):
        return found
    stem, _, suffix = found[0].removesuffix(_INDEX).rpartition(".")
    shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.{re.escape(suffix)}")
    return [*found, *filter(shard.fullmatch, names)]


def _candidates(names: Sequence[str]) -> list[str]:
    return (
        [name for name in _USUAL if name in names][:1]
        or [name for name in names if name.endswith(f".safetensors{_INDEX}")]
        or [name for name in names if name.endswith(".safetensors")]
    )


def read_file(inputs: Inputs, name: str, allow_pickle: bool) -> Any:
    """What one file holds, or all the shards that an index names."""
    if is_shard(name):
        url, names = inputs.backend.url, [entry.name for entry in inputs.backend.list("")]
        count = len(whole_set(name, names, url))
        logger.warning("%s is one of %d shards. For all of them, import %s", name, count, url)
    read = _read_shards if name.endswith(_INDEX) else _read_one
    value, metadata = read(inputs, name, allow_pickle)
    for alias, kept in metadata.items():
        # `safetensors.torch.save_model` records the tied keys that it leaves out here.
        if alias != "format" and kept in value and _same(value.get(alias), value[kept]):
            value[alias] = value[kept]
    return value


def _read_one(inputs: Inputs, name: str, allow_pickle: bool) -> tuple[Any, dict[str, str]]:
    path, where = inputs.fetch(name), inputs.backend.url_of(name)
    with as_storage_error("read", where):
        with open(path, "rb") as file:
            head = file.read(16)
        if name.endswith(".safetensors") or looks_like_safetensors(head):
            return map_file(path, where)
    return load_torch_file(path, head, where, allow_pickle), {}


def _read_shards(inputs: Inputs, name: str, allow_pickle: bool) -> tuple[Any, dict[str, str]]:
    where = inputs.backend.url_of(name)
    with as_storage_error("read", where), open(inputs.fetch(name), "rb") as file:
        homes = parse_json(file.read(_MAX_INDEX), _Index, where).weight_map
    shards: dict[str, Any] = dict.fromkeys(homes.values())
    for shard in shards:
        if problem := name_problem(shard):
            raise CorruptCheckpointError(f"{where} has a bad file {shard[:200]!r}: {problem}")
    metadata: dict[str, str] = {}
    for shard in shards:
        shards[shard], notes = _read_one(inputs, shard, allow_pickle)
        metadata |= notes
        keys = set(shards[shard]) if isinstance(shards[shard], Mapping) else set()
        if odd := keys ^ {key for key, home in homes.items() if home == shard}:
            raise CorruptCheckpointError(
                f"{where} and {shard} disagree about {listed(sorted(map(str, odd)), 3)}. "
                "Get the folder again"
            )
    return {key: shards[home][key] for key, home in homes.items()}, metadata


def _same(alias: torch.Tensor | None, kept: torch.Tensor) -> bool:
    """A recorded tie may be stale, so a key that is present must have the same bytes."""
    if alias is None:
        return True
    if (alias.dtype, alias.shape) != (kept.dtype, kept.shape):
        return False
    parts = (t.reshape(-1).view(torch.uint8).split(_COMPARED) for t in (alias, kept))
    return all(map(torch.equal, *parts))
