"""Object stores on loopback: MinIO with its data in memory, and all three behind a slow proxy."""

import os
import shutil
import statistics
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

from benchmarks import states
from benchmarks.harness import MIB, OURS, emptied, extra_peak, ratio, timed
from ckptmgr import CheckpointManager
from tests.support import servers

BARE = "bare s3fs calls"
PART = 32 * MIB
RATE = 50e6


class Bare:
    """As many bytes as the state, in 8 threads of 32 MiB calls of the driver, as it comes."""

    def __init__(self, store, nbytes):
        self.fs, self.root = fsspec.url_to_fs(store.url, **store.storage_options)
        self._paths = [f"{self.root}/{i}" for i in range(max(round(nbytes / PART), 1))]
        self._data, self._pool = os.urandom(PART), ThreadPoolExecutor(8)

    def save(self):
        list(self._pool.map(lambda path: self.fs.pipe_file(path, self._data), self._paths))

    def load(self):
        list(
            self._pool.map(lambda path: len(self.fs.cat_file(path, start=0, end=PART)), self._paths)
        )


def clear(server, store):
    backend = store.open()
    for entry in backend.list("", recursive=True):
        backend.remove(entry.name)
    backend.close()
    empty_trash(server)


def empty_trash(server):
    """MinIO keeps what was deleted for minutes, and here that is in memory."""
    for path in server.folder.glob(".minio.sys/tmp/.trash/*") if server.folder else ():
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def _connector(store, state, target):
    try:
        from s3torchconnector import S3Checkpoint, S3ClientConfig
    except ImportError:
        print("SKIPPED: s3torchconnector is not installed")
        return {}
    os.environ.update(AWS_ACCESS_KEY_ID=servers.USER, AWS_SECRET_ACCESS_KEY=servers.SECRET)
    config = S3ClientConfig(force_path_style=True)
    client = S3Checkpoint("us-east-1", endpoint=store.endpoint, s3client_config=config)

    def save():
        with client.writer(f"{store.url}/state") as file:
            torch.save(state, file)

    def load():
        with client.reader(f"{store.url}/state") as file:
            states.copy_into(target, torch.load(file))

    return {"s3torchconnector": (store, save, load)}


def minio(bench):
    state = states.reference(bench.scale)
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    with servers.minio("/dev/shm") as server:
        ours, raw, theirs = server.store(), server.store(), server.store()
        cache, options = bench.folder / "cache", theirs.storage_options
        manager = CheckpointManager(ours.url, **ours.kwargs, cache_dir=cache)
        bare = Bare(raw, states.nbytes(state))

        def resume(cache=cache):
            with CheckpointManager(ours.url, **ours.kwargs, cache_dir=cache) as fresh:
                fresh.resume({"state": target})

        tools = {
            OURS: (ours, partial(manager.save, {"state": state}), resume),
            BARE: (raw, bare.save, bare.load),
            "DCP through fsspec": (
                theirs,
                lambda: dcp.save(
                    state,
                    storage_writer=FsspecWriter(theirs.url, sync_files=False, **options),
                    no_dist=True,
                ),
                lambda: dcp.load(
                    target, storage_reader=FsspecReader(theirs.url, **options), no_dist=True
                ),
            ),
        } | _connector(server.store(), state, target)

        def time_save(store, save, _):
            clear(server, store)
            emptied(cache)
            return timed(save)

        def time_load(_, __, load):
            emptied(cache)
            return timed(load)

        saves = bench.race("MinIO: save", {k: partial(time_save, *v) for k, v in tools.items()}, 3)
        loads = {
            k: states.checked_load(partial(time_load, *v), state, target) for k, v in tools.items()
        }
        loads[BARE] = partial(time_load, *tools[BARE])
        loads[f"{OURS}, cache off"] = partial(timed, resume, False)
        loads = bench.race("MinIO: cold resume", loads)
        manager.close()
    for label, seconds, other, bound in (
        ("save", saves, BARE, 1.25),
        ("save", saves, "DCP through fsspec", 0.5),
        ("cold resume", loads, BARE, 1.25),
        ("cold resume", loads, "s3torchconnector", 0.5),
    ):
        if other in seconds:
            value = ratio(seconds, OURS, other)
            bench.figure(f"MinIO {label}, time against {other}", value, "x", at_most=bound)


