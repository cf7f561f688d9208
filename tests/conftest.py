"""Fixtures for every test: stores, the servers behind them, and a private cache."""

import gc
import os
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support import outside, release, servers
from tests.support.stores import CLOUDS, KINDS, Store, fresh_name

servers.isolate_environment()


def pytest_collection_finish():
    # A full collection of all that the tests import would stop every thread for up to seconds, and
    # so trip the short timeouts of some tests.
    gc.freeze()


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "caches" / fresh_name()
    folder.mkdir(parents=True)
    monkeypatch.setenv("CKPTMGR_CACHE_DIR", str(folder))


@pytest.fixture(scope="session")
def on_release(tmp_path_factory):
    """`on_release(snippet, *argv)` runs code on the first release, and gives what it prints."""
    folder = tmp_path_factory.mktemp("release")
    release.unpack(folder)
    return partial(release.run, folder)


@pytest.fixture(params=KINDS)
def store(request):
    """A fresh place in each kind of store."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture(params=CLOUDS)
def cloud_store(request):
    """A fresh place in each store that can go behind the proxy."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def disk_store(tmp_path_factory):
    return Store("disk", str(tmp_path_factory.mktemp("store") / fresh_name()))


@pytest.fixture
def memory_store():
    from fsspec.implementations.memory import MemoryFileSystem

    top = fresh_name()
    yield Store("memory", f"memory://{top}/{fresh_name()}")
    for key in tuple(MemoryFileSystem.store):
        if key.startswith(f"/{top}/"):
            MemoryFileSystem.store.pop(key, None)


@pytest.fixture
def outside_store(tmp_path_factory):
    database = tmp_path_factory.mktemp("store") / "files.db"
    return Store("outside", f"sqlite://{database}/{fresh_name()}", backend=outside.NAME)


@pytest.fixture
def s3_store(s3_server):
    return s3_server.store()


@pytest.fixture
def gcs_store(gcs_server):
    return gcs_server.store()


@pytest.fixture
def azure_store(azure_server):
    return azure_server.store()


@pytest.fixture
def sftp_store(sftp_server):
    return sftp_server.store()


@pytest.fixture
def versioned_store(versioned_server):
    return versioned_server.store()


@pytest.fixture
def rclone_store(rclone_server):
    return rclone_server.store()


@pytest.fixture(scope="session")
def versioned_server(s3_server):
    return servers.with_bucket(s3_server, "versioned", versioned=True)


@pytest.fixture(scope="session")
def rclone_server():
    yield from serve(servers.rclone("s3"))


@pytest.fixture(scope="session")
def s3_server():
    yield from serve(servers.minio())


@pytest.fixture(scope="session")
def gcs_server():
    yield from serve(servers.gcs_emulator())


@pytest.fixture(scope="session")
def azure_server():
    yield from serve(servers.azurite())


@pytest.fixture(scope="session")
def sftp_server():
    yield from serve(servers.sftp())


def serve(server):
    with ExitStack() as stack:
        try:
            running = stack.enter_context(server)
        except servers.ServerMissingError as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
        yield running
