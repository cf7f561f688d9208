"""fsspec's private names."""

from contextlib import suppress
from typing import Any

from ckptmgr.errors import ConfigError


def options_in_url(cls: Any, url: str) -> dict[str, Any] | None:
    """The host, port and login that the file system class `cls` reads from `url`.

    None if it cannot, since its own error would quote a part of the password. The public
    `url_to_fs` does the same parsing, but also connects.
    """
    if not hasattr(cls, "_get_kwargs_from_urls"):
        raise ConfigError(
            "This version of fsspec has no `_get_kwargs_from_urls`, which ckptmgr needs to read "
            "the URL. Upgrade ckptmgr, or install an older fsspec"
        )
    with suppress(ValueError):
        return dict(cls._get_kwargs_from_urls(url))
    return None
