import asyncio

import pytest
from gcsfs.core import GCSFileSystem

from ckptmgr._compat.gcsfs import open_session


def test_gcsfs_still_has_set_session():
    assert hasattr(GCSFileSystem, "_set_session")


@pytest.mark.parametrize("is_gone", [False, True])
def test_the_users_session_kwargs_apply_with_or_without_it(monkeypatch, is_gone):
    if is_gone:
        monkeypatch.delattr(GCSFileSystem, "_set_session")
    options = {"token": "anon", "session_kwargs": {"headers": {"Mine": "1"}}}
    fs = GCSFileSystem(asynchronous=True, skip_instance_cache=True, **options)

    async def header():
        async with await open_session(fs) as session:
            return session.headers["Mine"]

    assert asyncio.run(header()) == "1"
