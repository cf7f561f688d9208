import re
import sys

import pytest

from ckptmgr import CheckpointManager


def rows_of(result):
    return [line.split() for line in result.out.splitlines()]


def test_a_metric_gets_a_column_and_its_best_a_mark(cli, run_path):
    rows = rows_of(cli("ls", run_path, "--metric", "loss"))
    assert rows[0] == ["N", "step", "age", "size", "state", "loss"]
    assert [row[-1] for row in rows[1:]] == ["0.9", "0.1*", "0.5", "nan", "0.7"]
    assert [row[0] for row in rows if "best" in row] == ["1"]
    assert [r[0] for r in rows_of(cli("ls", run_path, "--metric", "loss:max")) if "best" in r] == [
        "0"
    ]
    assert cli("ls", run_path, "--metric", "los").is_error(1, "They have: 'loss'")


def test_a_damaged_checkpoint_is_not_marked_best(cli, run_path):
    (run_path / "checkpoint.1" / "model.00000.safetensors").unlink()
    assert [r[0] for r in rows_of(cli("ls", run_path, "--sort", "loss")) if "best" in r] == ["2"]


@pytest.mark.parametrize(
    ("key", "order"),
    [("loss", "12403"), ("loss:max", "04213"), ("step:max", "43210"), ("age", "43210")],
)
def test_sort_puts_nan_last(cli, run_path, key, order):
    assert "".join(row[0] for row in rows_of(cli("ls", run_path, "--sort", key))[1:]) == order
    records = cli("ls", run_path, "--sort", key, "--json").json
    assert "".join(str(record["number"]) for record in records) == order


def test_at_80_columns_each_checkpoint_takes_one_line(cli, tmp_path, monkeypatch, capsys):
    metrics = {f"validation/損失_{at}": at + 0.12345 for at in range(20)}
    with CheckpointManager(tmp_path) as manager:
        for step in (1_000_000, 2_000_000):
            manager.pin(manager.save({"x": 1}, step=step, metrics=metrics))
    assert cli("ls", tmp_path).out.count("validation/") == 40  # A pipe gets them all.
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True, raising=False)
    columns = [word for name in metrics for word in ("--metric", name)]
    for words, end in (([], r"0=0.12345 \+19 more"), (columns, r"1\.1235\*?")):
        lines = re.sub(r"\x1b\[[\d;]*m", "", cli("ls", tmp_path, *words).out).splitlines()
        assert len(lines) == 3 and all(len(line) + line.count("損") * 2 <= 80 for line in lines)
        assert "2000000" in lines[2] and re.search(end, lines[2]), lines


def test_a_folder_of_runs_names_them(cli, run_path, tmp_path):
    CheckpointManager(tmp_path / "sweep" / "lr-3").save({"x": 1}, step=7)
    (tmp_path / "logs").mkdir()
    result = cli("ls", tmp_path)
    assert [row[:4] for row in rows_of(result)[1:]] == [
        ["run", "5", "4", "400"],
        ["sweep/lr-3", "1", "0", "7"],
    ]
    assert "holds 2 runs" in result.err
    result = cli("ls", tmp_path, "--json")
    assert result.json == [] and "sweep/lr-3" in result.err
    assert "There is no checkpoint" in cli("ls", tmp_path / "logs").err
