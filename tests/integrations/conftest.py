import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ckptmgr import CheckpointManager


@pytest.fixture(scope="session")
def launch():
    """`launch(job, disks, **settings)` runs a rank for each disk, and gives their exit codes."""
    from tests.integrations import launcher

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda job, disks, **kw: pool.submit(launcher.launch, job, disks, kw).result()


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def manager(disk_store):
    with CheckpointManager(disk_store.url) as manager:
        yield manager


@pytest.fixture
def flaky(s3_store):
    """A manager on MinIO that does not retry, and the proxy in between."""
    with (
        s3_store.behind_proxy() as (store, proxy),
        CheckpointManager(store.url, **store.kwargs, config={"retry_deadline": 0}) as manager,
    ):
        yield manager, proxy
