"""Lossless compression of a trained model's state: the bytes that are left, and where it pays."""

from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import states
from benchmarks.harness import emptied, ratio, timed
from benchmarks.remote import clear
from ckptmgr import CheckpointManager
from tests.support import servers

MODEL = "distilbert/distilgpt2"
STEPS, TOKENS = 10, 128
LINK_RATE = 100e6
CONFIGS = {"plain": {}, "compressed": {"compression": "zstd"}}


def _trained(scale):
    """The weights and AdamW's moments, after some steps on Python's language reference."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()[: STEPS * TOKENS])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for batch in tokens[: STEPS * TOKENS].view(STEPS, 1, TOKENS):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, moments = {}, {}
    for name, p in model.named_parameters():
        rows = max(round(len(p) * scale), 1)
        weights[name] = p.detach()[:rows]
        moments |= {f"{name}.{k}": optimizer.state[p][k][:rows] for k in ("exp_avg", "exp_avg_sq")}
    return weights, moments


def compression(bench):
    weights, moments = _trained(bench.scale)
    state = weights | moments
    for label, tensors, bound in (
        (f"{MODEL} with AdamW after {STEPS} steps", state, 0.85),
        ("its weights in bfloat16", {k: t.bfloat16() for k, t in weights.items()}, 0.69),
    ):
        folder = emptied(bench.folder / "run")
        with CheckpointManager(folder, config=CONFIGS["compressed"]) as manager:
            share = manager.save({"state": tensors}).nbytes / states.nbytes(tensors)
        bench.figure(f"Bytes left of {label}", share, "x", at_most=bound)

    folders = {name: bench.folder / name for name in CONFIGS}
    on_disk = {name: ({"path": path}, partial(emptied, path)) for name, path in folders.items()}
    _compare(bench, "on the local disk", state, on_disk, None)
    with (
        servers.minio("/dev/shm") as server,
        servers.proxy_process(server.endpoint, server.kind, link_rate=LINK_RATE) as link,
    ):
        stores = {name: server.store() for name in CONFIGS}
        places = {
            name: ({"path": store.url, **store.through(link).kwargs}, partial(clear, server, store))
            for name, store in stores.items()
        }
        _compare(bench, "over a link of 100 MB/s", state, places, 0.9)


def _compare(bench, where, state, places, bound):
    """`places` has for each contender the arguments of its manager, and what empties its run."""
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}

    def save(manager, empty):
        empty()
        return timed(manager.save, {"state": state})

    with ExitStack() as stack:
        saves, resumes = {}, {}
        for name, (options, empty) in places.items():
            manager = CheckpointManager(**options, cache_dir=False, config=CONFIGS[name])
            saves[name] = partial(save, stack.enter_context(manager), empty)
            resume = partial(timed, manager.resume, {"state": target})
            resumes[name] = states.checked_load(resume, state, target)
        size = states.nbytes(state) / 1e9
        for verb, contenders in (("save", saves), ("resume", resumes)):
            seconds = bench.race(f"{size:.2g} GB {where}: {verb}", contenders, min(bench.rounds, 3))
            value = ratio(seconds, "compressed", "plain")
            label = f"A compressed {verb} {where}, time against a plain one"
            bench.figure(label, value, "x", at_most=bound)
