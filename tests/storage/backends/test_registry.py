import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.storage.backends import Backend, get_backend, register_backend
from tests.support.outside import SQLiteBackend
from tests.support.stores import Store


def open_url(url, backend=None):
    return Store("any", url, backend=backend).open()


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/data/run", "disk"),
        ("file:///data/run", "disk"),
        ("memory://run", "object"),
        ("S3://bucket/run", "object"),
        ("gs://bucket", "object"),
        ("az://container/run", "object"),
        ("sftp://host/run", "rename"),
        ("hdfs://host/run", "rename"),
        ("sqlite:///data/files.db/run", "sqlite"),
    ],
)
def test_the_url_chooses_the_backend(url, name):
    backend, cls = open_url(url), get_backend(name)
    assert isinstance(backend, cls) and backend.renames == cls.renames


@pytest.mark.parametrize("name", ["object", "rename"])
def test_a_built_in_name_opens_the_stores_own_backend_and_pickles_with_it(tmp_path, name):
    backend = pickle.loads(pickle.dumps(get_backend(name)(str(tmp_path), {}, CheckpointConfig())))
    assert type(backend).__name__ == "MountBackend"
    assert (backend.renames, backend.local_path) == (name == "rename", None)


class Inverting:
    """A user's subclass, with its own signature and with attribute names that ours have too."""

    def __init__(self, folder):
        super().__init__(folder, {}, CheckpointConfig())
        self._key = self._full = 0xFF

    def invert(self, data):
        return bytes(byte ^ self._key for byte in data)

    def read(self, path, start, stop):
        return self.invert(super().read(path, start, stop))

    def write(self, path, data, *, parents=True):
        super().write(path, self.invert(data), parents=parents)

    def write_parts(self, path, size, parts, *, parents=True):
        super().write_parts(path, size, (memoryview(self.invert(part)) for part in parts))


class InvertingObject(Inverting, get_backend("object")):
    pass


class InvertingRename(Inverting, get_backend("rename")):
    pass


def test_a_subclass_of_a_built_in_name_runs_each_override_once(tmp_path, memory_store):
    backend = pickle.loads(pickle.dumps(InvertingObject(memory_store.url)))
    backend.write_parts("file", 1, [memoryview(b"\x01")])
    assert type(backend) is InvertingObject and backend.read("file", 0, 9) == b"\x01"
    assert memory_store.open().read("file", 0, 9) == b"\xfe"
    backend = InvertingRename(str(tmp_path))
    backend.write("a/file", b"\x01")
    backend.rename("a", "b")
    assert (tmp_path / "b/file").read_bytes() == b"\xfe"


def test_local_paths_are_made_absolute_and_stay_literal(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    name = "r [1]*%20#?::é"
    forms = [name, Path(name), f"./{name}/", f"~/{name}", f"file://{tmp_path}/{name}"]
    backends = [open_url(form) for form in (*forms, f"file://localhost{tmp_path}/{name}")]
    monkeypatch.chdir("/")
    backends.append(pickle.loads(pickle.dumps(backends[0])))
    assert {(b.url, b.local_path) for b in backends} == {(f"{tmp_path}/{name}", tmp_path / name)}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "backend", "message"),
    [
        ("", None, "empty"),
        (None, None, "NoneType"),
        (Path("s3://bucket/run"), None, "one slash"),
        ("s3://", None, "s3://bucket/folder"),
        ("s3://bucket/a//b", None, "'//'"),
        ("s3://bucket/../b", None, "'..'"),
        ("s3://bucket/a?versionId=1", None, "'?'"),
        ("gs://bucket/a#1", None, "'#'"),
        ("az://container/a?b", None, "'?'"),
        ("az://container/a\\b", None, r"'\\'"),
        ("s3://bucket/a\nb", None, r"'\n'"),
        ("sftp://host/a#b", None, "'#'"),
        ("ftp://host/run[1]", None, "'['"),
        ("https://127.0.0.1/run", None, "cannot list a folder"),
        ("webdav://run", None, "base_url"),
        ("nothing://run", None, "no driver for nothing://"),
        ("s3://bucket/run", "disk", "needs a local path"),
        ("s3://bucket/run", "rename", "no atomic rename"),
        ("/data/run", "tape", "Use one of disk, object, rename"),
    ],
)
def test_a_url_that_cannot_work_is_refused_with_its_cause(url, backend, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        open_url(url, backend)


@pytest.mark.parametrize("kind", ["disk", "memory", "s3", "sftp"])
def test_a_name_cannot_lead_out_of_the_folder(request, kind, opened):
    backend = opened(request.getfixturevalue(f"{kind}_store"))
    for path in ("../file", "a/../../file", "a//b", "a\0"):
        with pytest.raises(StorageError, match="not a plain path"):
            backend.write(path, b"1")


@pytest.mark.parametrize(
    ("scheme", "package", "extra"),
    [("s3", "s3fs", "s3"), ("gs", "gcsfs.core", "gcs"), ("az", "adlfs", "azure")],
)
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, package, extra):
    monkeypatch.delitem(sys.modules, f"ckptmgr.storage.backends.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=re.escape(f'pip install ".[{extra}]"')):
        open_url(f"{scheme}://bucket/run")


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("disk", SQLiteBackend, "built in"),
        ("", SQLiteBackend, "name"),
        ("new", dict, "subclass of Backend"),
        ("new", Backend, "must define __init__, create"),
        ("new", type("Renaming", (SQLiteBackend,), {"renames": True}), "must define rename"),
    ],
)
def test_a_bad_registration_is_refused(name, cls, message):
    with pytest.raises(ConfigError, match=message):
        register_backend(name, cls)


def test_a_local_path_imports_no_driver(tmp_path):
    script = (
        "import sys; from ckptmgr.storage.backends import open_backend; "
        "open_backend('.', config=None).list(''); "
        "print(*{'torch', 'fsspec', 'tenacity', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_the_hub_is_never_written_and_says_so_before_any_request(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    from ckptmgr import CheckpointManager, export_checkpoint
    from ckptmgr.storage.backends.generic import HubBackend

    monkeypatch.setattr(HubBackend, "_connect", lambda *_: pytest.fail("It made a request"))
    url = "hf://someone/model/run"
    with CheckpointManager(tmp_path) as manager:
        manager.save({"step": 1})
    for write in (
        lambda: CheckpointManager(url, keep=1),
        lambda: CheckpointManager(tmp_path, mirrors=[url]),
        lambda: CheckpointManager(url, cache_dir=False).save({"step": 1}),
        lambda: export_checkpoint(tmp_path, f"{url}.pt"),
    ):
        with pytest.raises(ConfigError, match="Save to a disk or a bucket"):
            write()


def test_a_command_on_an_http_url_ends_with_the_reason(tmp_path, capsys):
    from ckptmgr.cli.app import run

    url = "http://127.0.0.1/run"  # It is refused before any request.
    for arguments in (["ls", url], ["import", f"{url}/model.safetensors", str(tmp_path)]):
        assert run(arguments) != 0
        [line] = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ") and "cannot list a folder" in line
