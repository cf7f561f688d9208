"""Many ranks as threads, each with its own connections to a real TCPStore, which are counted."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist

from ckptmgr.distributed.kv_store import KVStore, Waiter
from ckptmgr.distributed.world import World
from tests.support.threads import run_worlds

# The client sends a wait before each of these.
_TWO_REQUESTS = {"get", "multi_get"}
_PERIODIC = re.compile(r"/(news|beat/\d+)$")


class Request(NamedTuple):
    time: float
    verb: str
    key: str


@dataclass
class Counted:
    """A client that notes each request that it sends."""

    store: dist.Store
    requests: list

    def clone(self):
        return Counted(self.store.clone(), self.requests)

    def __getattr__(self, name):
        def call(key, *args):
            verbs = ["wait", name] if name in _TWO_REQUESTS else [name]
            self.requests += [Request(time.monotonic(), verb, str(key)) for verb in verbs]
            return getattr(self.store, name)(key, *args)

        return call


def exchanges(requests):
    """How many requests a rank makes however short its waits are.

    The rest come with time: heartbeats, looks for a failure, and looking at a key again.
    """
    return len({(verb, key) for _, verb, key in requests if not _PERIODIC.search(key)})


class Crowd:
    def __init__(self, size):
        self._server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
        self._requests = [[] for _ in range(size)]
        with ThreadPoolExecutor(32) as pool:
            self._worlds = list(pool.map(self._world, range(size), [size] * size))

    def run(self, function):
        """Each rank's requests in `function(rank)`. Managers and schedules act as that rank."""
        for requests in self._requests:
            requests.clear()
        run_worlds(self._worlds, function)
        return [list(requests) for requests in self._requests]

    def _world(self, rank, size):
        client = Counted(dist.TCPStore("127.0.0.1", self._server.port), self._requests[rank])
        return World(rank, size, KVStore(client, "", Waiter(client.clone())))
