"""The names `object` and `rename`, which open the backend that fits the URL's scheme."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.paths import Options, normalize_url, scheme_of

# The module, its class, and what to install for it. Each is imported on first use.
_GENERIC = ("generic", "GenericBackend", "fsspec")
_BY_SCHEME: dict[str | None, tuple[str, str, str]] = {
    None: ("mount", "MountBackend", "ckptmgr"),
    "memory": ("memory", "MemoryBackend", "fsspec"),
    **dict.fromkeys(("s3", "s3a"), ("s3", "S3Backend", '".[s3]"')),
    **dict.fromkeys(("gs", "gcs"), ("gcs", "GCSBackend", '".[gcs]"')),
    **dict.fromkeys(("az", "abfs", "abfss"), ("azure", "AzureBackend", '".[azure]"')),
    **dict.fromkeys(("sftp", "ssh"), ("sftp", "SFTPBackend", "paramiko")),
    **dict.fromkeys(("webdav", "dav"), ("webdav", "WebDAVBackend", "webdav4")),
    "ftp": ("ftp", "FTPBackend", "fsspec"),
    "hf": ("generic", "HubBackend", "fsspec"),
}


def _open(renames: bool, url: str, storage_options: Options, config: CheckpointConfig) -> Backend:
    url = normalize_url(url)
    if scheme_of(url) in ("http", "https"):
        raise ConfigError(
            f"{scheme_of(url)}:// URLs are not supported, since HTTP cannot list a folder. "
            "Download the files first, or use the store's own URL, such as s3://bucket/run with "
            "endpoint_url in storage_options"
        )
    module, name, requirement = _BY_SCHEME.get(scheme_of(url), _GENERIC)
    try:
        cls = getattr(import_module(f"{__package__}.{module}"), name)
    except ImportError as error:
        where = " in ckptmgr's source folder" if "[" in requirement else ""
        raise ConfigError(
            f"{scheme_of(url)}:// needs a driver that cannot be imported ({error}). "
            f"Run pip install {requirement}{where}"
        ) from error
    backend: Backend = cls(url, storage_options, config)
    if renames and not backend.renames:
        raise ConfigError(
            f"{backend.url} has no atomic rename, so the backend 'rename' cannot publish there. "
            "Use the backend 'object'"
        )
    backend.renames = renames
    return backend


def _inherited(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._driver, name)(*args, **kwargs)


class _ByScheme(Backend):
    """Calling a built-in name returns the scheme's own backend, as `Path` returns a `PosixPath`.

    Only a user's subclass has instances. It holds that backend instead of inheriting from it, so
    that an override runs once for each call (`write` may use `write_parts` inside), and so that its
    attributes cannot clash with ours.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls not in (ObjectBackend, RenameBackend):
            return super().__new__(cls, *args, **kwargs)
        backend = _open(cls.renames, *args, **kwargs)
        backend._opened_with = partial(cls, *args, **kwargs)
        cls.register(type(backend))  # For isinstance.
        return backend

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        self._driver = _open(self.renames, url, storage_options, config)
        self.url = self._driver.url

    list, read, write, write_parts = map(_inherited, ("list", "read", "write", "write_parts"))
    create, copy, close, url_of = map(_inherited, ("create", "copy", "close", "url_of"))
    # Not `remove_batch`, which would bypass a subclass's `remove`.
    remove, remove_folder = map(_inherited, ("remove", "remove_folder"))
    check_writable, _report_retries = map(_inherited, ("check_writable", "_report_retries"))
    memory_to_read, memory_to_write = map(_inherited, ("memory_to_read", "memory_to_write"))


class ObjectBackend(_ByScheme):
    """S3, GCS, Azure, a bucket mount or any other URL. Publishes by creating the manifest."""


class RenameBackend(_ByScheme):
    """A remote store with an atomic rename, such as SFTP or HDFS. Publishes by that rename."""

    renames = True
    rename = _inherited("rename")
