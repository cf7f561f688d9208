"""SFTP, over the SSH connection of fsspec's driver."""

import posixpath
import queue
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem
from paramiko.sftp import CMD_EXTENDED

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.base import Entry
from ckptmgr.storage.backends.drivers.remote import RemoteDriver, check_url, without_password
from ckptmgr.storage.backends.drivers.retry import Failure, Kind
from ckptmgr.storage.backends.paths import exactly, flat, scratch_name

T = TypeVar("T")

# OpenSSH allows ten on one connection.
_MOST_CHANNELS = 8
_PACKET = 32 << 10
_WINDOW = 128 * _PACKET


class _Client:
    """A channel for each request in flight, since paramiko's cannot be shared by threads."""

    def __init__(self, fs: Any) -> None:
        self._ssh = fs.client
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle.put(fs.ftp)
        self._slots = threading.Semaphore(_MOST_CHANNELS)

    @contextmanager
    def channel(self, timeout: float) -> Iterator[Any]:
        with self._slots:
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


class SFTPDriver(RemoteDriver[_Client]):
    renames = True

    def __init__(
        self, url: str, storage_options: Mapping[str, Any], config: CheckpointConfig
    ) -> None:
        scheme, _, rest = url.partition("://")
        check_url(url, rest, "?#")
        try:
            login = SFTPFileSystem._get_kwargs_from_urls(url)
        except ValueError:
            login = None
        if login is None:  # Outside the handler, whose error would quote a part of the password.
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
            return Failure(Kind.TRANSIENT if is_cut_off else Kind.DENIED, failure.cause)
        if isinstance(error, paramiko.BadHostKeyException) or any(
            words in failure.cause for words in ("known_hosts", "No authentication methods")
        ):
            return Failure(Kind.DENIED, failure.cause)
        if isinstance(error, (*lost, paramiko.ssh_exception.NoValidConnectionsError)):
            return Failure(Kind.TRANSIENT, failure.cause)
        return failure

    def _spoils_client(self, failure: Failure) -> bool:
        return failure.kind in (Kind.TRANSIENT, Kind.STALLED)

    def _do(self, verb: str, path: str, work: Callable[[Any], T], *expected: Kind) -> T:
        def send(client: _Client, timeout: float) -> T:
            with client.channel(timeout) as ftp:
                return work(ftp)

        return self._request(verb, path, send, *expected)

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        full = self._key(folder)
        return self._do("list", folder, lambda ftp: tuple(_scan(ftp, full, "", recursive)))

    def read(self, path: str, start: int, stop: int) -> bytes:
        full = self._key(path)

        def read(ftp: Any) -> bytes:
            with ftp.open(full, "rb") as file:
                end = min(stop, file.stat().st_size)
                packets = [(at, min(_PACKET, end - at)) for at in range(start, end, _PACKET)]
                if len(packets) > 1:
                    content = b"".join(file.readv(packets))
                else:
                    file.seek(start)
                    content = file.read(end - start) if packets else b""
                # paramiko takes a lost connection for the end of the file.
                if len(content) < end - start:
                    raise Failure(Kind.TRANSIENT, "the file ended early")
                return content

        return self._do("read", path, read, Kind.ABSENT)

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        self._put(path, flat(data), _rename, parents, *([] if parents else [Kind.ABSENT]))

    def create(self, path: str, data: bytes) -> None:
        self._put(path, flat(data), _place_if_absent, True, Kind.EXISTS)

    def _put(
        self,
        path: str,
        view: memoryview,
        place: Callable[[Any, str, str], None],
        parents: bool,
        *expected: Kind,
    ) -> None:
        full = self._key(path)
        scratch = _beside(full)

        def put(ftp: Any) -> None:
            try:
                _fill(ftp, scratch, view, parents)
                place(ftp, scratch, full)
            except FileNotFoundError:
                if parents:
                    raise Failure(Kind.TRANSIENT, "its folder was removed meanwhile") from None
                raise

        with self._removed_on_failure(scratch):
            self._do("write", path, put, *expected)

    def write_parts(
        self, path: str, size: int, parts: Iterable[memoryview], *, parents: bool = True
    ) -> None:
        full = self._key(path)
        scratch, offset = _beside(full), 0
        expected = [] if parents else [Kind.ABSENT]

        def append(ftp: Any) -> None:
            with ftp.open(scratch, "r+b") as file:
                file.seek(offset)
                _write(ftp, file, part, durable=offset + len(part) == size)

        def place(ftp: Any) -> None:
            try:
                _rename(ftp, scratch, full)
            except FileNotFoundError:
                if ftp.stat(full).st_size != size:  # Else an earlier try did it, unseen.
                    raise

        with self._removed_on_failure(scratch):
            self._do("write", path, lambda ftp: _fill(ftp, scratch, flat(b""), parents), *expected)
            for part in exactly(size, parts, self.url_of(path)):
                self._do("write", path, append, *expected)
                offset += len(part)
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
            self._do("delete", path, lambda ftp: ftp.remove(full), Kind.ABSENT)

    def remove_folder(self, folder: str) -> None:
        full = self._key(folder)
        self._do("delete", folder, lambda ftp: _remove_empty(ftp, full))

    def rename(self, source: str, target: str) -> None:
        old, new = self._key(source), self._key(target)

        def rename(ftp: Any) -> None:
            ftp.stat(old)
            _make_folders(ftp, posixpath.dirname(new))
            try:
                _rename(ftp, old, new)
            except OSError as error:
                if _is_refusal(error) and any(_scan(ftp, new, "", False)):
                    raise FileExistsError(new) from None
                raise
            # OpenSSH can sync a folder that is opened as a file. Other servers refuse to open it.
            with _unless_refused(), ftp.open(posixpath.dirname(new), "rb") as parent:
                _sync(ftp, parent)

        self._do("rename", source, rename, Kind.ABSENT, Kind.EXISTS)


