import json

from ckptmgr import CheckpointManager


def test_follow_prints_what_score_has_not_reached(cli, run_path):
    assert cli("score", run_path, 1, "wer=0.1", "val/a=b=2").status == 0
    scored = cli("score", run_path, "--step", 300, "wer=1e-2", "--json").json
    assert (scored["number"], scored["metrics"]["wer"]) == (3, 0.01)
    assert cli("ls", run_path, "--json").json[1]["metrics"] == {
        "loss": 0.1,
        "wer": 0.1,
        "val/a=b": 2,
    }
    paths = cli("follow", run_path, "--unscored", "wer", "--timeout", 0).out.splitlines()
    assert paths == [str(run_path / f"checkpoint.{number}") for number in (0, 2, 4)]
    lines = cli("follow", run_path, "--after", 2, "--timeout", "0.01", "--json").out.splitlines()
    assert [json.loads(line)["step"] for line in lines] == [300, 400]
    flags = "--keep-best", "wer", "--keep-unscored", "wer:2", "--yes", "--json"
    assert [gone["number"] for gone in cli("prune", run_path, *flags).json] == [0, 1]


def test_a_record_does_not_hide_a_short_file_from_ls(cli, run_path):
    cli("score", run_path, 1, "wer=0.1")
    shard = next((run_path / "checkpoint.1").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "lacks 9 B" in cli("ls", run_path).err


def test_wrong_usage_changes_nothing(cli, run_path):
    before = sorted(run_path.rglob("*"))
    for words in (["1"], ["1", "wer"], ["1", "wer=low"], ["1", "=1"]):
        assert cli("score", run_path, *words).is_error(2, "METRIC=NUMBER")
    assert cli("score", run_path, "wer=1").is_error(2, "Name one checkpoint")
    assert cli("score", run_path, 300, "wer=1").is_error(1, "step")
    assert cli("rollback", run_path).is_error(2, "Name one checkpoint")
    assert cli("rollback", run_path, 300).is_error(1, "step")
    assert cli("follow", run_path, "--interval", "soon").is_error(2, "--interval")
    assert sorted(run_path.rglob("*")) == before


def test_rollback_makes_the_chosen_one_the_newest(cli, run_path):
    assert "checkpoint 1, as" in cli("rollback", run_path, "--best", "loss").out
    assert CheckpointManager(run_path).load()["epoch"] == 1
    again = cli("rollback", run_path, 2, "--json").json
    assert (again["number"], again["step"]) == (6, 200)
