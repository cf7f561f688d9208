import os
import signal
from multiprocessing.connection import Connection

import psutil
import pytest
import torch

from ckptmgr import CheckpointManager, ConfigError, StorageError
from ckptmgr.storage.io.transfer import Transfer
from tests.support.training import assert_same, make_objs, run_script, state_of, train

DECOUPLED = {"writer": {"decoupled": True}}


def writer_process():
    (child,) = [
        p for p in psutil.Process().children() if "ckptmgr.pipeline.save.worker" in str(p.cmdline())
    ]
    return child


@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_one_process_without_torch_writes_every_shard(request, kind, monkeypatch):
    store, write, written_here = request.getfixturevalue(f"{kind}_store"), Transfer.write, []

    def note(self, backend, folder, checkpoint_id, sources, *rest):
        written_here.extend(source.name for source in sources)
        return write(self, backend, folder, checkpoint_id, sources, *rest)

    monkeypatch.setattr(Transfer, "write", note)
    objs = train(make_objs()) | {"frozen": torch.randn(50_000)}
    with CheckpointManager(store.url, **store.kwargs, config=DECOUPLED) as manager:
        assert manager.save_async(objs).result().stats.bytes_written > 200_000
        process = writer_process()
        process.send_signal(signal.SIGTERM)
        objs = train(objs) | {"grown": torch.randn(1 << 20)}
        assert manager.save_async(objs, overlap=True).result().stats.bytes_reused > 200_000
        assert writer_process() == process
        maps = [region.path for region in process.memory_maps()]
        assert not any("libtorch" in path or path.startswith("/dev/shm") for path in maps)
        assert manager.resume({"grown": torch.empty(1 << 20)}).stats.bytes_downloaded == 0
        manager.verify()
        assert_same(manager.load(), state_of(objs))
    assert written_here == ["index.json"] * 2
    assert not process.is_running()


def test_if_the_process_dies_the_save_raises_and_the_next_one_works(tmp_path, monkeypatch):
    with CheckpointManager(tmp_path, config=DECOUPLED) as manager:
        first = manager.save_async({"x": torch.zeros(9)}).result()
        process = writer_process()
        process.suspend()
        # It dies once it has the job. One that dies while idle is only started again.
        send = Connection.send
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "send", lambda *args: (send(*args), process.kill()))
            with pytest.raises(StorageError, match="writer process died"):
                manager.save_async({"x": torch.ones(9)}).result()
        assert manager.list() == [first]
        assert manager.save_async({"x": torch.ones(9)}).result() == manager.verify()


def test_an_error_in_the_process_reaches_the_future_as_it_is(s3_store, caplog):
    with s3_store.behind_proxy() as (store, proxy):
        manager = CheckpointManager(store.url, **store.kwargs, config=DECOUPLED)
        proxy.inject("503", method="PUT", match="safetensors")
        proxy.inject("403", method="PUT", match="safetensors")
        with pytest.raises(StorageError, match=r"x\.00000\.safetensors"):
            manager.save_async({"x": torch.ones(9)}).result()
        assert any(record.process != os.getpid() for record in caplog.records)
        manager.close()


def test_it_needs_no_main_guard_and_dies_with_its_parent(tmp_path):
    source = """
        import os, signal, time, psutil, torch
        from ckptmgr import CheckpointManager
        print("started", flush=True)
        manager = CheckpointManager("run", config={"writer": {"decoupled": True}})
        manager.save_async({"x": torch.ones(9)}).result()
        (writer,) = psutil.Process().children()
        if os.fork() == 0:  # Like a loader's worker, it keeps the parent's end of the socket open.
            for _ in range(600):
                if not writer.is_running() or writer.status() == "zombie":
                    print("gone", flush=True)
                    break
                time.sleep(0.05)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_script(tmp_path, source, cwd=tmp_path).stdout == "started\ngone\n"
    assert CheckpointManager(tmp_path / "run").verify().number == 0


def test_a_store_that_no_other_process_can_reach_is_refused(memory_store):
    with pytest.raises(ConfigError, match="memory://"):
        CheckpointManager(memory_store.url, config=DECOUPLED).save_async({"x": torch.ones(1)})
