import errno
import os

import pytest

from ckptmgr_aio import AioHandle, system
from tests.support.aio import BLOCK, fail_transfers, supports_direct


@pytest.fixture(params=["threads", "native"])
def engine(request):
    try:
        AioHandle(engine=request.param)
    except OSError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture
def handle(engine):
    with AioHandle(BLOCK, 4, engine=engine) as handle:
        yield handle


@pytest.fixture
def direct(tmp_path):
    """For tests that look at which path ran."""
    if not supports_direct(tmp_path):
        pytest.skip("the temporary folder has no direct I/O")


@pytest.fixture(params=["open", "transfer", "platform"])
def direct_refused(request, monkeypatch, direct):
    """Direct I/O fails at `open`, fails at the first transfer, or does not exist."""
    if request.param == "platform":
        monkeypatch.delattr(os, "O_DIRECT")
        monkeypatch.setattr(system, "reported_alignment", lambda fd: None)
        return

    if request.param == "transfer":
        fail_transfers(monkeypatch, errno.EINVAL, direct_only=True)
        return
    real_open = os.open

    def refusing_open(path, flags, *args, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), path)
        return real_open(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", refusing_open)
