"""What S3, GCS and Azure share beyond the conformance suite."""

import logging
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends import bucket
from tests.support.proxy import Reply
from tests.support.servers import BUCKET

PART = 5 * MIB  # The least that S3 allows.
DATA = random.Random(0).randbytes(MIB + 1) * 11


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(bucket, "PART_SIZE", PART)


def pieces(size, step=3 * MIB):
    return (memoryview(DATA)[start : min(start + step, size)] for start in range(0, size, step))


def is_part(request):
    return (
        "partNumber" in request.target
        or "blockid" in request.target
        or (request.method == "PUT" and "upload_id" in request.target)
    )


def test_a_missing_bucket_is_an_error_and_is_not_created(proxied, opened, caplog):
    store, proxy = proxied
    backend = opened(replace(store, url=store.url.replace(BUCKET, "absent")))
    for verb in (
        lambda: backend.write("a/file", b"1"),
        lambda: backend.create("a/file", b"1"),
        lambda: backend.write_parts("a/file", 17 * MIB, [memoryview(bytes(17 * MIB))]),
        lambda: backend.read("a/file", 0, 1),
        lambda: backend.remove("a/file"),
        lambda: backend.list(""),
    ):
        with pytest.raises(StorageError, match="bucket's name"):
            verb()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert all(store.url.rpartition("/")[2] in request.target for request in proxy.log)


def test_the_root_of_a_bucket_is_a_folder_too(cloud_store, opened):
    root, _, name = cloud_store.url.rpartition("/")
    backend = opened(replace(cloud_store, url=f"{root}/"))
    backend.create(f"{name}/file", b"1")
    assert backend.url == root
    assert name in {entry.name for entry in backend.list("") if entry.is_folder}
    assert opened(cloud_store).read("file", 0, 9) == b"1"


def test_opening_makes_no_request(proxied, opened):
    store, proxy = proxied
    opened(store).close()
    assert proxy.log == []


def test_a_write_and_a_read_are_one_request_each(connected):
    backend, proxy = connected()
    data = memoryview(bytearray(64 * MIB if backend.url.startswith("s3") else 34 * MIB))
    backend.write("large", data)
    assert backend.read("large", 1, len(data)) == data[1:].tobytes()
    assert [(r.uploaded, r.downloaded > MIB) for r in proxy.log] == [(len(data), False), (0, True)]
    backend.remove("large")


def test_a_large_write_or_read_needs_no_second_copy(cloud_store, opened):
    backend, data = opened(cloud_store), memoryview(bytearray(16 * MIB))
    backend.write("file", b"")
    tracemalloc.start()
    try:
        backend.write("file", data)
        _, writing = tracemalloc.get_traced_memory()
        backend.read("file", 0, len(data))
        _, reading = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    backend.remove("file")
    assert writing < 6 * MIB and reading < len(data) + 6 * MIB


def test_max_requests_are_in_flight_together(connected):
    backend, proxy = connected(max_requests=24)
    together = threading.Barrier(24, timeout=30)
    proxy.on_request = lambda request: together.wait()
    with ThreadPoolExecutor(24) as pool:
        assert set(pool.map(lambda _: backend.read("file", 0, 9), range(24))) == {b"content"}
    assert proxy.most_in_flight >= 24


def test_a_copy_moves_no_bytes_through_the_client(connected):
    backend, proxy = connected()
    backend.write("large", DATA[:MIB])
    proxy.reset()
    assert backend.copy("large", "twin")
    assert proxy.uploaded() + proxy.downloaded() < 4096


@pytest.mark.parametrize("size", [n * PART + more for n in (1, 2) for more in (-1, 0, 1)])
def test_sizes_around_whole_parts_arrive_whole(cloud_store, opened, small_parts, size):
    backend = opened(cloud_store)
    backend.write_parts("file", size, pieces(size, 3 * MIB if size % 2 else 6 * MIB))
    assert backend.read("file", 0, 1 << 30) == DATA[:size]
    backend.remove("file")


def test_a_huge_file_takes_one_part_of_memory(cloud_store, opened, small_parts):
    backend, part = opened(cloud_store), memoryview(DATA)[:MIB]
    backend.write("file", b"")
    tracemalloc.start()
    try:
        backend.write_parts("file", 30 * MIB, (part for _ in range(30)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < PART + 6 * MIB
    assert backend.read("file", 0, 1 << 30) == bytes(part) * 30
    backend.remove("file")


@pytest.mark.parametrize("fault", ["lost", "reset"])
def test_each_request_of_an_upload_in_parts_may_fail_once(connected, small_parts, fault):
    backend, proxy = connected()
    seen = set()

    def is_new(request):
        step = (request.target, request.headers.get("content-range"))
        return request.method != "GET" and step not in seen and not seen.add(step)

    proxy.inject(fault, times=None, match=is_new)
    backend.write_parts("file", PART + 9, pieces(PART + 9))
    assert backend.read("file", 0, 1 << 30) == DATA[: PART + 9]
    assert sum(request.fault == fault for request in proxy.log) >= 3


@pytest.mark.parametrize("cause", ["source", "store", "excess"])
def test_a_failed_upload_in_parts_is_undone(proxied, connected, small_parts, cause):
    backend, proxy = connected()

    def parts():
        yield from pieces(2 * PART + (cause == "excess"))
        if cause == "source":
            raise KeyboardInterrupt

    if cause == "store":
        proxy.inject("403", skip=1, match=is_part)
    with pytest.raises(KeyboardInterrupt if cause == "source" else StorageError):
        backend.write_parts("huge", 2 * PART, parts())
    assert proxy.requests(match=is_part)[0].uploaded == PART
    assert proxy.log[-1].method == "DELETE"
    assert [entry.name for entry in backend.list("")] == ["file"]


def test_a_listing_follows_its_pages(proxied, connected):
    backend, proxy = connected()
    first = f"{proxied[0].url.rpartition('/')[2]}/a"
    page = {
        "s3": "<ListBucketResult><Name>b</Name><IsTruncated>true</IsTruncated>"
        "<NextContinuationToken>more</NextContinuationToken>"
        f"<CommonPrefixes><Prefix>{first}/</Prefix></CommonPrefixes></ListBucketResult>",
        "gcs": f'{{"kind": "storage#objects", "nextPageToken": "more", "prefixes": ["{first}/"]}}',
        "azure": f"<EnumerationResults><Blobs><BlobPrefix><Name>{first}/</Name></BlobPrefix>"
        "</Blobs><NextMarker>more</NextMarker></EnumerationResults>",
    }[proxy.kind]
    last = page.replace("true", "false").replace("more", "").replace(first, f"{first}b")
    proxy.inject(Reply(200, page.encode()))
    proxy.inject(Reply(200, last.encode()), match="=more")
    assert [entry.name for entry in backend.list("")] == ["a", "ab"]


def test_a_server_that_ignores_the_range_still_gives_the_right_bytes(connected):
    backend, proxy = connected()
    proxy.inject(Reply(200, b"0123456789"))
    assert backend.read("file", 3, 6) == b"345"
