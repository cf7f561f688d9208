import copy
import dataclasses
import json
import pickle
import threading

import pytest
import torch

from ckptmgr import CheckpointManager, ConfigError, StorageError, UnsupportedTypeError
from tests.support.processes import run_ranks
from tests.support.training import flip_bit, run_script

SHARD = "x.00000.safetensors"


def state(value=1.0):
    return {"x": torch.full((999,), value)}


def told(events):
    return [(event.kind, event.checkpoint and event.checkpoint.number) for event in events]


def test_a_blocking_call_returns_once_its_events_are_handled_in_order(tmp_path):
    events = []
    manager = CheckpointManager(tmp_path, keep=2, on_event=events.append)
    assert manager.resume(state()) is None
    saved = [manager.save(state(float(step)), step=step) for step in range(3)]
    assert told(events) == [("saved", 0), ("saved", 1), ("saved", 2), ("pruned", 0)]
    assert events[2].checkpoint == saved[2] and events[2].checkpoint.stats.bytes_written > 0
    events.clear()
    flip_bit(tmp_path / "checkpoint.2" / SHARD)
    manager.resume(state())
    manager.load()  # The damage is known by now.
    with pytest.raises(UnsupportedTypeError):
        manager.save({"x": object()})
    assert told(events) == [("damaged", 2), ("resumed", 1), ("failed", None)]
    assert "checksum" in events[0].detail and "UnsupportedTypeError" in events[2].detail
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].kind = "saved"


@pytest.mark.parametrize("decoupled", [False, True])
def test_retries_and_a_failure_in_the_background_are_told_once(s3_store, decoupled):
    events, config = [], {"writer": {"decoupled": decoupled}}
    with s3_store.behind_proxy() as (store, proxy):
        manager = CheckpointManager(
            store.url, **store.kwargs, config=config, on_event=events.append
        )
        proxy.inject("503", method="PUT", match="safetensors")
        proxy.inject("403", method="PUT", match="safetensors")
        manager.save_async(state())
        with pytest.raises(StorageError):
            manager.save(state())
        manager.close()
    assert [event.kind for event in events] == ["retried", "failed", "saved"]
    assert SHARD in events[0].detail and SHARD in events[1].detail


def test_damage_in_a_file_that_a_save_would_reuse_is_told(tmp_path):
    events, config = [], {"reverify_every": 1, "writer": {"decoupled": True}}
    with CheckpointManager(tmp_path, config=config, on_event=events.append) as manager:
        manager.save(state())
        flip_bit(tmp_path / "checkpoint.0" / SHARD)
        manager.save_async(state())
    assert told(events) == [("saved", 0), ("damaged", 0), ("saved", 1)]


def test_a_mirror_tells_of_its_copies_and_failures(tmp_path, s3_store):
    events = []
    with s3_store.behind_proxy() as (store, proxy):
        mirrors = [(store.url, store.storage_options)]
        with CheckpointManager(
            tmp_path, keep=1, mirrors=mirrors, on_event=events.append
        ) as manager:
            proxy.inject("503", method="PUT", match="safetensors")
            manager.save(state())
            manager.wait()
            assert told(events) == [("saved", 0), ("retried", None), ("mirrored", 0)]
            assert events[2].checkpoint.path == f"{store.url}/checkpoint.0"
            proxy.inject("403", times=1000, method="PUT")
            manager.save(state(2.0))
            with pytest.raises(StorageError):
                manager.wait()
            assert ("failed", 1) in told(events)
            proxy.reset()
    assert ("mirrored", 1) in told(events)
    pruned = {event.checkpoint.path for event in events if event.kind == "pruned"}
    assert pruned == {f"{tmp_path}/checkpoint.0", f"{store.url}/checkpoint.0"}


