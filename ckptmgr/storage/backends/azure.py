"""Azure Blob Storage, through Azure's SDK as adlfs configures it."""

import base64
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from adlfs import AzureBlobFileSystem
from azure.core import exceptions as sdk
from azure.storage.blob.aio import BlobClient

from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.azure_client import Client
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.backends.bucket import BucketBackend, Page, Wanted
from ckptmgr.storage.backends.connection import detach_finalizers
from ckptmgr.storage.backends.loop import Watch, get_loop
from ckptmgr.storage.backends.retry import Failure, FailureKind

_BlobCall = Callable[[BlobClient], Awaitable[Any]]

# adlfs marks its files so, and older versions take an empty blob without it for a folder.
_FILE = {"x-ms-meta-is_directory": "false"}


class AzureBackend(BucketBackend[Client]):
    _mangled = "\\"
    _has_real_folders = False
    _batch_size = 256

    def _split(self, location: str) -> tuple[str, str]:
        first, root = super()._split(location)
        container, at, host = first.partition("@")  # container@account.dfs.core.windows.net
        if not at and "." in first:  # account.dfs.core.windows.net/container
            host, (container, root) = first, super()._split(root)
        elif not at or ":" in container:
            return first, root
        self._options.setdefault("account_name", host.partition(".")[0])
        if "." in host and not host.endswith(".core.windows.net"):
            # A sovereign cloud or OneLake, whose token must not go to the public cloud.
            self._options.setdefault("account_host", host.replace(".dfs.", ".blob.", 1))
        return container, root

    def _key(self, path: str) -> str:
        key = super()._key(path)
        if "./" in f"{key}/":
            raise StorageError(
                f"A part of {self.url_of(path)} ends with the character '.', which Azure drops. "
                "Choose a name without it"
            )
        return key

    def _connect(self, timeout: float) -> Client:
        async def connect() -> Client:
            ours = {"asynchronous": True, "loop": get_loop(), "skip_instance_cache": True}
            fs = AzureBlobFileSystem(**{**self._options, **ours})
            detach_finalizers(fs)
            return Client(fs, self._bucket)

        return Watch(timeout).run(connect)

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        if isinstance(error, sdk.ClientAuthenticationError):
            return Failure(
                FailureKind.EXPIRED if self._answered else FailureKind.DENIED, failure.cause
            )
        if isinstance(error, sdk.DecodeError | sdk.DeserializationError):
            return Failure(FailureKind.TRANSIENT, failure.cause)
        if isinstance(error, sdk.AzureError) and isinstance(error.inner_exception, Exception):
            return Failure(super()._explain(error.inner_exception).kind, failure.cause)
        return failure

    def _on_blob(self, verb: str, path: str, call: _BlobCall, *kinds: FailureKind) -> Any:
        key = self._key(path)
        return self._call(verb, path, lambda c, _: call(c.container.get_blob_client(key)), *kinds)

    def _page(self, folder: str, prefix: str, recursive: bool, token: str | None) -> Page:
        query = {"restype": "container", "comp": "list", "include": "metadata", "prefix": prefix}
        query |= {"delimiter": "" if recursive else "/", "marker": token or ""}
        query = {name: value for name, value in query.items() if value}

        def ask(client: Client, timeout: float) -> ElementTree.Element:
            watch = Watch(timeout)
            body = watch.run(lambda: client.get("", watch, None, **query))
            with suppress(ElementTree.ParseError):
                if (root := ElementTree.fromstring(body)).tag == "EnumerationResults":
                    return root
            raise Failure(FailureKind.TRANSIENT, "the answer is not a listing")

        root = self._request("list", folder, ask)
        if root.find("Blobs/*/Properties/ResourceType") is not None:
            self._has_real_folders = True
        return Page([*map(_entry, root.iterfind("Blobs/*"))], root.findtext("NextMarker"))

    def _get(self, path: str, wanted: Wanted) -> bytes:
        key = self._key(path)
        return self._call("read", path, lambda c, w: c.get(key, w, wanted), FailureKind.ABSENT)

    def _put(self, path: str, view: memoryview, *, only_if_absent: bool) -> None:
        key, headers = self._key(path), {"x-ms-blob-type": "BlockBlob", **_FILE}
        if only_if_absent:
            headers["If-None-Match"] = "*"
        expected = [FailureKind.EXISTS] if only_if_absent else []
        self._call("write", path, lambda c, watch: c.put(key, view, watch, headers), *expected)

    def _put_parts(self, path: str, size: int, parts: Iterator[memoryview]) -> None:
        key = self._key(path)
        blocks: list[Any] = []  # Their ids.

        async def stage(client: Client, watch: Watch) -> None:
            name = base64.b64encode(blocks[-1].encode()).decode()  # As the SDK encodes it.
            await client.put(key, part, watch, {}, comp="block", blockid=name)

        with self._undone_on_failure(path, lambda: self._discard_blocks(path)):
            for part in parts:  # noqa: B007
                blocks.append(os.urandom(12).hex())
                self._call("write", path, stage)
            self._on_blob("write", path, lambda b: b.commit_block_list(blocks, headers={**_FILE}))

    def _discard_blocks(self, path: str) -> None:
        """Azure has no abort. If an older blob exists, the staged blocks expire after a week."""
        try:
            self._on_blob("read", path, BlobClient.get_blob_properties, FailureKind.ABSENT)
        except FileNotFoundError:
            self._delete(path)

    def _delete(self, path: str, *expected: FailureKind) -> None:
        self._on_blob("delete", path, BlobClient.delete_blob, FailureKind.ABSENT, *expected)

    def _delete_batch(self, client: Client, timeout: float, keys: Sequence[str]) -> set[str]:
        async def delete() -> set[str]:
            parts = await client.container.delete_blobs(*keys, raise_on_any_failure=False)
            answers = [part async for part in parts]  # In the order of the keys.
            return {
                key
                for key, answer in zip(keys, answers, strict=True)
                if answer.status_code == 202
                or answer.headers.get("x-ms-error-code") == "BlobNotFound"
            }

        return Watch(timeout).run(delete)

    def remove_folder(self, folder: str) -> None:
        """Only an account with a hierarchical namespace has folders."""
        if not self._has_real_folders:
            return
        for entry in self.list(folder):
            if entry.is_folder:
                self.remove_folder(f"{folder}/{entry.name}".lstrip("/"))
        if self._key(folder):
            with suppress(FileNotFoundError, FileExistsError):
                self._delete(folder, FailureKind.EXISTS)

    def copy(self, source: str, target: str) -> bool:
        old, new = self._key(source), self._key(target)

        async def start(client: Client, watch: Watch) -> Any:
            return await client.container.get_blob_client(new).start_copy_from_url(client.url(old))

        def abort(blob: BlobClient) -> Awaitable[None]:
            return blob.abort_copy(started["copy_id"])

        started = self._call("copy", source, start)
        if (status := started["copy_status"]) == "pending":
            # A pending copy would block the upload that takes its place.
            with self._undone_on_failure(
                target,
                lambda: self._on_blob("abort the copy to", target, abort, FailureKind.ABSENT),
            ):
                status = self._wait_for_copy(target)
        if status != "success":
            raise StorageError(
                f"Cannot copy {self.url_of(source)}: Azure ended the copy as {status!r}. "
                "Upload the file instead"
            )
        return True

    def _wait_for_copy(self, path: str) -> Any:
        """The status that the copy ends with."""
        patience = self._config.request_timeout
        pause, progress, moved = 0.02, None, time.monotonic()
        while True:
            copy = self._on_blob("copy to", path, BlobClient.get_blob_properties).copy
            if copy.status != "pending":
                return copy.status
            if copy.progress != progress:
                progress, moved = copy.progress, time.monotonic()
            elif time.monotonic() - moved > patience:
                raise StorageError(
                    f"Cannot copy to {self.url_of(path)}: the copy has not moved for "
                    f"{patience:.3g} s. Upload the file instead, or raise request_timeout"
                )
            time.sleep(pause)
            pause = min(2 * pause, 1.0)


def _entry(item: ElementTree.Element) -> Entry:
    name = item.findtext("Name", "")
    if item.find("Name[@Encoded='true']") is not None:
        name = unquote(name)
    marks = {mark.tag.lower() for mark in item.iterfind("Metadata/*") if mark.text == "true"}
    if item.tag == "BlobPrefix" or marks & {"hdi_isfolder", "is_directory"}:
        return Entry(f"{name.removesuffix('/')}/")
    size = int(item.findtext("Properties/Content-Length", "0"))
    modified = parsedate_to_datetime(item.findtext("Properties/Last-Modified", ""))
    return Entry(name, False, size, modified.timestamp())
