"""Servers as they really behave: versions, ranges, checksums, throttling and batches."""

import re
from contextlib import closing

import pytest
import torch

from ckptmgr import CheckpointManager, get_backend, register_backend
from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from tests.support import drivers, servers  # noqa: F401
from tests.support.certificates import make_certificate
from tests.support.proxy import Reply
from tests.support.stores import Store

HUGE = memoryview(bytes(17 * MIB))


@pytest.fixture(params=["versioned", "rclone", "arrow"])
def place(request, tmp_path):
    if request.param == "arrow":
        pytest.importorskip("pyarrow")
        return Store("other", f"arrow://{tmp_path}/run", backend="rename")
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def watched(s3_store):
    with s3_store.behind_proxy() as pair:
        yield pair


def open_manager(store, keep=None, **config):
    config = {"retry_deadline": 5, **config}
    return CheckpointManager(store.url, keep=keep, cache_dir=False, config=config, **store.kwargs)


def state(step):
    return {"frozen": torch.arange(300_000), "w": torch.arange(70_000.0) + step, "step": step}


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())


class Notes:
    """Has files of its own, which go into the folder `files`."""

    def serialize(self, folder):
        (folder / "notes.txt").write_text("notes")

    def deserialize(self, folder):
        assert (folder / "notes.txt").read_text() == "notes"


def test_a_run_goes_through_its_whole_cycle(place, caplog):
    with open_manager(place, keep=1, shard_size=MIB) as manager:
        assert manager.resume(state(0)) is None
        manager.pin(manager.save(state(0), step=0))
        manager.save({**state(1), "notes": Notes()}, step=1)
        manager.save_async({**state(2), "notes": Notes()}, step=2).result()
    with open_manager(place) as manager:
        objs = {**state(-1), "notes": Notes()}
        objs["frozen"].zero_()
        assert manager.resume(objs).step == 2
        torch.testing.assert_close({name: objs[name] for name in state(2)}, state(2))
        assert [manager.verify(c).step for c in manager.list()] == [0, 2]
        manager.unpin(0)
        manager.delete(0)
        manager.gc()
        assert [c.step for c in manager.list()] == [2]
    with closing(place.open()) as backend:
        left = backend.list("", recursive=True)
    assert {entry.name.partition("/")[0] for entry in left} == {"checkpoint.2"}
    warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
    assert [text for text in warnings if "one job at a time" not in text] == []


def test_versions_of_pruned_checkpoints_cost_nothing(versioned_store, caplog):
    with versioned_store.behind_proxy() as (store, proxy):
        costs = []
        with open_manager(store, keep=1) as manager:
            for step in range(10):
                proxy.reset()
                manager.save({"w": torch.tensor(step), "notes": Notes()})
                costs.append(len(proxy.log))
        assert costs[2] == costs[-1]
        proxy.reset()
        with open_manager(store) as reader:
            assert [c.number for c in reader.list()] == [9]
        assert len(proxy.log) <= 6
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_pruned_folder_of_files_is_absent_for_a_new_reader(versioned_store, caplog):
    with open_manager(versioned_store) as manager:
        manager.delete(manager.save({"notes": Notes()}))
    with closing(versioned_store.open()) as backend:  # Without the marker that explains the folder.
        backend.remove("checkpoint.0.tmp/remove")
    with open_manager(versioned_store) as reader:
        assert reader.resume({"notes": Notes()}) is None
    assert "damaged" not in caplog.text and "missing" not in caplog.text


def test_a_listing_by_keys_misses_no_folder_and_skips_within_large_ones(place, monkeypatch):
    from ckptmgr.storage.backends.s3_client import Client

    if place.kind != "s3":
        pytest.skip("only S3 is listed by keys")
    pages, call = [], Client.call

    def in_pairs(*args, **kwargs):
        pages.append(kwargs)
        assert len(pages) < 20
        return call(*args, **kwargs, MaxKeys=2)

    expected = {"a.0": False, "a": True, "a0": False, "a1": True, "b": True, "c": False}
    with closing(place.open()) as backend:
        for path in ("a.0", *(f"a/{n}" for n in range(9)), "a0", "a1/x", "b/c/d", "c", "gone/x"):
            backend.write(path, b"1")
        backend.remove("gone/x")
        backend._has_empty_prefixes = True
        monkeypatch.setattr(Client, "call", in_pairs)
        assert {entry.name: entry.is_folder for entry in backend.list("")} == expected
        assert len(pages) <= (4 if backend._is_minio else 8)


