"""Any other file system that fsspec knows, through its literal, single-file calls."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from ckptmgr._compat.fsspec import options_in_url
from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.base import Entry, by_name
from ckptmgr.storage.backends.paths import Options, Parts, exactly, scratch_name
from ckptmgr.storage.backends.remote import RemoteBackend, check_url, without_password
from ckptmgr.storage.backends.retry import Failure, FailureKind, kind_of_status

_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "modified", "timeModified")


class Client:
    """A driver's file system."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def close(self) -> None:
        """fsspec has no call for it: a file system closes when its last reference goes."""


class GenericBackend(RemoteBackend[Client]):
    """`create` is only as atomic as the driver makes it, and timeouts are the driver's own."""

    # Drivers parse these as a URL's, or expand them as a pattern.
    _mangled = "?#*["

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        scheme, _, rest = url.partition("://")
        check_url(url, rest, self._mangled)
        try:
            self._class = fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            raise ConfigError(
                f"There is no driver for {scheme}:// URLs: {error}. Check the URL, or install one"
            ) from error
        if (login := options_in_url(self._class, url)) is None:
            raise ConfigError(
                f"The host or port of the {scheme}:// URL cannot be read. "
                "Check them, and pass any password in storage_options"
            )
        super().__init__(url, {**login, **storage_options}, config)
        self._root = fsspec.core.strip_protocol(url)
        self.url = without_password(url)
        # fsspec's own `mv` copies and then deletes.
        self.renames = self._class.mv is not fsspec.AbstractFileSystem.mv

    def _connect(self, timeout: float) -> Client:
        ours = {"skip_instance_cache": True}
        return Client(self._class(**{**self._options, **ours}))

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        response = getattr(error, "response", None)
        status = getattr(error, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int):
            return Failure(kind_of_status(status), failure.cause)
        # The errors of requests and aiohttp, which need not be installed.
        names = {cls.__name__ for cls in type(error).__mro__}
        if names & {"ConnectionError", "Timeout", "ChunkedEncodingError", "ClientError"}:
            return Failure(FailureKind.TRANSIENT, failure.cause)
        return failure

    def _spoils_client(self, failure: Failure) -> bool:
        return failure.kind in (FailureKind.TRANSIENT, FailureKind.STALLED)

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        full = self._key(folder)
        return self._request("list", folder, lambda c, _: by_name(_scan(c.fs, full, "", recursive)))

    def read(self, path: str, start: int, stop: int) -> bytes:
        full = self._key(path)

        def read(client: Client, timeout: float) -> bytes:
            client.fs.invalidate_cache()
            # Drivers differ on a range past the end, and some allocate all of it.
            end = min(stop, client.fs.info(full)["size"])
            if start >= end:
                return b""
            # For a read from 0, Arrow's driver (HDFS) opens a stream in which it then cannot seek.
            options = {"seekable": True} if isinstance(client.fs, ArrowFSWrapper) else {}
            content = bytes(client.fs.cat_file(full, start=start, end=end, **options))
            if len(content) < end - start:
                raise Failure(FailureKind.TRANSIENT, "the body ended early")
            return content

        return self._request("read", path, read, FailureKind.ABSENT)

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        full, parents = self._key(path), parents or not self.renames

        def write(client: Client, timeout: float) -> None:
            self._prepare(client.fs, full, parents)
            client.fs.pipe_file(full, bytes(data))

        self._request("write", path, write, *([] if parents else [FailureKind.ABSENT]))

    def write_parts(self, path: str, size: int, parts: Parts, *, parents: bool = True) -> None:
        full, parents = self._key(path), parents or not self.renames
        # A driver's open file cannot be retried, and commits when dropped. A local copy can be.
        with self.temporary_folder() as folder:
            local = folder / scratch_name()
            with local.open("wb") as file:
                file.writelines(exactly(size, parts, self.url_of(path)))

            def upload(client: Client, timeout: float) -> None:
                self._prepare(client.fs, full, parents)
                client.fs.put_file(str(local), full)

            self._request("write", path, upload, *([] if parents else [FailureKind.ABSENT]))

    def create(self, path: str, data: bytes) -> None:
        full = self._key(path)

        def create(client: Client, timeout: float) -> None:
            # fsspec's own check would take any error for "absent".
            if _exists(client.fs, full):
                raise FileExistsError(path)
            self._prepare(client.fs, full, True)
            client.fs.pipe_file(full, data, mode="create")

        self._request("write", path, create, FailureKind.EXISTS)

    def _prepare(self, fs: Any, full: str, parents: bool) -> None:
        folder = posixpath.dirname(full)
        if _exists(fs, folder):
            return
        if not parents:
            raise FileNotFoundError(folder)
        # With no leading slash the first part is a bucket, which `makedirs` might create.
        if full.startswith("/") or _exists(fs, full.partition("/")[0]):
            with suppress(FileExistsError):
                fs.makedirs(folder, exist_ok=True)

    def remove(self, path: str) -> None:
        full = self._key(path)

        def remove(client: Client, timeout: float) -> None:
            try:
                client.fs.rm_file(full)
            except NotImplementedError:
                client.fs.rm(full)

        with suppress(FileNotFoundError):
            self._request("delete", path, remove, FailureKind.ABSENT)

    def remove_folder(self, folder: str) -> None:
        full = self._key(folder)
        # The top of a store may be a bucket, which `rmdir` would delete.
        if "/" in full.rstrip("/"):
            self._request("delete", folder, lambda client, _: _remove_empty(client.fs, full))

    def rename(self, source: str, target: str) -> None:
        old, new = self._key(source), self._key(target)

        def rename(client: Client, timeout: float) -> None:
            fs = client.fs
            if not _exists(fs, old):
                raise FileNotFoundError(source)
            # If the target exists, many drivers' `mv` would move the source into it.
            if _exists(fs, new) and not _remove_empty(fs, new):
                raise FileExistsError(target)
            self._prepare(fs, new, True)
            fs.mv(old, new)
            # Some ignore the server's answer.
            if _exists(fs, old) or not _exists(fs, new):
                raise Failure(FailureKind.FATAL, "the store did not carry out the rename")

        self._request("rename", source, rename, FailureKind.ABSENT, FailureKind.EXISTS)


