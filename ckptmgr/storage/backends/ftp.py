"""FTP, over the connection and the login of fsspec's driver."""

import ftplib
import io
import posixpath
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from typing import Any, TypeVar

from fsspec.implementations.ftp import FTPFileSystem

from ckptmgr.storage.backends.generic import Client, GenericBackend
from ckptmgr.storage.backends.retry import Failure, FailureKind

T = TypeVar("T")

_UNKNOWN_COMMAND = ("500", "502")


class _FileSystem(FTPFileSystem):  # type: ignore[misc]
    """The driver takes any error for an absent path, so a run could read as empty.

    FTP itself has one answer, 550, for "absent" and "denied". Here a path is absent only if a
    listing of its folder lacks it.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        #: FTP has one control connection, which serves one command at a time.
        self.lock = threading.Lock()

    def ls(self, path: str, detail: bool = True, **kwargs: Any) -> list[dict[str, Any]]:
        with self._unless_absent(path):
            found = [(name, f) for name, f in self.ftp.mlsd(path) if name not in (".", "..")]
        return [
            _described(posixpath.join(path, name), facts)
            for name, facts in found
            if facts["type"].lower() not in ("cdir", "pdir")
        ]

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        if path == "/":
            return _described(path, {"type": "dir"})
        for item in self.ls(posixpath.dirname(path)):
            if item["name"] == path:
                return item
        raise FileNotFoundError(path)

    def cat_file(self, path: str, start: int, end: int, **kwargs: Any) -> bytes:
        self.ftp.voidcmd("TYPE I")
        with self.ftp.transfercmd(f"RETR {path}", start or None) as data, data.makefile("rb") as f:
            content: bytes = f.read(end - start)
        # The server complains if the file went on. The caller checks the length.
        with suppress(ftplib.error_temp):
            self.ftp.voidresp()
        return content

    def pipe_file(self, path: str, value: bytes, **kwargs: Any) -> None:
        self.ftp.storbinary(f"STOR {path}", io.BytesIO(value), self.blocksize)

    def put_file(self, lpath: str, rpath: str, **kwargs: Any) -> None:
        with open(lpath, "rb") as file:
            self.ftp.storbinary(f"STOR {rpath}", file, self.blocksize)

    def rm_file(self, path: str) -> None:
        with self._unless_absent(path):
            self.ftp.delete(path)

    def rmdir(self, path: str) -> None:
        with self._unless_absent(path):
            self.ftp.rmd(path)

    @contextmanager
    def _unless_absent(self, path: str) -> Iterator[None]:
        """Lets a refusal stand, unless `path` turns out to be absent: that is FileNotFoundError."""
        try:
            yield
        except ftplib.error_perm as error:
            if str(error).startswith(_UNKNOWN_COMMAND):
                cause = f"the server lacks a command, probably MLSD for exact listings ({error})"
                raise Failure(FailureKind.UNSUPPORTED, cause) from None
            self.info(path)
            raise


class FTPBackend(GenericBackend):
    """Requests take turns on one connection."""

    def _connect(self, timeout: float) -> Client:
        return Client(_FileSystem(**{"timeout": timeout, **self._options}))

    def _request(
        self, verb: str, path: str, send: Callable[[Client, float], T], *expected: FailureKind
    ) -> T:
        def in_turn(client: Client, timeout: float) -> T:
            with client.fs.lock:
                if client.fs.ftp.sock is None:
                    raise ConnectionResetError("an earlier request broke the connection")
                try:
                    return send(client, timeout)
                except (FileNotFoundError, FileExistsError, ftplib.error_perm):
                    raise
                except BaseException:
                    client.fs.ftp.close()  # An answer may still be on its way.
                    raise

        return super()._request(verb, path, in_turn, *expected)

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        if isinstance(error, ftplib.error_perm):
            return Failure(FailureKind.DENIED, failure.cause)
        if isinstance(error, ftplib.Error):
            return Failure(FailureKind.TRANSIENT, failure.cause)
        return failure


def _described(path: str, facts: dict[str, str]) -> dict[str, Any]:
    """The facts of a line of MLSD, in fsspec's terms."""
    is_folder = facts["type"].lower() == "dir"
    item: dict[str, Any] = {"name": path, "type": "directory" if is_folder else "file"}
    item["size"] = int(facts.get("size", 0))
    if "modify" in facts:
        stamp = facts["modify"].partition(".")[0]
        item["mtime"] = datetime.strptime(stamp, "%Y%m%d%H%M%S").replace(tzinfo=timezone.utc)
    return item
