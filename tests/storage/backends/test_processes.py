"""Remote backends in a process that forks, forgets to close them, or is exiting."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, sys, threading
from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.backends import open_backend

url, options = json.loads(sys.argv[1])
config = CheckpointConfig(retry_deadline=20)
first, late = (open_backend(url, storage_options=options, config=config) for _ in range(2))

def at_exit():
    threading.main_thread().join()  # By now concurrent.futures refuses new work.
    late.write("late", bytes(1 << 20))

if sys.argv[2] == "exit":
    threading.Thread(target=at_exit).start()
else:
    first.write("parent", b"1")
    for child_uses_it in (False, True):
        if (child := os.fork()) == 0:
            if child_uses_it:
                first.write("child", first.read("parent", 0, 9))
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert first.read("parent", 0, 9) == b"1"
"""


@pytest.fixture(params=["s3", "gcs", "azure", "sftp"])
def remote(request):
    return request.getfixturevalue(f"{request.param}_store")


def run(store, mode):
    """What the script printed, retries and complaints of unclosed sessions included."""
    # A name and not an address, since looking it up is work for a thread.
    place = json.dumps([store.url, store.storage_options]).replace("127.0.0.1", "localhost")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, place, mode]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    return result.returncode, result.stderr


def test_the_first_request_may_come_while_python_exits(remote, opened):
    assert run(remote, "exit") == (0, "")
    assert [(entry.name, entry.size) for entry in opened(remote).list("")] == [("late", 1 << 20)]


def test_a_forked_child_exits_cleanly_and_leaves_its_parents_connections_alone(remote, opened):
    assert run(remote, "fork") == (0, "")
    assert opened(remote).read("child", 0, 9) == b"1"
