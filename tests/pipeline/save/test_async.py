import concurrent.futures
import json
import os
import signal
import threading
from pathlib import Path

import numpy
import pytest
import torch

from ckptmgr import CheckpointManager, StorageError, UnsupportedTypeError
from ckptmgr.pipeline.save import staging
from ckptmgr.pipeline.save.source import ShardSource
from ckptmgr.storage.io.transfer import Transfer
from tests.support.processes import run_process
from tests.support.training import assert_same, make_objs, run_script, state_of, train
from tests.test_conformance import Vocabulary


def test_nothing_that_changes_after_the_call_is_saved(tmp_path, writes):
    objs = train(make_objs()) | {"log": {"losses": [1.0], "t": torch.ones(3, 4).t()}}
    array, words, metadata = numpy.ones(5000), Vocabulary("ab"), {"tags": ["a"]}
    expected = state_of(objs)
    manager = CheckpointManager(tmp_path)
    future = manager.save_async(objs | {"array": array, "words": words}, metadata=metadata)
    train(objs, 2)
    objs["log"]["losses"].append(2.0)
    objs["log"]["t"].zero_()
    array[:], words.words[:], metadata["tags"][:] = 0, "z", "z"
    assert not future.done() and manager.list() == []
    writes.open()
    assert future.result().metadata == {"tags": ["a"]}
    loaded = manager.load()
    assert loaded.pop("array").all() and b"a b" in loaded.pop("words").values()
    assert_same(loaded, expected)


def test_the_next_save_waits_for_the_one_in_flight(tmp_path, writes):
    manager, x = CheckpointManager(tmp_path), torch.zeros(4)
    first = manager.save_async({"x": x}, step=0)
    second = threading.Thread(target=lambda: manager.save_async({"x": x + 1}, step=1))
    second.start()
    second.join(0.2)
    assert second.is_alive() and not first.cancel()
    writes.open()
    second.join()
    manager.wait()
    assert [(c.step, manager.load(c)["x"][0].item()) for c in manager.list()] == [(0, 0), (1, 1)]


def test_the_snapshot_is_reused_and_written_with_no_further_copy(tmp_path, monkeypatch):
    allocations, filled, memories = [], [], []
    allocate, fill, write = staging._private, ShardSource.fill, Transfer.write
    monkeypatch.setattr(staging, "_private", lambda *a: (allocations.append(1), allocate(*a))[1])
    monkeypatch.setattr(ShardSource, "fill", lambda *a: (filled.append(len(a[1])), fill(*a)))

    def note(self, backend, folder, checkpoint_id, sources, *rest):
        memories.extend(s.memory for s in sources if s.name.endswith(".safetensors"))
        return write(self, backend, folder, checkpoint_id, sources, *rest)

    monkeypatch.setattr(Transfer, "write", note)
    with CheckpointManager(tmp_path) as manager:
        for _ in range(3):
            manager.save_async({"x": torch.randn(1 << 20), "y": torch.randn(7)})
    assert len(allocations) == 1
    assert len(memories) == 6 and sum(filled) == sum(map(len, memories))


