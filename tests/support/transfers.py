"""Helpers for the tests of transfers: a backend that is watched, and one-line saves and loads."""

import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from ckptmgr.config import read_config
from ckptmgr.format.files import BLOCK, FileRecord
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.cache.cache import open_cache
from ckptmgr.storage.catalog.replica import Replica, open_replica
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.io.transfer import Transfer
from tests.support.fake import build_checkpoint


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def blocks(count, seed=0):
    return noise(count * BLOCK, seed)


def flipped(data, at, bit=0):
    changed = bytearray(data)
    changed[at] ^= 1 << bit
    return bytes(changed)


class Watched(Backend):
    """Notes each call of another backend. `before(verb, path)` may wait or raise."""

    def __init__(self, inner, before=None):
        self.inner = inner
        self.url, self.renames, self.local_path = inner.url, inner.renames, inner.local_path
        self.before = before or (lambda verb, path: None)
        self.calls = []
        self.most_calls = self.most_bytes = 0
        self._running = []
        self._lock = threading.Lock()

    def of(self, verb):
        return [call[1:] for call in self.calls if call[0] == verb]

    @property
    def running(self):
        return len(self._running)

    @contextmanager
    def _call(self, verb, path, *more, nbytes=0):
        with self._lock:
            self.calls.append((verb, path, *more))
            self._running.append(nbytes)
            self.most_calls = max(self.most_calls, len(self._running))
            self.most_bytes = max(self.most_bytes, sum(self._running))
        try:
            self.before(verb, path)
            yield
        finally:
            with self._lock:
                self._running.remove(nbytes)

    def list(self, folder, *, recursive=False):
        with self._call("list", folder):
            return self.inner.list(folder, recursive=recursive)

    def read(self, path, start, stop):
        with self._call("read", path, start, stop, nbytes=stop - start):
            return self.inner.read(path, start, stop)

    def write(self, path, data, *, parents=True):
        with self._call("write", path, nbytes=len(data)):
            self.inner.write(path, data, parents=parents)

    def write_parts(self, path, size, parts, *, parents=True):
        with self._call("write_parts", path):
            self.inner.write_parts(path, size, parts, parents=parents)

    def create(self, path, data):
        self.inner.create(path, data)

    def remove(self, path):
        self.inner.remove(path)

    def copy(self, source, target):
        with self._call("copy", source, target):
            return self.inner.copy(source, target)


def make_transfer(cache_dir=False, trainer_id=0, run="memory://bucket/run", **options):
    config = read_config(options)
    return Transfer(config, open_cache(cache_dir, run, trainer_id, config))


@dataclass
class Written:
    replica: Replica
    records: list[FileRecord]
    stats: object
    made: Previous

    @property
    def id(self):
        return self.replica.manifest.id

    @property
    def as_previous(self):
        return Reuse(self.made)


def claim(backend, folder):
    backend.create(f"{folder}/claim.json", b"{}")


def save(transfer, backend, folder, files, previous=None):
    """Write a checkpoint through `transfer`, and put its manifest beside it."""
    checkpoint, progress = build_checkpoint(files), Progress()
    claim(backend, folder)
    reuse = previous.as_previous if previous else Reuse()
    records = transfer.write(backend, folder, checkpoint.id, checkpoint.sources, progress, reuse)
    backend.create(f"{folder}/{MANIFEST}", checkpoint.manifest_bytes)
    made = reuse.committed(folder, checkpoint.id, records)
    return Written(open_replica(backend, folder), records, progress.stats(), made)


def collect(reader, wanted):
    """What the sink gets, by name and offset, cut into blocks. No block may come twice."""
    calls = []
    reader.read(wanted, lambda record, at, view: calls.append((record, at, bytes(view))))
    found = [
        ((record.name, at + within), data[within : within + record.block])
        for record, at, data in calls
        for within in range(0, len(data), record.block)
    ]
    assert len(dict(found)) == len(found)
    return dict(sorted(found))


def load(transfer, *copies, share=False):
    """The bytes of every file that is no index, and what it cost to read them."""
    progress = Progress()
    reader = transfer.reader(copies, progress, share=share)
    records = [record for record in reader.files() if not record.name.startswith("index.")]
    files = dict.fromkeys((record.name for record in records), b"")
    for (name, _), data in collect(reader, [(r, [(0, r.size)]) for r in records]).items():
        files[name] += data
    return files, progress.stats()


def stored_bytes(backend, path):
    return backend.read(path, 0, 1 << 26)
