"""A container client of Azure's SDK that tries each call once, and streams large bodies."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import aiohttp
from adlfs.utils import close_credential
from azure.core.pipeline import PipelineContext, PipelineRequest, transport
from azure.storage.blob.aio import ContainerClient, ExponentialRetry

from ckptmgr.storage.backends.bucket import Wanted, range_header, read_response
from ckptmgr.storage.backends.loop import Body, Watch, close_on_loop
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status

_KINDS = {
    **dict.fromkeys(("ContainerNotFound", "ContainerBeingDeleted"), FailureKind.NO_BUCKET),
    **dict.fromkeys(("BlobAlreadyExists", "ConditionNotMet"), FailureKind.EXISTS),
    "BlobNotFound": FailureKind.ABSENT,
    "DirectoryIsNotEmpty": FailureKind.EXISTS,
    "PendingCopyOperation": FailureKind.TRANSIENT,
    "InvalidAuthenticationInfo": FailureKind.EXPIRED,
    "ExpiredAuthenticationToken": FailureKind.EXPIRED,
}


class _OneTry(ExponentialRetry):
    """Takes the place of the SDK's retry policy, and raises an error response as a Failure."""

    async def send(self, request: Any) -> Any:  # type: ignore[override, unused-ignore]
        result = await super().send(request)  # type: ignore[no-untyped-call]
        response = result.http_response
        if response.status_code >= 400 and not request.context.options.get("stream"):
            raise _failure(response.status_code, response.headers, response.body())
        return result


class Client:
    """`container` has the SDK's calls, with the endpoint and the credentials that adlfs found.

    `get` and `put` are requests of our own, signed by the SDK's policies. Its `download_blob` and
    `upload_blob` hold a second copy of the whole body, which breaks the memory budget, and report
    no progress within a request, which stall detection needs. `download_blob` also retries.
    Listings use `get` too: the SDK's parser takes four times the CPU, on the shared event loop.
    """

    def __init__(self, fs: Any, container: str) -> None:
        self._fs = fs
        # As the SDK would open it, but without aiohttp's limit of 100 connections.
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=True,
        )
        # No timeouts, since a Watch detects stalls.
        self._transport = transport.AioHttpTransport(
            session=session, connection_timeout=None, read_timeout=None
        )
        self._policy = _OneTry(retry_total=0)
        self.container = ContainerClient(
            fs.service_client.url,
            container,
            fs.service_client.credential,
            transport=self._transport,
            retry_policy=self._policy,
        )

    async def get(
        self, key: str, watch: Watch, wanted: Wanted | None = None, **query: str
    ) -> bytes:
        headers = {} if wanted is None else {"x-ms-range": range_header(wanted)}
        request = self._request("GET", key, headers, **query)
        async with (await self._send(request, stream=True)).internal_response as response:
            content = await read_response(response, watch, wanted)
        if response.status >= 300 and response.status != 416:
            raise _failure(response.status, response.headers, content)
        return content

    async def put(
        self, key: str, view: memoryview, watch: Watch, headers: Mapping[str, str], **query: str
    ) -> None:
        described = {"Content-Length": str(len(view)), "Content-Type": "application/octet-stream"}
        request = self._request("PUT", key, {**described, **headers}, **query)
        with ExitStack() as bodies:

            def new_body(response: object = None) -> None:
                # After a 401 challenge the SDK sends the request again. Rewinding would not do,
                # since the first try may still be reading from its body.
                if view:
                    request.set_streamed_data_body(bodies.enter_context(Body(view, watch)))

            new_body()
            response = await self._send(request, raw_response_hook=new_body)
        if response.status_code >= 300:
            raise _failure(response.status_code, response.headers, response.body())

    def url(self, key: str, **query: str) -> str:
        base, _, signature = self.container.url.partition("?")
        parameters = "&".join(filter(None, (urlencode(query, quote_via=quote), signature)))
        return f"{base}{'/' if key else ''}{quote(key)}?{parameters}".removesuffix("?")

    def _request(self, method: str, key: str, headers: Mapping[str, str], **query: str) -> Any:
        headers = {"x-ms-version": self.container.api_version, **headers}
        return transport.HttpRequest(method, self.url(key, **query), headers=headers)

    async def _send(self, request: Any, **options: Any) -> Any:
        context = PipelineContext(self._transport, **options)
        return (await self._policy.send(PipelineRequest(request, context))).http_response

    def close(self) -> None:
        async def close() -> None:
            await self._transport.close()
            if self._fs.sync_credential is not None:  # Then adlfs made it, and not the user.
                await close_credential(self._fs)

        close_on_loop(close)


def _failure(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    code, message, detail = headers.get("x-ms-error-code", ""), "", ""
    with suppress(ElementTree.ParseError):
        root = ElementTree.fromstring(body)
        code = code or root.findtext("Code", "")
        message = root.findtext("Message", "").partition("\n")[0]
        detail = root.findtext("AuthenticationErrorDetail", "")  # It may quote the signature.
    # Only Azure's own codes say that a blob is absent or present.
    kind = _KINDS.get(code, FailureKind.FATAL if status in (404, 412) else kind_of_status(status))
    if kind is FailureKind.DENIED and ("expir" in detail.lower() or "time frame" in detail):
        kind = FailureKind.EXPIRED
    return Failure(kind, f"HTTP {status} {code}: {message}".removesuffix(": "))
