import errno
import os
import random
import select
import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from ckptmgr.errors import StorageError
from tests.support.servers import SECRET, USER

paramiko = pytest.importorskip("paramiko")

DATA = random.Random(0).randbytes(1 << 20)


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes on. After the server's `budget` of them it hangs up or goes silent, once."""

    def handle(self):
        relay = self.server
        with suppress(OSError), socket.create_connection(relay.upstream) as upstream:
            other = {self.request: upstream, upstream: self.request}
            for side in other:
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (side := select.select(other, [], [])[0][0]).recv(1 << 16):
                relay.budget -= len(data)
                if relay.budget < 0:
                    relay.budget = float("inf")
                    while relay.stalls and self.request.recv(1 << 16):
                        pass
                    return
                other[side].sendall(data)


@pytest.fixture
def relayed(sftp_store):
    port = sftp_store.endpoint.rpartition(":")[2]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        relay.upstream, relay.budget, relay.stalls = ("127.0.0.1", int(port)), float("inf"), False
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        url = sftp_store.url.replace(f":{port}/", f":{relay.server_address[1]}/")
        yield replace(sftp_store, url=url), relay
        relay.shutdown()


@pytest.mark.filterwarnings(
    "error::pytest.PytestUnhandledThreadExceptionWarning",
    # paramiko's own thread, which dies aloud if the connection breaks while it sends requests.
    "ignore:.*_prefetch_thread:pytest.PytestUnhandledThreadExceptionWarning",
)
@pytest.mark.parametrize("stalls", [False, True])
def test_every_verb_outlives_a_broken_connection(relayed, opened, stalls):
    store, relay = relayed
    relay.stalls = stalls
    backend = opened(store, request_timeout=0.3 if stalls else 30)
    halves = [memoryview(DATA)[:500_000], memoryview(DATA)[500_000:]]
    for budget, verb, expected in [
        (10, lambda: backend.list(""), ()),
        (300_000, lambda: backend.write("a/file", DATA), None),
        (300_000, lambda: backend.read("a/file", 1, 1 << 30), DATA[1:]),
        (700_000, lambda: backend.write_parts("a/parts", len(DATA), halves), None),
        (10, lambda: backend.rename("a", "b"), None),
        (10, lambda: [entry.name for entry in backend.list("b")], ["file", "parts"]),
        (10, lambda: backend.read("b/parts", 0, 1 << 30), DATA),
    ]:
        relay.budget = budget
        assert verb() == expected
        assert relay.budget == float("inf")


def test_a_wrong_password_fails_at_once(sftp_store, opened):
    sftp_store.storage_options["password"] = "a wrong one"
    with pytest.raises(StorageError, match=r"list \S+: Authentication.*credentials"):
        opened(sftp_store).list("")


def test_a_missing_key_file_is_not_a_missing_checkpoint(sftp_store, opened, tmp_path):
    sftp_store.storage_options["key_filename"] = str(tmp_path / "absent")
    with pytest.raises(StorageError):
        opened(sftp_store).read("file", 0, 1)


def test_a_password_in_the_url_works_and_is_not_shown(sftp_store, opened):
    del sftp_store.storage_options["username"], sftp_store.storage_options["password"]
    backend = opened(replace(sftp_store, url=sftp_store.url.replace("//", f"//{USER}:{SECRET}@")))
    assert backend.renames and backend.list("") == ()
    assert backend.url == sftp_store.url.replace("//", f"//{USER}@")


def test_a_file_in_parts_is_opened_once(sftp_store, opened, monkeypatch):
    modes, real = [], paramiko.SFTPClient.open

    def spy(ftp, name, mode):
        modes.append(mode)
        return real(ftp, name, mode)

    backend = opened(sftp_store)
    backend.write("source", DATA)
    monkeypatch.setattr(paramiko.SFTPClient, "open", spy)
    size = len(DATA) // 4
    parts = (memoryview(backend.read("source", n * size, (n + 1) * size)) for n in range(4))
    backend.write_parts("file", len(DATA), parts)
    assert [mode for mode in modes if mode != "rb"] == ["wb"]
    assert backend.read("file", 0, 1 << 30) == DATA


def test_parts_that_the_server_lost_with_the_connection_leave_no_hole(relayed, sftp_server, opened):
    store, relay = relayed

    def parts():
        yield memoryview(DATA)
        [scratch] = (sftp_server.folder / store.url.rpartition("/")[2]).iterdir()
        os.truncate(scratch, 10)
        relay.budget = 10
        yield memoryview(DATA)

    backend = opened(store)
    with pytest.raises(StorageError, match="cannot continue") as caught:
        backend.write_parts("file", 2 * len(DATA), parts())
    assert caught.value.errno == errno.ESTALE  # So a save starts the file again.
    assert backend.list("") == ()
