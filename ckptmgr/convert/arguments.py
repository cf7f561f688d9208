"""Reads and checks the arguments that the converters share."""

import os

from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends import Backend
from ckptmgr.storage.backends.base import listed_size
from ckptmgr.storage.backends.mangled import refuse_mangled
from ckptmgr.storage.backends.paths import Location, normalize_url, scheme_of


def split(path: Location) -> tuple[str, str]:
    """The folder of a path or URL, and its name there. That is "" for a bucket or the root."""
    url = normalize_url(path)
    if scheme_of(url) is None:
        folder, name = os.path.split(url)
        if "://" in (given := os.fspath(path)) and scheme_of(given) is None:
            refuse_mangled(given, folder, ())  # Made absolute, the folder has lost this sign.
        return folder, name
    scheme, _, rest = url.partition("://")
    folder, slash, name = rest.rstrip("/").rpartition("/")
    # Elsewhere the first part names a bucket or a host.
    return (f"{scheme}://{folder}", name) if slash or scheme == "memory" else (url, "")


def has_file(backend: Backend, name: str) -> bool:
    """Whether `name` is a file."""
    if backend.local_path is not None:
        return os.path.isfile(backend.local_path / name)
    return listed_size(backend, name) is not None


def check_flags(**flags: object) -> None:
    """A string such as "false" is true, and must neither run a pickle nor replace a file."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{name} must be True or False, not {value!r}")
