"""Google Cloud Storage, with gcsfs's credentials. `gcs_client` says why the requests are ours."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import ChecksumError, HttpError, is_retriable
from google.auth import exceptions as auth

from ckptmgr._compat.gcsfs import open_session
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.backends.bucket import BucketBackend, Page, Wanted, range_header
from ckptmgr.storage.backends.connection import detach_finalizers
from ckptmgr.storage.backends.gcs_client import Answer, Checker, Client, Upload, quoted
from ckptmgr.storage.backends.loop import Watch
from ckptmgr.storage.backends.retry import MAY_PASS, Failure, FailureKind

_FIELDS = "kind,nextPageToken,prefixes,items(name,size,updated)"


class GCSBackend(BucketBackend[Client]):
    _is_checked = False
    _had_credentials = False
    _batch_size = 100

    def _connect(self, timeout: float) -> Client:
        fs = self._authenticate()

        async def connect() -> aiohttp.ClientSession:
            if self._config.max_requests > 32:  # aiohttp's default is 100 connections.
                unlimited = aiohttp.TCPConnector(limit=0)
                fs.session_kwargs = {"connector": unlimited, **fs.session_kwargs}
            return await open_session(fs)

        client = Client(fs, Watch(timeout).run(connect), self._bucket)
        detach_finalizers(fs)
        try:
            self._refuse_zonal(client, timeout)
        except BaseException:
            client.close()
            raise
        return client

    def _authenticate(self) -> Any:
        """Credentials that were found once are waited for, where gcsfs would go on anonymously."""
        ours = {"asynchronous": True, "skip_instance_cache": True}
        try:
            # The plain class: the one that gcsfs registers would add gRPC, for zonal buckets.
            fs = GCSFileSystem(**{**self._options, **ours})
        except Exception as error:
            if not self._had_credentials:
                raise
            raise Failure(FailureKind.EXPIRED, self._explain(error).cause) from None
        if self._had_credentials and fs.credentials.credentials is None:
            raise Failure(FailureKind.EXPIRED, "the credentials can no longer be found")
        self._had_credentials = fs.credentials.credentials is not None
        return fs

    def _spoils_client(self, failure: Failure) -> bool:
        # An anonymous client that is denied may date from an outage, so the next call looks again.
        is_anonymous = failure.kind is FailureKind.DENIED and not self._had_credentials
        return is_anonymous or super()._spoils_client(failure)

    def _refuse_zonal(self, client: Client, timeout: float) -> None:
        if self._is_checked:
            return
        # With a prefix, this takes no more than the permission to list it.
        url = client.url("storageLayout", prefix=f"{self._root}/" if self._root else None)
        try:
            layout = client.send("GET", url, timeout).json()
        except Failure as failure:
            # An emulator has no such call. A real refusal comes again with the request itself.
            if failure.kind in MAY_PASS:
                raise
            self._is_checked = failure.kind is FailureKind.UNSUPPORTED
            return
        if str(layout.get("locationType")).lower() == "zone":
            raise Failure(
                FailureKind.FATAL,
                "this is a zonal bucket, which shows an object before it is whole. "
                "Use a regional or multi-regional one",
            )
        self._is_checked = True

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        is_unrefreshed = any(isinstance(e, auth.RefreshError) for e in (error, error.__cause__))
        if is_unrefreshed or (isinstance(error, HttpError) and error.code == 401):
            return Failure(FailureKind.EXPIRED, failure.cause)
        if "Network error" in failure.cause:  # gcsfs could not ask when a raw token expires.
            return Failure(FailureKind.TRANSIENT, failure.cause)
        if isinstance(error, auth.TransportError | ChecksumError) or (
            not isinstance(error, aiohttp.ClientError) and is_retriable(error)
        ):
            return Failure(FailureKind.TRANSIENT, failure.cause)
        return failure

    def _page(self, folder: str, prefix: str, recursive: bool, token: str | None) -> Page:
        query = {"prefix": prefix or None, "pageToken": token, "fields": _FIELDS}
        query["delimiter"] = None if recursive else "/"

        def ask(client: Client, timeout: float) -> Any:
            answer = _in_bucket(client, "GET", client.url("o", "", **query), timeout).json()
            if answer.get("kind") != "storage#objects":
                raise Failure(FailureKind.TRANSIENT, "the answer is not a listing")
            return answer

        answer = self._request("list", folder, ask)
        entries = [Entry(name) for name in answer.get("prefixes", ())]
        # A server may leave out a field that is zero, as protobuf's JSON does.
        entries += [
            Entry(item["name"], False, int(item.get("size", 0)), _seconds(item["updated"]))
            for item in answer.get("items", ())
        ]
        return Page(entries, answer.get("nextPageToken"))

    def _get(self, path: str, wanted: Wanted) -> bytes:
        tail = f"o/{quoted(self._key(path))}"
        headers = {"Range": range_header(wanted), "Accept-Encoding": "identity"}

        def get(client: Client, timeout: float) -> bytes:
            url = client.url(tail, "/download", alt="media")
            return client.send("GET", url, timeout, headers=headers, wanted=wanted).body

        try:
            return self._request("read", path, get, FailureKind.ABSENT)
        except FileNotFoundError:
            self._check_bucket(path)
            raise

    def _delete(self, path: str) -> None:
        tail = f"o/{quoted(self._key(path))}"

        def delete(client: Client, timeout: float) -> None:
            client.send("DELETE", client.url(tail), timeout)

        try:
            self._request("delete", path, delete, FailureKind.ABSENT)
        except FileNotFoundError:
            self._check_bucket(path)

    def _delete_batch(self, client: Client, timeout: float, keys: Sequence[str]) -> set[str]:
        # Which of them failed does not matter: deleting all again one by one is harmless.
        return set(keys) if client.delete_all(keys, timeout) else set()

    def _check_bucket(self, path: str) -> None:
        """A 404 may be about the bucket, unless that has been seen to exist."""
        if not self._answered:
            self._page(path, self._key(path), False, None)

    def _put(self, path: str, view: memoryview, *, only_if_absent: bool) -> None:
        key = self._key(path)
        query = {"name": key, "ifGenerationMatch": "0" if only_if_absent else None}

        def put(client: Client, timeout: float) -> None:
            # An empty body goes in the multipart form, the only one that emulators accept for it.
            body, headers = (view, {}) if view else _empty_multipart(key)
            url = client.url("o", "/upload", uploadType="media" if view else "multipart", **query)
            answer = _in_bucket(client, "POST", url, timeout, body, headers)
            checker = Checker(client.fs.consistency)
            checker.update(view)
            checker.validate(answer.json())

        self._request("write", path, put, *([FailureKind.EXISTS] if only_if_absent else []))

    def _put_parts(self, path: str, size: int, parts: Iterator[memoryview]) -> None:
        key = self._key(path)

        def begin(client: Client, timeout: float) -> Upload:
            url = client.url("o", "/upload", uploadType="resumable", name=key)
            headers = {"Content-Type": "application/json", "X-Upload-Content-Length": str(size)}
            body = memoryview(json.dumps({"name": key}).encode())
            answer = _in_bucket(client, "POST", url, timeout, body, headers)
            return Upload(answer.headers["Location"], size, client.fs.consistency)

        upload = self._request("write", path, begin)

        def cancel() -> None:
            # An upload that is never finished shows nowhere, costs nothing, and expires.
            with suppress(Failure):
                self._attempt(upload.cancel, self._config.request_timeout)

        with self._undone_on_failure(path, cancel):
            for part in parts:
                upload.take(part)
                self._request("write", path, upload.send)
        try:
            upload.checker.validate(upload.result)
        except (ChecksumError, AssertionError):
            raise StorageError(
                f"Cannot write {self.url_of(path)}: it was changed on the way. Save again"
            ) from None

    def copy(self, source: str, target: str) -> bool:
        old, new = quoted(self._key(source)), quoted(self._key(target))
        tail = f"o/{old}/rewriteTo/b/{quoted(self._bucket)}/o/{new}"
        progress: dict[str, Any] = {}

        def rewrite(client: Client, timeout: float) -> Any:
            url = client.url(tail, rewriteToken=progress.get("rewriteToken"))
            headers = {"Content-Type": "application/json"}
            return client.send("POST", url, timeout, headers=headers).json()

        while not progress.get("done"):
            progress = self._request("copy", source, rewrite)
        return True


def _in_bucket(client: Client, *request: Any) -> Answer:
    """A request that names no existing object, so that a 404 is about the bucket."""
    try:
        return client.send(*request)
    except Failure as failure:
        if failure.kind is not FailureKind.ABSENT:
            raise
        raise Failure(
            FailureKind.NO_BUCKET, f"the bucket does not exist ({failure.cause})"
        ) from None


def _empty_multipart(key: str) -> tuple[memoryview, dict[str, str]]:
    text = (
        f"--=part=\r\nContent-Type: application/json\r\n\r\n{json.dumps({'name': key})}\r\n"
        "--=part=\r\nContent-Type: application/octet-stream\r\n\r\n\r\n--=part=--"
    )
    return memoryview(text.encode()), {"Content-Type": 'multipart/related; boundary="=part="'}


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()
