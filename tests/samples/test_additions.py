"""Checkpoints with what format 1 gained after the first release, which must keep its meaning."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, Sharded
from tests.samples.additions import FOLDER, LONG, TABLE, model_of
from tests.support.threads import run_threads
from tests.support.training import ROOT
from tests.test_docs import examples_of


@pytest.fixture
def runs(tmp_path):
    return Path(shutil.copytree(FOLDER, tmp_path / "runs"))


def test_late_metrics_nan_and_a_rollback_are_in_the_records(runs):
    with CheckpointManager(runs / "rolled_back") as manager:
        first, diverged, again = manager.list()
        assert first.metrics == again.metrics == {"loss": 1.0, "wer": 0.25, "top": float("inf")}
        assert [each.saw_nan for each in (first, diverged, again)] == [False, True, False]
        assert (first.rollback_of, again.rollback_of, again.step) == (None, first.id, 10)
        assert manager.resume(objs := model_of(0)) == again
        assert objs["model"].weight.item() == 1


def test_the_history_that_was_resumed_wins_over_a_later_and_longer_one(runs):
    with CheckpointManager(runs / "old_disk", mirrors=[runs / "mirror"]) as manager:
        assert manager.resume(objs := model_of(0)).step == 15
        assert objs["model"].weight.item() == 15


def test_large_blocks_and_checksums_in_the_ranks_sections_load():
    folder = FOLDER / "large/checkpoint.0"
    assert '"replicated"' in (folder / "index.json").read_text()
    assert '"block":524288' in (folder / "index.00001.json").read_text()
    assert torch.equal(ckptmgr.load(folder)["long"], LONG)

    def resumes(rank):
        half = Sharded(
            torch.empty(70_000, dtype=torch.uint8), shape=LONG.shape, offset=(70_000 * rank,)
        )
        ckptmgr.restore(folder, {"long": half})
        return half.tensor

    assert torch.equal(torch.cat(run_threads(2, resumes)), LONG)
    exec(examples_of(ROOT / "docs/format.md")[0], reader := {})
    assert reader["read_tensor"](folder, "long/").tolist() == LONG.tolist()


def test_the_parts_of_two_nodes_are_a_checkpoint_only_together(runs):
    with pytest.raises(ckptmgr.CorruptCheckpointError):
        ckptmgr.load(runs / "node0")
    shutil.copytree(runs / "node1", runs / "node0", dirs_exist_ok=True)
    assert torch.equal(ckptmgr.load(runs / "node0")["table"], TABLE)
    with CheckpointManager(runs / "node0", node_local=True) as manager:
        assert manager.resume(objs := {"table": torch.zeros(4, 3)}).step == 7
        assert torch.equal(objs["table"], TABLE)


def test_an_engine_loads_without_deepspeed():
    frameworks = FOLDER.with_name("frameworks")
    expected = json.loads((frameworks / "engine.json").read_text())
    engine = ckptmgr.load(frameworks / "engine")["model"]
    for key in ("hidden.weight", "scale"):
        assert engine["module"][key].tolist() == expected["tensors"][key]
        assert engine["fp32"][key].tolist() == expected["tensors"][f"fp32/{key}"]
    counters = [engine[key] for key in ("global_steps", "global_samples", "skipped_steps")]
    assert (counters, engine["deepspeed_stage"]) == (expected["progress"][:3], 3)
