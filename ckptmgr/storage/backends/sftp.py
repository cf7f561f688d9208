"""SFTP, over the SSH connection of fsspec's driver."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import paramiko  # type: ignore[import-untyped, unused-ignore]
from fsspec.implementations.sftp import SFTPFileSystem

from ckptmgr._compat.fsspec import options_in_url
from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends import sftp_steps as steps
from ckptmgr.storage.backends.base import Entry, by_name
from ckptmgr.storage.backends.paths import Options, Parts, exactly, flat
from ckptmgr.storage.backends.remote import RemoteBackend, check_url, without_password
from ckptmgr.storage.backends.retry import Failure, FailureKind

T = TypeVar("T")

# OpenSSH allows ten on one connection. An upload in parts keeps its channel while it waits for the
# next part, which may itself need a channel, so those have their own share.
_MOST_CHANNELS = 8
_MOST_UPLOADS = 2


class _Client:
    """A channel for each request in flight, since paramiko's cannot be shared by threads."""

    def __init__(self, fs: Any) -> None:
        self._ssh = fs.client
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle.put(fs.ftp)
        self._slots = threading.Semaphore(_MOST_CHANNELS)
        self._upload_slots = threading.Semaphore(_MOST_UPLOADS)

    @contextmanager
    def channel(self, timeout: float, *, for_upload: bool = False) -> Iterator[Any]:
        with self._upload_slots if for_upload else self._slots:
            try:
                ftp = self._idle.get_nowait()
            except queue.Empty:
                ftp = self._open_channel(timeout)
            ftp.get_channel().settimeout(timeout)
            try:
                yield ftp
            except (FileNotFoundError, FileExistsError):
                self._idle.put(ftp)
                raise
            except BaseException as error:
                is_broken = ftp.get_channel().closed
                ftp.close()  # Answers may still be on their way.
                if is_broken and isinstance(error, Exception):
                    raise ConnectionResetError("the connection was closed") from None
                raise
            self._idle.put(ftp)

    def _open_channel(self, timeout: float) -> Any:
        channel = self._ssh.get_transport().open_session(timeout=timeout)
        channel.settimeout(timeout)
        channel.invoke_subsystem("sftp")
        return paramiko.SFTPClient(channel)

    def close(self) -> None:
        self._ssh.close()


class _Upload:
    """A file that stays open from part to part, since some servers cannot add to a closed one.

    A try that fails gives up the file and its channel, and the next one opens them again.
    """

    def __init__(self, full: str, parents: bool) -> None:
        self.held = ExitStack()
        self._full, self._parents = full, parents
        self._sent = 0
        self._open: tuple[Any, Any] | None = None

    def add(self, part: memoryview, is_last: bool, client: _Client, timeout: float) -> None:
        with self.held.pop_all() as held:
            opened, self._open = self._open, None
            if opened is None:
                ftp = held.enter_context(client.channel(timeout, for_upload=True))
                file = steps.open_at(ftp, self._full, self._sent, self._parents)
                opened = ftp, held.enter_context(file)
            steps.write(*opened, part, durable=is_last)
            if not is_last:
                self.held.push(held.pop_all())
                self._open = opened
        self._sent += len(part)


