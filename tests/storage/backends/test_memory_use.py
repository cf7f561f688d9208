"""The budget holds only if each driver takes no more memory than it says."""

import tracemalloc
from dataclasses import replace

import pytest

from ckptmgr.config import MIB

SIZE = 12 * MIB


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_a_bucket_copies_no_whole_body(request, opened, kind):
    store = request.getfixturevalue(f"{kind}_store")
    if kind == "gcs":
        store = replace(store, storage_options={**store.storage_options, "consistency": "md5"})
    backend, data = opened(store), memoryview(bytes(SIZE))
    backend.write("file", b"connected")
    written = peak_of(lambda: backend.write("file", data))
    assert written <= backend.memory_to_write(SIZE) < SIZE
    read = peak_of(lambda: backend.read("file", 0, SIZE))
    assert SIZE <= read <= backend.memory_to_read(SIZE) < 2 * SIZE
