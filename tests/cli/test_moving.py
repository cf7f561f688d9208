import argparse
import os

import pytest
import torch

from ckptmgr import CheckpointManager, load


def files_in(path):
    return {p.relative_to(path): p.read_bytes() for p in path.rglob("*") if p.is_file()}


def test_cp_through_every_cloud_is_the_same_to_the_byte(
    cli, flags, run_path, tmp_path, s3_store, gcs_store, azure_store
):
    cli("rm", run_path, 0, 1, 2, "-y")
    cli("pin", run_path, 3)
    source = [run_path]
    for store in (s3_store, gcs_store, azure_store):
        result = cli("cp", *source, store.url, *flags(store, "--target-option"), "--json")
        assert [c["number"] for c in result.json] == [3, 4]
        source = [store.url, *flags(store, "--source-option")]
    assert "Copied 2 checkpoints" in cli("cp", *source, tmp_path / "back").out
    assert files_in(tmp_path / "back") == files_in(run_path)
    assert cli("cp", *source, tmp_path / "back", "--json").json == []


def test_cp_takes_one_checkpoint_and_never_overwrites_another(cli, run_path, tmp_path):
    copy, other = tmp_path / "copy", tmp_path / "other"
    assert len(cli("cp", run_path, copy, "--number", 1, "--json").json) == 1
    assert len(cli("cp", run_path / "checkpoint.3", copy, "--json").json) == 1
    assert [c.number for c in CheckpointManager(copy).list()] == [1, 3]
    CheckpointManager(other).save({"x": 1})
    assert cli("cp", run_path, other).is_error(1, "never overwritten")


def test_export_and_import_take_their_options(cli, run_path, tmp_path):
    out, new = tmp_path / "out", tmp_path / "new"
    result = cli("export", run_path, out, "--number", 2, "--max-shard-size", "1MB", "--json")
    assert (result.json["checkpoint"]["step"], result.json["path"]) == (200, str(out))
    assert cli("export", run_path, out).is_error(1, "--overwrite")
    assert cli("export", run_path, out, "--overwrite", "--number", 3).status == 0
    imported = cli("import", out, new, "--name", "net", "--step", 7, "--prefix", "p", "--json")
    assert (imported.json["path"], imported.json["step"]) == (f"{new}/p.0", 7)
    assert torch.equal(load(new, prefix="p")["net"]["w"], torch.full((64, 8), 3.0))
    assert cli("export", run_path, tmp_path / "epoch.pt", "--key", "epoch").status == 0
    assert torch.load(tmp_path / "epoch.pt") == 4


def test_import_names_the_flag_that_a_pickle_needs(cli, tmp_path):
    torch.save({"args": argparse.Namespace(lr=1)}, tmp_path / "old.pt")
    args = "import", tmp_path / "old.pt", tmp_path / "run"
    assert cli(*args).is_error(1, "argparse.Namespace", "--allow-pickle")
    assert cli(*args, "--allow-pickle").out.startswith("Imported")


def test_cache_shows_and_clears_one_run_or_all(cli, memory_store):
    first, second = memory_store.url, memory_store.sibling().url
    for url in (first, second):
        with CheckpointManager(url) as manager:
            manager.save({"w": torch.ones(5000)})
    assert {entry["run"] for entry in cli("cache", "--json").json} == {first, second}
    assert first not in cli("cache", second).out and second in cli("cache", second).out
    assert cli("cache", "clear").is_error(2, "--clear")
    assert "Removed 1 checkpoint" in cli("cache", first + "/", "--clear").out
    assert [entry["run"] for entry in cli("cache", "--json").json] == [second]
    assert len(cli("cache", "--clear", "--json").json) == 1
    assert os.listdir(os.environ["CKPTMGR_CACHE_DIR"]) == []


def test_bench_measures_and_leaves_a_run_as_it_was(cli, run_path, tmp_path):
    before = files_in(run_path), sorted(run_path.rglob("*"))
    result = cli("bench", run_path, "--size", "1MB", "--rounds", 2, "--json").json
    assert [len(result[what]["seconds"]) for what in ("save", "load", "async_blocked")] == [2] * 3
    assert result["load"]["bytes_per_second"] == 10**6 / result["load"]["median"]
    assert (files_in(run_path), sorted(run_path.rglob("*"))) == before
    assert "B/s" in cli("bench", tmp_path / "a" / "b", "--size", "1kB", "--rounds", 1).out
    assert os.listdir(tmp_path) == ["run"]
    for size in ("much", "0", "900TB"):
        assert cli("bench", tmp_path, "--size", size).is_error(2, "--size")


@pytest.mark.parametrize("interrupted", [False, True])
def test_bench_leaves_nothing_of_its_own_in_a_bucket(
    cli, flags, s3_store, monkeypatch, interrupted
):
    def interrupt(*args):
        raise KeyboardInterrupt

    backend = s3_store.open()
    backend.write("mine", b"x")
    if interrupted:
        monkeypatch.setattr(CheckpointManager, "resume", interrupt)
    result = cli("bench", s3_store.url, "--size", "100kB", "--rounds", 1, *flags(s3_store))
    assert result.status == (130 if interrupted else 0)
    assert [entry.name for entry in backend.list("", recursive=True)] == ["mine"]
    assert os.listdir(os.environ["CKPTMGR_CACHE_DIR"]) == []
    backend.close()


def test_cp_to_a_checkpoints_name_nests_no_run_inside_it(cli, run_path, tmp_path):
    dst = tmp_path / "dst"
    assert cli("cp", run_path, dst / "checkpoint.0").is_error(2, "folder above it")
    assert cli("cp", run_path, dst / "checkpoint.0.tmp", "--number", 0).status == 2
    assert not dst.exists()
    assert cli("cp", run_path / "checkpoint.0", dst / "checkpoint.0").status == 0
    assert cli("cp", run_path, f"{dst}/checkpoint.7/", "--number", 2).status == 0
    assert [(c["number"], c["step"]) for c in cli("ls", dst, "--json").json] == [(0, 0), (7, 200)]
    assert cli("verify", dst, "--all").status == 0
    assert "Nothing to copy" in cli("cp", run_path / "checkpoint.0", dst / "checkpoint.0").out
    assert cli("cp", run_path / "checkpoint.1", dst / "checkpoint.0").is_error(1, "another")


def test_export_averages_casts_and_writes_ties_once(cli, run_path, tmp_path):
    from safetensors.torch import load_file

    out = tmp_path / "a.safetensors"
    result = cli("export", run_path, out, "--average", 2, "--dtype", "fp16", "--tied-once")
    assert "the average of 2 checkpoints up to checkpoint 4" in result.out
    weight = load_file(out)["w"]
    assert str(weight.dtype) == "torch.float16" and weight.unique().tolist() == [3.5]
    assert cli("export", run_path, tmp_path / "b.pt", "--dtype", "int8").is_error(2, "--dtype")
