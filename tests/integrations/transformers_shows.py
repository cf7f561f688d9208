"""What the Trainer must do under each sharded strategy. The ecosystem's tests call these."""

import ast
from functools import partial

import torch

from ckptmgr import CheckpointManager
from tests.integrations.launcher import KILLED, notes
from tests.integrations.transformers_sharded_job import exported_logits, job


def goes_on_from_the_bucket(launch, store, tmp_path, strategy, lora=False):
    """Killed, and restarted on empty disks, it has the losses of an unbroken run, and exports."""
    run = partial(launch, job, strategy=strategy, lora=lora)
    whole = [tmp_path / "whole"] * 2
    old, new = ([tmp_path / f"{age}{rank}" for rank in range(2)] for age in ("old", "new"))
    assert run(whole, store=None) == [0, 0]
    assert run(old, store=store, kill_at=8) == [KILLED] * 2
    assert not [f for disk in old for f in (disk / "out").rglob("*") if f.suffix == ".safetensors"]
    assert run(new, store=store) == [0, 0]

    assert notes(new, "losses") == [losses[6:] for losses in notes(whole, "losses")]
    assert [len(losses) for losses in notes(new, "losses")] == [4, 4]
    assert notes(new, "logits") == notes(whole, "logits")  # of the best model, that of step 4
    with CheckpointManager(store.url, **store.kwargs) as manager:
        assert [(c.step, c.world_size) for c in manager.list()] == [(4, 2), (8, 2), (10, 2)]
    expected = torch.tensor(ast.literal_eval(notes(whole, "logits")[0][0]))
    torch.testing.assert_close(exported_logits(store, tmp_path / "export", lora), expected)
