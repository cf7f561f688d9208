"""Single requests to the JSON API of Google Cloud Storage, with gcsfs's credentials and session.

They are our own because every call of gcsfs, `call` included, makes up to six tries with pauses
that cannot be set or cancelled, and logs the error unredacted. It also holds a second copy of each
body, and reports no progress within a request. The retry policy, the memory budget and stall
detection each rule that out.
"""

import errno
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from gcsfs.checkers import get_consistency_checker
from yarl import URL

from ckptmgr.config import MIB
from ckptmgr.storage.backends.bucket import Wanted, read_response
from ckptmgr.storage.backends.loop import Body, Watch, close_on_loop
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status

_NO_BODY = memoryview(b"")
_INCOMPLETE = 308
_NOT_ERRORS = ((_INCOMPLETE, "PUT"), (416, "GET"))


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise Failure(FailureKind.TRANSIENT, "the answer is not JSON") from None


class Client:
    def __init__(self, fs: Any, session: aiohttp.ClientSession, bucket: str) -> None:
        self.fs = fs
        self._session = session
        self._bucket = bucket

    def url(self, tail: str, api: str = "", **query: str | None) -> str:
        if payer := self.fs.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else self.fs.project
        parameters = urlencode({n: v for n, v in query.items() if v is not None}, quote_via=quote)
        endpoint = self.fs.base.removesuffix("/storage/v1/").rstrip("/")
        base = f"{endpoint}{api}/storage/v1/b/{quoted(self._bucket)}"
        return f"{base}/{tail}?{parameters}".removesuffix("?")

    def send(
        self,
        method: str,
        url: str,
        timeout: float,
        view: memoryview = _NO_BODY,
        headers: Mapping[str, str] | None = None,
        wanted: Wanted | None = None,
    ) -> Answer:
        """One request. `wanted` is the range to read, of an object's content."""
        signed = {"Content-Type": "application/octet-stream", **(headers or {})}
        self.fs.credentials.apply(signed)  # Not on the loop: it may block to refresh the token.
        if view:
            signed["Content-Length"] = str(len(view))
        watch = Watch(timeout)

        async def exchange() -> Answer:
            with Body(view, watch) as body:
                async with self._session.request(
                    method,
                    URL(url, encoded=True),
                    headers=signed,
                    data=body if view else None,
                    timeout=aiohttp.ClientTimeout(),
                    allow_redirects=method == "GET",
                ) as response:
                    content = await read_response(response, watch, wanted)
                    return Answer(response.status, response.headers, content)

        answer = watch.run(exchange)
        if answer.status >= 300 and (answer.status, method) not in _NOT_ERRORS:
            raise _failure(answer, method, "authorization" in map(str.lower, signed))
        return answer

    def delete_all(self, keys: Sequence[str], timeout: float) -> bool:
        """One batch request, and whether every object is gone. gcsfs's `rm` expands patterns."""
        endpoint, body = self.fs.base.removesuffix("/storage/v1/").rstrip("/"), ""
        for key in keys:
            target = self.url(f"o/{quoted(key)}").removeprefix(endpoint)
            body += "--=part=\r\nContent-Type: application/http\r\n\r\n"
            body += f"DELETE {target} HTTP/1.1\r\n\r\n\r\n"
        headers = {"Content-Type": 'multipart/mixed; boundary="=part="'}
        view = memoryview(f"{body}--=part=--".encode())
        answer = self.send("POST", f"{endpoint}/batch/storage/v1", timeout, view, headers)
        return len(re.findall(rb"^HTTP/1\.1 (?:200|204|404)\b", answer.body, re.MULTILINE)) == len(
            keys
        )

    def close(self) -> None:
        close_on_loop(self._session.close)


class Checker:
    """The check of an upload that gcsfs's option `consistency` asks for."""

    def __init__(self, consistency: str | None) -> None:
        self._checker = get_consistency_checker(consistency)
        self._is_on = consistency not in (None, "none")

    def update(self, view: memoryview) -> None:
        # It takes only bytes, and a copy of the whole would not be within the memory budget.
        for start in range(0, len(view), MIB) if self._is_on else ():
            self._checker.update(view[start : start + MIB].tobytes())

    def validate(self, answer: Any) -> None:
        self._checker.validate_json_response(answer)


class Upload:
    """A resumable upload. After a failure it asks how much arrived, and sends the rest."""

    def __init__(self, url: str, size: int, consistency: str | None) -> None:
        self.checker = Checker(consistency)
        self.result: Any = None
        self._url = url
        self._size = size
        self._part = _NO_BODY
        self._end = 0
        self._stored: int | None = 0

    def take(self, part: memoryview) -> None:
        self._part, self._end = part, self._end + len(part)
        self.checker.update(part)

    def send(self, client: Client, timeout: float) -> None:
        if self._stored is None:
            self._stored = self._put(client, timeout, _NO_BODY, "*")
        while (start := self._stored) < self._end:
            if self._end - start > len(self._part):
                raise Failure(FailureKind.FATAL, "the server lost a part that it had acknowledged")
            rest, self._stored = self._part[start - self._end :], None
            self._stored = self._put(client, timeout, rest, f"{start}-{self._end - 1}")
            if self._stored <= start:
                raise Failure(FailureKind.TRANSIENT, "the server kept nothing of a part")
        if self._end == self._size and self.result is None:
            self._stored = None
            raise Failure(FailureKind.TRANSIENT, "the server has not finished the upload")

    def cancel(self, client: Client, timeout: float) -> None:
        client.send("DELETE", self._url, timeout)

    def _put(self, client: Client, timeout: float, view: memoryview, span: str) -> int:
        headers = {"Content-Range": f"bytes {span}/{self._size}"}
        answer = client.send("PUT", self._url, timeout, view, headers)
        if answer.status != _INCOMPLETE:
            self.result = answer.json()
            return self._size
        return (
            int(answer.headers["Range"].rpartition("-")[2]) + 1 if "Range" in answer.headers else 0
        )


def _failure(answer: Answer, method: str, has_token: bool) -> Failure:
    message = answer.body.decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        message = str(json.loads(message)["error"]["message"])
    kind, cause = kind_of_status(answer.status), f"HTTP {answer.status}: {message}"
    if method == "PUT" and answer.status in (404, 410):  # Only resumable uploads use PUT.
        return Failure(FailureKind.FATAL, f"the server dropped the upload ({cause})", errno.ESTALE)
    if answer.status == 401 and (has_token or "Invalid Credentials" in message):
        kind = FailureKind.EXPIRED
    elif answer.status == 404 and "bucket does not exist" in message:
        kind = FailureKind.NO_BUCKET
    return Failure(kind, cause.removesuffix(": "))


def quoted(name: str) -> str:
    return quote(name, safe="")
