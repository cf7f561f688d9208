"""Azure Blob Storage, through the authenticated pipeline of adlfs's client."""

import base64
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

import aiohttp
from adlfs import AzureBlobFileSystem
from adlfs.utils import close_credential
from azure.core import exceptions as sdk
from azure.core.pipeline.transport import HttpRequest

from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.backends.bucket import (
    BucketDriver,
    Page,
    body_of,
    range_header,
    read_range,
)
from ckptmgr.storage.backends.connection import detach_finalizers
from ckptmgr.storage.backends.loop import Watch, close_on_loop, get_loop
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status

_NO_BODY = memoryview(b"")
# adlfs marks its files so, and older versions take an empty blob without it for a folder.
_FILE = {"x-ms-meta-is_directory": "false"}
_KINDS = {
    "ContainerNotFound": FailureKind.NO_BUCKET,
    "ContainerBeingDeleted": FailureKind.NO_BUCKET,
    "BlobNotFound": FailureKind.ABSENT,
    "BlobAlreadyExists": FailureKind.EXISTS,
    "ConditionNotMet": FailureKind.EXISTS,
    "DirectoryIsNotEmpty": FailureKind.EXISTS,
    "PendingCopyOperation": FailureKind.TRANSIENT,
    "InvalidAuthenticationInfo": FailureKind.EXPIRED,
    "ExpiredAuthenticationToken": FailureKind.EXPIRED,
}


@dataclass(frozen=True)
class _Answer:
    headers: Mapping[str, str]
    body: bytes


class _Client:
    """The SDK's own verbs would copy each body, split reads, and retry on their own."""

    def __init__(self, fs: Any, container: str) -> None:
        self._fs = fs
        self._container = fs.service_client.get_container_client(container)

    def url(self, key: str, **query: str) -> str:
        base, _, signature = self._container.url.partition("?")
        parameters = "&".join(filter(None, (urlencode(query, quote_via=quote), signature)))
        return f"{base}{'/' if key else ''}{quote(key)}?{parameters}".removesuffix("?")

    async def send(
        self,
        method: str,
        url: str,
        watch: Watch,
        headers: Mapping[str, str] | None = None,
        view: memoryview = _NO_BODY,
        wanted: range | None = None,
    ) -> _Answer:
        """One request. `wanted` is the range to read, of a blob's content."""
        all_headers = {"x-ms-version": self._container.api_version, **(headers or {})}
        if method == "PUT":
            all_headers["Content-Length"] = str(len(view))
            all_headers["Content-Type"] = "application/octet-stream"
        with body_of(view, watch) as body:
            request = HttpRequest(method, url, headers=all_headers)
            if view:
                request.set_streamed_data_body(body)
            # No timeouts of the SDK's: the watch does the timing.
            result = await self._container._pipeline.run(
                request, stream=True, retry_total=0, connection_timeout=None, read_timeout=None
            )
            async with result.http_response.internal_response as response:
                chunks, status = response.content.iter_any(), response.status
                if wanted is None or status >= 300:
                    content = await watch.gather(chunks, None)
                else:
                    content = await read_range(
                        watch, chunks, status, response.content_length, wanted
                    )
        if wanted is not None and status == 416:
            return _Answer(response.headers, b"")
        if status >= 300:
            raise _failure(status, response.headers.get("x-ms-error-code"), content)
        return _Answer(response.headers, content)

    def close(self) -> None:
        async def close() -> None:
            await self._fs.service_client.close()
            if self._fs.sync_credential is not None:  # Then adlfs made it, and not the user.
                await close_credential(self._fs)

        close_on_loop(close)


