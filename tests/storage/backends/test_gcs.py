import json
from contextlib import closing
from pathlib import Path

import pytest
import torch
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.credentials import Credentials

from ckptmgr import CheckpointManager, export_checkpoint
from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends import bucket
from tests.support.proxy import Reply


def layout(location_type):
    return Reply(200, json.dumps({"locationType": location_type}).encode())


def test_a_zonal_bucket_is_refused_before_anything_is_written(gcs_store, opened):
    with gcs_store.behind_proxy() as (store, proxy):
        proxy.inject("503", match="storageLayout")
        proxy.inject(layout("zone"), times=None, match="storageLayout")
        backend = opened(store)
        for _ in range(2):
            with pytest.raises(StorageError, match="zonal bucket"):
                backend.create("claim", b"1")
    assert proxy.requests("POST") == []


def test_a_regional_bucket_is_asked_once(gcs_store, opened):
    with gcs_store.behind_proxy() as (store, proxy):
        proxy.inject(layout("region"), times=None, match="storageLayout")
        backend = opened(store)
        backend.create("claim", b"1")
        backend.close()
        assert backend.read("claim", 0, 9) == b"1"
    assert len(proxy.requests(match="storageLayout")) == 1


def test_the_consistency_option_of_gcsfs_checks_uploads(gcs_store, opened):
    gcs_store.storage_options["consistency"] = "md5"
    with gcs_store.behind_proxy() as (store, proxy):
        proxy.inject(Reply(200, b'{"md5Hash": "AAAA"}'), method="POST")
        opened(store).write("file", b"content")
    assert len(proxy.requests("POST")) == 2
    assert opened(gcs_store).read("file", 0, 9) == b"content"


def test_a_copy_goes_on_until_the_server_says_done(gcs_store, opened):
    with gcs_store.behind_proxy() as (store, proxy):
        backend = opened(store)
        backend.write("file", b"content")
        proxy.inject(Reply(200, b'{"done": false, "rewriteToken": "more"}'), match="rewriteTo")
        assert backend.copy("file", "twin")
        assert proxy.log[-1].target.endswith("rewriteToken=more")
        assert backend.read("twin", 0, 9) == b"content"


@pytest.fixture
def outages(gcs_store, monkeypatch):
    """Default credentials, of which one look-up fails for each item in this list."""
    pending = []

    def default(**options):
        if pending:
            raise DefaultCredentialsError(pending.pop())
        return Credentials("made-up"), "test"

    monkeypatch.setattr("google.auth.default", default)
    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.tokens", {})
    del gcs_store.storage_options["token"]
    return pending


@pytest.mark.parametrize("token", [None, "google_default"])
def test_credentials_that_once_worked_are_waited_for(gcs_store, opened, outages, token):
    gcs_store.storage_options["token"] = token
    with gcs_store.behind_proxy() as (store, proxy):
        backend = opened(store)
        backend.write("file", b"1")
        outages += ["down"] * 4
        proxy.inject("expired")
        backend.write("file", b"2")
    assert outages == []
    assert {request.headers.get("authorization") for request in proxy.log} == {"Bearer made-up"}


def test_a_client_that_began_in_an_outage_does_not_stay_anonymous(gcs_store, opened, outages):
    outages.append("down")
    with gcs_store.behind_proxy() as (store, proxy):
        proxy.inject(Reply(401), times=None, match=lambda r: "authorization" not in r.headers)
        backend = opened(store)
        with pytest.raises(StorageError, match="401"):
            backend.write("file", b"1")
        backend.write("file", b"1")
        assert backend.read("file", 0, 9) == b"1"


def test_a_write_starts_again_if_its_upload_is_gone_but_not_for_ever(
    gcs_store, opened, monkeypatch
):
    monkeypatch.setattr(bucket, "PART_SIZE", MIB)
    monkeypatch.setattr(bucket, "LARGEST_REQUEST", MIB)
    data = bytes(range(251)) * 10_000
    with gcs_store.behind_proxy() as (store, proxy):
        backend = opened(store)
        proxy.inject(Reply(410), skip=1, method="PUT")
        backend.write("file", data)
        assert backend.read("file", 0, 1 << 30) == data
        assert len(proxy.requests("POST")) == 2
        proxy.inject(Reply(410), times=None, method="PUT")
        with pytest.raises(StorageError, match="dropped the upload"):
            backend.write("file", data)


def test_a_save_starts_a_large_file_again_if_its_upload_is_gone(gcs_store):
    tensor = torch.arange(5 * MIB)
    config = {"memory_budget": 64 * MIB}
    with (
        gcs_store.behind_proxy() as (store, proxy),
        CheckpointManager(store.url, cache_dir=False, config=config, **store.kwargs) as manager,
    ):
        proxy.inject(Reply(410), skip=1, method="PUT")
        manager.save({"file": InFolder(tensor.numpy().tobytes())})
        assert len(proxy.requests("POST", "resumable")) == 2
        manager.verify()


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_an_export_starts_again_if_its_upload_is_gone(gcs_store, tmp_path, monkeypatch, name):
    monkeypatch.setattr(bucket, "PART_SIZE", MIB)
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save({"w": torch.arange(MIB // 2)})
    export_checkpoint(tmp_path / "run", tmp_path / name)
    with gcs_store.behind_proxy() as (store, proxy), closing(store.open()) as backend:
        proxy.inject(Reply(410), skip=1, method="PUT")
        export_checkpoint(
            tmp_path / "run", f"{store.url}/{name}", target_options=store.storage_options
        )
        assert len(proxy.requests("POST", "resumable")) == 2
        assert backend.read(name, 0, 1 << 30) == (tmp_path / name).read_bytes()


class InFolder:
    def __init__(self, data):
        self.data = data

    def serialize(self, folder):
        Path(folder, "data").write_bytes(self.data)

    def deserialize(self, folder):
        self.data = Path(folder, "data").read_bytes()


def test_an_object_listed_without_a_size_is_empty(gcs_store, opened):
    item = {"name": f"{gcs_store.url.rpartition('/')[2]}/pin", "updated": "2024-01-01T00:00:00Z"}
    listing = json.dumps({"kind": "storage#objects", "items": [item]}).encode()
    with gcs_store.behind_proxy() as (store, proxy):
        proxy.inject(Reply(200, listing), match="fields=")
        assert [(entry.name, entry.size) for entry in opened(store).list("")] == [("pin", 0)]


def test_requester_pays_names_the_project(gcs_store, opened):
    gcs_store.storage_options["requester_pays"] = True
    with gcs_store.behind_proxy() as (store, proxy):
        opened(store).write("file", b"1")
    assert "userProject=test" in proxy.log[-1].target
