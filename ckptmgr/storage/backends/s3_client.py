"""Single calls on the botocore client that s3fs configures, and what its errors mean."""

import base64
import hashlib
import logging
import os
from typing import Any
from urllib.parse import urlsplit

import botocore
from botocore import exceptions as boto

from ckptmgr.storage.backends.loop import close_on_loop
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status

logger = logging.getLogger(__name__)

_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
# By the code of S3, of KMS (which S3 passes on with the prefix "KMS."), or of STS.
_KINDS = {
    "NoSuchBucket": FailureKind.NO_BUCKET,
    "NoSuchKey": FailureKind.ABSENT,
    "NoSuchUpload": FailureKind.ABSENT,
    "NotImplemented": FailureKind.UNSUPPORTED,
    **dict.fromkeys(
        (
            *("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
            *("ExpiredTokenException", "InvalidIdentityToken", "RequestExpired"),
        ),
        FailureKind.EXPIRED,
    ),
    **dict.fromkeys(
        (
            *("SlowDown", "RequestTimeout", "InternalError", "OperationAborted"),
            *("TooManyRequests", "TooManyRequestsException", "RequestLimitExceeded"),
            *("BandwidthLimitExceeded", "PriorRequestNotComplete", "IDPCommunicationError"),
            *("KMSInternalException", "DependencyTimeoutException", "KeyUnavailableException"),
            *("ConditionalRequestConflict", "IncompleteBody", "BadDigest"),
            *("XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"),
        ),
        FailureKind.TRANSIENT,
    ),
}


class Client:
    """Lives on the event loop. `is_aws` is false for a custom endpoint, however that was set."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self.is_aws = (urlsplit(fs.s3.meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS)
        self._clients: set[Any] = set()  # With `cache_regions`, s3fs adds one for each region.
        self._adopt(fs.s3)
        self._warn_of_unknown_options()

    async def call(self, operation: str, **arguments: Any) -> Any:
        """As s3fs calls it, with those of the user's `s3_additional_kwargs` that apply, once."""
        client = await self._fs.get_s3(arguments["Bucket"])
        if client not in self._clients:
            self._adopt(client)
        known = _arguments_of(client, client.meta.method_to_api_mapping[operation])
        # Ours are conditions, and a request without its condition would break a promise.
        if unknown := [n for n, value in arguments.items() if value is not None and n not in known]:
            raise Failure(
                FailureKind.UNSUPPORTED,
                f"botocore {botocore.__version__} cannot send {unknown[0]}; upgrade aiobotocore",
            )
        given = {**self._fs.s3_additional_kwargs, **self._fs.req_kw, **arguments}
        accepted = {name: given[name] for name in known if given.get(name) is not None}
        return await getattr(client, operation)(**accepted)

    def close(self) -> None:
        for client in self._clients:
            close_on_loop(client.close)

    def _adopt(self, client: Any) -> None:
        """Many other servers refuse botocore's optional checksums, or store them as content."""
        self._clients.add(client)
        if self.is_aws:
            return
        chosen = {*self._fs.config_kwargs, *self._fs.session.get_scoped_config()}
        for setting in _CHECKSUM_SETTINGS:
            if setting not in chosen and f"AWS_{setting.upper()}" not in os.environ:
                setattr(client.meta.config, setting, "when_required")
        client.meta.events.register("before-sign.s3.DeleteObjects", _checksum_by_md5)

    def _warn_of_unknown_options(self) -> None:
        client, unknown = self._fs.s3, set(self._fs.s3_additional_kwargs)
        for operation in ("PutObject", *client.meta.service_model.operation_names):
            if not unknown:
                return
            unknown.difference_update(_arguments_of(client, operation))
        if unknown:
            logger.warning(
                "botocore %s does not know %s in s3_additional_kwargs, so it is NOT sent. "
                "Check the spelling, or upgrade aiobotocore",
                botocore.__version__,
                ", ".join(sorted(unknown)),
            )


def content_md5(data: bytes | memoryview) -> str:
    """The one checksum that every S3 server knows."""
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def failure_of(error: boto.ClientError) -> Failure:
    """What an error response means."""
    details = error.response.get("Error", {})
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = str(details.get("Code"))
    cause = f"HTTP {status} {code}: {details.get('Message')}"
    if kind := _KINDS.get(code.removeprefix("KMS.")):
        return Failure(kind, cause)
    # Throttling often has the status 400, and a copy that fails midway has already sent its 200.
    if "Throttl" in code or status == 200:
        return Failure(FailureKind.TRANSIENT, cause)
    # A 404 without S3's code is some other server's, and says nothing of the key.
    return Failure(FailureKind.FATAL if status == 404 else kind_of_status(status), cause)


def _arguments_of(client: Any, operation: str) -> Any:
    shape = client.meta.service_model.operation_model(operation).input_shape
    return shape.members if shape else {}


def _checksum_by_md5(request: Any, **_: Any) -> None:
    for name in tuple(request.headers):
        if name.lower().startswith(("x-amz-checksum-", "x-amz-sdk-checksum-", "content-md5")):
            del request.headers[name]
    request.headers["Content-MD5"] = content_md5(request.body)
