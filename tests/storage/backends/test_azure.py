import ssl
import time
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from functools import partial

import aiohttp
import pytest
from azure.core.credentials import AccessToken
from azure.storage.blob import generate_container_sas

from ckptmgr.errors import StorageError
from tests.support.certificates import make_certificate
from tests.support.proxy import Proxy, Reply
from tests.support.servers import BUCKET, USER
from tests.support.stores import Store


def copy_state(status, code=200):
    return Reply(code, headers={"x-ms-copy-status": status, "x-ms-copy-id": "1"})


def with_signature(store, permission):
    fields = dict(
        f.split("=", 1) for f in store.storage_options["connection_string"].split(";") if f
    )
    expiry = datetime.now(timezone.utc) + timedelta(hours=1)
    signature = generate_container_sas(
        USER, BUCKET, fields["AccountKey"], permission=permission, expiry=expiry
    )
    connection = f"BlobEndpoint={fields['BlobEndpoint']};SharedAccessSignature={signature}"
    return replace(store, storage_options={"connection_string": connection})


@pytest.fixture
def copying(request, azure_store, opened):
    """A backend whose next copy is answered as pending, and its proxy."""
    with azure_store.behind_proxy() as (store, proxy):
        opened(azure_store).write("file", b"content")
        proxy.inject(copy_state("pending", 202), method="PUT")
        yield opened(store, request_timeout=getattr(request, "param", 30)), proxy


def test_a_copy_is_waited_for(copying):
    backend, proxy = copying
    proxy.inject(copy_state("pending"), times=2, method="HEAD")
    proxy.inject(copy_state("success"), method="HEAD")
    assert backend.copy("file", "twin")
    assert len(proxy.requests("HEAD")) == 3


def test_a_copy_that_fails_on_the_server_raises(copying):
    backend, proxy = copying
    proxy.inject(copy_state("failed"), method="HEAD")
    with pytest.raises(StorageError, match="'failed'"):
        backend.copy("file", "twin")


@pytest.mark.parametrize("copying", [1], indirect=True, ids=["impatient"])
def test_a_copy_that_stands_still_is_aborted(copying):
    backend, proxy = copying
    proxy.inject(copy_state("pending"), times=None, method="HEAD")
    with pytest.raises(StorageError, match="has not moved"):
        backend.copy("file", "twin")
    assert proxy.log[-1].headers["x-ms-copy-action"] == "abort"


def test_signatures_with_the_documented_permissions_are_enough(azure_store, opened):
    writer, reader = (opened(with_signature(azure_store, p)) for p in ("rwdl", "rl"))
    writer.create("a/file", b"1")
    writer.copy("a/file", "a/twin")
    writer.remove("a/file")
    assert [entry.name for entry in reader.list("a")] == ["twin"]
    assert reader.read("a/twin", 0, 9) == b"1"
    with pytest.raises(StorageError, match="403"):
        reader.write("a/file", b"1")


def test_a_url_may_name_the_account(azure_store, opened):
    opened(azure_store).write("file", b"1")
    host, name = f"{USER}.dfs.core.windows.net", azure_store.url.rpartition("/")[2]
    # The connection string's endpoint is the one that is used.
    for url in (f"abfss://{BUCKET}@{host}/{name}", f"abfs://{host}/{BUCKET}/{name}"):
        assert opened(replace(azure_store, url=url)).read("file", 0, 9) == b"1"


@pytest.mark.parametrize(("name", "character"), [("a\\b", r"'\\\\'"), ("a./b", r"'\.'")])
def test_a_name_that_azure_would_change_is_refused(azure_store, opened, name, character):
    with pytest.raises(StorageError, match=f"character {character}"):
        opened(azure_store).write(name, b"1")


def test_the_empty_folders_of_a_hierarchical_account_are_removed(azure_store, opened):
    name = azure_store.url.rpartition("/")[2]
    listing = (
        f"<EnumerationResults><Blobs><Blob><Name>{name}/a/b</Name><Properties>"
        "<ResourceType>directory</ResourceType></Properties>"
        "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata></Blob></Blobs></EnumerationResults>"
    )
    with azure_store.behind_proxy() as (store, proxy):
        proxy.inject(Reply(200, listing.encode()), times=2, method="GET")
        backend = opened(store)
        assert backend.list("a", recursive=True) == ()
        backend.remove_folder("a")
    assert [r.target.partition(name)[2] for r in proxy.requests("DELETE")] == ["/a/b", "/a"]


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("box@me.dfs.core.windows.net", "me.blob.core.windows.net"),
        ("box@me", "me.blob.core.windows.net"),
        ("box@me.dfs.core.chinacloudapi.cn", "me.blob.core.chinacloudapi.cn"),
        ("me.blob.core.usgovcloudapi.net/box", "me.blob.core.usgovcloudapi.net"),
        ("box@onelake.dfs.fabric.microsoft.com", "onelake.blob.fabric.microsoft.com"),
    ],
)
def test_the_endpoint_is_the_urls_host(opened, location, host):
    backend = opened(Store("azure", f"abfss://{location}/run", {"sas_token": "sig=made-up"}))
    client = backend._connect(30)  # This sends nothing.
    client.close()
    assert client.url(backend._key("file")) == f"https://{host}/box/run/file?sig=made-up"


class TenantCredential:
    async def get_token(self, *scopes, tenant_id="home", **options):
        return AccessToken(f"for-{tenant_id}", int(time.time()) + 3600)


def test_a_401_challenge_is_answered_with_the_whole_body(tmp_path, opened, monkeypatch):
    make_certificate(tmp_path)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(tmp_path / "public.crt", tmp_path / "private.key")
    trust = ssl.create_default_context(cafile=tmp_path / "public.crt")
    monkeypatch.setattr(aiohttp, "TCPConnector", partial(aiohttp.TCPConnector, ssl=trust))
    proxy = Proxy("", "azure")  # Every response is scripted. The SDK sends tokens only over TLS.
    proxy._server.socket = server.wrap_socket(proxy._server.socket, server_side=True)
    host = proxy.url.removeprefix("http://")
    challenge = (
        f"Bearer authorization_uri=https://{host}/other/authorize resource_id=https://{host}"
    )
    proxy.inject(Reply(401, headers={"WWW-Authenticate": challenge}))
    proxy.inject(Reply(201), times=None)
    options = {"account_name": USER, "account_host": host, "credential": TenantCredential()}
    with proxy:
        store = Store("azure", "az://box/run", options)
        opened(store, request_timeout=5, retry_deadline=0.01).write("file", bytes(300_000))
    sent = [(request.headers["authorization"], request.uploaded) for request in proxy.log]
    assert sent == [("Bearer for-home", 300_000), ("Bearer for-other", 300_000)]
