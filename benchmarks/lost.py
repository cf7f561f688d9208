"""The training time that an async save costs, and what a busy loop costs an upload."""

import os
import socket
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks import states
from benchmarks.harness import OURS, emptied, ratio, timed
from benchmarks.remote import empty_trash
from benchmarks.stall import COPY
from ckptmgr import CheckpointManager
from tests.support import servers

DISK, OVERLAP, MINIO = "save_async to a disk", "the same with overlap", "save_async to MinIO"
LINK = 100e6
CAUSES = ("the stall", "then, CPU of the trainer's other threads", "then, steal time of a core")


def _idle_clock():
    """Advances while this thread neither runs nor queues for a core, as in a wait for the GIL."""
    queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.perf_counter() - time.thread_time() - queued


def _other_clocks():
    """What explains a wait: the CPU time of our other threads, and the steal time of a core."""
    stolen = int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
    return time.process_time() - time.thread_time(), stolen / os.cpu_count()


def lost_to(start):
    """The stall of `start` plus the time that a loop waits until its future is done, and `CAUSES`.

    Like a loop that launches kernels, this one gives up the GIL at every call.
    """
    x, began = torch.zeros(16), time.perf_counter()
    future = start()
    stall, before, idle = time.perf_counter() - began, _other_clocks(), _idle_clock()
    while not future.done():
        x.add_(1)
    waited = _idle_clock() - idle
    others = [now - then for now, then in zip(_other_clocks(), before, strict=True)]
    future.result()
    return stall + waited, (stall, *others)


def lost(bench):
    objs = states.trainable(bench.scale)
    tensors, causes = states.tensors_of(objs), {}
    flat = {str(i): tensor for i, tensor in enumerate(tensors)}
    copies = [torch.empty_like(tensor) for tensor in tensors]

    def contender(name, start, clean_up):
        states.change(tensors)
        seconds, found = lost_to(start)
        causes.setdefault(name, []).append(found)
        clean_up()
        os.sync()
        return seconds

    with ExitStack() as stack:
        server = stack.enter_context(servers.minio("/dev/shm"))

        def ours(path, overlap=False, **options):
            manager = stack.enter_context(CheckpointManager(path, **options))
            start = partial(manager.save_async, objs, overlap=overlap)
            return start, lambda: (manager.prune(1), empty_trash(server))

        store, theirs = server.store(), bench.folder / "peer"
        tools = {
            DISK: ours(bench.folder / OURS),
            OVERLAP: ours(bench.folder / "overlap", overlap=True),
            MINIO: ours(store.url, **store.kwargs, cache_dir=bench.folder / "cache"),
        }
        peers = _meta(stack, flat, emptied(theirs)) | _dcp(stack, flat, theirs)
        tools |= {name: (start, partial(emptied, theirs)) for name, start in peers.items()}
        contenders = {name: partial(contender, name, *tool) for name, tool in tools.items()}
        contenders[COPY] = partial(timed, torch._foreach_copy_, copies, tensors)
        seconds = bench.race("Training time lost to one save", contenders)
    medians = {n: map(statistics.median, zip(*causes[n][1:], strict=True)) for n in tools}
    bench.grid("Median seconds", CAUSES, medians)
    for name, label, bound in (
        (DISK, DISK, 1.3),
        (OVERLAP, f"{DISK} with overlap", 0.6),
        (MINIO, MINIO, 2),
        *((name, name, None) for name in peers),
    ):
        value = ratio(seconds, name, COPY)
        bench.figure(f"Time lost to {label}, against one copy", value, "x", at_most=bound)
    bench.against_peers(f"Time lost to {DISK}", {n: seconds[n] for n in (DISK, *peers)}, ours=DISK)


def _meta(stack, state, folder):
    try:
        import torch_checkpointing as meta
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig
    except ImportError:
        print("SKIPPED: torch_checkpointing is not installed")
        return {}
    # Pinning takes a GPU, and its direct I/O fails on ext4.
    staging = meta.CheckpointStagerConfig(use_pinned_memory=False, use_non_blocking_copy=False)
    manager = meta.CheckpointManager.Config(
        save=meta.AsyncCheckpointSaverConfig(staging_config=staging),
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
    ).build()
    stack.callback(manager.close)
    return {"torch_checkpointing": partial(manager.save, str(folder / "saved"), {"state": state})}


def _dcp(stack, state, folder):
    """Its process mode needs a process group, and makes another in that process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", rank=0, world_size=1)
    stack.callback(dist.destroy_process_group)
    save = partial(dcp.async_save, state, checkpoint_id=folder)
    return {
        f"dcp.async_save in a {kind.value}": partial(save, async_checkpointer_type=kind)
        for kind in AsyncCheckpointerType
    }


def busy_upload(bench):
    """A loop of pure Python never gives up the GIL by itself, so each send must wait for it."""
    state = states.reference(bench.scale / 4)

    def upload(manager, is_busy):
        states.change(state.values())
        start, future = time.perf_counter(), manager.save_async({"state": state})
        while is_busy and not future.done():
            sum(i * i for i in range(20_000))
        future.result()
        seconds = time.perf_counter() - start
        manager.prune(1)
        empty_trash(server)
        return seconds

    with (
        servers.minio("/dev/shm") as server,
        servers.proxy_process(server.endpoint, server.kind, link_rate=LINK) as link,
    ):
        store = server.store().through(link)
        with CheckpointManager(store.url, **store.kwargs, cache_dir=bench.folder) as manager:
            contenders = {
                "beside a loop of pure Python": partial(upload, manager, True),
                "alone": partial(upload, manager, False),
            }
            title = f"Upload of {states.nbytes(state) / 1e9:.2g} GB over 100 MB/s"
            seconds = bench.race(title, contenders, 3)
    label = "Upload over 100 MB/s beside a loop of pure Python, against one alone"
    bench.figure(label, ratio(seconds, *contenders), "x", at_most=1.3)
