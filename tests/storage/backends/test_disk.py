"""The disk backend and bucket mounts, on file systems that fail or lack calls."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ckptmgr.errors import StorageError
from ckptmgr.storage.backends import posix
from tests.support.stores import Store


@pytest.fixture
def backend(tmp_path):
    return Store("disk", str(tmp_path / "run")).open()


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """The syncs, links and renames from now on. A file without its name yet shows as "part"."""
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc to name a descriptor")
    log = []

    def record(name, path_of):
        real = getattr(os, name)

        def call(*args):
            path = os.path.relpath(path_of(*args), tmp_path)
            log.append(f"{name} {'part' if path.endswith('.part') else path}")
            return real(*args)

        monkeypatch.setattr(os, name, call)

    record("fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}"))
    for name in ("link", "rename", "replace"):
        record(name, lambda source, target: target)
    return log


def fail(monkeypatch, code, *names):
    def failing(*args):
        raise OSError(code, os.strerror(code))

    for name in names:
        monkeypatch.setattr(os, name, failing)


def test_a_file_is_synced_before_it_has_a_name_and_every_new_folder_too(backend, steps):
    backend.create("a/claim", b"1")
    assert steps == ["fsync .", "fsync run", "fsync part", "link run/a/claim", "fsync run/a"]
    steps.clear()
    backend.write("a/file", b"1")
    assert steps == ["fsync part", "replace run/a/file", "fsync run/a"]


def test_a_rename_is_synced_before_and_after(backend, steps):
    backend.write("a.tmp/file", b"1")
    steps.clear()
    backend.rename("a.tmp", "a")
    assert steps == ["fsync run/a.tmp", "rename run/a", "fsync run"]


def test_a_copy_is_a_synced_hard_link_or_is_declined(backend, steps, monkeypatch):
    backend.write("a/file", b"1")
    backend.write("b/claim", b"")
    assert backend.copy("a/file", "b/file")
    assert os.path.samefile(backend.url_of("a/file"), backend.url_of("b/file"))
    assert steps[-1] == "fsync run/b"
    fail(monkeypatch, errno.EMLINK, "link")
    assert not backend.copy("a/file", "b/other")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES, errno.EIO])
@pytest.mark.parametrize("call", ["write", "fsync", "replace"])
def test_a_failed_write_names_path_and_cause_and_changes_nothing(backend, monkeypatch, call, code):
    backend.write("file", b"old")
    with monkeypatch.context() as patch, pytest.raises(StorageError) as caught:
        fail(patch, code, call)
        backend.write("file", b"new")
    assert caught.value.errno == code
    assert f"{backend.url_of('file')}: {os.strerror(code)}" in str(caught.value)
    assert os.listdir(backend.url) == ["file"] and backend.read("file", 0, 9) == b"old"


def test_a_folder_that_cannot_be_listed_is_not_empty(backend, monkeypatch):
    backend.write("file", b"1")
    with pytest.raises(StorageError, match="A file stands where"):
        backend.list("file")
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Permission denied"):
        fail(patch, errno.EACCES, "scandir")
        backend.list("")


def test_short_writes_are_continued(backend, monkeypatch):
    write = os.write
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:3]))
        backend.write("file", b"0123456789")
    assert backend.read("file", 0, 99) == b"0123456789"


def test_a_pipe_or_a_folder_in_a_files_place_is_no_file(backend):
    backend.write("folder/file", b"1")
    os.mkfifo(backend.url_of("pipe"))
    for path in ("pipe", "folder", "folder/file/below"):
        with pytest.raises(FileNotFoundError):
            backend.read(path, 0, 1)


def test_links_are_listed_but_not_followed_out_of_the_folder(backend, tmp_path):
    (tmp_path / "elsewhere" / "empty").mkdir(parents=True)
    (tmp_path / "elsewhere" / "file").write_bytes(b"1")
    backend.write("a/file", b"1")
    os.symlink(tmp_path / "elsewhere", backend.url_of("a/link"))
    assert [entry.name for entry in backend.list("a", recursive=True)] == ["file", "link"]
    backend.remove_folder("a")
    assert (tmp_path / "elsewhere" / "empty").exists()


def test_create_knows_its_own_link_when_nfs_repeats_the_request(backend, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    backend.create("claim", b"mine")
    with pytest.raises(FileExistsError):
        backend.create("claim", b"other")


def test_create_outlives_a_tidier_that_takes_its_folder(backend, monkeypatch):
    make_folders = posix.make_folders

    def make_and_lose(folder):
        monkeypatch.setattr(posix, "make_folders", make_folders)
        make_folders(folder)
        os.rmdir(folder)

    monkeypatch.setattr(posix, "make_folders", make_and_lose)
    backend.create("a/claim", b"1")
    assert backend.read("a/claim", 0, 9) == b"1"


@pytest.mark.parametrize("has_exclusive_rename", [True, False])
def test_without_hard_links_one_racer_still_creates(backend, monkeypatch, has_exclusive_rename):
    fail(monkeypatch, errno.EPERM, "link")
    if not has_exclusive_rename:
        monkeypatch.setattr(posix, "_rename_without_replacing", lambda *paths: False)
    start = threading.Barrier(8)

    def race(path):
        start.wait()
        with suppress(FileExistsError):
            backend.create(path, bytes(1000))
            return True
        assert len(backend.read(path, 0, 2000)) == 1000
        return False

    with ThreadPoolExecutor(8) as pool:
        assert [sum(pool.map(race, [f"{number}"] * 8)) for number in range(5)] == [1] * 5
    assert len(os.listdir(backend.url)) == 5


def test_a_bucket_mount_needs_neither_links_nor_renames(tmp_path, monkeypatch):
    fail(monkeypatch, errno.ENOSYS, "link", "rename", "replace")
    monkeypatch.setattr(posix, "_rename_without_replacing", lambda *paths: False)
    mount = Store("mount", str(tmp_path), backend="object").open()
    assert not mount.renames and mount.local_path is None
    mount.write("a/small", b"old")
    mount.write("a/small", b"1")
    mount.write("a/large", bytes(2 << 20))
    mount.create("a/manifest", b"12")
    with pytest.raises(FileExistsError):
        mount.create("a/manifest", b"other")
    assert not mount.copy("a/small", "a/twin")
    assert {e.name: e.size for e in mount.list("a")} == {
        "small": 1,
        "large": 2 << 20,
        "manifest": 2,
    }
