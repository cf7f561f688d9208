import json

import pytest

from ckptmgr.errors import StorageError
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
