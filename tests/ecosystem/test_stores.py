"""The conformance suite and a run's whole cycle, on the servers that `make test` leaves out."""

from contextlib import closing
from dataclasses import replace

import pytest

from ckptmgr import CheckpointManager
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.probes import Probes
from tests.conftest import serve
from tests.storage.backends.test_conformance import *  # noqa: F403
from tests.storage.backends.test_servers import (  # noqa: F401
    test_a_listing_by_keys_misses_no_folder_and_skips_within_large_ones,
    test_a_run_goes_through_its_whole_cycle,
)
from tests.support import servers
from tests.support.stores import Store

SERVERS = {
    "seaweedfs": servers.seaweedfs,
    "webdav": lambda: servers.rclone("webdav"),
    "rclone-sftp": lambda: servers.rclone("sftp"),
    "ftp": servers.ftp,
}
MOTO_BUCKETS = {
    "moto": {},
    "moto-versioned": {"versioned": True},
    "moto-encrypted": {},
    "moto-locked": {"locked": True},
}


@pytest.fixture(scope="module")
def started():
    """Gives a server by its name, and starts it on first use."""
    running, generators = {}, []

    def start(name):
        if name in MOTO_BUCKETS and name not in running:
            running[name] = servers.with_bucket(start("moto-server"), name, **MOTO_BUCKETS[name])
        elif name not in running:
            generators.append(serve(SERVERS.get(name, servers.moto)()))
            running[name] = next(generators[-1])
        return running[name]

    yield start
    for generator in generators:
        generator.close()


@pytest.fixture(params=[*MOTO_BUCKETS, *SERVERS, "arrow"])
def place(request, started, tmp_path):
    if request.param in ("arrow", "other-rename"):
        return Store("other", f"arrow://{tmp_path}/run", backend="rename")
    if request.param == "disk":  # The test of renames asks for its places by the suite's names.
        request.param = "ftp"
    store = started("rclone-sftp" if request.param == "sftp" else request.param).store()
    if request.param == "moto-encrypted":
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "made-up"}
        store.storage_options["s3_additional_kwargs"] = encryption
    return store


def test_check_finds_each_store_safe_for_one_writer_at_least(place):
    with closing(place.open()) as backend:
        probes = Probes(backend, "check")
        failed = [each for each in probes.run() if each.status not in ("ok", "limited")]
        probes.remove_files()
        assert [each for each in failed if each.name != "create"] == []
        # After racing renames, rclone's SFTP server may go on listing a name that was deleted.
        left = [entry.name for entry in backend.list("check", recursive=True)]
        assert [name for name in left if not name.startswith("create/")] == []


@pytest.mark.parametrize("place", ["moto-encrypted"], indirect=True)
def test_every_object_is_encrypted_copies_too(place):
    import torch

    with CheckpointManager(place.url, **place.kwargs) as manager:
        manager.save({"w": torch.arange(1 << 20)})
        assert manager.save({"w": torch.arange(1 << 20)}).stats.bytes_reused
    bucket, _, prefix = place.url.removeprefix("s3://").partition("/")
    with servers.s3_client(place) as s3:
        keys = [
            item["Key"] for item in s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
        ]
        found = {s3.head_object(Bucket=bucket, Key=key).get("ServerSideEncryption") for key in keys}
    assert found == {"aws:kms"}


@pytest.mark.parametrize("place", ["ftp"], indirect=True)
def test_an_ftp_error_is_no_empty_run(place):
    wrong = replace(place, storage_options={**place.storage_options, "password": "wrong"})
    with closing(wrong.open()) as backend, pytest.raises(StorageError, match=r"530.*credentials"):
        backend.list("")
    with closing(place.open()) as backend:
        backend.write("file", b"1")
        with pytest.raises(StorageError):  # The server refuses, and the name is there.
            backend.list("file")


@pytest.mark.parametrize("place", ["webdav"], indirect=True)
@pytest.mark.parametrize("cause", ["401", "base_url"])
def test_a_webdav_error_is_no_empty_run(place, cause):
    wrong = {"auth": ("a", "b")} if cause == "401" else {"base_url": f"{place.endpoint}/absent"}
    place.storage_options.update(wrong)
    with closing(place.open()) as backend, pytest.raises(StorageError, match=cause):
        backend.list("")
