from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from ckptmgr._compat.paramiko import fsync

paramiko = pytest.importorskip("paramiko")
FILE = SimpleNamespace(handle=b"1")


def test_an_sftp_client_still_has_request():
    sftp = create_autospec(paramiko.SFTPClient, instance=True)
    fsync(sftp, FILE)
    sftp._request.assert_called_once_with(paramiko.sftp.CMD_EXTENDED, "fsync@openssh.com", b"1")


def test_without_it_the_sync_is_not_skipped():
    with pytest.raises(RuntimeError, match="_request"):
        fsync(object(), FILE)