def test_a_handler_may_call_the_manager(tmp_path, caplog):
    kinds = set()

    def handle(event):
        kinds.add(event.kind)
        manager.wait()
        manager.prune()
        manager.find(step=manager.list()[-1].step)
        if event.kind == "saved" and event.checkpoint.step == 0:
            manager.save(state(), step=9)

    mirrors = [tmp_path / "mirror"]
    with CheckpointManager(tmp_path / "run", keep=2, mirrors=mirrors, on_event=handle) as manager:
        manager.save(state(), step=0)
        for step in (1, 2, 3):
            manager.save_async(state(), step=step).add_done_callback(lambda _: manager.wait())
        manager.wait()
    manager.wait()
    assert kinds == {"saved", "pruned", "mirrored"} and "on_event raised" not in caplog.text
    assert manager.latest().number == 4


def test_a_handler_that_waits_leaves_a_failure_to_the_training(s3_store):
    handled = threading.Event()
    with s3_store.behind_proxy() as (store, proxy):
        manager = CheckpointManager(
            store.url, **store.kwargs, on_event=lambda event: (manager.wait(), handled.set())
        )
        proxy.inject("403", method="PUT", match="safetensors")
        manager.save_async(state())
        assert handled.wait(60)
        with pytest.raises(StorageError):
            manager.close()


def test_a_handler_that_raises_is_logged_and_fails_nothing(tmp_path, caplog):
    with CheckpointManager(tmp_path, keep=1, on_event=lambda event: 1 / 0) as manager:
        assert [manager.save(state()).number for _ in range(2)] == [0, 1]
    assert caplog.text.count("on_event raised") == 3 and "ZeroDivisionError" in caplog.text
    with pytest.raises(ConfigError, match="on_event"):
        CheckpointManager(tmp_path, on_event="wandb")


class Trainer:
    def __init__(self, path):
        self.events = []
        self.manager = CheckpointManager(path, on_event=self.handle)

    def handle(self, event):
        self.events.append(event)


def test_a_pickled_manager_takes_its_handler_along_if_that_pickles(tmp_path, caplog):
    trainer = pickle.loads(pickle.dumps(Trainer(tmp_path)))
    trainer.manager.save(state())
    assert told(trainer.events) == [("saved", 0)] and not caplog.records
    events = []
    manager = CheckpointManager(tmp_path, on_event=lambda event: events.append(event))
    pickle.loads(pickle.dumps(manager)).save(state())
    assert "has no on_event" in caplog.text
    copy.deepcopy(manager).save(state())
    assert told(events) == [("saved", 2)]


def _on_each_rank(rank, path):
    events = []
    with CheckpointManager(path, keep=1, on_event=events.append) as manager:
        manager.save(state())
        manager.save_async(state(2.0))
        manager.resume(state())
    return told(events)


def test_each_rank_tells_of_its_saves_and_rank_0_of_the_prunes(tmp_path):
    assert run_ranks(2, _on_each_rank, tmp_path) == [
        [("saved", 0), ("saved", 1), ("pruned", 0), ("resumed", 1)],
        [("saved", 0), ("saved", 1), ("resumed", 1)],
    ]


def test_the_last_events_arrive_though_the_manager_is_never_closed(tmp_path):
    source = """
        from ckptmgr import CheckpointManager
        manager = CheckpointManager("run", mirrors=["mirror"], on_event=lambda e: print(e.kind))
        manager.save_async({"x": 1})
    """
    assert run_script(tmp_path, source, cwd=tmp_path).stdout == "saved\nmirrored\n"


def test_to_json_is_strict_and_shares_nothing(tmp_path):
    labels = {"metrics": {"a": float("inf"), "b": 1}, "metadata": {"tags": ["x"]}}
    saved = CheckpointManager(tmp_path).save(state(), **labels)
    record = saved.to_json()
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    assert record["metrics"] == {"a": None, "b": 1.0}
    assert record.keys() == {f.name for f in dataclasses.fields(saved)} - {"stats", "report"}
    record["metadata"]["tags"].clear()
    assert saved.metadata == {"tags": ["x"]}
