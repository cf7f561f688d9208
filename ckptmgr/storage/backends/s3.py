"""S3 and compatible servers, through s3fs's client."""

import errno
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions as boto
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError

from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.backends.bucket import BucketBackend, Page, range_header, read_range
from ckptmgr.storage.backends.connection import detach_finalizers
from ckptmgr.storage.backends.loop import Body, Watch, close_on_loop
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status

logger = logging.getLogger(__name__)

_KINDS = {
    "NoSuchBucket": FailureKind.NO_BUCKET,
    "NoSuchKey": FailureKind.ABSENT,
    "NoSuchUpload": FailureKind.ABSENT,
    "NotImplemented": FailureKind.UNSUPPORTED,
    **dict.fromkeys(
        ("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
        FailureKind.EXPIRED,
    ),
    **dict.fromkeys(
        (
            *("SlowDown", "Throttling", "RequestTimeout", "InternalError", "OperationAborted"),
            *("ConditionalRequestConflict", "IncompleteBody", "BadDigest"),
            *("XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"),
        ),
        FailureKind.TRANSIENT,
    ),
}
_TRANSIENT = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.FlexibleChecksumError,
    ResponseParserError,
)
_UNREFRESHED = (
    boto.NoCredentialsError,
    boto.CredentialRetrievalError,
    boto.TokenRetrievalError,
    boto.SSOError,
)
# Parsing the description of S3 is most of what a new client costs.
_shared_loader = cache(create_loader)


class _Client:
    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._clients = {fs.s3}  # With `cache_regions`, s3fs adds one for the bucket's region.

    async def call(self, operation: str, **arguments: Any) -> Any:
        """As s3fs calls it, with the user's `s3_additional_kwargs`, but only once."""
        client = await self._fs.get_s3(arguments["Bucket"])
        self._clients.add(client)
        model = client.meta.service_model.operation_model(
            client.meta.method_to_api_mapping[operation]
        )
        given = {**self._fs.s3_additional_kwargs, **self._fs.req_kw, **arguments}
        accepted = {n: given[n] for n in model.input_shape.members if given.get(n) is not None}
        return await getattr(client, operation)(**accepted)

    def close(self) -> None:
        for client in self._clients:
            close_on_loop(client.close)


