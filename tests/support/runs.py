"""Saves without torch, and a backend whose every operation a test can count, fail or hold."""

import random
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ckptmgr.config import CheckpointConfig, WriterConfig
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.save.commit import Committer
from ckptmgr.storage.backends import Backend
from ckptmgr.storage.backends.disk import DiskBackend
from ckptmgr.storage.catalog.fan_out import FanOut
from ckptmgr.storage.catalog.names import is_marker
from ckptmgr.storage.io.contents import reading
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.sources import MemorySource
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr.storage.run.run import Run
from tests.support.fake import build_checkpoint

# One request at a time, so that the n-th operation is the same in every run of a test.
SERIAL = CheckpointConfig(max_requests=1)
# Saves share it, so that thousands of them set up no threads or buffers of their own.
PLAIN = Context(
    run_url="",
    cache_dir=False,
    config=replace(SERIAL, incremental=False, writer=WriterConfig(type="python")),
)
SHARD = "model.00000.safetensors"


class Killed(BaseException):
    """The process is dead: no handler gets to touch the store."""


class RemoteFolder(DiskBackend):
    """A store with a true rename that the manager cannot reach as a local path."""

    def __init__(self, url, storage_options, config):
        super().__init__(url, storage_options, config)
        self.local_path = None

    def copy(self, source, target):
        return False


class Watched(Backend):
    """Calls `before(verb, path)` and `after(verb, path)` around each operation of `inner`."""

    def __init__(self, inner, before=None, after=None):
        self.inner, self.before, self.after = inner, before, after
        self.url, self.renames, self.local_path = inner.url, inner.renames, inner.local_path
        self.calls = []

    def _call(self, verb, path, *args, **kwargs):
        self.calls.append((verb, path))
        if self.before:
            self.before(verb, path)
        result = getattr(self.inner, verb)(path, *args, **kwargs)
        if self.after:
            self.after(verb, path)
        return result

    def list(self, folder, *, recursive=False):
        return self._call("list", folder, recursive=recursive)

    def read(self, path, start, stop):
        return self._call("read", path, start, stop)

    def write(self, path, data, *, parents=True):
        self._call("write", path, data, parents=parents)

    def write_parts(self, path, size, parts, *, parents=True):
        self._call("write_parts", path, size, parts, parents=parents)

    def create(self, path, data):
        self._call("create", path, data)

    def remove(self, path):
        self._call("remove", path)

    def remove_folder(self, folder):
        self._call("remove_folder", folder)

    def rename(self, source, target):
        self._call("rename", source, target)

    def copy(self, source, target):
        return self._call("copy", source, target)

    def url_of(self, path):
        return self.inner.url_of(path)


def open_run(backend, config=SERIAL):
    return Run(backend, "checkpoint", config)


def fake(step=0, **labels):
    files = {SHARD: b"weights %d" % step, "files/notes/a.txt": b"notes %d" % step}
    return build_checkpoint(files, step=step, **labels)


class WatchedSource(MemorySource):
    """A local file is written past the backend, so its source calls the hook in mid-write."""

    def __init__(self, name, data, backend):
        super().__init__(name, data)
        self.memory = None
        self._before = backend.local_path and getattr(backend, "before", None)

    def fill(self, view, offset):
        if self._before:
            self._before("fill", self.name)
        super().fill(view, offset)


def replicated_of(run, rule=None):
    """`run` as the primary of a manager that has no mirrors."""
    replicated = ReplicatedRun("memory://unused", keep=rule, config=run.config)
    replicated.primary, replicated._fan_out = run, FanOut([run.catalog])
    return replicated


@contextmanager
def written(replicated, checkpoint, context=PLAIN):
    """The manager's own committer, and its commit once `checkpoint`'s files are written."""
    committer, backend = Committer(context, replicated), replicated.primary.backend
    with ExitStack() as cleanup, context.collective("save") as collective:
        commit = committer.begin(collective, Progress(), cleanup)
        committer.write(commit, [WatchedSource(*f, backend) for f in checkpoint.files.items()])
        yield committer, commit