class SFTPBackend(RemoteBackend[_Client]):
    renames = True

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        scheme, _, rest = url.partition("://")
        check_url(url, rest, "?#")
        if (login := options_in_url(SFTPFileSystem, url)) is None:
            raise ConfigError(f"The URL must have the form {scheme}://user@host:port/folder")
        super().__init__(url, {**login, **storage_options}, config)
        self._root = f"/{rest.partition('/')[2].rstrip('/')}"
        self.url = without_password(url)

    def _connect(self, timeout: float) -> _Client:
        timeouts = dict.fromkeys(("timeout", "banner_timeout", "auth_timeout"), timeout)
        return _Client(SFTPFileSystem(**{**timeouts, **self._options, "skip_instance_cache": True}))

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        lost = (paramiko.SSHException, paramiko.SFTPError)
        if isinstance(error, paramiko.AuthenticationException):
            is_cut_off = "timeout" in failure.cause or "transport shut down" in failure.cause
            return Failure(
                FailureKind.TRANSIENT if is_cut_off else FailureKind.DENIED, failure.cause
            )
        if isinstance(error, paramiko.BadHostKeyException) or any(
            words in failure.cause for words in ("known_hosts", "No authentication methods")
        ):
            return Failure(FailureKind.DENIED, failure.cause)
        if isinstance(error, (*lost, paramiko.ssh_exception.NoValidConnectionsError)):
            return Failure(FailureKind.TRANSIENT, failure.cause)
        return failure

    def _spoils_client(self, failure: Failure) -> bool:
        return failure.kind in (FailureKind.TRANSIENT, FailureKind.STALLED)

    def _do(self, verb: str, path: str, work: Callable[[Any], T], *expected: FailureKind) -> T:
        def send(client: _Client, timeout: float) -> T:
            with client.channel(timeout) as ftp:
                return work(ftp)

        return self._request(verb, path, send, *expected)

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        full = self._key(folder)

        def scan(ftp: Any) -> tuple[Entry, ...]:
            entries = by_name(steps.scan(ftp, full, "", recursive))
            if not entries and not folder:
                steps.check_reachable(ftp, full)
            return entries

        return self._do("list", folder, scan)

    def read(self, path: str, start: int, stop: int) -> bytes:
        full = self._key(path)

        return self._do(
            "read", path, lambda ftp: steps.read(ftp, full, start, stop), FailureKind.ABSENT
        )

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        parents = parents or not self.renames
        self._put(
            path, flat(data), steps.rename, parents, *([] if parents else [FailureKind.ABSENT])
        )

    def create(self, path: str, data: bytes) -> None:
        self._put(path, flat(data), steps.place_if_absent, True, FailureKind.EXISTS)

    def _put(
        self,
        path: str,
        view: memoryview,
        place: Callable[[Any, str, str], None],
        parents: bool,
        *expected: FailureKind,
    ) -> None:
        full = self._key(path)
        scratch = steps.beside(full)

        def put(ftp: Any) -> None:
            try:
                steps.fill(ftp, scratch, view, parents)
                place(ftp, scratch, full)
            except FileNotFoundError:
                if parents:
                    raise Failure(
                        FailureKind.TRANSIENT, "its folder was removed meanwhile"
                    ) from None
                raise

        with self._removed_on_failure(scratch):
            self._do("write", path, put, *expected)

    def write_parts(self, path: str, size: int, parts: Parts, *, parents: bool = True) -> None:
        full = self._key(path)
        scratch = steps.beside(full)
        parents = parents or not self.renames
        expected = [] if parents else [FailureKind.ABSENT]
        upload = _Upload(scratch, parents)

        def place(ftp: Any) -> None:
            try:
                steps.rename(ftp, scratch, full)
            except FileNotFoundError:
                if ftp.stat(full).st_size != size:  # Else an earlier try renamed it.
                    raise

        with self._removed_on_failure(scratch), upload.held:
            for part in exactly(size, parts, self.url_of(path)):
                self._request("write", path, partial(upload.add, part, False), *expected)
            self._request("write", path, partial(upload.add, flat(b""), True), *expected)
            self._do("write", path, place, *expected)

    @contextmanager
    def _removed_on_failure(self, scratch: str) -> Iterator[None]:
        def remove(client: _Client, timeout: float) -> None:
            with client.channel(timeout) as ftp:
                ftp.remove(scratch)

        try:
            yield
        except BaseException:
            with suppress(Failure):
                self._attempt(remove, self._config.request_timeout)
            raise

    def remove(self, path: str) -> None:
        full = self._key(path)
        with suppress(FileNotFoundError):
            self._do("delete", path, lambda ftp: ftp.remove(full), FailureKind.ABSENT)

    def remove_folder(self, folder: str) -> None:
        full = self._key(folder)
        self._do("delete", folder, lambda ftp: steps.remove_empty(ftp, full))

    def rename(self, source: str, target: str) -> None:
        old, new = self._key(source), self._key(target)

        expected = FailureKind.ABSENT, FailureKind.EXISTS
        self._do("rename", source, lambda ftp: steps.move_folder(ftp, old, new), *expected)
