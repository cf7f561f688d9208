"""S3 and compatible servers, through s3fs's client."""

import errno
import logging
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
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
from ckptmgr.storage.backends.base import Entry, listed_size
from ckptmgr.storage.backends.bucket import BucketBackend, Page, Wanted, range_header, read_range
from ckptmgr.storage.backends.connection import detach_finalizers
from ckptmgr.storage.backends.loop import Body, Watch
from ckptmgr.storage.backends.retry import Failure, FailureKind
from ckptmgr.storage.backends.s3_client import Client, content_md5, failure_of

logger = logging.getLogger(__name__)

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
_ASKS_FOR_MD5 = re.compile(r"HTTP 400 .*content-?md5", re.IGNORECASE)
# A listing with more folders than this is compared with the keys, and again when they double.
_FEW_FOLDERS = 16


class S3Backend(BucketBackend[Client]):
    _mangled_in_url = "?"
    _has_conditional_writes = True
    #: Of the other servers only MinIO is trusted with If-None-Match and StartAfter. Some ignore
    #: them, and say nothing.
    _is_minio = False
    _batch_size = 1000
    #: Set once the server has asked for a checksum, as it does under object lock.
    _sends_md5 = False
    _is_aws = False
    #: Whether the server may list a prefix whose objects are gone, as MinIO does with versioning.
    _has_empty_prefixes = False
    _trusted_folders = _FEW_FOLDERS

    def _split(self, location: str) -> tuple[str, str]:
        bucket, root = super()._split(location)
        if bucket.startswith("arn:") and bucket.endswith(":accesspoint"):
            name, root = super()._split(root)
            return f"{bucket}/{name}", root
        return bucket, root

    def _connect(self, timeout: float) -> Client:
        async def connect() -> Client:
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
            return Client(fs)

        client = Watch(timeout).run(connect)
        self._is_aws = client.is_aws
        return client

    def _explain(self, error: Exception) -> Failure:
        if isinstance(error, boto.ClientError):
            return failure_of(error)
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
        key, md5 = self._key(path), content_md5(view) if self._sends_md5 else None

        async def send(client: Client, watch: Watch) -> Any:
            with Body(view, watch) as body:
                return await client.call(
                    operation, Bucket=self._bucket, Key=key, Body=body, ContentMD5=md5, **arguments
                )

        try:
            answer = self._call("write", path, send, *expected)
        except StorageError as error:
            if md5 or not _ASKS_FOR_MD5.search(str(error)):
                raise
            self._sends_md5 = True
            return self._send(path, view, operation, *expected, **arguments)
        self._learn_from(answer)
        return answer

    def _learn_from(self, answer: Any) -> None:
        """Note what kind of server this is, and whether the bucket keeps versions."""
        server = answer["ResponseMetadata"]["HTTPHeaders"].get("server", "")
        if server == "MinIO":
            self._is_minio = True
        # SeaweedFS has real folders, and removes the empty ones late.
        if server.startswith("SeaweedFS") or (answer.get("VersionId") and not self._is_aws):
            self._has_empty_prefixes = True

    def _keys(self, folder: str, prefix: str, recursive: bool) -> Iterable[Entry]:
        """Only folders that hold an object. Else every pruned one would cost requests for ever."""
        if self._has_empty_prefixes and not recursive:
            return tuple(self._keys_and_their_folders(folder, prefix))
        listed = tuple(super()._keys(folder, prefix, recursive))
        folders = {entry.name for entry in listed if entry.name.endswith("/")}
        is_trusted = len(folders) <= self._trusted_folders and not self._has_empty_prefixes
        if recursive or self._is_aws or is_trusted:
            return listed
        # A reader has seen no version yet, and some servers keep prefixes without versioning.
        self._trusted_folders = max(_FEW_FOLDERS, 2 * len(folders))
        found = tuple(self._keys_and_their_folders(folder, prefix))
        if folders.difference(entry.name for entry in found):
            self._has_empty_prefixes = True
        return found

    def _keys_and_their_folders(self, folder: str, prefix: str) -> Iterator[Entry]:
        """What a delimiter would give, from the keys. MinIO can skip the rest of a folder."""
        after = ""
        page = self._page(folder, prefix, True, None)
        while True:
            last = ""
            for entry in page.entries:
                name, slash, _ = entry.name.removeprefix(prefix).partition("/")
                last = f"{prefix}{name}{slash}"
                yield Entry(last) if slash else entry
            if not page.next_token:
                return
            if self._is_minio and last.endswith("/") and last > after:
                after = last
                page = self._page(folder, prefix, True, None, f"{last}\U0010ffff")
            else:
                page = self._page(folder, prefix, True, page.next_token)

    def _page(
        self, folder: str, prefix: str, recursive: bool, token: str | None, after: str | None = None
    ) -> Page:
        arguments = {"Prefix": prefix, "ContinuationToken": token, "StartAfter": after}
        arguments["Delimiter"] = None if recursive else "/"

        async def ask(client: Client, watch: Watch) -> Any:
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
        self._learn_from(answer)
        entries = [Entry(item["Prefix"]) for item in answer.get("CommonPrefixes", ())]
        entries += [
            Entry(item["Key"], False, item["Size"], item["LastModified"].timestamp())
            for item in answer.get("Contents", ())
        ]
        return Page(entries, answer.get("NextContinuationToken"))

    def _get(self, path: str, wanted: Wanted) -> bytes:
        key = self._key(path)

        async def get(client: Client, watch: Watch) -> bytes:
            try:
                answer = await client.call(
                    "get_object", Bucket=self._bucket, Key=key, Range=range_header(wanted)
                )
            except boto.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] == 416:
                    return b""
                raise
            self._learn_from(answer)
            status = answer["ResponseMetadata"]["HTTPStatusCode"]
            length, sent = answer.get("ContentLength"), answer.get("ContentRange")
            try:
                chunks = _chunks(answer["Body"])
                return await read_range(watch, chunks, status, length, sent, wanted)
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
            return listed_size(self, path) is None
        except StorageError:
            return False

    def _put(self, path: str, view: memoryview, *, only_if_absent: bool) -> None:
        is_atomic = self._has_conditional_writes and (self._is_aws or self._is_minio)
        if only_if_absent and not is_atomic and listed_size(self, path) is not None:
            raise FileExistsError(errno.EEXIST, "File exists", self.url_of(path))
        if only_if_absent and self._has_conditional_writes:
            try:
                self._send(path, view, "put_object", FailureKind.EXISTS, IfNoneMatch="*")
                return
            except StorageError as error:
                if error.errno != errno.ENOTSUP:
                    raise
                self._has_conditional_writes = False
                logger.warning(
                    "There are no conditional writes to %s, so only one job at a time may save "
                    "there. %s",
                    self.url,
                    error,
                )
                self._put(path, view, only_if_absent=True)
                return
        self._send(path, view, "put_object")

    def _put_parts(self, path: str, size: int, parts: Iterator[memoryview]) -> None:
        key = self._key(path)
        upload = self._begin_upload(path, key)
        # An upload that began with an algorithm must name each part's checksum when it completes.
        algorithm = (self._options.get("s3_additional_kwargs") or {}).get("ChecksumAlgorithm")
        echoed = ("ETag", f"Checksum{algorithm.upper()}") if algorithm else ("ETag",)
        with self._undone_on_failure(path, lambda: self._abort(path, upload)):
            sent = []
            for number, part in enumerate(parts, 1):
                answer = self._send(path, part, "upload_part", UploadId=upload, PartNumber=number)
                sent.append({"PartNumber": number} | {n: answer[n] for n in echoed if n in answer})
            try:
                self._ask(
                    *("write", path, "complete_multipart_upload", FailureKind.ABSENT),
                    Key=key,
                    UploadId=upload,
                    MultipartUpload={"Parts": sent},
                )
            except FileNotFoundError:
                # The upload is gone also if an earlier try completed it and its response was lost.
                if listed_size(self, path) != size:
                    raise StorageError(
                        f"Cannot write {self.url_of(path)}: its upload was aborted on the server. "
                        "Check the bucket's lifecycle rules"
                    ) from None

    def _begin_upload(self, path: str, key: str) -> str:
        tries = 0

        async def begin(client: Client, watch: Watch) -> Any:
            nonlocal tries
            tries += 1
            return await client.call("create_multipart_upload", Bucket=self._bucket, Key=key)

        upload: str = self._call("write", path, begin)["UploadId"]
        if tries > 1:
            # A try whose answer was lost left an empty upload. Finding it may not be permitted.
            with suppress(OSError):
                # A directory bucket takes only a folder as the prefix, and MinIO only a whole key.
                prefix = key[: key.rfind("/") + 1] if self._bucket.endswith("--x-s3") else key
                found = self._ask("list", path, "list_multipart_uploads", Prefix=prefix)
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
        key = self._key(path)
        self._learn_from(self._ask("delete", path, "delete_object", FailureKind.ABSENT, Key=key))

    def _delete_batch(self, client: Client, timeout: float, keys: Sequence[str]) -> set[str]:
        batch = {"Objects": [{"Key": key} for key in keys]}
        answer = Watch(timeout).run(
            lambda: client.call("delete_objects", Bucket=self._bucket, Delete=batch)
        )
        return {item.get("Key") for item in answer.get("Deleted", ())}

    def copy(self, source: str, target: str) -> bool:
        origin = {"Bucket": self._bucket, "Key": self._key(source)}
        try:
            answer = self._ask(
                "copy", source, "copy_object", Key=self._key(target), CopySource=origin
            )
        except StorageError as error:
            # Under object lock, some servers demand a checksum that only an upload has.
            if error.errno != errno.ENOTSUP and not _ASKS_FOR_MD5.search(str(error)):
                raise
            return False
        # S3 sends its 200 before it copies. Only a result says that the copy was made.
        return bool(answer.get("CopyObjectResult", {}).get("ETag"))


async def _chunks(body: Any) -> AsyncIterator[bytes]:
    while chunk := await body.read(MIB):
        yield chunk