class HubBackend(GenericBackend):
    """The Hugging Face Hub, which is only read."""

    def check_writable(self) -> None:
        raise ConfigError(
            f"Cannot write to {self.url}: on the Hugging Face Hub each file is a commit of its "
            "own, and a deleted one stays in the history. Save to a disk or a bucket, and upload "
            "an export"
        )


def _exists(fs: Any, full: str) -> bool:
    fs.invalidate_cache()
    try:
        fs.info(full)
    except FileNotFoundError:
        return False
    return True


def _scan(fs: Any, folder: str, prefix: str, recursive: bool) -> Iterator[Entry]:
    fs.invalidate_cache()
    try:
        items = fs.ls(folder, detail=True)
    except FileNotFoundError:
        bucket = folder.partition("/")[0]
        if bucket not in ("", folder) and not _exists(fs, bucket):
            raise Failure(FailureKind.NO_BUCKET, f"{bucket!r} does not exist") from None
        return
    for item in items:
        if item["name"].strip("/") == folder.strip("/"):
            continue
        name = posixpath.basename(item["name"].rstrip("/"))
        if item["type"] != "directory":
            yield Entry(prefix + name, False, item["size"], _modified(item))
        elif recursive:
            yield from _scan(fs, posixpath.join(folder, name), f"{prefix}{name}/", True)
        else:
            yield Entry(name, True, 0, _modified(item))


def _modified(item: Mapping[str, Any]) -> float | None:
    if "modificationTime" in item:  # WebHDFS, in milliseconds.
        return float(item["modificationTime"]) / 1000
    for value in (item.get(name) for name in _TIME_FIELDS):
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return None


def _remove_empty(fs: Any, folder: str) -> bool:
    """Whether it held no file. Looked at first, since some drivers' `rmdir` takes files along."""
    entries = tuple(_scan(fs, folder, "", False))
    emptied = [e.is_folder and _remove_empty(fs, posixpath.join(folder, e.name)) for e in entries]
    if all(emptied):
        with suppress(FileNotFoundError):
            fs.rmdir(folder)
    return all(emptied)
