"""A handle on one committed checkpoint in one location."""

from dataclasses import dataclass, field

from ckptmgr.errors import CheckpointNotFoundError
from ckptmgr.format.manifest import MANIFEST, MAX_MANIFEST, Manifest, decode_manifest
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.damage import Damage


@dataclass(frozen=True)
class Replica:
    """A checkpoint's folder within a backend, with its verified manifest and that file's bytes."""

    backend: Backend
    folder: str
    manifest: Manifest
    manifest_bytes: bytes
    #: Where reads record the damage that they find. A catalog sets its own record here.
    damage: Damage = field(default_factory=Damage, compare=False, repr=False)

    @property
    def url(self) -> str:
        return self.backend.url_of(self.folder)

    def path(self, name: str) -> str:
        """The path within the backend of one of the checkpoint's files."""
        return f"{self.folder}/{name}" if self.folder else name


def open_replica(backend: Backend, folder: str) -> Replica:
    """Read the manifest of `folder`, which is "" for a backend opened on the checkpoint itself."""
    where = backend.url_of(folder)
    try:
        data = backend.read(f"{folder}/{MANIFEST}" if folder else MANIFEST, 0, MAX_MANIFEST + 1)
    except FileNotFoundError:
        raise CheckpointNotFoundError(f"There is no checkpoint at {where}") from None
    return Replica(backend, folder, decode_manifest(data, where), data)
