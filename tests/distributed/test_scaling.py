"""Shards, requests and the index as a job grows."""

import json

import pytest
import torch

from ckptmgr import CheckpointConfig, CheckpointManager, Sharded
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
