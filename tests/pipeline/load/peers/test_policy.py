import os
from unittest import mock

import pytest

from ckptmgr import CheckpointConfig, ConfigError
from ckptmgr.storage.backends.posix import is_on_network


def test_peer_reads_is_auto_or_a_flag():
    given = ["AUTO", None, "True", 1, "false", False]
    found = [CheckpointConfig.read({"peer_reads": value}).peer_reads for value in given]
    assert found == ["auto", "auto", True, True, False, False]
    with pytest.raises(ConfigError, match=r"peer_reads.*auto, true, false"):
        CheckpointConfig.read({"peer_reads": "always"})


@pytest.mark.parametrize(("kind", "expected"), [("nfs4", True), ("lustre", True), ("ext4", False)])
def test_a_network_file_system_is_known_by_its_mount(tmp_path, kind, expected):
    device = tmp_path.stat().st_dev
    mounts = (
        "21 1 999:999 / /home rw shared:1 - nfs server:/home rw\n"
        f"22 1 {os.major(device)}:{os.minor(device)} / /data rw - {kind} source rw\n"
    )
    with mock.patch("builtins.open", mock.mock_open(read_data=mounts)):
        assert is_on_network(tmp_path) is expected