def save_to(replicated, step=0, checkpoint=None, context=PLAIN, **labels):
    checkpoint = checkpoint or fake(step, **labels)
    with written(replicated, checkpoint, context) as (committer, commit):
        return committer.publish(commit, lambda _: checkpoint.manifest)


def save(run, step=0, rule=None, **options):
    return save_to(replicated_of(run, rule), step, **options)


def leave_unfinished(run, step=0):
    """All files of a save whose writer died before it published. Returns its number."""
    with written(replicated_of(run), fake(step)) as (_, commit):
        commit.claim.leave()
        commit.claim = None
    return commit.number


def numbers(run):
    return [checkpoint.number for checkpoint in run.list()]


def files_of(backend):
    return sorted(entry.name for entry in backend.list("", recursive=True))


def contents_of(backend):
    entries = backend.list("", recursive=True)
    return {entry.name: backend.read(entry.name, 0, entry.size) for entry in entries}


def whole_checkpoints(backend):
    """Every checkpoint that is visible, after reading each through. Fails on any damage."""
    slots = [slot for slot in open_run(backend).survey() if slot.status != "unfinished"]
    for slot in slots:
        assert slot.status == "ok", slot
        with reading(slot.replica, SERIAL) as reader:
            reader.verify()
    return [slot.checkpoint for slot in slots]


def leftovers(backend):
    """Files that belong to no checkpoint, less the markers in the folder of the highest number."""
    run = open_run(backend)
    folders = {f"checkpoint.{number}" for number in numbers(run)}
    last = f"checkpoint.{run.catalog.names().top}.tmp"
    paths = (name.partition("/") for name in files_of(backend))
    return [
        f"{folder}/{name}"
        for folder, _, name in paths
        if folder not in folders
        and not (folder == last and (name == "claim.json" or is_marker(name)))
    ]


def flip_bit(backend, path):
    data = bytearray(backend.read(path, 0, 1 << 20))
    data[len(data) // 2] ^= 1
    backend.write(path, bytes(data))


def at_operation(count, action):
    """A hook that calls `action` once, before operation number `count`."""

    def hook(verb, path):
        hook.seen += 1
        if hook.seen == count + 1:
            hook.fired = True
            action()

    hook.seen, hook.fired = 0, False
    return hook


def dying_at(count):
    """A hook for a process that is killed just before operation number `count`."""

    def hook(verb, path):
        hook.seen += 1
        if hook.seen > count:
            hook.fired = True
            raise Killed

    hook.seen, hook.fired = 0, False
    return hook


class Actor:
    """Runs `script(run)` on a thread, one storage operation at a time."""

    def __init__(self, backend, script, config=SERIAL):
        self.result = self.error = None
        self.is_done = False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        run = open_run(Watched(backend, before=self._pause), config)
        threading.Thread(target=self._play, args=(script, run), daemon=True).start()
        self._paused.acquire()

    def step(self, count=1):
        """Let it make `count` operations, or fewer if it ends."""
        for _ in range(count):
            if self.is_done:
                break
            self._go.release()
            self._paused.acquire()
        return self

    def finish(self):
        return self.step(1_000_000)

    def _pause(self, verb, path):
        self._paused.release()
        self._go.acquire()

    def _play(self, script, run):
        try:
            self.result = script(run)
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._paused.release()


def interleave(actors, seed):
    """Play all to their ends, in bursts of random length."""
    chance = random.Random(seed)
    while alive := [actor for actor in actors if not actor.is_done]:
        chance.choice(alive).step(chance.choice([1, 1, 2, 3, 5, 8, 21]))


def backend_maker(kind, request):
    """A function that opens a fresh, empty place of `kind` at each call."""
    if kind == "rename":
        store = request.getfixturevalue("disk_store")
        return lambda: RemoteFolder(store.sibling().url, {}, SERIAL)
    store = request.getfixturevalue("memory_store" if kind == "object" else f"{kind}_store")

    def make():
        backend = store.sibling().open()
        request.addfinalizer(backend.close)
        return backend

    return make
