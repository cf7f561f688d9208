import shutil

import pytest

from ckptmgr import CheckpointManager
from ckptmgr.cli.app import _program


def test_every_command_that_takes_a_number_takes_step_and_best():
    taking = {
        name: {flag for param in command.params for flag in param.opts}
        for name, command in _program().commands.items()
        if any(param.name in ("number", "numbers") for param in command.params) and name != "prune"
    }
    assert {"show", "verify", "rm", "pin", "unpin", "cp", "export"} <= taking.keys()
    assert [name for name, flags in taking.items() if not {"--step", "--best"} <= flags] == []


@pytest.mark.parametrize(
    ("words", "number"),
    [(["--step", 200], 2), (["--best", "loss"], 1), (["--best", "loss:max"], 0)],
)
def test_each_command_acts_on_the_one_that_is_meant(cli, run_path, tmp_path, words, number):
    words = [*words, "--json"]
    assert cli("show", run_path, *words).json["checkpoint"]["number"] == number
    exported = cli("export", run_path, tmp_path / "out.safetensors", *words).json
    assert exported["checkpoint"]["number"] == number
    assert cli("diff", run_path, 4, *words).json["b"]["number"] == number
    for command in (["cp", run_path, tmp_path / "copy"], ["verify", run_path], ["pin", run_path]):
        assert [record["number"] for record in cli(*command, *words).json] == [number]
    assert not cli("unpin", run_path, *words).json[0]["pinned"]
    assert cli("rm", run_path, "--yes", *words).status == 0
    assert {c.number for c in CheckpointManager(run_path).list()} == {0, 1, 2, 3, 4} - {number}


def test_diff_picks_both_sides_in_one_run_or_in_two(cli, run_path, tmp_path):
    def sides(*words):
        result = cli("diff", run_path, *words, "--json").json
        return result["a"]["number"], result["b"]["number"]

    with CheckpointManager(tmp_path / "other") as other:
        other.save({"epoch": 1}, step=300, metrics={"loss": 0.2})
        other.save({"epoch": 2}, step=400, metrics={"loss": 0.3})
    assert sides("--step", 400, "--step", 0) == (4, 0)
    assert sides("--step", 400, "--best", "loss") == (4, 1)
    assert sides(tmp_path / "other", "--step", 300) == (3, 0)
    assert sides(2, tmp_path / "other", "--best", "loss") == (2, 0)
    for words in (["--step", 0], [1, 2, "--step", 0], [1, tmp_path / "other", 0, "--step", 0], []):
        assert cli("diff", run_path, *words).is_error(2, "Name two checkpoints")


def test_a_wrong_choice_says_what_there_is_and_changes_nothing(cli, run_path):
    assert cli("show", run_path, "--best", "los").is_error(1, "'los'", "They have: 'loss'")
    assert cli("rm", run_path, 0, "--step", 150, "-y").is_error(1, "steps: 0, 100, 200, 300")
    assert cli("rm", run_path, "-y").is_error(2, "Name a checkpoint")
    assert cli("show", run_path, 1, "--step", 100).is_error(2, "Name one")
    assert cli("show", run_path, "--step", 0, "--step", 100).is_error(2, "Name one")
    assert cli("verify", run_path, "--all", "--step", 0).is_error(2, "not both")
    assert len(CheckpointManager(run_path).list()) == 5


def test_a_number_that_is_a_step_says_so(cli, run_path, tmp_path):
    for words in (
        ["show", run_path, 300],
        ["verify", run_path, 300],
        ["diff", run_path, 0, 300],
        ["rm", run_path, 300, "-y"],
        ["pin", run_path, 300],
        ["score", run_path, 300, "wer=0.1"],
        ["rollback", run_path, 300],
        ["cp", run_path, tmp_path / "copy", "--number", 300],
        ["export", run_path, tmp_path / "out.pt", "--number", 300],
    ):
        assert cli(*words).is_error(1, "300 is a step", "checkpoint 3 was saved", "with --step")
    assert "is a step" not in cli("show", run_path, 301).err
    assert "300 is a step" in cli("prune", run_path, "--keep-number", 300, "--dry-run").err


def test_a_checkpoints_own_folder_must_fit(cli, run_path, tmp_path):
    own = shutil.copytree(run_path / "checkpoint.1", tmp_path / "best")
    assert cli("show", own, "--step", 100, "--json").json["checkpoint"]["step"] == 100
    assert cli("show", own, "--step", 200).is_error(1, "nearest steps: 100")