class S3Backend(BucketBackend[_Client]):
    _mangled_in_url = "?"
    _has_conditional_writes = True

    def _split(self, location: str) -> tuple[str, str]:
        bucket, root = super()._split(location)
        if bucket.startswith("arn:") and bucket.endswith(":accesspoint"):
            name, root = super()._split(root)
            return f"{bucket}/{name}", root
        return bucket, root

    def _connect(self, timeout: float) -> _Client:
        async def connect() -> _Client:
            fs = s3fs.S3FileSystem(
                **{**self._options, "asynchronous": True, "skip_instance_cache": True}
            )
            fs.config_kwargs = {
                # The watch does the timing, and the callers' threads bound the connections.
                "connect_timeout": None,
                "read_timeout": None,
                "max_pool_connections": 4 * self._config.max_requests + 16,
                **fs.config_kwargs,
                "retries": {"total_max_attempts": 1},
            }
            if fs.session is None:
                fs.session = AioSession(**fs.kwargs)
                loader = _shared_loader(fs.session.get_config_variable("data_path"))
                fs.session.register_component("data_loader", loader)
            await fs.set_session()
            detach_finalizers(fs)
            return _Client(fs)

        return Watch(timeout).run(connect)

    def _explain(self, error: Exception) -> Failure:
        if isinstance(error, boto.ClientError):
            details = error.response.get("Error", {})
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code = details.get("Code")
            # A 404 without S3's code is some other server's, and says nothing of the key.
            kind = _KINDS.get(code, FailureKind.FATAL if status == 404 else kind_of_status(status))
            return Failure(kind, f"HTTP {status} {code}: {details.get('Message')}")
        failure = super()._explain(error)
        if isinstance(error, boto.SSLError) and "CERTIFICATE_VERIFY_FAILED" in failure.cause:
            return Failure(FailureKind.FATAL, failure.cause)
        if isinstance(error, _TRANSIENT) and failure.kind is not FailureKind.STALLED:
            return Failure(FailureKind.TRANSIENT, failure.cause)
        if isinstance(error, boto.NoCredentialsError) and not self._answered:
            return Failure(FailureKind.DENIED, failure.cause)
        if isinstance(error, _UNREFRESHED) or "credentials are still expired" in failure.cause:
            return Failure(FailureKind.EXPIRED, failure.cause)
        return failure

    def _ask(
        self, verb: str, path: str, operation: str, *expected: FailureKind, **arguments: Any
    ) -> Any:
        return self._call(
            verb,
            path,
            lambda client, _: client.call(operation, Bucket=self._bucket, **arguments),
            *expected,
        )

    def _send(
        self, path: str, view: memoryview, operation: str, *expected: FailureKind, **arguments: Any
    ) -> Any:
        key = self._key(path)

        async def send(client: _Client, watch: Watch) -> Any:
            with Body(view, watch) as body:
                return await client.call(
                    operation, Bucket=self._bucket, Key=key, Body=body, **arguments
                )

        return self._call("write", path, send, *expected)

    def _page(self, folder: str, prefix: str, recursive: bool, token: str | None) -> Page:
        arguments = {"Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
        if token:
            arguments["ContinuationToken"] = token

        async def ask(client: _Client, watch: Watch) -> Any:
            answer = await client.call("list_objects_v2", Bucket=self._bucket, **arguments)
            # botocore takes an empty body, or any page of XML, for a listing of nothing.
            if "IsTruncated" not in answer and "Name" not in answer:
                raise Failure(FailureKind.TRANSIENT, "the answer is not a listing")
            if answer.get("IsTruncated") and not answer.get("NextContinuationToken"):
                raise Failure(
                    FailureKind.UNSUPPORTED, "the listing is cut short with no way to go on"
                )
            return answer

        answer = self._call("list", folder, ask)
        entries = [Entry(item["Prefix"]) for item in answer.get("CommonPrefixes", ())]
        entries += [
            Entry(item["Key"], False, item["Size"], item["LastModified"].timestamp())
            for item in answer.get("Contents", ())
        ]
        return Page(entries, answer.get("NextContinuationToken"))

    def _size(self, path: str) -> int | None:
        """By a listing, whose first page has the key if it exists. None if absent."""
        key = self._key(path)
        first = self._page(path, key, False, None).entries
        return next((entry.size for entry in first if entry.name == key), None)

    def _get(self, path: str, wanted: range) -> bytes:
        key = self._key(path)

        async def get(client: _Client, watch: Watch) -> bytes:
            try:
                answer = await client.call(
                    "get_object", Bucket=self._bucket, Key=key, Range=range_header(wanted)
                )
            except boto.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                    return b""
                raise
            status = answer["ResponseMetadata"]["HTTPStatusCode"]
            length = answer.get("ContentLength")
            try:
                chunks = _chunks(answer["Body"])
                return await read_range(watch, chunks, status, length, wanted)
            finally:
                answer["Body"].close()

        try:
            return self._call("read", path, get, FailureKind.ABSENT)
        except StorageError as error:
            # S3 may answer 403 for an absent key to those who can list only a prefix.
            if "HTTP 403 AccessDenied" not in str(error) or not self._is_known_absent(path):
                raise
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", self.url_of(path))

    def _is_known_absent(self, path: str) -> bool:
        try:
            return self._size(path) is None
        except StorageError:
            return False

    def _put(self, path: str, view: memoryview, *, only_if_absent: bool) -> None:
        if only_if_absent and self._has_conditional_writes:
            try:
                self._send(path, view, "put_object", FailureKind.EXISTS, IfNoneMatch="*")
                return
            except StorageError as error:
                if error.errno != errno.ENOTSUP:
                    raise
            self._has_conditional_writes = False
            logger.warning(
                "The server of %s has no conditional writes, so only one job at a time may "
                "save there",
                self.url,
            )
        if only_if_absent and self._size(path) is not None:
            raise FileExistsError(errno.EEXIST, "File exists", self.url_of(path))
        self._send(path, view, "put_object")

    def _put_parts(self, path: str, size: int, parts: Iterator[memoryview]) -> None:
        key = self._key(path)
        upload = self._begin_upload(path, key)
        with self._undone_on_failure(path, lambda: self._abort(path, upload)):
            sent = []
            for number, part in enumerate(parts, 1):
                answer = self._send(path, part, "upload_part", UploadId=upload, PartNumber=number)
                sent.append({"PartNumber": number, "ETag": answer["ETag"]})
            try:
                self._ask(
                    *("write", path, "complete_multipart_upload", FailureKind.ABSENT),
                    Key=key,
                    UploadId=upload,
                    MultipartUpload={"Parts": sent},
                )
            except FileNotFoundError:
                # The upload is gone also if an earlier try completed it and its response was lost.
                if self._size(path) != size:
                    raise StorageError(
                        f"Cannot write {self.url_of(path)}: its upload was aborted on the server. "
                        "Check the bucket's lifecycle rules"
                    ) from None

    def _begin_upload(self, path: str, key: str) -> str:
        tries = 0

        async def begin(client: _Client, watch: Watch) -> Any:
            nonlocal tries
            tries += 1
            return await client.call("create_multipart_upload", Bucket=self._bucket, Key=key)

        upload: str = self._call("write", path, begin)["UploadId"]
        if tries > 1:
            # A try whose answer was lost left an empty upload. Finding it may not be permitted.
            with suppress(OSError):
                found = self._ask("list", path, "list_multipart_uploads", Prefix=key)
                for other in found.get("Uploads", ()):
                    if other["Key"] == key and other["UploadId"] != upload:
                        self._abort(path, other["UploadId"])
        return upload

    def _abort(self, path: str, upload: str) -> None:
        self._ask(
            *("abort the upload of", path, "abort_multipart_upload", FailureKind.ABSENT),
            Key=self._key(path),
            UploadId=upload,
        )

    def _delete(self, path: str) -> None:
        self._ask("delete", path, "delete_object", FailureKind.ABSENT, Key=self._key(path))

    def copy(self, source: str, target: str) -> bool:
        origin = {"Bucket": self._bucket, "Key": self._key(source)}
        try:
            self._ask("copy", source, "copy_object", Key=self._key(target), CopySource=origin)
        except StorageError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return False
        return True


async def _chunks(body: Any) -> AsyncIterator[bytes]:
    while chunk := await body.read(MIB):
        yield chunk
