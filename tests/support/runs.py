"""Saves without torch, and a backend whose every operation a test can count, fail or hold."""

import random
import threading

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.backends import Backend
from ckptmgr.storage.backends.disk import DiskBackend
from ckptmgr.storage.catalog.names import is_marker
from ckptmgr.storage.io.contents import reading
from ckptmgr.storage.run.run import Run
from tests.support.fake import build_checkpoint

# One request at a time, so that the n-th operation is the same in every run of a test.
SERIAL = CheckpointConfig(max_requests=1)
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

    def url_of(self, path):
        return self.inner.url_of(path)


def open_run(backend, config=SERIAL):
    return Run(backend, "checkpoint", config)


def fake(step=0, **labels):
    files = {SHARD: b"weights %d" % step, "files/notes/a.txt": b"notes %d" % step}
    return build_checkpoint(files, step=step, **labels)


def upload(backend, claim, checkpoint):
    for name, data in checkpoint.files.items():
        backend.write(f"{claim.folder}/{name}", data)


def commit(claim, backend, checkpoint):
    try:
        upload(backend, claim, checkpoint)
        return claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
    except BaseException:
        claim.abandon()
        raise


def save(run, step=0, rule=None, **labels):
    """What the manager does with a Run, prune included."""
    checkpoint = fake(step, **labels)
    saved = commit(run.claim(checkpoint.id), run.backend, checkpoint)
    run.tidy(rule, saved.number)
    return saved


def save_to(replicated, step=0, **labels):
    checkpoint = fake(step, **labels)
    saved = commit(replicated.claim(checkpoint.id), replicated.primary.backend, checkpoint)
    replicated.committed(saved)
    return saved


def leave_unfinished(run, step=0):
    """All files of a save whose writer died before it published. Returns its number."""
    checkpoint = fake(step)
    claim = run.claim(checkpoint.id)
    upload(run.backend, claim, checkpoint)
    claim.leave()
    return claim.number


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
