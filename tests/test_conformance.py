"""The manager's verbs, the same on every kind of store."""

from pathlib import Path

import pytest
import torch

import ckptmgr
from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    keep_best,
    keep_last,
)
from tests.support.training import assert_same, make_objs, state_of, train


@pytest.fixture
def open_manager(store):
    managers = []

    def open_manager(**options):
        managers.append(CheckpointManager(store.url, **store.kwargs, **options))
        return managers[-1]

    yield open_manager
    for manager in managers:
        manager.close()


class Vocabulary:
    def __init__(self, words=()):
        self.words = list(words)

    def serialize(self, folder):
        (Path(folder) / "nested").mkdir()
        (Path(folder) / "nested" / "words [1].txt").write_text(" ".join(self.words))
        (Path(folder) / "empty").touch()

    def deserialize(self, folder):
        assert (Path(folder) / "empty").read_bytes() == b""
        self.words = (Path(folder) / "nested" / "words [1].txt").read_text().split()


def damage(store, path):
    backend = store.open()
    data = bytearray(backend.read(path, 0, 1 << 30))
    data[-1] ^= 1
    backend.remove(path)
    backend.write(path, bytes(data))
    backend.close()


def test_an_empty_run_has_nothing_and_reading_leaves_it_empty(open_manager, store):
    manager = open_manager()
    assert manager.resume(make_objs()) is None
    assert (manager.list(), manager.latest(), manager.best("loss")) == ([], None, None)
    for call in (
        manager.load,
        manager.verify,
        lambda: manager.resume(make_objs(), missing_ok=False),
        lambda: manager.resume(make_objs(), 0),
        lambda: ckptmgr.restore(store.url, make_objs(), **store.kwargs),
    ):
        with pytest.raises(CheckpointNotFoundError):
            call()
    assert store.open().list("") == ()


def test_a_new_node_resumes_everything_that_was_saved(open_manager, tmp_path):
    objs = train(make_objs(), 2) | {"words": Vocabulary(["a", "b"]), "epoch": 3}
    saved = open_manager(config={"shard_size": 1 << 20}).save(
        objs | {"large": torch.arange(700_000.0)},
        step=2,
        metrics={"loss": torch.tensor(0.5)},
        metadata={"commit": "abc"},
    )
    fresh = make_objs(1) | {"words": Vocabulary(), "epoch": 0, "large": torch.zeros(700_000)}
    resumed = open_manager(cache_dir=tmp_path).resume(fresh)
    assert resumed == saved
    assert (resumed.number, resumed.step, resumed.world_size) == (0, 2, 1)
    assert (resumed.metrics, resumed.metadata) == ({"loss": 0.5}, {"commit": "abc"})
    assert fresh.pop("words").words == objs.pop("words").words
    assert torch.equal(fresh.pop("large"), torch.arange(700_000.0))
    assert_same(state_of(fresh), state_of(objs))


def test_load_and_restore_take_a_run_or_one_folder(open_manager, store):
    manager = open_manager()
    first = manager.save({"x": torch.ones(3), "y": 1})
    manager.save_async({"x": torch.zeros(3), "y": 2}).result()
    assert manager.load(first, keys=["y"]) == {"y": 1}
    assert ckptmgr.load(store.url, **store.kwargs)["y"] == 2
    objs = {"x": torch.empty(3)}
    assert ckptmgr.restore(f"{store.url}/checkpoint.0", objs, **store.kwargs).id == first.id
    assert objs["x"].tolist() == [1, 1, 1]
    with pytest.raises(ConfigError, match=r"ckptmgr\.load"):
        CheckpointManager(f"{store.url}/checkpoint.0", **store.kwargs).resume(objs)


def test_the_rule_prunes_after_each_save_and_spares_pins(open_manager):
    manager = open_manager(keep=keep_last(1) | keep_best("loss"))
    for number, loss in enumerate([3.0, 1.0, float("nan"), 2.0]):
        manager.save({"n": number}, metrics={"loss": loss})
        if number == 0:
            manager.pin(0)
    assert [(c.number, c.pinned) for c in manager.list()] == [(0, True), (1, False), (3, False)]
    assert (manager.best("loss").number, manager.best("loss", "max").number) == (1, 0)
    manager.unpin(0)
    assert [c.number for c in manager.prune(1, dry_run=True)] == [0, 1]
    assert [c.number for c in manager.prune()] == [0]
    manager.delete(3)
    assert manager.save({"n": 4}).number == 4
    assert manager.gc() == []


def test_resume_steps_back_from_damage_but_not_when_given_the_number(open_manager, store, caplog):
    manager = open_manager(cache_dir=False)
    for value in (0.0, 1.0):
        manager.save({"x": torch.full((9,), value)})
    assert manager.verify().number == 1
    damage(store, "checkpoint.1/x.00000.safetensors")
    objs = {"x": torch.empty(9)}
    assert manager.resume(objs).number == 0
    assert objs["x"].tolist() == [0] * 9
    assert "damaged checkpoint 1" in caplog.text
    for call in (manager.verify, lambda: manager.resume(objs, 1)):
        with pytest.raises(CorruptCheckpointError, match=r"x\.00000\.safetensors"):
            call()
    damage(store, "checkpoint.0/index.json")
    with pytest.raises(CorruptCheckpointError, match="Every checkpoint"):
        manager.resume(objs)


def test_an_unchanged_shard_is_reused_and_outlives_its_source(open_manager, store, tmp_path):
    frozen = torch.randn(100_000)
    manager = open_manager(keep=1)
    manager.save({"frozen": frozen, "n": torch.zeros(4)})
    second = manager.save({"frozen": frozen, "n": torch.ones(4)})
    if store.kind in ("disk", "s3", "gcs", "azure"):
        assert second.stats.bytes_reused > frozen.nbytes
        assert second.stats.bytes_uploaded + second.stats.bytes_written < frozen.nbytes // 20
    reader = open_manager(cache_dir=tmp_path)
    assert reader.list() == [reader.verify()] == [second]
    assert torch.equal(reader.load()["frozen"], frozen)