def _beside(full: str) -> str:
    return posixpath.join(posixpath.dirname(full), scratch_name())


def _is_refusal(error: OSError) -> bool:
    """SFTP has one answer, "failure", for a name in use, a full disk and much else."""
    return type(error) is OSError and error.errno is None and "Socket is closed" not in str(error)


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not _is_refusal(error) and not isinstance(error, PermissionError):
            raise


def _exists(ftp: Any, full: str) -> bool:
    try:
        ftp.stat(full)
    except FileNotFoundError:
        return False
    return True


def _scan(ftp: Any, folder: str, prefix: str, recursive: bool) -> Iterator[Entry]:
    for item in _items(ftp, folder):
        name, full = prefix + item.filename, posixpath.join(folder, item.filename)
        status, is_link = item, stat.S_ISLNK(item.st_mode)
        if is_link:
            with suppress(FileNotFoundError):
                status = ftp.stat(full)
        if not stat.S_ISDIR(status.st_mode):
            yield Entry(name, False, status.st_size, status.st_mtime)
        elif not recursive:
            yield Entry(name, True, 0, status.st_mtime)
        elif not is_link:
            yield from _scan(ftp, full, f"{name}/", True)


def _items(ftp: Any, folder: str) -> Any:
    """Some servers fail a listing if a name in it vanishes, with the answer for an absent folder."""
    for _ in range(20):
        try:
            return ftp.listdir_attr(folder)
        except FileNotFoundError:
            try:
                if not stat.S_ISDIR(ftp.stat(folder).st_mode):
                    raise NotADirectoryError("a file stands where a folder is needed") from None
            except FileNotFoundError:
                return []
    raise Failure(Kind.TRANSIENT, "the folder kept changing")


def _make_folders(ftp: Any, folder: str) -> None:
    if folder == "/" or _exists(ftp, folder):
        return
    _make_folders(ftp, posixpath.dirname(folder))
    try:
        ftp.mkdir(folder)
    except OSError:
        if not _exists(ftp, folder):
            raise


def _fill(ftp: Any, full: str, view: memoryview, parents: bool) -> None:
    try:
        file = ftp.open(full, "wb")
    except FileNotFoundError:
        if not parents:
            raise
        _make_folders(ftp, posixpath.dirname(full))
        file = ftp.open(full, "wb")
    with file:
        _write(ftp, file, view, durable=True)


def _write(ftp: Any, file: Any, view: memoryview, *, durable: bool) -> None:
    for start in range(0, len(view), _PACKET):
        stop = start + _PACKET
        # paramiko looks at the answers to pipelined writes only at a write that is not.
        file.set_pipelined(stop < len(view) and stop % _WINDOW != 0)
        file.write(view[start:stop].tobytes())
    if durable:
        _sync(ftp, file)


def _sync(ftp: Any, file: Any) -> None:
    try:
        ftp._request(CMD_EXTENDED, "fsync@openssh.com", file.handle)
    except OSError as error:
        if not _is_unsupported(error):
            raise


def _is_unsupported(error: OSError) -> bool:
    return _is_refusal(error) and "support" in str(error).lower()


def _rename(ftp: Any, old: str, new: str) -> None:
    try:
        ftp.posix_rename(old, new)
    except OSError as error:
        if not _is_unsupported(error):
            raise
        # The protocol's own rename is as atomic, but replaces nothing.
        with suppress(FileNotFoundError), _unless_refused():
            (ftp.rmdir if stat.S_ISDIR(ftp.stat(old).st_mode) else ftp.remove)(new)
        ftp.rename(old, new)


def _place_if_absent(ftp: Any, scratch: str, full: str) -> None:
    try:
        ftp.rename(scratch, full)
    except OSError as error:
        if not _is_refusal(error):
            raise
        if _exists(ftp, full):
            raise FileExistsError(full) from None
        ftp.rename(scratch, full)  # What was in the way has gone again.


def _remove_empty(ftp: Any, folder: str) -> None:
    for item in _items(ftp, folder):
        if stat.S_ISDIR(item.st_mode):
            _remove_empty(ftp, posixpath.join(folder, item.filename))
    try:
        ftp.rmdir(folder)
    except OSError as error:
        if not _is_refusal(error) and not isinstance(error, FileNotFoundError):
            raise
