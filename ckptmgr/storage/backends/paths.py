"""Literal paths and URLs: nothing here is a pattern, and nothing is percent-decoded."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckptmgr.errors import ConfigError, StorageError

Location = str | os.PathLike[str]
"""A local path or a URL."""
Options = Mapping[str, Any]
"""The `storage_options` that are handed to fsspec."""
Parts = Iterable[memoryview]
"""The content of a file, in order. Each part is valid only until the next is asked for."""

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._-]*)://")
_CHAIN = re.compile(r"\w+::(\w+::)*\w+://")
# What pathlib leaves of a URL. Taken as a local path, it would put the run on the wrong machine.
_FLATTENED = re.compile(r"(s3a?|gs|gcs|az|abfss?|sftp|ssh|hdfs|memory):/(?!/)")


def scheme_of(url: str) -> str | None:
    """The scheme in lower case, or None for a local path."""
    match = _SCHEME.match(url)
    return match[1].lower() if match else None


def normalize_url(path: str | os.PathLike[str]) -> str:
    """An absolute local path, or a URL with its scheme in lower case."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise ConfigError(f"The path must be a string or a PathLike, not {type(text).__name__}")
    if "\0" in text:
        raise ConfigError("The path holds the character '\\x00', which no store accepts")
    if _CHAIN.match(text):
        raise ConfigError(
            "A URL chained with '::' is not supported, since a layer in between can give stale "
            "answers. Pass the store's own URL, and cache_dir for a local cache"
        )
    if flattened := _FLATTENED.match(text):
        raise ConfigError(
            f"The path starts with '{flattened[0]}', with one slash, as pathlib leaves a URL. "
            f"Pass a string that starts with '{flattened[0]}/'"
        )
    scheme = scheme_of(text)
    if scheme is not None:
        text = text[len(scheme) + 3 :]
        if scheme not in ("file", "local"):
            return f"{scheme}://{text}"
        if text.startswith("localhost/"):
            text = text.removeprefix("localhost")
    if not text:
        raise ConfigError("The path is empty. Pass a folder or a URL; '.' is the current folder")
    return os.path.abspath(os.path.expanduser(text))


def check_inside(path: str, url: str) -> None:
    """Refuse a path that could lead out of the backend's folder."""
    if "\0" in path or (path and not {"", ".", ".."}.isdisjoint(path.split("/"))):
        raise StorageError(
            f"The name {path!r} is not a plain path within {url}. "
            "It may hold no NUL, and no part that is empty, '.' or '..'"
        )


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def scratch_name() -> str:
    """The name of a file while it is written, before it is moved into place."""
    return f".{os.urandom(8).hex()}.part"


def exactly(size: int, parts: Parts, url: str) -> Iterator[memoryview]:
    """`parts` as flat bytes. Raises, rather than ends, unless they add up to `size`."""
    total = 0
    for part in parts:
        total += part.nbytes
        if total > size:
            break
        yield flat(part)
    if total != size:
        amount = "more" if total > size else f"only {total}"
        raise StorageError(
            f"Cannot write {url}: it should have {size} bytes, but {amount} came. "
            "Did its source change meanwhile?"
        )


def flat(data: bytes | memoryview) -> memoryview:
    view = memoryview(data)
    return view.cast("B") if view.nbytes and view.c_contiguous else memoryview(view.tobytes())
