import math

import numpy as np
import pytest

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from tests.support.training import flip_bit


@pytest.fixture
def manager(tmp_path):
    with CheckpointManager(tmp_path / "run") as manager:
        for step, loss in ((100, 0.5), (200, 0.1), (300, math.nan), (200, 0.9)):
            manager.save({"x": step}, step=step, metrics={"val/loss": loss, "odd": math.nan})
        yield manager


def test_find_takes_the_later_of_two_at_a_step_or_the_best(manager):
    assert [manager.find(step=step).number for step in (100, np.int64(200))] == [0, 3]
    assert [manager.find(best="val/loss", mode=mode).number for mode in ("min", "max")] == [1, 3]
    manager.save_async({"x": 0}, step=0)
    assert manager.find(step=0).number == 4


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"step": 250}, "nearest steps: 100, 200, 300"),
        ({"best": "val_loss"}, "They have: 'val/loss', 'odd'"),
        ({"best": "odd"}, "NaN in every checkpoint"),
    ],
)
def test_a_miss_says_what_there_is(manager, tmp_path, asked, message):
    with pytest.raises(CheckpointNotFoundError, match=message):
        manager.find(**asked)
    with pytest.raises(CheckpointNotFoundError, match="no intact checkpoint"):
        CheckpointManager(tmp_path / "empty").find(**asked)


def test_wrong_arguments_are_refused(manager):
    both = {"step": 100, "best": "odd"}
    for asked in ({}, both, {"step": "100"}, {"step": True}, {"best": "odd", "mode": "high"}):
        with pytest.raises(ConfigError):
            manager.find(**asked)


def test_one_that_was_found_damaged_is_not_the_best(manager, tmp_path):
    flip_bit(tmp_path / "run" / "checkpoint.1" / "index.json", 20)
    with pytest.raises(CorruptCheckpointError):
        manager.verify(1)
    assert manager.find(best="val/loss").number == 0


def test_a_miss_is_not_certain_while_a_mirror_fails(manager, tmp_path, s3_store):
    with s3_store.behind_proxy() as (store, proxy):
        mirrored = CheckpointManager(tmp_path / "run", mirrors=[(store.url, store.storage_options)])
        proxy.inject("403", times=1000)
        assert mirrored.find(step=100).number == 0
        with pytest.raises(StorageError, match="unknown whether"):
            mirrored.find(step=50)


def test_best_warns_only_if_checkpoints_exist_and_none_has_the_metric(manager, tmp_path, caplog):
    assert CheckpointManager(tmp_path / "empty").best("los") is None
    assert manager.best("val/loss").number == 1 and not caplog.records
    assert manager.best("val/los") is None
    assert "They have: 'val/loss'" in caplog.text and "find(best=" in caplog.text


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_number_that_is_a_step_says_so(manager, tmp_path, mirrored):
    mirrors = [tmp_path / "mirror"] * mirrored
    with CheckpointManager(tmp_path / "run", mirrors=mirrors) as m:
        others = (lambda n: m.resume({}, n), lambda n: m.set_metrics(n, {"a": 1}))
        for call in (m.load, m.open, m.verify, m.pin, m.unpin, m.delete, m.rollback, *others):
            with pytest.raises(CheckpointNotFoundError, match="checkpoint 3 was saved") as caught:
                call(200)
            assert str(caught.value).count("200 is a step") == 1
        with pytest.raises(CheckpointNotFoundError, match="List the run"):
            m.load(201)
