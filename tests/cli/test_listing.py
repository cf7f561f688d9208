import os
import shutil
from dataclasses import fields

import pytest

from ckptmgr import Checkpoint, CheckpointManager
from tests.support.training import flip_bit

SHARD = "model.00000.safetensors"


def leave_unfinished(path, number):
    (path / f"checkpoint.{number}.tmp").mkdir()
    (path / f"checkpoint.{number}.tmp" / "claim.json").write_text("{}")


def test_ls_shows_each_checkpoint_and_marks_the_odd_ones(cli, run_path):
    cli("pin", run_path, 1)
    os.truncate(run_path / "checkpoint.2" / SHARD, 10)
    flip_bit(run_path / "checkpoint.3" / "manifest.json", 20)
    leave_unfinished(run_path, 5)
    result = cli("ls", run_path)
    rows = [line.split() for line in result.out.splitlines()]
    assert rows[0] == ["N", "step", "age", "size", "state", "metrics"]
    assert rows[2][:2] + rows[2][-2:] == ["1", "100", "pinned", "loss=0.1"]
    assert "damaged" in rows[3]
    assert (rows[4], rows[6]) == (["3", "damaged"], ["5", "unfinished"])
    assert result.status == 0
    assert "checkpoint.2 lacks" in result.err
    assert [c["number"] for c in cli("ls", run_path, "--json").json] == [0, 1, 4]
    statuses = [c["status"] for c in cli("ls", run_path, "--json", "--all").json]
    assert statuses == ["ok", "ok", "damaged", "damaged", "ok", "unfinished"]


def test_ls_json_is_the_managers_records_with_nan_as_null(cli, run_path):
    records, listed = cli("ls", run_path, "--json").json, CheckpointManager(run_path).list()
    assert set(records[0]) == {field.name for field in fields(Checkpoint)} - {"stats", "report"}
    assert [(r["id"], r["path"], r["created"]) for r in records] == [
        (c.id, c.path, c.created.isoformat()) for c in listed
    ]
    assert [r["metrics"]["loss"] for r in records] == [0.9, 0.1, 0.5, None, 0.7]


def test_an_empty_run_lists_as_empty_and_has_no_latest(cli, tmp_path):
    assert cli("ls", tmp_path / "none", "--json").json == []
    for command in ("latest", "show", "verify"):
        result = cli(command, tmp_path / "none")
        assert result.is_error(1, "no checkpoint") and not result.out
    assert cli("verify", tmp_path / "none", "--all").is_error(1, "no checkpoint")
    assert not (tmp_path / "none").exists()


def test_latest_prints_the_path_alone(cli, run_path):
    assert cli("latest", run_path).out == f"{run_path}/checkpoint.4\n"
    assert cli("latest", run_path, "--json").json["step"] == 400


def test_latest_passes_a_damaged_manifest_with_a_warning(cli, run_path):
    flip_bit(run_path / "checkpoint.4" / "manifest.json", 20)
    result = cli("latest", run_path)
    assert result.out == f"{run_path}/checkpoint.3\n"
    assert result.err.startswith("warning: ")


def test_verify_checks_the_newest_one_or_all(cli, run_path):
    flip_bit(run_path / "checkpoint.2" / SHARD)
    assert cli("verify", run_path).out.startswith("4: ok")
    assert cli("verify", run_path, 2).is_error(1, "1 of 1")
    result = cli("verify", run_path, "--all", "--json")
    assert result.status == 1
    assert [r["status"] for r in result.json] == ["ok", "ok", "damaged", "ok", "ok"]
    assert "fails its checksum" in result.json[2]["reason"]
    assert cli("verify", run_path, 9).is_error(1, "checkpoint.9")
    assert cli("verify", run_path, 1, "--all").is_error(2, "not both")


@pytest.mark.parametrize("name", [SHARD, "manifest.json", "index.json"])
def test_verify_never_steps_back_from_a_damaged_newest(cli, run_path, name):
    (run_path / "checkpoint.4" / name).unlink()
    result = cli("verify", run_path)
    assert result.status == 1 and result.out.startswith("4: damaged")


def test_the_reading_commands_take_a_checkpoints_own_folder(cli, run_path, tmp_path):
    best = shutil.copytree(run_path / "checkpoint.1", tmp_path / "best")
    assert cli("verify", best).status == cli("verify", best, "--all").status == 0
    assert cli("show", best, "--json").json["checkpoint"]["step"] == 100
    assert [c["step"] for c in cli("ls", best, "--json").json] == [100]
    assert cli("show", best, 3).is_error(2, "Leave the number out")
    assert cli("prune", best, "--keep-last", 1, "-y").is_error(2, "not a run")
    flip_bit(best / SHARD)
    assert cli("verify", best).status == 1


def test_every_store_answers_with_its_options_and_prefix(cli, flags, store):
    with CheckpointManager(store.url, prefix="snap", **store.kwargs) as manager:
        for step in range(3):
            manager.save({"x": step}, step=step)
    common = [store.url, "--prefix", "snap", "--json", *flags(store)]
    common += ["--backend", store.backend] if store.backend else []
    assert [c["step"] for c in cli("ls", *common).json] == [0, 1, 2]
    assert cli("verify", *common).json[0]["status"] == "ok"
    assert cli("pin", *common, 0).json[0]["pinned"]
    assert [c["number"] for c in cli("prune", *common, "--keep-last", 1, "-y").json] == [1]
    assert cli("show", *common).json["items"] == [{"path": ["x"], "kind": "int", "value": 2}]
