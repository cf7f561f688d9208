"""Valid checkpoints made without torch, for the tests of storage."""

import uuid
from dataclasses import dataclass
from datetime import datetime, timezone

from ckptmgr.format.files import describe
from ckptmgr.format.index import INDEX, Index, RankEntry, Section, encode, section_name
from ckptmgr.format.manifest import MANIFEST, Manifest, encode_manifest, encode_metrics
from ckptmgr.storage.catalog.replica import open_replica
from ckptmgr.storage.io.sources import MemorySource


@dataclass(frozen=True)
class FakeCheckpoint:
    """`files` has the bytes of every file but the manifest, the index files included."""

    manifest: Manifest
    files: dict[str, bytes]

    @property
    def id(self):
        return self.manifest.id

    @property
    def manifest_bytes(self):
        return encode_manifest(self.manifest)

    @property
    def sources(self):
        return [MemorySource(name, data) for name, data in self.files.items()]

    @property
    def sizes(self):
        return {name: len(data) for name, data in self.files.items()}

    def record(self, name):
        return describe(name, self.files[name])

    def put(self, backend, folder):
        """Store it with plain writes and no commit, and open it."""
        for name, data in {**self.files, MANIFEST: self.manifest_bytes}.items():
            backend.write(f"{folder}/{name}", data)
        return open_replica(backend, folder)


def build_checkpoint(
    files=None, step=None, metrics=None, *, metadata=None, created=None, id=None, ranks=()
):
    """A checkpoint that holds `files`. Each dict in `ranks` is the files of a rank's section."""
    files = {"data.bin": b"some bytes"} if files is None else dict(files)
    shared = Section(files=[describe(name, data) for name, data in files.items()])
    entries = []
    for rank, own in enumerate(ranks):
        section = encode(Section(files=[describe(name, data) for name, data in own.items()]))
        entries.append(RankEntry(file=describe(section_name(rank), section)))
        files |= {**own, section_name(rank): section}
    files[INDEX] = encode(Index(shared, entries or [RankEntry()]))
    manifest = Manifest(
        id=id or uuid.uuid4().hex,
        step=step,
        metrics=encode_metrics(metrics or {}),
        metadata=metadata or {},
        created=created or datetime.now(timezone.utc),
        world_size=len(entries) or 1,
        nbytes=sum(map(len, files.values())),
        index=describe(INDEX, files[INDEX]),
    )
    return FakeCheckpoint(manifest, files)
