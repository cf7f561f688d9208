"""A run that is there never reads as empty, whatever has happened to its path."""

import copy
import errno
import os
import pickle
from pathlib import Path

import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, ConfigError, CorruptCheckpointError, StorageError
from ckptmgr.cli.app import run as command

URL = "s3://bucket/run"
MANGLED = {
    "abspath": lambda: os.path.abspath(URL),
    "join": lambda: os.path.join("out", URL),
    "pathlib join": lambda: Path("out") / URL,
    "space": lambda: f" {URL}",
    "quotes": lambda: f'"{URL}"',
    "repr of a list": lambda: str([URL]),
    "upper case": lambda: Path(URL.upper()),
    "backslashes": lambda: URL.replace("/", "\\"),
    "file": lambda: Path("file:///data/run"),
    "fsspec's scheme": lambda: Path("webhdfs://host/run"),
    "registered scheme": lambda: Path("sqlite://files.db/run"),
    "unknown scheme": lambda: "out/tape://robot/run",
    "quoted local path": lambda: "'/data/run'",
    "abspath of home": lambda: os.path.abspath("~/run"),
    "quoted home": lambda: "'~/run'",
    "space before home": lambda: " ~/run",
}


@pytest.fixture
def cwd(tmp_path, monkeypatch):
    (folder := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def run(tmp_path):
    with CheckpointManager(tmp_path / "run") as manager:
        for step in range(2):
            manager.save({"model": {"w": torch.full((2,), step)}}, step=step)
    return tmp_path / "run"


@pytest.mark.parametrize("below", ["", "run", "a/b/run"])
def test_a_link_that_leads_nowhere_is_an_outage(tmp_path, below):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    path = tmp_path / "scratch" / below
    manager = CheckpointManager(path)
    for call in (
        lambda: manager.resume({"x": 0}),
        lambda: manager.resume({"x": 0}, 3),
        lambda: manager.save({"x": 0}),
        manager.list,
        manager.latest,
        lambda: ckptmgr.load(path),
        lambda: CheckpointManager(tmp_path / "new", mirrors=[path]).resume({"x": 0}),
    ):
        with pytest.raises(StorageError, match="unmounted, which is not there"):
            call()
    assert command(["ls", str(path)]) == 1
    (tmp_path / "unmounted").mkdir()
    assert manager.resume({"x": 0}) is None


def test_a_stale_mount_is_an_outage(run, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="mount"):
        patch.setattr(os, "scandir", stale)
        CheckpointManager(run).latest()


def test_a_checkpoint_whose_link_leads_nowhere_is_reported_and_kept(run, tmp_path, caplog, capsys):
    (run / "checkpoint.2").symlink_to(tmp_path / "unmounted")
    with CheckpointManager(run, keep=1) as manager:
        assert manager.resume({"model": {"w": torch.zeros(2).long()}}).step == 1
        assert "checkpoint.2 is a link to" in caplog.text
        with pytest.raises(CorruptCheckpointError, match="is a link to"):
            CheckpointManager(run).load(2)
        assert command(["ls", str(run)]) == 0 and "unmounted" in capsys.readouterr().err
        assert manager.save({"x": 1}).number == 3
    assert sorted(os.listdir(run)) == ["checkpoint.2", "checkpoint.3"]


def test_a_run_of_nothing_but_such_a_link_is_not_empty(tmp_path):
    (tmp_path / "checkpoint.0").symlink_to(tmp_path / "unmounted")
    with pytest.raises(CorruptCheckpointError, match="is a link to"):
        CheckpointManager(tmp_path).resume({"x": 0})


@pytest.mark.parametrize("how", MANGLED)
def test_a_mangled_url_is_refused_wherever_a_path_is_taken(run, cwd, how):
    bad = MANGLED[how]()
    for call in (
        lambda: CheckpointManager(bad),
        lambda: CheckpointManager(bad, backend="object"),
        lambda: CheckpointManager(run, mirrors=[bad]),
        lambda: CheckpointManager(run, cache_dir=bad),
        lambda: ckptmgr.load(bad),
        lambda: ckptmgr.copy_checkpoints(run, bad),
        lambda: ckptmgr.copy_checkpoints(bad, run),
        lambda: ckptmgr.export_checkpoint(run, f"{bad}/model.safetensors"),
        lambda: ckptmgr.import_checkpoint(f"{bad}/model.pt", run),
        lambda: ckptmgr.import_checkpoint("model.pt", bad),
    ):
        with pytest.raises(ConfigError, match="URL"):
            call()
    assert command(["ls", str(bad)]) == command(["cp", str(run), str(bad)]) == 2
    assert not os.listdir(cwd)


def test_the_refusal_shows_no_password(cwd):
    with pytest.raises(ConfigError) as caught:
        CheckpointManager(" sftp://me:hunter2@127.0.0.1/run")
    assert "hunter2" not in str(caught.value)


def test_a_mangled_path_goes_on_with_a_warning_only_if_it_holds_a_run(run, cwd, caplog):
    folder = Path(os.path.abspath(URL))
    (folder / "logs.0").mkdir(parents=True)
    with pytest.raises(ConfigError):
        CheckpointManager(folder)
    (run / "checkpoint.1").rename(folder / "checkpoint.1")
    with CheckpointManager(folder) as manager:
        assert "this machine's disk" in caplog.text
        assert (manager.latest().step, manager.save({"x": 1}).number) == (1, 2)
    assert ckptmgr.load(folder / "checkpoint.2") == {"x": 1}
    assert len(ckptmgr.copy_checkpoints(folder, cwd / "moved")) == 2


@pytest.mark.parametrize(
    "name", ["12:30:00", "lr:0.1/run", "trial:/run", "s3:v2", "a b/it's", "a~/b"]
)
def test_other_names_with_a_colon_or_a_quote_are_ordinary(cwd, name, caplog):
    assert CheckpointManager(name).save({"x": 1}).path == f"{cwd}/{name}/checkpoint.0"
    assert not caplog.text


@pytest.mark.parametrize("name", ["~/run", "file://~/run"])
def test_a_path_that_starts_with_a_tilde_is_in_the_home_folder(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert CheckpointManager(name).save({"x": 1}).path == f"{tmp_path}/run/checkpoint.0"


@pytest.mark.parametrize("cache_from", ["argument", "environment"])
@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_relative_paths_keep_their_meaning_after_chdir(
    cwd, tmp_path, monkeypatch, memory_store, clone, cache_from
):
    Path("config.json").write_text('{"incremental": false}')
    monkeypatch.setenv("CKPTMGR_CACHE_DIR", "cache" if cache_from == "environment" else "unused")
    cache_dir = "cache" if cache_from == "argument" else None
    local = CheckpointManager("run", mirrors=["one", (Path("two"), {})], config="config.json")
    remote = CheckpointManager(memory_store.url, cache_dir=cache_dir)
    (elsewhere := tmp_path / "job").mkdir()
    monkeypatch.chdir(elsewhere)
    for manager in (local, remote):
        with clone(manager) as cloned:
            saved = [cloned.save({"w": torch.ones(9)}) for _ in range(2)]
        assert bool(saved[1].stats.bytes_reused) == (manager is remote)
    assert sorted(os.listdir(cwd)) == ["cache", "config.json", "one", "run", "two"]
    assert not os.listdir(elsewhere)


def test_links_that_lead_nowhere_are_seen_over_sftp(sftp_server, caplog):
    store = sftp_server.store()
    folder = Path(sftp_server.folder, store.url.split("/", 3)[3])
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.symlink_to("unmounted")
    for url in (store.url, f"{store.url}/below"):
        manager = CheckpointManager(url, **store.kwargs)
        with manager, pytest.raises(StorageError, match="is a link to"):
            manager.resume({"x": 0})
    folder.unlink()
    with CheckpointManager(store.url, **store.kwargs) as manager:
        manager.save({"x": 1})
        (folder / "checkpoint.1").symlink_to("unmounted")
        assert manager.resume({"x": 0}).number == 0
    assert "checkpoint.1 is a link to" in caplog.text
