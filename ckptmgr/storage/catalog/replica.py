"""A handle on one committed checkpoint in one location."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptmgr.errors import CheckpointNotFoundError, CorruptCheckpointError
from ckptmgr.format.manifest import MANIFEST, MAX_MANIFEST, PART, Manifest, decode_manifest
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.damage import Damage


class LonePartError(CorruptCheckpointError):
    """A file is in another node's part. That is no damage, and no reason to take an older one."""


@dataclass(frozen=True)
class Spread:
    """A node-local checkpoint's files: their `sizes` on any node, and those that are `here`."""

    sizes: Mapping[str, int]
    here: frozenset[str]


@dataclass(frozen=True)
class Replica:
    """A checkpoint's folder within a backend, with its verified manifest and that file's bytes."""

    backend: Backend
    folder: str
    manifest: Manifest
    manifest_bytes: bytes
    #: Where reads record the damage that they find. A catalog sets its own record here.
    damage: Damage = field(default_factory=Damage, compare=False, repr=False)
    manifest_name: str = MANIFEST
    #: Set if it stands for the parts of all nodes. `folder` is then where this node's would be.
    spread: Spread | None = field(default=None, compare=False, repr=False)

    @property
    def is_part(self) -> bool:
        return self.manifest_name == PART

    @property
    def is_joined_whole(self) -> bool:
        """Whether it stands for the parts of all nodes, and some node has each file."""
        return self.spread is not None and sum(self.spread.sizes.values()) >= self.manifest.nbytes

    def is_elsewhere(self, name: str) -> bool:
        """Whether this is a part that does not hold the file. That is no damage."""
        if self.spread is not None:
            return name not in self.spread.here
        root = self.backend.local_path
        return self.is_part and root is not None and not (root / self.path(name)).exists()

    @property
    def url(self) -> str:
        return self.backend.url_of(self.folder)

    def path(self, name: str) -> str:
        """The path within the backend of one of the checkpoint's files."""
        return f"{self.folder}/{name}" if self.folder else name


def open_replica(backend: Backend, folder: str, name: str = MANIFEST) -> Replica:
    """Read the manifest of `folder`, which is "" for a backend opened on the checkpoint itself."""
    where = backend.url_of(folder)
    try:
        data = backend.read(f"{folder}/{name}" if folder else name, 0, MAX_MANIFEST + 1)
    except FileNotFoundError:
        raise CheckpointNotFoundError(f"There is no checkpoint at {where}") from None
    return Replica(backend, folder, decode_manifest(data, where), data, manifest_name=name)
