"""`ckptmgr check` passes sound stores, and names the fault of a store that has one."""

import os
import shutil
import time
from dataclasses import replace

import pytest

from ckptmgr import ConfigError, StorageError, register_backend
from ckptmgr.storage.backends.disk import DiskBackend
from tests.storage.backends.test_conformance import place  # noqa: F401
from tests.support.proxy import Reply
from tests.support.stores import CLOUDS


@pytest.fixture
def small_uploads(monkeypatch):
    monkeypatch.setattr("ckptmgr.storage.backends.probes._LARGE", 200_000)


def problems_in(result):
    return {c["name"]: c["status"] for c in result.json["checks"] if c["status"] != "ok"}


def test_each_store_is_judged_rightly_and_left_as_it_was(cli, flags, place, request):  # noqa: F811
    store = place
    if store.kind not in ("disk", *CLOUDS):  # The others send all files alike, and some slowly.
        request.getfixturevalue("small_uploads")
    backend = store.open()
    backend.write("checkpoint.0/mine", b"mine")
    before = backend.list(""), backend.list("", recursive=True)
    named = ["--backend", store.backend] if store.backend else []
    result = cli("check", store.url, *flags(store), *named, "--json")
    if request.node.callspec.params["place"] == "rclone":  # It ignores If-None-Match.
        assert problems_in(result) == {"create": "failed"} and result.status == 1
    elif store.kind == "other" and "create" in problems_in(result):
        # fsspec's own create checks and then writes, which the race shows only now and then.
        assert problems_in(result) == {"create": "failed", "copy": "limited"} and result.status == 1
    else:
        cannot_copy = store.kind in ("sftp", "outside", "other")
        assert problems_in(result) == ({"copy": "limited"} if cannot_copy else {})
        assert (result.status, result.err) == (0, "")
    assert ("rename" in [c["name"] for c in result.json["checks"]]) == backend.renames
    assert [e.name for e in backend.list("")] == [e.name for e in before[0]]
    assert backend.list("", recursive=True) == before[1]
    backend.close()


def test_it_prints_a_line_for_each_probe_and_leaves_no_folder(cli, tmp_path, small_uploads):
    result = cli("check", tmp_path / "new" / "run")
    *rows, verdict = result.out.splitlines()
    assert len(rows) == 9 and all(" ok " in row for row in rows)
    assert "does what the promises need" in verdict and not os.listdir(tmp_path)


class Faulty(DiskBackend):
    """A disk, with one fault in each subclass."""


class KeepsOldContent(Faulty):
    def write(self, path, data, *, parents=True):
        if not os.path.exists(self.url_of(path)):
            super().write(path, data, parents=parents)


class ListsLate(Faulty):
    def list(self, folder, *, recursive=False):
        return tuple(e for e in super().list(folder, recursive=recursive) if e.name != "2")


class IgnoresRanges(Faulty):
    def read(self, path, start, stop):
        return super().read(path, 0, stop - start)


class LosesAPart(Faulty):
    def write_parts(self, path, size, parts, *, parents=True):
        self.write(path, b"".join(parts)[:-1])


class CreatesOverAnything(Faulty):
    def create(self, path, data):
        self.write(path, data)


class LooksAndThenCreates(Faulty):
    def create(self, path, data):
        if os.path.exists(self.url_of(path)):
            raise FileExistsError(path)
        time.sleep(0.05)
        self.write(path, data)


class RenamesOverAnything(Faulty):
    def rename(self, source, target):
        shutil.rmtree(self.url_of(target), ignore_errors=True)
        super().rename(source, target)


class CopiesNoBytes(Faulty):
    def copy(self, source, target):
        self.write(target, b"")
        return True


class CopiesByReference(Faulty):
    def copy(self, source, target):
        os.symlink(self.url_of(source), self.url_of(target))
        return True


class RefusesCopies(Faulty):
    def copy(self, source, target):
        raise StorageError("copies are denied")


class DeletesNothing(Faulty):
    def remove(self, path):
        pass


class DropsBatches(Faulty):
    def remove_batch(self, paths):
        return []


class KeepsFolders(Faulty):
    def remove_folder(self, folder):
        if "/" not in folder:
            super().remove_folder(folder)


class HasNoTimes(Faulty):
    def list(self, folder, *, recursive=False):
        return tuple(replace(e, modified=None) for e in super().list(folder, recursive=recursive))


@pytest.mark.parametrize(
    ("fault", "name", "status", "advice"),
    [
        (KeepsOldContent, "write", "failed", "cache"),
        (ListsLate, "list", "failed", "miss the newest"),
        (IgnoresRanges, "ranges", "failed", "so keep them"),
        (LosesAPart, "large file", "failed", "another store"),
        (CreatesOverAnything, "create", "failed", "one job at a time"),
        (LooksAndThenCreates, "create", "failed", "one job at a time"),
        (RenamesOverAnything, "rename", "failed", 'backend="object"'),
        (CopiesNoBytes, "copy", "failed", '"incremental": False'),
        (CopiesByReference, "copy", "failed", '"incremental": False'),
        (RefusesCopies, "copy", "limited", '"incremental": False'),
        (DeletesNothing, "delete", "failed", "Allow deletes"),
        (DropsBatches, "delete", "failed", "Allow deletes"),
        (KeepsFolders, "delete", "limited", "lifecycle rule"),
        (HasNoTimes, "times", "limited", "--older-than 0"),
    ],
)
def test_each_fault_is_found_by_its_own_probe_alone(
    cli, tmp_path, small_uploads, fault, name, status, advice
):
    register_backend("faulty", fault)
    result = cli("check", tmp_path, "--backend", "faulty", "--json")
    assert (problems_in(result), result.status) == ({name: status}, int(status == "failed"))
    assert advice in next(c["advice"] for c in result.json["checks"] if c["name"] == name)
    is_left = fault is DeletesNothing
    assert bool(os.listdir(tmp_path)) == ("Could not remove" in result.err) == is_left


def test_a_store_that_can_only_be_read_is_refused_at_once(cli, tmp_path):
    class ReadOnly(Faulty):
        def check_writable(self):
            raise ConfigError("it can only be read")

    register_backend("faulty", ReadOnly)
    assert cli("check", tmp_path, "--backend", "faulty").is_error(2, "can only be read")


def test_a_server_without_conditional_writes_loses_the_race(cli, flags, s3_store, small_uploads):
    refusal = Reply(501, b"<Error><Code>NotImplemented</Code></Error>")
    with s3_store.behind_proxy() as (store, proxy):
        proxy.inject(refusal, times=None, match=lambda r: "if-none-match" in r.headers)
        proxy.on_request = lambda r: time.sleep(0.1 * (r.method == "PUT" and "create" in r.target))
        result = cli("check", store.url, *flags(store), "--json")
    assert (result.status, problems_in(result)) == (1, {"create": "failed"})


def test_a_store_that_denies_writes_fails_at_once_with_its_reason(cli, flags, s3_store):
    with s3_store.behind_proxy() as (store, proxy):
        proxy.inject("403", times=None, method="PUT")
        result = cli("check", store.url, *flags(store))
        assert len(proxy.requests("PUT")) == 1
    assert result.is_error(1, "failed: write") and "AccessDenied" in result.out
    assert result.out.count("not tried") == 7
