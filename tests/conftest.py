"""Fixtures for every test: stores, and a private cache."""

import pytest

from tests.support.stores import Store, fresh_name


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CKPTMGR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=["disk", "memory"])
def store(request):
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def disk_store(tmp_path_factory):
    return Store("disk", str(tmp_path_factory.mktemp("store") / fresh_name()))


@pytest.fixture
def memory_store():
    return Store("memory", f"memory://{fresh_name()}/{fresh_name()}")
