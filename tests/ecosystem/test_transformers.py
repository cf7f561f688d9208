"""Transformers' Trainer under FSDP2, on two processes."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from ckptmgr import CheckpointManager, import_checkpoint
from tests.integrations.conftest import launch  # noqa: F401
from tests.integrations.launcher import KILLED, notes
from tests.integrations.transformers_sharded_job import job
from tests.integrations.transformers_shows import goes_on_from_the_bucket

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_a_killed_job_goes_on_from_the_bucket_and_exports(launch, s3_store, tmp_path, lora):  # noqa: F811
    goes_on_from_the_bucket(launch, s3_store, tmp_path, "fsdp2", lora)


def test_a_job_moves_in_falls_back_and_goes_on_without_sharding(launch, disk_store, tmp_path):  # noqa: F811
    run = partial(launch, job, strategy="fsdp2", load_best_model_at_end=False)
    own, first, second = ([tmp_path / name] * 2 for name in ("own", "first", "second"))
    assert run(own, store=None) == [0, 0]
    import_checkpoint(own[0] / "out/checkpoint-2", disk_store.url)
    assert run(first, store=disk_store, kill_at=8) == [KILLED] * 2

    with CheckpointManager(disk_store.url) as manager:
        (of_rank_1,) = Path(manager.latest().path).glob("optimizer.rank1.*.safetensors")
    of_rank_1.write_bytes(bytes(of_rank_1.stat().st_size))
    shutil.copytree(first[0] / "out", second[0] / "out")
    # As in Transformers' examples. That folder has no weights, and stands for the run's newest.
    assert run(second, store=disk_store, resume="out/checkpoint-6") == [0, 0]
    assert notes(second, "losses") == [losses[4:] for losses in notes(own, "losses")]

    alone = [tmp_path / "alone"]
    assert run(alone, store=disk_store, strategy=None, max_steps=12) == [0]
    assert [line.partition(",")[0] for line in notes(alone, "losses")[0]] == ["(11", "(12"]
