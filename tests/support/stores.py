"""A fresh, empty place in a store, and what it takes to open it."""

import json
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.backends import open_backend
from tests.support.proxy import Proxy

CLOUDS = ("s3", "gcs", "azure")
KINDS = ("disk", "memory", *CLOUDS, "sftp", "outside")


@dataclass(frozen=True)
class Store:
    """Another process reaches every kind but "memory"; "outside" needs its module imported."""

    kind: str
    url: str
    storage_options: dict = field(default_factory=dict)
    backend: str | None = None
    endpoint: str | None = None
    #: False for a server that cannot refuse the second of two racing writers.
    has_atomic_create: bool = True

    @property
    def kwargs(self):
        """For `CheckpointManager(store.url, **store.kwargs)`."""
        return {"storage_options": self.storage_options, "backend": self.backend}

    def open(self, config=None):
        return open_backend(self.url, **self.kwargs, config=config or CheckpointConfig())

    def sibling(self):
        """Another fresh place in the same store."""
        return replace(self, url=f"{self.url.rpartition('/')[0]}/{fresh_name()}")

    def through(self, endpoint):
        """The same place, reached at another address."""
        options = json.loads(json.dumps(self.storage_options).replace(self.endpoint, endpoint))
        return replace(self, storage_options=options, endpoint=endpoint)

    @contextmanager
    def behind_proxy(self, **settings):
        """The same place through a new Proxy with these settings, and that proxy."""
        if self.kind not in CLOUDS:
            raise ValueError(f"The {self.kind} store does not speak HTTP")
        with Proxy(self.endpoint, self.kind, **settings) as proxy:
            yield self.through(proxy.url), proxy


def fresh_name():
    return f"run-{uuid.uuid4().hex[:12]}"
