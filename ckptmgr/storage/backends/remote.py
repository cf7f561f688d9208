"""What remote backends share: a connection, retries, and errors without secrets."""

import errno
import os
import socket
import ssl
import unicodedata
import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.connection import C, Connection
from ckptmgr.storage.backends.paths import Options, check_inside, join
from ckptmgr.storage.backends.redact import redact
from ckptmgr.storage.backends.retry import Failure, FailureKind, Retries

T = TypeVar("T")

_UNREACHABLE = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH})


class RemoteBackend(Backend, Generic[C]):
    """A subclass sets `url` and `_root`, and makes each request through `_request`."""

    #: Characters that the store itself would change in a name.
    _mangled = ""
    #: The folder's key or path within the store.
    _root: str

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        self._options = dict(storage_options)
        self._config = config
        self._connection: Connection[C] = Connection()
        self._answered = False
        self._report: Callable[[str], None] | None = None
        # For an owner that never calls close: sockets would stay open, and aiohttp would complain.
        weakref.finalize(self, self._connection.drop)

    @abstractmethod
    def _connect(self, timeout: float) -> C: ...

    def _explain(self, error: Exception) -> Failure:
        """What the driver's error means. A subclass adds those of its own library."""
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, ssl.SSLCertVerificationError):
            return Failure(FailureKind.FATAL, cause)
        for types, kind in (
            (TimeoutError, FailureKind.STALLED),
            ((ConnectionError, EOFError, socket.gaierror, ssl.SSLError), FailureKind.TRANSIENT),
            (FileNotFoundError, FailureKind.ABSENT),
            (FileExistsError, FailureKind.EXISTS),
            (PermissionError, FailureKind.DENIED),
            (NotImplementedError, FailureKind.UNSUPPORTED),
        ):
            if isinstance(error, types):
                return Failure(kind, cause)
        code = error.errno if isinstance(error, OSError) else None
        return Failure(
            FailureKind.TRANSIENT if code in _UNREACHABLE else FailureKind.FATAL, cause, code
        )

    def _spoils_client(self, failure: Failure) -> bool:
        return failure.kind is FailureKind.EXPIRED

    def close(self) -> None:
        self._connection.drop()

    def _report_retries(self, report: Callable[[str], None]) -> None:
        self._report = report

    def _request(
        self, verb: str, path: str, send: Callable[[C, float], T], *expected: FailureKind
    ) -> T:
        """Retry `send(client, timeout)`. ABSENT and EXISTS, if `expected`, raise their builtins."""
        where = self.url_of(path)
        retries = Retries(f"{verb} {where}", self._config, self._answered, self._report)
        try:
            return retries.run(lambda timeout: self._attempt(send, timeout))
        except Failure as error:
            kind, cause, code = error.kind, error.cause, error.errno
        # Raised out here, so that no driver's exception, with its signed URL, is chained to it.
        if kind in expected:
            raise OSError(kind.errno, os.strerror(kind.errno), where)
        tries = f" in {len(retries.failures)} tries" if len(retries.failures) > 1 else ""
        raise StorageError(code, f"Cannot {verb} {where}{tries}: {cause}. {kind.advice}")

    def _attempt(self, send: Callable[[C, float], T], timeout: float) -> T:
        client = None
        try:
            with self._connection.use(lambda: self._connect(timeout)) as client:
                result = send(client, timeout)
        except Exception as error:
            failure = error if isinstance(error, Failure) else self._explain(error)
        else:
            self._answered = True
            return result
        kind = failure.kind
        if client is None and kind in (FailureKind.ABSENT, FailureKind.EXISTS):
            # The error is about a local file, such as a key, and not about the store's content.
            kind = FailureKind.FATAL
        if client is not None and self._spoils_client(failure):
            self._connection.drop(client)
        raise Failure(kind, redact(failure.cause, self._options), failure.errno)

    def _key(self, path: str) -> str:
        """`path` as the store knows it."""
        check_inside(path, self.url)
        if character := first_mangled(path, self._mangled):
            raise StorageError(
                f"The name {path!r} holds the character {character!r}, which would not "
                f"survive in {self.url}. Choose a name without it"
            )
        return join(self._root.rstrip("/"), path) if self._root != "/" else f"/{path}"


def first_mangled(text: str, mangled: str) -> str | None:
    """The first of `mangled` in `text`, or a control character, or one that is not Unicode."""
    if text.isprintable() and set(mangled).isdisjoint(text):
        return None
    return next((c for c in text if c in mangled or unicodedata.category(c) in ("Cc", "Cs")), None)


def check_url(url: str, path: str, mangled: str) -> None:
    """Refuse a URL that its driver, or another tool, would take for another place.

    The messages leave the URL out, since what follows a '?' may be a signature.
    """
    scheme = url.partition("://")[0]
    if character := first_mangled(path, mangled):
        raise ConfigError(
            f"The {scheme}:// URL holds the character {character!r}, which its driver does not "
            "take literally. Choose a path without it; credentials go in storage_options"
        )
    path = path.strip("/")
    if path and not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ConfigError(
            f"The {scheme}:// URL holds '//', '.' or '..' as a part of its path, which stores "
            "read in different ways. Write the path without it"
        )


def without_password(url: str) -> str:
    scheme, _, rest = url.partition("://")
    host, slash, path = rest.rstrip("/").partition("/")
    login, at, host = host.rpartition("@")
    return f"{scheme}://{login.partition(':')[0]}{at}{host}{slash}{path}"
