"""WebDAV, through the client of webdav4's driver."""

import io
import re
from typing import Any

import httpx
from webdav4.client import BadGatewayError, ClientError, ResourceLocked, ResourceNotFound
from webdav4.client import Client as DavClient
from webdav4.fsspec import WebdavFileSystem

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.generic import Client, GenericBackend
from ckptmgr.storage.backends.paths import Options
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status


class _LiteralClient(DavClient):  # type: ignore[misc]
    def join_url(self, path: str, add_trailing_slash: bool = False) -> Any:
        """httpx would take a name's "%41" for an "A"."""
        return super().join_url(path.replace("%", "%25"), add_trailing_slash)


class _FileSystem(WebdavFileSystem):  # type: ignore[misc]
    """The driver strips spaces from names, takes no `mode`, and reads from 0 before it seeks."""

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[Any]:
        try:
            items: list[Any] = self.client.ls(path, detail=True)
        except ResourceNotFound:
            raise FileNotFoundError(path) from None
        return [{**item, "size": item["content_length"] or 0} for item in items]

    def cat_file(self, path: str, start: int, end: int, **kwargs: Any) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        answer = self.client.request("GET", path, headers=headers)
        # Without the header, the answer is the whole file.
        sent = re.search(r"(\d+)-", answer.headers.get("Content-Range", "0-"))
        if sent is None or (first := int(sent[1])) > start:
            raise Failure(FailureKind.TRANSIENT, "the server sent another range")
        return bytes(answer.content[start - first : end - first])

    def pipe_file(self, path: str, value: bytes, **kwargs: Any) -> None:
        self.client.upload_fileobj(io.BytesIO(value), path, overwrite=True, size=len(value))

    def rmdir(self, path: str) -> None:
        if not self.ls(path):  # DELETE takes a folder's content along.
            self.rm_file(path)


class _Client(Client):
    def close(self) -> None:
        self.fs.client.http.close()


class WebDAVBackend(GenericBackend):
    """The URL is a path below `base_url`. A MOVE need not be atomic, so it does not rename."""

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        if "base_url" not in storage_options:
            raise ConfigError(
                "A WebDAV URL names only the folder, as in webdav://runs/first. Name the server "
                'with storage_options={"base_url": "https://host/path"}'
            )
        super().__init__(url, storage_options, config)
        self._root = f"/{self._root.lstrip('/')}"  # The first part is a folder, and no bucket.
        self.renames = False

    def _connect(self, timeout: float) -> Client:
        dav = _LiteralClient(**{"timeout": timeout, **self._options, "retry": False})
        client = _Client(_FileSystem(dav.base_url, client=dav, skip_instance_cache=True))
        try:
            if not dav.exists("/"):  # Else a wrong base_url would read as an empty run.
                raise Failure(FailureKind.FATAL, "base_url is no folder on the server")
        except BaseException:
            client.close()
            raise
        return client

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        if isinstance(error, httpx.TimeoutException):
            return Failure(FailureKind.STALLED, failure.cause)
        if "CERTIFICATE_VERIFY_FAILED" in failure.cause:
            return Failure(FailureKind.FATAL, failure.cause)
        if isinstance(error, httpx.TransportError | BadGatewayError | ResourceLocked):
            return Failure(FailureKind.TRANSIENT, failure.cause)
        if isinstance(error, ResourceNotFound):
            return Failure(FailureKind.ABSENT, failure.cause)
        if isinstance(error, ClientError):
            return Failure(kind_of_status(getattr(error, "status_code", 400)), failure.cause)
        return failure
