"""What only S3 has: policies, old servers, multipart uploads, and its way with HTTPS."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ckptmgr import CheckpointManager
from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from tests.support import servers
from tests.support.certificates import make_certificate

HUGE = memoryview(bytes(17 * MIB))
DOCS = Path(__file__).parents[3] / "docs" / "clouds.md"


def restricted(store, *, may_write):
    """The store, with temporary credentials under the policy that the docs give."""
    text = re.search(r"```json\n(.*?)```", DOCS.read_text(), re.S)[1]
    text = text.replace("my-bucket", servers.BUCKET).replace("my-run", store.url.rpartition("/")[2])
    policy = json.loads(text)
    policy["Statement"] = [s for s in policy["Statement"] if may_write or s["Sid"] != "Write"]
    with servers.s3_client(store, "sts") as sts:
        keys = sts.assume_role(
            RoleArn="arn:aws:iam::000000000000:role/any",
            RoleSessionName="test",
            Policy=json.dumps(policy),
        )["Credentials"]
    login = {"key": keys["AccessKeyId"], "secret": keys["SecretAccessKey"]}
    return replace(
        store, storage_options={**store.storage_options, **login, "token": keys["SessionToken"]}
    )


def unfinished_uploads(store, path):
    with servers.s3_client(store, "s3") as s3:
        key = f"{store.url.rpartition('/')[2]}/{path}"
        return s3.list_multipart_uploads(Bucket=servers.BUCKET, Prefix=key).get("Uploads", [])


def test_the_documented_policies_are_enough_for_a_writer_and_a_reader(s3_store, opened, caplog):
    writer, reader = (restricted(s3_store, may_write=flag) for flag in (True, False))
    with pytest.raises(StorageError, match="AccessDenied"):
        opened(writer.sibling()).list("")
    with pytest.raises(StorageError, match="AccessDenied"):
        opened(reader).write("file", b"1")
    objs = {"weights": torch.arange(1 << 20)}
    with CheckpointManager(writer.url, keep=1, **writer.kwargs) as manager:
        assert manager.resume(objs) is None
        manager.pin(manager.save(objs))
        manager.unpin(0)
        manager.save(objs)
        manager.gc()
    backend = opened(writer)
    backend.write_parts("huge", len(HUGE), [HUGE])
    backend.copy("huge", "twin")
    with CheckpointManager(reader.url, cache_dir=False, **reader.kwargs) as manager:
        assert [checkpoint.number for checkpoint in manager.list()] == [1]
        assert torch.equal(manager.load()["weights"], objs["weights"])
        manager.verify()
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_403_for_an_absent_key_counts_as_absent_only_if_a_listing_agrees(s3_store, opened):
    with s3_store.behind_proxy() as (store, proxy):
        backend = opened(store)
        backend.write("file", b"1")
        proxy.inject("403", times=None, match=lambda request: "range" in request.headers)
        with pytest.raises(FileNotFoundError):
            backend.read("fil", 0, 1)
        with pytest.raises(StorageError, match="AccessDenied"):
            backend.read("file", 0, 1)


def test_a_server_without_conditional_writes_works_with_one_warning(s3_store, opened, caplog):
    with s3_store.behind_proxy() as (store, proxy):
        proxy.inject("501", times=None, match=lambda request: "if-none-match" in request.headers)
        backend = opened(store)
        backend.create("claim", b"first")
        with pytest.raises(FileExistsError):
            backend.create("claim", b"second")
        assert backend.read("claim", 0, 9) == b"first"
    assert caplog.text.count("one job at a time") == 1


def test_no_multipart_upload_is_left_half_done(s3_store, opened):
    def parts():
        yield HUGE
        assert len(unfinished_uploads(s3_store, "huge")) == 1
        raise KeyboardInterrupt

    with s3_store.behind_proxy() as (store, proxy), pytest.raises(KeyboardInterrupt):
        proxy.inject("lost", method="POST")
        opened(store).write_parts("huge", 2 * len(HUGE), parts())
    assert unfinished_uploads(s3_store, "huge") == []


def test_the_users_options_and_a_signed_payload_reach_the_server(s3_store, opened):
    s3_store.storage_options["s3_additional_kwargs"] = {"StorageClass": "REDUCED_REDUNDANCY"}
    with s3_store.behind_proxy() as (store, proxy):
        opened(store).write("file", b"1")
    [request] = proxy.log
    assert request.headers["x-amz-storage-class"] == "REDUCED_REDUNDANCY"
    assert not [name for name in request.headers if "checksum" in name]
    assert len(request.headers["x-amz-content-sha256"]) == 64


def test_marks_for_folders_are_not_files(s3_store, opened):
    name = s3_store.url.rpartition("/")[2]
    with servers.s3_client(s3_store, "s3") as s3:
        for key in (f"{name}/", f"{name}/folder/"):
            s3.put_object(Bucket=servers.BUCKET, Key=key)
    backend = opened(s3_store)
    assert [(entry.name, entry.is_folder) for entry in backend.list("")] == [("folder", True)]
    assert backend.list("", recursive=True) == ()


def test_https_works_and_an_unknown_certificate_fails_at_once(s3_server, opened, tmp_path):
    make_certificate(tmp_path)
    with servers.minio(certificates=tmp_path) as server:
        store = server.store()
        with pytest.raises(StorageError, match=r"list \S+: .*CERTIFICATE_VERIFY_FAILED"):
            opened(store).list("")
        store.storage_options["client_kwargs"] = {"verify": str(tmp_path / "public.crt")}
        backend = opened(store)
        backend.create("empty", b"")
        backend.write("file", HUGE[: 3 * MIB + 1])
        backend.write_parts("huge", len(HUGE), [HUGE])
        assert [entry.size for entry in backend.list("")] == [0, 3 * MIB + 1, len(HUGE)]
        assert backend.read("file", 0, 1 << 30) == bytes(3 * MIB + 1)