def test_a_new_reader_finds_out_that_many_prefixes_are_empty(versioned_store, opened):
    writer, paths = opened(versioned_store), [f"{n}/file" for n in range(18)]
    for path in paths:
        writer.write(path, b"1")
    assert writer.remove_batch(paths[1:]) == []
    assert [entry.name for entry in opened(versioned_store).list("")] == ["0"]


def test_a_range_starts_where_its_header_says(connected):
    backend, proxy = connected()
    for status, body, sent in [(200, b"nte", "2-4/7"), (206, b"content", "0-6/7")]:
        proxy.inject(Reply(status, body, {"Content-Range": f"bytes {sent}"}))
        assert backend.read("file", 2, 5) == b"nte"
    assert len(proxy.log) == 2
    for body, sent in [(b"ten", "3-5/7"), (b"nt", "2-3/7")]:  # Asked for again, never handed on.
        proxy.inject(Reply(206, body, {"Content-Range": f"bytes {sent}"}))
        assert backend.read("file", 2, 5) == b"nte"


def test_a_server_without_trailing_checksums_works_with_no_settings(
    rclone_server, opened, tmp_path
):
    make_certificate(tmp_path)
    with servers.rclone("s3", certificates=tmp_path) as server:
        store = server.store()
        store.storage_options["client_kwargs"] = {"verify": str(tmp_path / "public.crt")}
        backend = opened(store, retry_deadline=0.5)
        backend.write("file", b"content")
        backend.write_parts("huge", len(HUGE), [HUGE])
        assert [entry.size for entry in backend.list("")] == [7, len(HUGE)]
        assert backend.read("file", 1, 99) == b"ontent"


def test_checksums_that_the_user_asks_for_are_sent(watched, opened, monkeypatch):
    store, proxy = watched
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    opened(store).write("file", b"1")
    assert "x-amz-checksum-crc32" in proxy.log[-1].headers
    store.storage_options["s3_additional_kwargs"] = {"ChecksumAlgorithm": "SHA256"}
    backend = opened(store)
    backend.write_parts("huge", len(HUGE), [HUGE])
    assert ["x-amz-checksum-sha256" in r.headers for r in proxy.requests("PUT", "huge")] == [
        True
    ] * 2
    assert backend.read("huge", len(HUGE) - 1, 1 << 30) == b"\0"


def test_object_lock_gets_its_checksum(s3_server, opened):
    locked = servers.with_bucket(s3_server, "locked", locked=True).store()
    demand = error(400, "InvalidRequest").body.replace(
        b"No", b"Content-MD5 OR x-amz-checksum- HTTP header is required with Object Lock parameters"
    )
    with locked.behind_proxy() as (store, proxy):
        # As AWS answers. MinIO asks only if the request itself names a retention.
        proxy.inject(
            Reply(400, demand),
            times=None,
            method="PUT",
            match=lambda r: "content-md5" not in r.headers,
        )
        backend = opened(store)
        backend.create("claim", b"1")
        backend.write_parts("huge", len(HUGE), [HUGE])
        assert [entry.size for entry in backend.list("")] == [1, len(HUGE)]
        assert [request.status for request in proxy.log].count(400) == 1


def test_throttling_with_a_400_is_retried(watched, opened):
    store, proxy = watched
    backend = opened(store)
    for code in ("ThrottlingException", "KMS.ThrottlingException", "RequestLimitExceeded"):
        proxy.inject(error(400, code))
    backend.write("file", b"1")
    assert [request.status for request in proxy.log] == [400, 400, 400, 200]
    proxy.inject(error(400, "KMS.DisabledException"))
    with pytest.raises(StorageError, match="DisabledException"):
        backend.write("file", b"1")


