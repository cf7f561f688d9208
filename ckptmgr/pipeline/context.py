"""The settings, cache and transfer threads that saves and loads share. Needs no torch."""

import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.nodes import Nodes
from ckptmgr.distributed.world import find_world, global_rank
from ckptmgr.errors import ConfigError
from ckptmgr.pipeline.events import Events
from ckptmgr.storage.cache.cache import Cache, anchored, open_cache
from ckptmgr.storage.io.transfer import Transfer

CacheDir = str | os.PathLike[str] | Literal[False] | None


class NodeLocal(Protocol):
    """What the load path knows of a node-local run, once its resume has surveyed the nodes."""

    @property
    def nodes(self) -> Nodes: ...

    def folders_of(self, checkpoint_id: str) -> list[Path]: ...


@dataclass(kw_only=True)
class Context:
    """The group and the cache are looked up at first use: a manager may be older than the group."""

    run_url: str
    prefix: str = "checkpoint"
    config: CheckpointConfig = field(default_factory=CheckpointConfig)
    cache_dir: CacheDir = None
    trainer_id: str | int | None = None
    process_group: Any = False
    allow_pickle: bool = False
    progress: bool | None = None
    events: Events = field(default_factory=Events)
    node_local: NodeLocal | None = field(default=None, init=False)
    _rank: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # A string such as "false" is true, and must not switch pickle on.
        if not isinstance(self.allow_pickle, bool):
            raise ConfigError(f"allow_pickle must be True or False, not {self.allow_pickle!r}")
        if not isinstance(self.progress, bool | None):
            raise ConfigError(f"progress must be True, False or None, not {self.progress!r}")
        if self.config.compression:
            from ckptmgr.pipeline.codec import require_zstandard

            require_zstandard('compression="zstd"')  # Now, and not hours later at the first save.
        if self._open_cache() is not None:  # Touches nothing, and raises now for a wrong argument.
            self.cache_dir = anchored(self.cache_dir)

    @cached_property
    def cache(self) -> Cache | None:
        return self._open_cache()

    @cached_property
    def transfer(self) -> Transfer:
        return Transfer(self.config, self.cache)

    @property
    def shows_bars(self) -> bool:
        if self.progress is None:
            return sys.stderr is not None and sys.stderr.isatty() and global_rank() == 0
        return self.progress

    def collective(self, verb: str, step: int | None = None) -> Collective:
        """A collective call among this manager's ranks."""
        world = find_world(self.process_group)
        self._rank = world.rank
        config = self.config
        return Collective(world, verb, config.coordination_timeout, step, config.stall_timeout)

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, as of the last collective call: the group may be gone since."""
        if self._rank is None:
            return self.process_group is False or global_rank() == 0
        return self._rank == 0

    def close(self) -> None:
        """Release threads and buffers. They come back if they are needed again."""
        if "transfer" in self.__dict__:
            self.__dict__.pop("transfer").close()

    def _open_cache(self) -> Cache | None:
        trainer = global_rank() if self.trainer_id is None else self.trainer_id
        if self.prefix != "checkpoint":
            # Runs that share a folder must not push each other's newest out of the cache.
            trainer = f"{self.prefix}.{trainer}"
        return open_cache(self.cache_dir, self.run_url, trainer, self.config)
