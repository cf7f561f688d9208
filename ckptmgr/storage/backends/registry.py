"""Backends by name, and the choice of one for a URL."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.disk import DiskBackend
from ckptmgr.storage.backends.mangled import refuse_mangled
from ckptmgr.storage.backends.paths import normalize_url, scheme_of
from ckptmgr.storage.backends.schemes import ObjectBackend, RenameBackend

_BUILT_IN: dict[str, type[Backend]] = {
    "disk": DiskBackend,
    "object": ObjectBackend,
    "rename": RenameBackend,
}
_RENAMING_SCHEMES = frozenset({"sftp", "ssh", "hdfs", "arrow_hdfs", "webhdfs", "ftp"})
_backends = dict(_BUILT_IN)


def register_backend(name: str, cls: type[Backend]) -> None:
    """Make `cls` available as `backend=name`, and the default for URLs that start `name://`."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"A backend's name must be a string that is not empty, not {name!r}")
    if _BUILT_IN.get(name, cls) is not cls:
        raise ConfigError(f"The backend {name!r} is built in. Register yours under another name")
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise ConfigError(f"The backend {name!r} must be a subclass of Backend, not {cls!r}")
    if inspect.isabstract(cls):
        missing = ", ".join(sorted(cls.__abstractmethods__))
        raise ConfigError(f"The backend {name!r} must define {missing}")
    if cls.renames and cls.rename is Backend.rename:
        raise ConfigError(f"The backend {name!r} sets renames = True, so it must define rename")
    _backends[name] = cls


def get_backend(name: str) -> type[Backend]:
    """The class that is registered as `name`."""
    if not isinstance(name, str) or name not in _backends:
        raise ConfigError(
            f"There is no backend {name!r}. Use one of {', '.join(sorted(_backends))}, "
            "or add it with register_backend"
        )
    return _backends[name]


def backend_names() -> set[str]:
    """The names of the users' own backends, each of which is also a URL's scheme."""
    return _backends.keys() - _BUILT_IN.keys()


def open_backend(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    backend: str | None = None,
    config: CheckpointConfig,
) -> Backend:
    """Open a local path or a URL, with the named backend or else the one that fits it."""
    url = normalize_url(path)
    if scheme_of(url) is None:
        given = os.fspath(path)
        refuse_mangled(url if scheme_of(given) else given, url, backend_names())
    if not isinstance(storage_options, Mapping | None):
        raise ConfigError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    cls = get_backend(_default_for(scheme_of(url)) if backend is None else backend)
    return cls(url, dict(storage_options or {}), config)


def _default_for(scheme: str | None) -> str:
    if scheme is None:
        return "disk"
    if scheme in _backends and scheme not in _BUILT_IN:
        return scheme
    return "rename" if scheme in _RENAMING_SCHEMES else "object"