def test_an_expired_web_token_is_read_again(watched, opened, monkeypatch, tmp_path):
    store, proxy = watched
    token = tmp_path / "token"
    token.write_text("a made-up token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/any")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)  # For STS too.
    del store.storage_options["key"], store.storage_options["secret"]
    keys = f"<AccessKeyId>{servers.USER}</AccessKeyId><SessionToken/>"
    keys += f"<SecretAccessKey>{servers.SECRET}</SecretAccessKey>"
    keys = f"<Credentials>{keys}<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
    granted = f"<R><AssumeRoleWithWebIdentityResult>{keys}</AssumeRoleWithWebIdentityResult></R>"
    expired = b"<ErrorResponse>%s</ErrorResponse>" % error(400, "ExpiredTokenException").body
    proxy.inject(Reply(400, expired), method="POST")
    proxy.inject(Reply(200, granted.encode()), method="POST")
    assert opened(store).list("") == ()
    assert [request.status for request in proxy.requests("POST")] == [400, 200]


@pytest.mark.parametrize("body", [b"", b"<CopyObjectResult/>", error(200, "InternalError").body])
def test_a_copy_with_no_result_is_retried_or_uploaded(watched, body):
    store, proxy = watched
    with open_manager(store) as manager:
        manager.save(state(0))
        proxy.inject(Reply(200, body), match=lambda r: "x-amz-copy-source" in r.headers)
        manager.verify(manager.save(state(0)))
    assert any(request.fault for request in proxy.log)


def test_every_listing_is_of_a_folder_as_directory_buckets_demand(watched, opened):
    store, proxy = watched
    proxy.inject("501", times=None, match=lambda request: "if-none-match" in request.headers)
    opened(store).create("a/claim", b"1")
    assert proxy.requests("GET") == proxy.requests("GET", r"prefix=[^&]*/a/(&|$)") != []


def test_what_an_old_botocore_cannot_send_is_reported(s3_store, opened, monkeypatch, caplog):
    from ckptmgr.storage.backends import s3_client

    known = s3_client._arguments_of
    monkeypatch.setattr(s3_client, "_arguments_of", lambda *a: set(known(*a)) - {"IfNoneMatch"})
    s3_store.storage_options["s3_additional_kwargs"] = {"SSEKMSKeyID": "typo", "ACL": None}
    backend = opened(s3_store)
    backend.create("claim", b"1")
    with pytest.raises(FileExistsError):
        backend.create("claim", b"2")
    assert re.search(r"one job at a time.*cannot send IfNoneMatch", caplog.text)
    assert "does not know SSEKMSKeyID in" in caplog.text


def many_files(step):
    return {f"w{n}": torch.full((20_000,), step + n) for n in range(6)}


@pytest.mark.parametrize("fault", [None, "503", "501"])
def test_a_prune_deletes_in_a_batch_or_else_one_by_one(proxied, fault):
    store, proxy = proxied
    with open_manager(store, keep=1, shard_size=64 << 10) as manager:
        manager.save(many_files(0))
        if fault:
            proxy.inject(fault, times=None, method="POST", match=r"batch|\?delete")
        manager.save(many_files(10))
    assert len(proxy.requests("POST", r"batch|\?delete")) == 1
    assert bool(proxy.requests("DELETE", "safetensors")) == bool(fault)
    with closing(store.open()) as backend:
        assert backend.list("checkpoint.0", recursive=True) == ()


def test_a_subclass_sees_every_removal(s3_store):
    removed = []

    class Watching(get_backend("object")):
        def remove(self, path):
            removed.append(path)
            super().remove(path)

    register_backend("watching", Watching)
    with CheckpointManager(s3_store.url, **s3_store.kwargs | {"backend": "watching"}) as manager:
        manager.delete(manager.save(many_files(0)))
    assert any(path.endswith(".safetensors") for path in removed)
