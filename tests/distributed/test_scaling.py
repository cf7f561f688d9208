"""Shards, requests and the index as a job grows."""

import json
import threading
import time

import pytest
import torch

from ckptmgr import CheckpointConfig, CheckpointManager, PerRank, Sharded
from ckptmgr.pipeline.save import plan
from ckptmgr.storage.io import scaling
from tests.support.threads import run_threads

MIB = 1 << 20


@pytest.mark.parametrize(
    ("ranks", "shard_mib", "requests"),
    [(1, 32, 16), (127, 32, 16), (128, 64, 16), (256, 127, 8), (1024, 127, 2), (4096, 127, 1)],
)
def test_shards_grow_and_requests_shrink_with_the_job(ranks, shard_mib, requests):
    config = CheckpointConfig()
    assert scaling.shard_size(config, ranks, is_local=False) == shard_mib * MIB
    assert scaling.requests_in_flight(config, ranks) == requests
    assert scaling.shard_size(CheckpointConfig(shard_size=5), ranks, is_local=False) == 5


def test_a_job_keeps_to_its_bound_and_its_shard_size(memory_store, monkeypatch):
    monkeypatch.setattr(scaling, "_FULL_RANKS", 1)
    monkeypatch.setattr(scaling, "_RANKS_PER_STEP", 1)
    backend, under_way, peaks = type(memory_store.open()), set(), {"write": [], "read": []}

    def counted(verb, real):
        def request(self, path, *args, **options):
            if not path.endswith(".safetensors"):
                return real(self, path, *args, **options)
            under_way.add(threading.get_ident())
            time.sleep(0.02)
            peaks[verb].append(len(under_way))
            under_way.remove(threading.get_ident())
            return real(self, path, *args, **options)

        return request

    for verb in peaks:
        monkeypatch.setattr(backend, verb, counted(verb, getattr(backend, verb)))

    def on_rank(rank):
        # One process would make shards of 4 MiB, and have 2 requests in flight.
        config = {"max_requests": 2, "memory_budget": 64 * MIB, "peer_reads": False}
        own = {name: PerRank(torch.ones(6 * MIB, dtype=torch.uint8)) for name in "abc"}
        with CheckpointManager(memory_store.url, config=config, cache_dir=False) as manager:
            manager.save(own)
            manager.resume(own)

    run_threads(2, on_rank)
    assert len(peaks["write"]) == 6
    assert max(peaks["write"]) <= 2 and max(peaks["read"]) <= 2


def test_much_replicated_state_keeps_its_checksums_out_of_the_index(
    tmp_path, monkeypatch, on_release
):
    class Lazy:
        def __init__(self, **state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    monkeypatch.setattr(plan, "MAX_INDEXED", 1000)
    weight = torch.arange(50_000.0)
    state = {"w": weight, "empty": torch.ones(0), "step": torch.tensor(3)}
    run_threads(3, lambda rank: CheckpointManager(tmp_path).save({"x": Lazy(**state)}))
    folder = tmp_path / "checkpoint.0"
    assert "files" not in json.loads((folder / "index.json").read_text())["shared"]
    assert json.loads((folder / "manifest.json").read_text())["format"] == 1

    def resume(rank):
        # A key that was saved sharded would go only to the rank that has it.
        lazy = Lazy(w=torch.zeros(50_000)) if rank else Lazy()
        CheckpointManager(tmp_path).resume({"x": lazy})
        return lazy.state

    for found in run_threads(2, resume):
        torch.testing.assert_close(dict(found), state, rtol=0, atol=0)
    part = Sharded(torch.zeros(10), shape=(50_000,), offset=(20_000,))
    CheckpointManager(tmp_path).resume({"x": Lazy(w=part)})
    assert torch.equal(part.tensor, weight[20_000:20_010])
    snippet = """
        import sys, torch
        x = ckptmgr.load(sys.argv[1])["x"]
        print(torch.equal(x["w"], torch.arange(50_000.0)), x["empty"].shape[0], int(x["step"]))
    """
    assert on_release(snippet, tmp_path).split() == ["True", "0", "3"]
