import errno
import os
import subprocess
import sys
import tempfile

import pytest

from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.temporary import temporary_folder

FORKS = """
import os, sys
from ckptmgr.storage.backends.temporary import temporary_folder

with temporary_folder() as folder:
    if os.fork() == 0:
        sys.exit()
    print(os.wait()[1], folder.exists())
print(folder.exists())
"""


def test_a_forked_child_that_leaves_the_block_removes_nothing():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["0", "True", "False"], done.stderr


def test_a_folder_that_cannot_be_made_is_a_storage_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(StorageError, match=r"absent.*TMPDIR") as caught, temporary_folder():
        pass
    assert caught.value.errno == errno.ENOENT


def test_a_read_only_tree_goes_too_and_no_link_is_followed(tmp_path, monkeypatch):
    def unlink_as_a_user(name, *, dir_fd, real=os.unlink):
        if not os.fstat(dir_fd).st_mode & 0o200:
            raise PermissionError(errno.EACCES, "Permission denied")
        real(name, dir_fd=dir_fd)

    (tmp_path / "outside").mkdir(mode=0o500)
    with temporary_folder() as folder:
        (folder / "tree").mkdir()
        (folder / "tree/link").symlink_to(tmp_path / "outside")
        (folder / "tree").chmod(0o500)
        monkeypatch.setattr(os, "unlink", unlink_as_a_user)
    assert not folder.exists()
    assert (tmp_path / "outside").stat().st_mode & 0o777 == 0o500


def test_a_failed_removal_only_warns(tmp_path, monkeypatch, caplog):
    def busy(*args, **options):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with temporary_folder() as folder:
        monkeypatch.setattr(os, "rmdir", busy)
    assert str(folder) in caplog.text