def test_a_state_that_grows_gets_a_larger_snapshot(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        for size in (10, 1 << 20, 10):
            manager.save_async({"x": torch.arange(size)})
            assert torch.equal(manager.load()["x"], torch.arange(size))


@pytest.mark.parametrize("verb", ["save", "save_async", "wait", "close"])
def test_a_failure_that_nobody_took_is_raised_once_by_the_next_call(tmp_path, writes, verb):
    manager = CheckpointManager(tmp_path)
    manager.save_async({"x": torch.ones(2)})
    writes.open(StorageError("the disk is on fire"))
    with pytest.raises(StorageError, match="on fire"):
        getattr(manager, verb)(*[{"x": 1}] * verb.startswith("save"))
    writes.open()
    assert manager.list() == []
    assert manager.save({"x": 2}) == manager.latest()


def test_a_failure_that_was_taken_from_the_future_is_not_raised_again(tmp_path, writes):
    with CheckpointManager(tmp_path) as manager:
        future = manager.save_async({"x": torch.ones(2)})
        with pytest.raises(concurrent.futures.TimeoutError):
            future.result(timeout=0.01)
        writes.open(StorageError("the disk is on fire"))
        assert isinstance(future.exception(), StorageError)


def test_a_failure_does_not_hide_the_error_that_ends_the_block(tmp_path, writes, caplog):
    with pytest.raises(ZeroDivisionError), CheckpointManager(tmp_path) as manager:
        manager.save_async({"x": torch.ones(2)})
        writes.open(StorageError("the disk is on fire"))
        raise ZeroDivisionError
    assert "on fire" in caplog.text


def test_what_cannot_be_saved_is_refused_by_the_call_itself(tmp_path):
    with pytest.raises(UnsupportedTypeError), CheckpointManager(tmp_path) as manager:
        manager.save_async({"x": object()})
    assert not list(tmp_path.iterdir())


def test_a_callback_of_the_future_may_use_the_manager(tmp_path, writes):
    seen = []
    with CheckpointManager(tmp_path) as manager:
        future = manager.save_async({"x": 1})
        future.add_done_callback(lambda done: (manager.wait(), seen.append(manager.load())))
        writes.open()
    assert seen == [{"x": 1}]


def test_a_save_on_the_last_line_is_finished_at_exit(tmp_path, s3_store, gcs_store, azure_store):
    source = """
        import json, sys, torch
        from ckptmgr import CheckpointManager
        objs = {"x": torch.arange(1 << 20)}
        for url, options in json.loads(sys.argv[1]):
            CheckpointManager(url, **options).save_async(objs, step=7)
    """
    stores, mirror = [s3_store, gcs_store, azure_store], s3_store.sibling()
    replicated = [(store.url, store.kwargs) for store in stores]
    replicated.append((str(tmp_path / "run"), {"mirrors": [(mirror.url, mirror.storage_options)]}))
    result = run_script(tmp_path, source, json.dumps(replicated))
    assert (result.returncode, result.stderr) == (0, "")
    for store in [*stores, mirror]:
        assert CheckpointManager(store.url, **store.kwargs).verify().step == 7


def _interrupt(folder):
    manager, fill = CheckpointManager(folder, keep=1), ShardSource.fill
    manager.save({"x": torch.zeros(5)})
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ShardSource.fill = lambda *args: (os.kill(os.getpid(), signal.SIGINT), fill(*args))
    for save in (manager.save, manager.save_async):
        with pytest.raises(KeyboardInterrupt):
            save({"x": torch.ones(1 << 22)})
    ShardSource.fill, write, go = fill, Transfer.write, threading.Event()
    assert manager.load()["x"].tolist() == [0] * 5
    Transfer.write = lambda *args: (go.wait(), write(*args))[1]
    manager.save_async({"x": torch.full((5,), 2.0)})
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        manager.wait()
    go.set()
    manager.close()


def test_ctrl_c_leaves_the_run_whole_and_the_pending_save_running(tmp_path):
    run_process(_interrupt, tmp_path)
    assert CheckpointManager(tmp_path).load()["x"].tolist() == [2] * 5
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_a_forked_child_neither_finishes_nor_cleans_up_its_parents_save(tmp_path):
    source = """
        import gc, os, pathlib, sys, threading, torch
        from ckptmgr import CheckpointManager
        from ckptmgr.storage.io.transfer import Transfer

        class Note:
            def serialize(self, folder):
                pathlib.Path(folder, "note").write_text("hello")
            def deserialize(self, folder):
                pass

        reached, go, write = threading.Event(), threading.Event(), Transfer.write
        Transfer.write = lambda *args: (reached.set(), go.wait(), write(*args))[2]
        manager = CheckpointManager("run")
        future = manager.save_async({"x": torch.arange(9), "note": Note()})
        reached.wait()
        if os.fork() == 0:
            Transfer.write = write
            manager.close()
            gc.collect()
            CheckpointManager("child").save_async({"x": torch.ones(2)})
            sys.exit()
        print(os.wait()[1], manager.list())
        go.set()
        print(future.result().number)
    """
    result = run_script(tmp_path, source, cwd=tmp_path)
    assert result.stdout == "0 []\n0\n", result.stderr
    loaded = CheckpointManager(tmp_path / "run").load()
    assert loaded["x"].tolist() == list(range(9)) and loaded["note"] == {"note": b"hello"}
    assert Path(tmp_path, "child/checkpoint.0/manifest.json").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [None, {}, {"overlap": True}])
def test_cuda_tensors_are_saved_and_filled_on_their_device(tmp_path, options):
    model = torch.nn.Linear(1000, 1000).cuda()
    objs = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    model(torch.ones(1000, device="cuda")).sum().backward()
    objs["optimizer"].step()
    expected = state_of(objs)
    with CheckpointManager(tmp_path) as manager:
        manager.save(objs) if options is None else manager.save_async(objs, **options)
        objs["optimizer"].step()
        manager.resume(objs)
        assert manager.load()["model"]["weight"].is_cpu
    assert_same(state_of(objs), expected)
