import fsspec
import pytest

from ckptmgr._compat.fsspec import options_in_url
from ckptmgr.errors import ConfigError


def test_a_file_system_still_has_get_kwargs_from_urls():
    ftp = fsspec.get_filesystem_class("ftp")
    expected = {"username": "me", "host": "host", "port": 21}
    assert options_in_url(ftp, "ftp://me@host:21/run") == expected
    assert options_in_url(ftp, "ftp://me:pass/word@host/run") is None


def test_without_it_the_error_names_it():
    with pytest.raises(ConfigError, match="_get_kwargs_from_urls"):
        options_in_url(object, "ftp://host/run")
