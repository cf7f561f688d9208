"""A fresh, empty place in a store, and what it takes to open it."""

import uuid
from dataclasses import dataclass, field, replace

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.backends import open_backend


@dataclass(frozen=True)
class Store:
    kind: str
    url: str
    storage_options: dict = field(default_factory=dict)
    backend: str | None = None

    @property
    def kwargs(self):
        """For `CheckpointManager(store.url, **store.kwargs)`."""
        return {"storage_options": self.storage_options, "backend": self.backend}

    def open(self, config=None):
        return open_backend(self.url, **self.kwargs, config=config or CheckpointConfig())

    def sibling(self):
        """Another fresh place in the same store."""
        return replace(self, url=f"{self.url.rpartition('/')[0]}/{fresh_name()}")


def fresh_name():
    return f"run-{uuid.uuid4().hex[:12]}"