class AzureDriver(BucketDriver[_Client]):
    _mangled = "\\"
    _has_real_folders = False

    def _split(self, location: str) -> tuple[str, str]:
        host, root = super()._split(location)
        container, at, account = host.partition("@")
        if at and ":" not in container:  # container@account.dfs.core.windows.net
            self._options.setdefault("account_name", account.partition(".")[0])
            return container, root
        if host.endswith(".core.windows.net"):
            self._options.setdefault("account_name", host.partition(".")[0])
            return super()._split(root)
        return host, root

    def _key(self, path: str) -> str:
        key = super()._key(path)
        if "./" in f"{key}/":
            raise StorageError(
                f"A part of {self.url_of(path)} ends with the character '.', which Azure drops. "
                "Choose a name without it"
            )
        return key

    def _connect(self, timeout: float) -> _Client:
        async def connect() -> _Client:
            ours = {"asynchronous": True, "loop": get_loop(), "skip_instance_cache": True}
            fs = AzureBlobFileSystem(**{**self._options, **ours})
            detach_finalizers(fs)
            # As the SDK would open it, but without aiohttp's limit of 100 connections.
            fs.service_client._config.transport.session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                trust_env=True,
            )
            return _Client(fs, self._bucket)

        return Watch(timeout).run(connect)

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        if isinstance(error, sdk.ClientAuthenticationError):
            return Failure(
                FailureKind.EXPIRED if self._answered else FailureKind.DENIED, failure.cause
            )
        if isinstance(error, sdk.AzureError) and isinstance(error.inner_exception, Exception):
            return Failure(super()._explain(error.inner_exception).kind, failure.cause)
        return failure

    def _ask(
        self,
        verb: str,
        method: str,
        path: str,
        *expected: FailureKind,
        headers: Mapping[str, str] | None = None,
        view: memoryview = _NO_BODY,
        wanted: range | None = None,
        query: Mapping[str, str] | None = None,
    ) -> _Answer:
        key = self._key(path)

        async def send(client: _Client, watch: Watch) -> _Answer:
            url = client.url(key, **(query or {}))
            return await client.send(method, url, watch, headers, view, wanted)

        return self._call(verb, path, send, *expected)

    def _page(self, folder: str, prefix: str, recursive: bool, token: str | None) -> Page:
        query = {"restype": "container", "comp": "list", "include": "metadata", "prefix": prefix}
        query |= {"delimiter": "" if recursive else "/", "marker": token or ""}
        query = {name: value for name, value in query.items() if value}

        def ask(client: _Client, timeout: float) -> ElementTree.Element:
            watch = Watch(timeout)
            answer = watch.run(lambda: client.send("GET", client.url("", **query), watch))
            with suppress(ElementTree.ParseError):
                if (root := ElementTree.fromstring(answer.body)).tag == "EnumerationResults":
                    return root
            raise Failure(FailureKind.TRANSIENT, "the answer is not a listing")

        root = self._request("list", folder, ask)
        if root.find("Blobs/*/Properties/ResourceType") is not None:
            self._has_real_folders = True
        return Page(
            [_entry(item) for item in root.iterfind("Blobs/*")], root.findtext("NextMarker")
        )

    def read(self, path: str, start: int, stop: int) -> bytes:
        headers = {"x-ms-range": range_header(start, stop)}
        wanted = range(start, stop)
        return self._ask(
            "read", "GET", path, FailureKind.ABSENT, headers=headers, wanted=wanted
        ).body

    def _put(self, path: str, view: memoryview, *, only_if_absent: bool) -> None:
        headers = {"x-ms-blob-type": "BlockBlob", **_FILE}
        if only_if_absent:
            headers["If-None-Match"] = "*"
        expected = [FailureKind.EXISTS] if only_if_absent else []
        self._ask("write", "PUT", path, *expected, headers=headers, view=view)

    def _put_parts(self, path: str, size: int, parts: Iterator[memoryview]) -> None:
        blocks: list[str] = []
        with self._undone_on_failure(path, lambda: self._discard_blocks(path)):
            for part in parts:
                blocks.append(base64.b64encode(os.urandom(24)).decode())
                query = {"comp": "block", "blockid": blocks[-1]}
                self._ask("write", "PUT", path, view=part, query=query)
            names = "".join(f"<Latest>{block}</Latest>" for block in blocks)
            text = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{names}</BlockList>'
            view = memoryview(text.encode())
            self._ask("write", "PUT", path, headers=_FILE, view=view, query={"comp": "blocklist"})

    def _discard_blocks(self, path: str) -> None:
        """Azure has no abort. Beside an older blob the staged blocks stay, for a week."""
        try:
            self._ask("read", "HEAD", path, FailureKind.ABSENT)
        except FileNotFoundError:
            self._delete(path)

    def _delete(self, path: str) -> None:
        self._ask("delete", "DELETE", path, FailureKind.ABSENT)

    def remove_folder(self, folder: str) -> None:
        """Only an account with a hierarchical namespace has folders."""
        if not self._has_real_folders:
            return
        for entry in self.list(folder):
            if entry.is_folder:
                self.remove_folder(f"{folder}/{entry.name}".lstrip("/"))
        if self._key(folder):
            with suppress(FileNotFoundError, FileExistsError):
                self._ask("delete", "DELETE", folder, FailureKind.ABSENT, FailureKind.EXISTS)

    def copy(self, source: str, target: str) -> bool:
        old, new = self._key(source), self._key(target)

        async def start(client: _Client, watch: Watch) -> _Answer:
            headers = {"x-ms-copy-source": client.url(old)}
            return await client.send("PUT", client.url(new), watch, headers)

        state = self._call("copy", source, start).headers
        if state.get("x-ms-copy-status") == "pending":
            with self._undone_on_failure(target, lambda: self._abort_copy(target, state)):
                state = self._wait_for_copy(target)
        if (status := state.get("x-ms-copy-status")) != "success":
            raise StorageError(
                f"Cannot copy {self.url_of(source)}: Azure ended the copy as {status!r}. "
                "Upload the file instead"
            )
        return True

    def _wait_for_copy(self, path: str) -> Mapping[str, str]:
        patience = self._config.request_timeout
        pause, progress, moved = 0.02, None, time.monotonic()
        while True:
            state = self._ask("copy to", "HEAD", path).headers
            if state.get("x-ms-copy-status") != "pending":
                return state
            if state.get("x-ms-copy-progress") != progress:
                progress, moved = state.get("x-ms-copy-progress"), time.monotonic()
            elif time.monotonic() - moved > patience:
                raise StorageError(
                    f"Cannot copy to {self.url_of(path)}: the copy has not moved for "
                    f"{patience:.3g} s. Upload the file instead, or raise request_timeout"
                )
            time.sleep(pause)
            pause = min(2 * pause, 1.0)

    def _abort_copy(self, path: str, state: Mapping[str, str]) -> None:
        """A pending copy would refuse the upload that takes its place."""
        query = {"comp": "copy", "copyid": state.get("x-ms-copy-id", "")}
        headers = {"x-ms-copy-action": "abort"}
        self._ask(
            "abort the copy to", "PUT", path, FailureKind.ABSENT, headers=headers, query=query
        )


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


def _failure(status: int, code: str | None, body: bytes) -> Failure:
    message = detail = ""
    with suppress(ElementTree.ParseError):
        root = ElementTree.fromstring(body)
        code = code or root.findtext("Code")
        message = root.findtext("Message", "").partition("\n")[0]
        detail = root.findtext("AuthenticationErrorDetail", "")  # It may quote the signature.
    # Only Azure's own codes say that a blob is absent or present.
    kind = _KINDS.get(
        code or "", FailureKind.FATAL if status in (404, 412) else kind_of_status(status)
    )
    if kind is FailureKind.DENIED and ("expir" in detail.lower() or "time frame" in detail):
        kind = FailureKind.EXPIRED
    return Failure(kind, f"HTTP {status} {code or ''}: {message}".removesuffix(": "))
