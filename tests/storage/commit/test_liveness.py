import os
import subprocess
from pathlib import Path

import pytest

from ckptmgr.storage.commit import liveness
from ckptmgr.storage.commit.claim import read_claim
from tests.support.runs import open_run

pytestmark = pytest.mark.skipif(not Path("/proc/self/ns").exists(), reason="needs /proc")

TMP = "checkpoint.0.tmp"


@pytest.fixture
def child():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def test_a_process_is_dead_only_where_its_id_means_the_same(memory_store, child):
    backend = memory_store.open()
    claim = liveness.this_writer(backend)
    claim |= {"pid": child.pid, "started": liveness._status(child.pid)[0]}

    def is_dead(**changes):
        return liveness.is_dead(backend, "", claim | changes)

    assert not is_dead()
    assert is_dead(started=claim["started"] - 1), "another process has its id"
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert is_dead(), "a zombie"
    child.wait()
    assert is_dead()
    assert not is_dead(host="elsewhere")
    assert not is_dead(space="another container, or another boot")
    assert not any(is_dead(pid=pid) for pid in (0, -1, "1", None, 1 << 80))
    assert not liveness.is_dead(backend, "", {"host": claim["host"], "pid": child.pid})


def test_on_a_local_disk_the_lock_tells_whatever_the_container(disk_store, monkeypatch):
    monkeypatch.setattr(liveness, "_is_local_disk", lambda backend: True)
    backend = disk_store.open()
    claim = open_run(backend).claim("0" * 32)
    record = read_claim(backend, TMP) | {"space": "another container", "pid": 1}
    assert not liveness.is_dead(backend, f"{TMP}/claim.json", record)
    claim.leave()
    assert liveness.is_dead(backend, f"{TMP}/claim.json", record)
    assert not liveness.is_dead(backend, f"{TMP}/claim.json", record | {"locks": False})
