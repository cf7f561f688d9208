"""Lightning's `ModelParallelStrategy` and `FSDPStrategy`, in real processes."""

from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ckptmgr import CheckpointManager, import_checkpoint
from tests.ecosystem.lightning_shows import assert_exact_restart, disks
from tests.integrations import conftest
from tests.integrations.launcher import notes
from tests.integrations.lightning_sharded_job import Edits, Net, job

launch = conftest.launch
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize(
    ("strategy", "cls"), [("fsdp2", Net), ("tensor", Net), ("fsdp2", Edits), ("fsdp1", Net)]
)
def test_a_killed_job_goes_on_from_the_bucket_with_the_unbroken_losses(
    launch,
    s3_store,
    tmp_path,
    strategy,
    cls,
):
    assert_exact_restart(launch, s3_store, tmp_path, cls, strategy=strategy)
    with CheckpointManager(s3_store.url, **s3_store.kwargs) as manager:
        assert ("scale" in manager.load(keys=["state_dict"])["state_dict"]) == (cls is Net)
    if (strategy, cls) == ("fsdp2", Net):
        assert_a_sharded_ckpt_imports(launch, tmp_path)


def assert_a_sharded_ckpt_imports(launch, folder):
    run = SimpleNamespace(url=str(folder / "imported"), kwargs={})
    for step in (4, 8):
        import_checkpoint(folder / f"unbroken/own/step={step}.ckpt", run.url, allow_pickle=True)
    assert launch(job, new := disks(folder, "imports"), store=run, strategy="fsdp2") == [0, 0]
    assert len(notes(new, "losses")[0]) == 2
    with CheckpointManager(run.url) as manager:
        assert [each.step for each in manager.list()] == [4, 8, 10]
        assert {state["step"].item() for state in states_of(manager.load())} == {10}


def test_a_run_goes_from_strategy_to_strategy_and_loses_nothing(launch, disk_store, tmp_path):
    order = [("plain", 1), ("fsdp1", 2), ("fsdp2", 2), ("fsdp1", 2), ("plain", 1), ("tensor", 2)]
    for at, (strategy, devices) in enumerate(order):
        settings = {"strategy": strategy, "devices": devices, "max_steps": at + 1, "seed": at}
        on = disks(tmp_path, f"disk{at}", devices)
        assert launch(job, on, store=disk_store, **settings) == [0] * devices
        assert len(notes(on, "losses")[0]) == 1
    with CheckpointManager(disk_store.url) as manager:
        loaded = [manager.load(each) for each in manager.list()]
        # Each rank writes its own part.
        assert len(list(Path(manager.list()[2].path).glob("state_dict.rank1.*"))) == 1
    for step, (before, after) in enumerate(pairwise(loaded), 2):
        assert after["state_dict"]["scale"] == before["state_dict"]["scale"]
        for old, new in zip(states_of(before), states_of(after), strict=True):
            # Adam's two moments moved by one and the same gradient.
            gradient = (new["exp_avg"] - 0.9 * old["exp_avg"]) / 0.1
            expected = 0.999 * old["exp_avg_sq"] + 0.001 * gradient.square()
            torch.testing.assert_close(new["exp_avg_sq"], expected, rtol=1e-3, atol=1e-8)
            assert new["step"] == step


def states_of(objs):
    (optimizer,) = objs["optimizer_states"]
    return [optimizer["state"][key] for g in optimizer["param_groups"] for key in g["params"]]
