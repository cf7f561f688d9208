"""Durable saves and cold resumes on the local disk, against its limit and against peers."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import states
from benchmarks.harness import MIB, OURS, emptied, extra_peak, ratio, sync, timed
from ckptmgr import CheckpointManager
from ckptmgr_aio.buffers import aligned_buffer

LIMIT = "raw O_DIRECT"
THREADS, BLOCK = 8, 8 * MIB


class Raw:
    """The disk's limit: 8 threads of 8 MiB direct calls, each on one buffer, and no serializing."""

    def __init__(self, nbytes):
        self._blocks = max(round(nbytes / BLOCK), 1)
        self._pool = ThreadPoolExecutor(THREADS)
        self._buffers = [aligned_buffer(BLOCK) for _ in range(THREADS)]
        for buffer in self._buffers:
            buffer[:] = os.urandom(BLOCK)

    def save(self, folder):
        descriptor = os.open(folder / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, self._blocks * BLOCK)
        self._transfer(os.pwritev, descriptor)
        sync(folder)

    def load(self, folder):
        self._transfer(os.preadv, os.open(folder / "raw", os.O_RDONLY | os.O_DIRECT))

    def _transfer(self, call, descriptor):
        offsets = iter(range(0, self._blocks * BLOCK, BLOCK))
        list(self._pool.map(lambda b: [call(descriptor, [b], at) for at in offsets], self._buffers))
        os.close(descriptor)


def peers(state, target):
    """Each peer's save into a folder, and its load from there into `target`."""

    def save_dcp(folder):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=2), no_dist=True)

    return {
        "safetensors": (
            lambda folder: safetensors.torch.save_file(state, folder / "state"),
            lambda folder: states.copy_into(target, safetensors.torch.load_file(folder / "state")),
        ),
        "DCP": (save_dcp, lambda folder: dcp.load(target, checkpoint_id=folder, no_dist=True)),
        "torch.save": (
            lambda folder: torch.save(state, folder / "state"),
            lambda folder: states.copy_into(target, torch.load(folder / "state")),
        ),
    }


def compare(bench, label, state, names, raw=None, rounds=None):
    """Saves are those of a manager that lives on, as in training. Resumes are by a new one."""
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    manager = CheckpointManager(bench.folder / OURS)

    def resume(folder):
        CheckpointManager(folder).resume({"state": target})

    def durable(save):
        return lambda folder: (save(folder), sync(folder))

    tools = {OURS: (lambda _: manager.save({"state": state}), resume)}
    tools |= {
        k: (durable(save), load) for k, (save, load) in peers(state, target).items() if k in names
    }
    if raw is not None:
        tools[LIMIT] = raw.save, raw.load

    def time_save(name):
        return timed(tools[name][0], emptied(bench.folder / name))

    def time_load(name):
        sync(bench.folder / name)
        return timed(tools[name][1], bench.folder / name)

    saves = bench.race(f"{label}: durable save", {n: partial(time_save, n) for n in tools}, rounds)
    loads = {name: states.checked_load(partial(time_load, name), state, target) for name in tools}
    if raw is not None:
        loads[LIMIT] = partial(time_load, LIMIT)
    loads = bench.race(f"{label}: cold resume", loads, rounds)
    manager.close()
    return saves, loads


def disk(bench):
    state = states.reference(bench.scale)
    everyone = ("safetensors", "DCP", "torch.save")
    results = compare(
        bench, "Local disk", state, everyone, Raw(states.nbytes(state)), bench.rounds + 2
    )
    for verb, seconds, bound in zip(
        ("Durable save", "Cold resume"), results, (1.15, 1.3), strict=True
    ):
        bench.figure(
            f"{verb}, time against the raw limit", ratio(seconds, OURS, LIMIT), "x", at_most=bound
        )
        bench.against_peers(verb, seconds, LIMIT)


def small(bench):
    count = round(50_000 * bench.scale)
    state = {f"tensor.{i}": torch.rand(1024) for i in range(count)}
    label = f"{count:,} tensors of 4 KiB"
    for verb, seconds in zip(
        ("save", "resume"), compare(bench, label, state, ["torch.save"]), strict=True
    ):
        bench.against_peers(f"{label}, {verb}", seconds)
    state = {f"tensor.{i}": torch.rand(16384) for i in range(16)}
    results = compare(bench, "1 MB", state, ["torch.save", "safetensors", "DCP"], rounds=31)
    for verb, seconds in zip(("save", "resume"), results, strict=True):
        bench.figure(
            f"1 MB {verb}, time against torch.save", ratio(seconds, OURS, "torch.save"), "x"
        )


def long_list(bench):
    """In CPU time: the work is Python's, and a full list must add little to it."""
    count = round(1_000_000 * bench.scale)
    losses = torch.rand(count).tolist()
    manager = CheckpointManager(bench.folder / OURS)
    manager.save({"losses": losses})

    def resume(length):
        objs = {"losses": torch.rand(length).tolist()}
        start = time.process_time()
        manager.resume(objs)
        seconds = time.process_time() - start
        if objs["losses"] != losses:
            raise RuntimeError("The resume gave other values than were saved.")
        return seconds

    label = f"A list of {count:,} floats"
    contenders = {
        "into a full list": partial(resume, count),
        "into an empty one": partial(resume, 0),
    }
    seconds = bench.race(f"{label}: resume, CPU time", contenders)
    bench.figure(f"{label}, full against empty", ratio(seconds, *contenders), "x", at_most=2)


def many(bench):
    """In the CPU time of all threads. With `keep`, each of the two saves prunes one checkpoint."""
    count, objs = round(2000 * bench.scale), {"x": torch.zeros(16)}

    def save(manager):
        objs["x"] += 1
        start = time.process_time()
        manager.save(objs)
        return time.process_time() - start

    def first(manager, keep):
        if keep is None:
            emptied(bench.folder / "few")
        return save(manager)

    for label, few, keep in (("", None, None), (" with keep", 1, count)):
        with (
            CheckpointManager(emptied(bench.folder / "few"), keep=few) as young,
            CheckpointManager(emptied(bench.folder / "many"), keep=keep) as old,
        ):
            for _ in range(count):
                save(old)
            contenders = {
                f"among {count:,}": partial(save, old),
                "the first": partial(first, young, few),
            }
            seconds = bench.race(f"CPU time of a small save{label}", contenders, 31)
        label = f"CPU for a save{label} among {count:,} checkpoints, against the first"
        bench.figure(label, ratio(seconds, *contenders), "x", at_most=1.5)


def growth(bench):
    """Time should grow in step with the state, and memory not at all."""
    CheckpointManager(bench.folder / "imports").save({"x": torch.ones(1)})
    CheckpointManager(bench.folder / "imports").load()
    for copies in (1, 4, 10):
        objs = {"state": states.reference(bench.scale, copies)}
        size = states.nbytes(objs["state"]) / 1e9
        raw, seconds, peaks = Raw(size * 1e9), {}, []
        for _ in range(3):
            folder = emptied(bench.folder / "run")
            seconds.setdefault("raw write", []).append(timed(raw.save, folder))
            seconds.setdefault("raw read", []).append(timed(raw.load, folder))
            emptied(folder)
            for verb in ("save", "resume"):
                with CheckpointManager(folder) as manager:
                    took, peak = extra_peak(getattr(manager, verb), objs)
                seconds.setdefault(verb, []).append(took)
                peaks.append(peak)
        bench.table(f"{size:.3g} GB, each by a new manager", seconds)
        bench.figure(
            f"Extra peak memory at {size:.3g} GB, save or resume", max(peaks), " MiB", at_most=256
        )
        del objs
