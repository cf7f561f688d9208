"""With `writer.decoupled` unset, large async saves use the writer process if that works."""

import gc
import logging
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest
import torch

from ckptmgr import CheckpointConfig, CheckpointManager, StorageError
from ckptmgr.pipeline.save import decoupled
from ckptmgr.pipeline.save.reachability import doubt_about
from ckptmgr.pipeline.save.worker import Job, Moved
from ckptmgr.storage.backends.registry import open_backend
from ckptmgr.storage.io.transfer import Transfer
from tests.support.training import run_script

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it is only for Linux")


@pytest.fixture
def by_threads(monkeypatch, caplog):
    """Whether a checked async save wrote its shards in this process. From 1 MiB on it is large."""
    write, names = Transfer.write, []

    def note(self, backend, folder, checkpoint_id, sources, *rest):
        names.extend(source.name for source in sources)
        return write(self, backend, folder, checkpoint_id, sources, *rest)

    def save(manager, count=1 << 18):
        names.clear()
        caplog.clear()
        state = {"x": torch.rand(count), "frozen": torch.arange(9)}
        saved = manager.save_async(state).result()
        loaded = manager.load(manager.verify(saved.number).number)
        assert all(torch.equal(loaded[key], state[key]) for key in state)
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        return names != ["index.json"]

    monkeypatch.setattr(Transfer, "write", note)
    monkeypatch.setattr(decoupled, "LARGE", 1 << 20)
    monkeypatch.setattr(decoupled, "_START_SECONDS", 120)
    monkeypatch.setattr(decoupled, "_CONNECT_SECONDS", 120)
    return save


def writers():
    return [p for p in psutil.Process().children() if "save.worker" in str(p.cmdline())]


def test_it_takes_large_saves_and_threads_finish_the_one_in_which_it_dies(
    tmp_path, by_threads, monkeypatch
):
    with CheckpointManager(tmp_path) as manager:
        assert by_threads(manager, 9)
        assert not writers()
        assert not by_threads(manager)
        assert not by_threads(manager, 10 << 20)
        (process,), receive = writers(), Connection.recv

        def die_with_the_files_written(connection):
            if isinstance(message := receive(connection), Moved):
                return message
            process.kill()
            raise EOFError

        with monkeypatch.context() as patch:
            patch.setattr(Connection, "recv", die_with_the_files_written)
            assert by_threads(manager)
        assert not by_threads(manager)
    assert not writers()


