"""The ranks that act together. One process is a world of size one."""

import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from ckptmgr._compat.torch import store_getter
from ckptmgr.distributed.kv_store import KVStore, Waiter
from ckptmgr.errors import ConfigError
from ckptmgr_aio.forks import ForkSafe


@dataclass
class World:
    """This process's place among the ranks, and how many collective calls it has made."""

    rank: int = 0
    size: int = 1
    kv_store: KVStore | None = None
    calls: int = 0
    #: The id of the last call at which all ranks met.
    last_call: str = ""
    #: Gives the group's store, whose server may live in this process. A call under way holds it.
    store: Callable[[], object] = lambda: None


# One World for each process group, so that all its managers count their calls together. A store
# that was kept past `destroy_process_group` would hand its old keys to the next group on its port.
_worlds: weakref.WeakKeyDictionary[Any, dict[str, World]] = weakref.WeakKeyDictionary()
# In a forked child, its parent's store. The two processes share that connection.
_inherited: weakref.WeakSet[Any] = weakref.WeakSet()


def find_world(process_group: Any) -> World:
    """The world of `process_group`: None for the default group, if any; False to act alone."""
    dist = _distributed()
    if process_group is False or (process_group is None and dist is None):
        return World()
    if dist is None or not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
        raise ConfigError(
            "process_group must be None, False, or a live torch.distributed group that this rank "
            f"is a member of, not {process_group!r}"
        )
    group = dist.group.WORLD if process_group is None else process_group
    if dist.get_world_size(group) == 1:
        return World()
    name = xxhash.xxh3_64_hexdigest(repr(dist.get_process_group_ranks(group)).encode())
    store = store_getter(dist)()
    if store in _inherited:
        raise ConfigError(
            f"This process is a forked child of rank {dist.get_rank()}, and cannot act for "
            "it. Pass process_group=False to act alone."
        )
    worlds = _worlds.setdefault(store, {})
    if name not in worlds:
        kv_store = _connect(dist, store, f"ckptmgr/{name}/")
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        worlds[name] = World(rank, size, kv_store, store=weakref.ref(store))
    return worlds[name]


def _connect(dist: Any, store: Any, prefix: str) -> KVStore:
    """Connections of our own, because a blocking call of the training may hold its one.

    Ranks poll a store that cannot be cloned, and any but a TCPStore, which would itself poll.
    """
    if not hasattr(store, "clone"):
        return KVStore(weakref.proxy(store), prefix)  # Or its World would keep it forever.
    inner = store
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    waiter = Waiter(store.clone()) if isinstance(inner, dist.TCPStore) else None
    return KVStore(store.clone(), prefix, waiter)


def global_rank() -> int:
    """This process's rank in the whole job, or 0."""
    dist = _distributed()
    return 0 if dist is None else int(dist.get_rank())


@cache
def machine() -> str:
    """A name that the ranks of one machine share."""
    return socket.gethostname()


@cache
def cpu_sockets() -> int:
    """How many CPU sockets this machine has; 1 where the system does not say."""
    packages = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/physical_package_id")
    return len({package.read_text() for package in packages}) or 1


def _distributed() -> Any:
    # Without the module there is no group, and importing torch to learn that would be slow.
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


class _ForkWatcher(ForkSafe):
    def _reset(self) -> None:
        # Another thread of the parent may still have been importing the module.
        with suppress(AttributeError, ConfigError):
            if self._creator.is_other and (dist := _distributed()) is not None:
                _inherited.add(store_getter(dist)())


_fork_watcher = _ForkWatcher()
