"""The stall and the memory of async saves, and the cost of incremental ones."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import BlockingAsyncStager

from benchmarks import states
from benchmarks.harness import MIB, OURS, emptied, memory, ratio, timed
from benchmarks.remote import empty_trash
from ckptmgr import CheckpointManager
from tests.support import servers

COPY = "one copy into reused memory"


def stall_on_gpu(bench):
    if not torch.cuda.is_available():
        raise SystemExit("stall_on_gpu needs a CUDA GPU.")
    stall(bench, "cuda:0")


def stall(bench, device="cpu"):
    on_gpu = device != "cpu"
    objs = states.trainable(bench.scale, device)
    tensors = states.tensors_of(objs)
    flat = {str(i): tensor for i, tensor in enumerate(tensors)}
    copies = [torch.empty(t.shape, dtype=t.dtype, pin_memory=on_gpu) for t in tensors]
    manager = CheckpointManager(bench.folder / OURS, keep=1)

    def settle():
        if on_gpu:
            torch.cuda.synchronize(device)

    def copy():
        torch._foreach_copy_(copies, tensors, non_blocking=on_gpu)
        settle()

    def ours(overlap):
        states.change(tensors)
        settle()
        seconds = timed(manager.save_async, objs, overlap=overlap)
        if overlap:
            time.sleep(1)  # Forward and backward, as on an accelerator.
            seconds += timed(objs["optimizer"].step)  # With no gradients it is only the wait.
        manager.wait()
        return seconds

    def theirs(**options):
        folder, start = emptied(bench.folder / "dcp"), time.perf_counter()
        future = dcp.async_save(flat, checkpoint_id=folder, no_dist=True, **options)
        seconds = time.perf_counter() - start
        future.result()
        return seconds

    stager = (BlockingAsyncStager if on_gpu else _ReusedStager)(True)
    contenders = {
        "save_async": partial(ours, False),
        "save_async with overlap": partial(ours, True),
        COPY: partial(timed, copy),
        "dcp.async_save": theirs,
        "dcp.async_save, reused stager": partial(theirs, async_stager=stager),
    }
    seconds = bench.race("Time that the loop stands still", contenders, 2 * bench.rounds + 1)
    for one, other, bound in (
        ("save_async", COPY, 1.3),
        ("save_async", "dcp.async_save", 1 / 3),
        ("save_async", "dcp.async_save, reused stager", None),
        ("save_async with overlap", COPY, 0.1),
    ):
        bench.figure(
            f"Stall of {one} against {other}", ratio(seconds, one, other), "x", at_most=bound
        )
    manager.close()


class _ReusedStager(BlockingAsyncStager):
    """DCP's caching stager pins its memory, which takes a GPU. This one only reuses it."""

    def stage(self, state_dict):
        if self.state_dict_cache is None:
            self.state_dict_cache = {key: tensor.clone() for key, tensor in state_dict.items()}
        return super().stage(state_dict)


def flat_memory(bench):
    objs = states.trainable(bench.scale)
    tensors, marks = states.tensors_of(objs), []
    CheckpointManager(bench.folder / "imports").save({"x": torch.ones(1)})
    before = memory() + sum(tensor.nbytes for tensor in tensors)
    with CheckpointManager(bench.folder / OURS, keep=1) as manager:
        for _ in range(100):
            states.change(tensors)
            manager.save_async(objs).result()
            marks.append(memory())
    beyond = (memory("VmHWM") - before) / MIB
    bench.figure("Peak memory of async saves beyond one snapshot", beyond, " MiB", at_most=1024)
    bench.figure("Growth from the 10th save to the 100th", (marks[-1] - marks[9]) / MIB, " MiB")


def incremental(bench):
    state = states.reference(bench.scale)
    model = torch.nn.ParameterList(state.values()).requires_grad_(False)
    adapters = [torch.rand(states.nbytes(state) // 4 // 100 // 96) for _ in range(96)]
    model.extend(adapters)
    _lora(bench, "disk", CheckpointManager(bench.folder / "lora"), model, adapters)
    with servers.minio("/dev/shm") as server:
        store = server.store()
        manager = CheckpointManager(store.url, **store.kwargs, cache_dir=bench.folder / "cache")
        _lora(bench, "MinIO", manager, model, adapters, server)
    managers = {
        name: CheckpointManager(bench.folder / name, config={"incremental": name == "on"})
        for name in ("on", "off")
    }

    def changed(manager):
        states.change(state.values())
        manager.prune(1)
        os.sync()
        return timed(manager.save, {"state": state})

    contenders = {name: partial(changed, manager) for name, manager in managers.items()}
    seconds = bench.race(
        "Everything changed, incremental saves on and off", contenders, 3 * bench.rounds
    )
    bench.figure(
        "Cost of incremental saves when everything changed",
        ratio(seconds, "on", "off"),
        "x",
        at_most=1.05,
    )


def _lora(bench, place, manager, model, adapters, server=None):
    first, second, copies = "first save", "second save", "bare copies by the server"
    seconds = {}
    for _ in range(4):
        for name in (first, second):
            states.change(adapters)
            start = time.perf_counter()
            saved = manager.save({"model": model})
            seconds.setdefault(name, []).append(time.perf_counter() - start)
        if server is not None:
            seconds.setdefault(copies, []).append(_bare_copies(server, saved))
        for checkpoint in manager.list():
            manager.delete(checkpoint)
        if server is not None:
            empty_trash(server)
        os.sync()
    manager.close()
    seconds = bench.table(f"1% trainable, on {place}", {k: v[1:] for k, v in seconds.items()})
    moved = max(saved.stats.bytes_written, saved.stats.bytes_uploaded) / saved.nbytes
    bench.figure(f"1% trainable on {place}, bytes moved again", 100 * moved, "%", at_most=2)
    faster = ratio(seconds, first, second)
    bench.figure(f"1% trainable on {place}, speed of the second save", faster, "x")


def _bare_copies(server, checkpoint):
    fs, folder = fsspec.url_to_fs(checkpoint.path, **server.storage_options)
    paths = fs.find(folder)
    with ThreadPoolExecutor(16) as pool:
        seconds = timed(lambda: list(pool.map(lambda p: fs.cp_file(p, f"{p}.copy"), paths)))
    fs.rm([f"{path}.copy" for path in paths])
    return seconds
