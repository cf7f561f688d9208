"""A manager used from a signal handler, a callback, a second thread, or as the process ends."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ckptmgr import CheckpointManager, ConfigError
from ckptmgr.pipeline.save.snapshot import Snapshot
from ckptmgr.pipeline.save.staging import StagingBuffer
from tests.support.training import assert_same, make_objs, run_script, state_of, train


def returns(call, seconds=20):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def interrupt_the_hand_over(monkeypatch, before):
    start = threading.Thread.start

    def interrupted(thread):
        if thread.name != "ckptmgr-save":
            return start(thread)
        monkeypatch.setattr(threading.Thread, "start", start)
        before(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)


def test_ctrl_c_before_the_thread_starts_withdraws_the_save(tmp_path, monkeypatch):
    objs, manager, late = train(make_objs()), CheckpointManager(tmp_path), []
    interrupt_the_hand_over(monkeypatch, late.append)
    with pytest.raises(KeyboardInterrupt):
        manager.save_async(objs, overlap=True)
    assert returns(objs["optimizer"].step) and returns(manager.wait)
    late[0].run()
    assert [manager.save(objs)] == manager.list()


def test_ctrl_c_after_the_thread_has_started_still_holds_step(tmp_path, monkeypatch, gate_at):
    objs, manager = train(make_objs()), CheckpointManager(tmp_path)
    expected, copy = state_of(objs), gate_at(Snapshot, "copy_rest")
    interrupt_the_hand_over(monkeypatch, lambda thread: (thread.start(), copy.reached.wait()))
    with pytest.raises(KeyboardInterrupt):
        manager.save_async(objs, overlap=True)
    threading.Timer(0.2, copy.open).start()
    train(objs)
    assert_same(manager.load(), expected)


def test_a_signal_handler_cannot_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    manager, copy_now = CheckpointManager(tmp_path), Snapshot.copy_now

    def handler(*_):
        with pytest.raises(ConfigError, match="SaveSchedule"):
            manager.save_async({"x": torch.zeros(9)})
        manager.close()

    def signalled(snapshot):
        monkeypatch.undo()
        copy_now(snapshot)
        signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(Snapshot, "copy_now", signalled)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        manager.save_async({"x": torch.ones(9)})
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert manager.load()["x"].tolist() == [1] * 9


def test_close_on_another_thread_waits_for_a_save_that_is_taking_its_snapshot(tmp_path, gate_at):
    manager = CheckpointManager(tmp_path, config={"writer": {"decoupled": True}})
    copy = gate_at(Snapshot, "copy_now")
    with ThreadPoolExecutor(2) as pool:
        saving = pool.submit(manager.save_async, {"x": torch.ones(9)})
        copy.reached.wait()
        closing = pool.submit(manager.close)
        threading.Timer(0.2, copy.open).start()
        closing.result()
        saving.result().result()
    assert manager.load()["x"].tolist() == [1] * 9


def test_a_callback_may_save_while_the_next_save_is_waiting(tmp_path):
    source = """
        import atexit, faulthandler, threading, time, torch
        from ckptmgr import CheckpointManager
        from ckptmgr.storage.io.transfer import Transfer

        faulthandler.dump_traceback_later(60, exit=True)
        go, write = threading.Event(), Transfer.write
        Transfer.write = lambda *args: (go.wait(), time.sleep(0.05), write(*args))[2]
        manager = CheckpointManager("run")
        save = lambda step: manager.save_async({"x": torch.full((9,), step)}, step=step)
        save(0).add_done_callback(lambda _: save(1))
        threading.Timer(0.2, go.set).start()
        save(2)
        atexit.register(save, 3)  # By then nothing waits for a new thread.
    """
    result = run_script(tmp_path, source, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    manager = CheckpointManager(tmp_path / "run")
    saved = [(c.step, manager.load(c)["x"][0].item()) for c in manager.list()]
    assert saved == [(step, step) for step in range(4)]


def test_a_staging_buffer_that_is_never_closed_is_unpinned_and_freed(monkeypatch):
    unpinned = []
    monkeypatch.setattr("ckptmgr_aio.device.pin", lambda mem, _: lambda: unpinned.append(len(mem)))
    staging = StagingBuffer()
    staging.share(1 << 20, keep=False)
    size, descriptor = len(staging.reserve(100, torch.device("cuda:0"))), staging.descriptor
    del staging
    gc.collect()
    assert unpinned == [size]
    with pytest.raises(OSError, match="Bad file"):
        os.fstat(descriptor)