def minio_memory(bench):
    with servers.minio(bench.folder) as server:
        for copies in (1, 4):
            objs, store, peaks = (
                {"state": states.reference(bench.scale, copies)},
                server.store(),
                [],
            )
            for verb in ("save", "resume"):
                cache = emptied(bench.folder / "cache")
                with CheckpointManager(store.url, **store.kwargs, cache_dir=cache) as manager:
                    manager.latest()
                    peaks.append(extra_peak(getattr(manager, verb), objs)[1])
            size = states.nbytes(objs["state"]) / 1e9
            label = f"Extra peak memory on MinIO at {size:.3g} GB, save or resume"
            bench.figure(label, max(peaks), " MiB", at_most=1024)


def slow_links(bench):
    """Each connection gets 50 MB/s and 30 ms. The same calls with no limit show the server's."""
    state = states.reference(bench.scale * 2 / 3)
    for name, start in (
        ("MinIO", partial(servers.minio, "/dev/shm")),
        ("the GCS emulator", servers.gcs_emulator),
        ("Azurite", partial(servers.azurite, bench.folder)),
    ):
        with (
            start() as server,
            servers.proxy_process(server.endpoint, server.kind, latency=0.03, rate=RATE) as slow,
            servers.proxy_process(server.endpoint, server.kind) as free,
        ):
            _slow_link(bench, name, state, server, {"slow link": slow, "free link": free})


def _slow_link(bench, name, state, server, links):
    size, cache, store = states.nbytes(state), bench.folder / "cache", server.store()
    managers = {
        link: CheckpointManager(store.url, **store.through(url).kwargs, cache_dir=cache)
        for link, url in links.items()
    }

    def call(manager, verb):
        if verb == "save":
            clear(server, store)
        emptied(cache)
        return timed(getattr(manager, verb), {"state": state})

    for verb in ("save", "resume"):
        contenders = {link: partial(call, manager, verb) for link, manager in managers.items()}
        seconds = bench.race(f"{name}, {size / 1e9:.2g} GB: {verb}", contenders, 3)
        rate = size / RATE / statistics.median(seconds["slow link"])
        bench.figure(
            f"Slow link to {name}, {verb} rate against one connection's", rate, "x", at_least=4
        )
    for manager in managers.values():
        manager.close()


def listing(bench):
    count = round(1000 * bench.scale)
    with servers.minio("/dev/shm") as server:
        store = server.store()
        with CheckpointManager(store.url, **store.kwargs, cache_dir=False) as manager:
            for _ in range(count):
                manager.save({"id": uuid.uuid4().hex})
        with store.behind_proxy(latency=0.03) as (slow, proxy):
            for label, call in (
                ("latest()", CheckpointManager.latest),
                ("a save with keep_last", lambda manager: manager.save({"x": torch.ones(9)})),
                ("list()", CheckpointManager.list),
            ):
                with CheckpointManager(slow.url, **slow.kwargs, keep=count, cache_dir=False) as new:
                    proxy.log.clear()
                    seconds = timed(call, new)
                label, requests = f"{label} among {count:,} checkpoints", len(proxy.log)
                if label.startswith("list"):
                    bench.figure(f"Requests in flight for {label}", requests * 0.03 / seconds)
                else:
                    bench.figure(f"Requests of {label}", requests, at_most=50)
        label = f"Requests in each interval of an idle follow among {count:,} checkpoints"
        bench.figure(label, _idle_follow(store), at_most=3)


def _idle_follow(store):
    """A timeout below the interval makes two rounds: one at once, and one when it has run out."""
    with (
        store.behind_proxy() as (counted, proxy),
        CheckpointManager(counted.url, **counted.kwargs, cache_dir=False) as manager,
    ):
        newest = manager.latest()
        following = manager.follow(timeout=5, interval=10)
        while next(following) != newest:
            pass
        proxy.log.clear()
        if list(following):
            raise RuntimeError("The run was not idle")
        return len(proxy.log) / 2
