import multiprocessing

import pytest

from tests.support import processes, torchtitan_cpu  # noqa: F401  (the first sets its own preload)

multiprocessing.set_forkserver_preload(["pytest", "s3fs", torchtitan_cpu.__name__])


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    torchtitan_cpu.write_tokenizer(folder)
    return folder
