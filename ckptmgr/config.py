"""The settings of a manager."""

from dataclasses import dataclass, field
from typing import Any, Literal

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True, kw_only=True)
class WriterConfig:
    type: Literal["fast", "python", "mock"] = "fast"
    io_buffer_size: int = 64 * MIB
    io_buffer_double: bool = True
    io_multiplier: int = 1
    show_statistics: bool = False
    decoupled: bool = False
    data_parallel: Literal["replica", "socket", "machine"] = "replica"


@dataclass(frozen=True, kw_only=True)
class AioConfig:
    block_size: int = 8 * MIB
    queue_depth: int = 8
    single_submit: bool = False
    overlap_events: bool = True
    intra_op_parallelism: int = 1
    engine: Literal["auto", "native", "threads"] = "auto"


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    writer: WriterConfig = field(default_factory=WriterConfig)
    aio: AioConfig = field(default_factory=AioConfig)
    checkpoint_serialization: bool = True
    tag_validation: Literal["warn", "ignore", "fail"] = "warn"
    # Hard-link or copy server-side the shards that equal the previous checkpoint's.
    incremental: bool = True
    # Tensor bytes in one shard. None: 32 MiB if any place is remote, else 256 MiB.
    shard_size: int | None = None
    # Working memory of one save or load, beyond the snapshot of an async save.
    memory_budget: int = GIB
    max_requests: int = 16
    request_timeout: float = 60.0
    retry_deadline: float = 300.0
    # A claim that is not refreshed for this many seconds is stale.
    claim_timeout: float = 900.0
    cache_size_limit: int = 100 * GIB
    coordination_timeout: float = 600.0


def read_config(source: Any) -> CheckpointConfig:
    """Turn None, a CheckpointConfig, a dict or the path of a JSON file into a CheckpointConfig."""
    if source is None or isinstance(source, CheckpointConfig):
        return source or CheckpointConfig()
    options = dict(source)
    writer, aio = WriterConfig(**options.pop("writer", {})), AioConfig(**options.pop("aio", {}))
    return CheckpointConfig(writer=writer, aio=aio, **options)
