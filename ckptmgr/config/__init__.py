"""The settings of a manager. They are checked and normalized however they are built.

- This file: `CheckpointConfig`, its blocks, and `read_config`.
- `values`: the parsers of sizes, times, counts, flags and choices.
- `deepspeed`: reading JSON files, and finding these settings in a DeepSpeed config.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, TypeVar

from ckptmgr.config import deepspeed
from ckptmgr.config.values import (
    Parser,
    choice,
    count,
    count_from_zero,
    flag,
    flag_or_auto,
    nearest,
    seconds,
    size,
)
from ckptmgr.errors import ConfigError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

B = TypeVar("B", bound="_Block")


def _setting(default: Any, parse: Parser) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class _Block:
    """Settings whose fields are made by `_setting`. None stands for a field's default."""

    _NAME: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            try:
                value = setting.default if value is None else setting.metadata["parse"](value)
            except ConfigError:
                raise
            except ValueError as error:
                raise ConfigError(f"{self._path(setting.name)} is {value!r}, but {error}") from None
            object.__setattr__(self, setting.name, value)

    @classmethod
    def _keys(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    @classmethod
    def _path(cls, key: object) -> str:
        return f"{cls._NAME}.{key}" if cls._NAME else str(key)

    @classmethod
    def _parse(cls: type[B], value: Any) -> B:
        if isinstance(value, cls):
            return value
        keys = cls._keys()
        if not isinstance(value, Mapping):
            raise ValueError(f"must be a block with any of the keys {', '.join(keys)}")
        for key in value:
            if key not in keys and not deepspeed.is_ignored(cls._NAME, key, value[key]):
                owners = [block for block in _BLOCKS if key in block._keys()]
                guess = owners[0]._path(key) if owners else cls._path(nearest(key, keys))
                raise ConfigError(
                    f"unknown key {cls._path(key)!r}; did you mean {guess!r}? "
                    f"Valid there: {', '.join(keys)}"
                )
        return cls(**{key: value[key] for key in keys if key in value})


@dataclass(frozen=True, kw_only=True)
class WriterConfig(_Block):
    """How shards are written to a local disk."""

    _NAME = "writer"

    type: Literal["fast", "python", "mock"] = _setting("fast", choice("fast", "python", "mock"))
    io_buffer_size: int = _setting(64 * MIB, size(4 * KIB))
    io_buffer_double: bool = _setting(True, flag)
    io_multiplier: int = _setting(1, count)
    show_statistics: bool = _setting(False, flag)
    # None: for large snapshots, wherever a second process can open the store.
    decoupled: bool | None = _setting(None, flag)
    data_parallel: Literal["replica", "socket", "machine"] = _setting(
        "replica", choice("replica", "socket", "machine")
    )


@dataclass(frozen=True, kw_only=True)
class AioConfig(_Block):
    """The arguments of the `ckptmgr_aio.AioHandle` that the manager uses."""

    _NAME = "aio"

    block_size: int = _setting(8 * MIB, size(4 * KIB, unit=4 * KIB))
    queue_depth: int = _setting(8, count)
    single_submit: bool = _setting(False, flag)
    overlap_events: bool = _setting(True, flag)
    intra_op_parallelism: int = _setting(1, count)
    engine: Literal["auto", "native", "threads"] = _setting(
        "auto", choice("auto", "native", "threads")
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(_Block):
    """All settings of a manager. Sizes are in bytes, and times in seconds."""

    writer: WriterConfig = _setting(WriterConfig(), WriterConfig._parse)  # noqa: RUF009
    aio: AioConfig = _setting(AioConfig(), AioConfig._parse)  # noqa: RUF009
    checkpoint_serialization: bool = _setting(True, flag)
    tag_validation: Literal["warn", "ignore", "fail"] = _setting(
        "warn", choice("warn", "ignore", "fail")
    )
    # Hard-link or copy server-side the shards that equal the previous checkpoint's.
    incremental: bool = _setting(True, flag)
    # A shard is reused only if it was written or read back within this many saves.
    # None: 8 on a disk, 100 in a bucket.
    reverify_every: int | None = _setting(None, count)
    # Store shards compressed, without loss.
    compression: Literal["zstd"] | None = _setting(None, choice("zstd"))
    # Tensor bytes in one shard. None: 256 MiB if every location is local, else 32 MiB at most.
    shard_size: int | None = _setting(None, size(1))
    # Working memory of one save or load, beyond the snapshot of an async save.
    memory_budget: int = _setting(GIB, size(1))
    max_requests: int = _setting(16, count)
    request_timeout: float = _setting(60.0, seconds())
    retry_deadline: float = _setting(300.0, seconds(zero_ok=True))
    # A claim that is not refreshed for this many seconds is stale.
    claim_timeout: float = _setting(900.0, seconds())
    cache_size_limit: int = _setting(100 * GIB, size(0))
    coordination_timeout: float = _setting(600.0, seconds())
    # All ranks raise when one is alive but makes no progress for this long. None: they wait.
    stall_timeout: float | None = _setting(None, seconds())
    # Whether the ranks of a resume give each other blocks. "auto": where that is faster.
    peer_reads: bool | Literal["auto"] = _setting("auto", flag_or_auto)
    # In a node-local run, how many other nodes keep a copy of each node's files.
    peer_copies: int = _setting(1, count_from_zero)
    # A mirror gets a checkpoint only if it is this much younger than the last one there.
    mirror_interval: float = _setting(0.0, seconds(zero_ok=True))

    @staticmethod
    def read(source: Any) -> "CheckpointConfig":
        """Settings from a dict or the path of a JSON file: ours alone, or a DeepSpeed config."""
        return read_config(source)


_BLOCKS: tuple[type[_Block], ...] = (CheckpointConfig, WriterConfig, AioConfig)


def read_config(source: Any) -> CheckpointConfig:
    """Turn None, a CheckpointConfig, a dict or the path of a JSON file into a CheckpointConfig."""
    if source is None or isinstance(source, CheckpointConfig):
        return source or CheckpointConfig()
    if isinstance(source, Mapping):
        every_key = [key for block in _BLOCKS for key in block._keys()]
        return CheckpointConfig._parse(deepspeed.our_part(source, every_key))
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            "config must be a CheckpointConfig, a dict or the path of a JSON file, "
            f"not {type(source).__name__}"
        )
    try:
        content = deepspeed.read_json(source)
        if not isinstance(content, dict):
            raise ConfigError("a config file must hold one JSON object, in braces")
        return read_config(content)
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(source)}: {error}") from error.__cause__
