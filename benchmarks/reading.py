"""Reading a part of a checkpoint, streaming all of it, and averaging several in an export."""

from functools import partial

import torch
from safetensors import safe_open

from benchmarks import states
from benchmarks.harness import MIB, emptied, extra_peak, ratio, timed
from ckptmgr import CheckpointConfig, CheckpointManager, export_checkpoint, open_checkpoint
from tests.support import servers

ITEMS, RESUME = "items()", "cold resume"


def reading(bench):
    state = states.reference(bench.scale)
    # Among the others, so that it starts and ends within blocks that hold other tensors too.
    items = list(state.items())
    state = dict([*items[:100], ("small", torch.rand(250_000)), *items[100:]])
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    with servers.minio("/dev/shm") as server:
        store, cache = server.store(), bench.folder / "cache"
        with CheckpointManager(store.url, **store.kwargs, cache_dir=False) as manager:
            manager.save({"state": state})
        _one_tensor(bench, store, state["small"])

        def resume():
            with CheckpointManager(store.url, **store.kwargs, cache_dir=cache) as fresh:
                fresh.resume({"state": target})

        def stream():
            with open_checkpoint(store.url, **store.kwargs, cache_dir=cache) as reader:
                last = {key: value.view(-1)[-1].item() for key, value in reader.items()}
            if last != {f"state/{key}": t.view(-1)[-1].item() for key, t in state.items()}:
                raise SystemExit("items() gave other values than were saved")

        def cold(call, measure=timed):
            emptied(cache)
            return measure(call)

        contenders = {ITEMS: partial(cold, stream), RESUME: partial(cold, resume)}
        seconds = bench.race("MinIO: read every tensor", contenders)
        peak = cold(stream, extra_peak)[1]
    label = f"{ITEMS} on MinIO, time against a {RESUME}"
    bench.figure(label, ratio(seconds, ITEMS, RESUME), "x", at_most=1.2)
    budget = CheckpointConfig().memory_budget / MIB
    bench.figure(f"Extra peak memory of {ITEMS} on MinIO", peak, " MiB", at_most=budget)


def _one_tensor(bench, store, expected):
    with store.behind_proxy() as (seen, proxy):
        with open_checkpoint(seen.url, **seen.kwargs, cache_dir=bench.folder / "cache") as reader:
            if not torch.equal(reader["state/small"], expected):
                raise SystemExit("The reader gave other values than were saved")
        moved = proxy.downloaded() - proxy.downloaded("index.json")
    label = "Downloaded for one tensor of 1 MB on MinIO, beyond the index"
    bench.figure(label, moved / 1e6, " MB", at_most=2)


def averaging(bench):
    state, run = states.reference(bench.scale), bench.folder / "run"
    with CheckpointManager(run) as manager:
        for step in range(5):
            states.change(state.values())
            manager.save({"model": state}, step=step)
    out, size = bench.folder / "average.safetensors", states.nbytes(state) / 1e9
    for budget in (CheckpointConfig().memory_budget, 256 * MIB):
        options = {"average": 5, "overwrite": True, "config": {"memory_budget": budget}}
        seconds, peak = extra_peak(partial(export_checkpoint, run, out, **options))
        with safe_open(out, "pt") as file:
            if not all(
                torch.allclose(file.get_tensor(k), t - 2, atol=1e-5) for k, t in state.items()
            ):
                raise SystemExit("The export is not the average of what was saved")
        label = f"Averaging five checkpoints of {size:.3g} GB with a budget of {budget // MIB} MiB"
        bench.figure(f"{label}, extra peak memory", peak, " MiB", at_most=budget / MIB)
        bench.figure(f"{label}, time", seconds, " s")