def test_a_save_does_not_wait_long_for_its_start_and_a_dropped_manager_ends_it(
    tmp_path, by_threads, monkeypatch
):
    manager = CheckpointManager(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(decoupled, "_START_SECONDS", 0)
        assert by_threads(manager)
    (process,) = writers()
    assert not by_threads(manager)
    del manager
    gc.collect()
    assert not process.is_running()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Of a fork beside threads.
def test_loader_workers_that_are_forked_while_it_starts_do_not_hang_the_save(
    tmp_path, by_threads, monkeypatch
):
    pipe, piped, forked = os.pipe, threading.Event(), threading.Event()

    def slow_pipe():
        ends = pipe()
        if threading.current_thread() is not threading.main_thread():
            piped.set()
            forked.wait(0.5)
        return ends

    monkeypatch.setattr(os, "pipe", slow_pipe)
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    with CheckpointManager(tmp_path) as manager:
        future = manager.save_async({"x": torch.rand(1 << 18)})
        assert piped.wait(60) and len(list(loader)) == 2
        forked.set()
        try:
            assert future.result(60).number == 0
        finally:
            del loader


def test_it_follows_the_umask_and_the_group_and_ends_where_it_may_not_be_killed(
    tmp_path, by_threads, monkeypatch
):
    def refuse(pid, signal):
        raise PermissionError

    def owners():
        stats = [path.stat() for path in Path(manager.list()[-1].path).glob("[xi]*")]
        return {(stat.st_mode & 0o777, stat.st_gid) for stat in stats}

    mask, group = os.umask(0o022), os.getegid()
    try:
        with CheckpointManager(tmp_path) as manager:
            assert not by_threads(manager)
            (first,) = writers()
            with monkeypatch.context() as patch:
                patch.setattr(os, "kill", refuse)
                os.umask(0o077)
                manager.save_async({"x": torch.rand(1 << 18)}).result()
            assert not first.is_running() and writers()
            assert {mode for mode, _ in owners()} == {0o600}
            with suppress(OSError):  # Only root may.
                os.setegid(group + 1)
            assert not by_threads(manager)
            assert len(owners()) == 1
    finally:
        os.umask(mask)
        os.setegid(group)


def test_it_writes_nothing_where_it_does_not_see_the_claim(tmp_path, by_threads, monkeypatch):
    send, elsewhere = Connection.send, CheckpointManager(tmp_path / "other", backend="object")

    def misdirect(connection, message):
        if isinstance(message, tuple):
            message = elsewhere._replicated.primary.backend, *message[1:]
        send(connection, message)

    monkeypatch.setattr(Connection, "send", misdirect)
    with CheckpointManager(tmp_path / "run") as manager:
        assert by_threads(manager)
    assert not (tmp_path / "other").exists()


def test_threads_go_on_where_it_hangs_on_its_way_to_the_store(tmp_path, by_threads, monkeypatch):
    send = Connection.send

    def hang(connection, message):
        if isinstance(message, Job):
            writers()[0].suspend()
        send(connection, message)

    monkeypatch.setattr(Connection, "send", hang)
    monkeypatch.setattr(decoupled, "_CONNECT_SECONDS", 0.1)
    with CheckpointManager(tmp_path) as manager:
        assert by_threads(manager)
        assert not writers()


def test_it_is_not_chosen_where_it_would_ask_the_user_to_log_in():
    def doubt(token):  # Opening a backend makes no request.
        options = {"token": token, "endpoint_url": "http://127.0.0.1:1"}
        return doubt_about(open_backend("gs://b/run", storage_options=options, config=config))

    config = CheckpointConfig()
    assert "log in" in doubt("browser")
    assert doubt("anon") is None


def test_threads_go_on_where_it_is_denied_but_an_outage_is_not_waited_out_twice(
    s3_store, by_threads
):
    with (
        s3_store.behind_proxy() as (store, proxy),
        CheckpointManager(store.url, **store.kwargs, config={"retry_deadline": 0}) as manager,
    ):
        assert not by_threads(manager)
        proxy.inject("503", method="PUT", match="x.00000")
        with pytest.raises(StorageError, match="503"):
            manager.save_async({"x": torch.rand(1 << 18)}).result()
        proxy.inject("403", method="PUT", match="x.00000")
        assert by_threads(manager)


@pytest.mark.parametrize("case", ["off", "memory", "object", "frozen", "embedded", "broken"])
def test_threads_store_what_it_cannot(tmp_path, request, by_threads, monkeypatch, case):
    url, options, starts = tmp_path, {}, []
    if case == "off":
        options = {"config": {"writer": {"decoupled": False}}}
    elif case == "memory":
        url = request.getfixturevalue("memory_store").url
    elif case == "object":
        from aiobotocore.session import AioSession

        store = request.getfixturevalue("s3_store")
        url, given = store.url, store.storage_options | {"session": AioSession()}
        options = {"storage_options": given}
    elif case == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    else:
        name = "trainer" if case == "embedded" else "python"
        monkeypatch.setattr(sys, "executable", str(tmp_path / name))
    start = decoupled._Child
    monkeypatch.setattr(decoupled, "_Child", lambda *a, **k: (starts.append(1), start(*a, **k))[1])
    with CheckpointManager(url, **options) as manager:
        assert all(by_threads(manager) for _ in range(4))
    assert len(starts) == (3 if case == "broken" else 0)


def test_a_daemon_a_fork_a_file_limit_and_the_exit_leave_every_save_whole(tmp_path):
    source = """
        import multiprocessing, resource, socket, psutil, torch
        from ckptmgr import CheckpointManager
        from ckptmgr.pipeline.save import decoupled
        decoupled.LARGE, decoupled._START_SECONDS = 1 << 20, 120
        socket.setdefaulttimeout(60)
        torch.set_num_threads(1)
        manager = CheckpointManager("run", config={"shard_size": 1 << 19})

        def save(value):
            return manager.save_async({"x": torch.full((1 << 18,), value)})

        def in_child(value, limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            save(value).result()
            print(len(psutil.Process().children()), flush=True)

        save(0.0).result()
        (writer,) = psutil.Process().children()
        for arguments in ((1.0, 1 << 30), (2.0, 1 << 20)):
            fork = multiprocessing.get_context("fork")
            child = fork.Process(target=in_child, args=arguments, daemon=True)
            child.start()
            child.join()
        save(3.0).result()
        print(psutil.Process().children() == [writer])
        save(4.0)
    """
    (tmp_path / "queue.py").write_text("raise SystemExit('not on the path of the script')")
    (tmp_path / "script").mkdir()
    result = run_script(tmp_path / "script", source, cwd=tmp_path)
    assert result.stdout.split() == ["1", "0", "True"]
    manager = CheckpointManager(tmp_path / "run")
    assert [manager.load(n)["x"].unique().tolist() for n in range(5)] == [[n] for n in range(5)]
