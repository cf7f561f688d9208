import os

import pytest

from ckptmgr import CheckpointManager
from tests.support.training import flip_bit


def numbers(path):
    return [checkpoint.number for checkpoint in CheckpointManager(path).list()]


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ("--keep-last 2", [3, 4]),
        ("--keep-best loss", [1, 4]),
        ("--keep-best loss:2", [1, 2, 4]),
        ("--keep-best loss:max --keep-best loss:1:min", [0, 1, 4]),
        ("--keep-every 200", [0, 2, 4]),
        ("--keep-interval 1h30m", [0, 4]),
        ("--keep-within 1d", [0, 1, 2, 3, 4]),
        ("--keep-number 2 --keep-number 0 --keep-last 2", [0, 2, 3, 4]),
    ],
)
def test_prune_takes_each_rule_and_a_dry_run_foretells_it(cli, run_path, rule, kept):
    foretold = cli("prune", run_path, *rule.split(), "--dry-run", "--json").json
    assert len(numbers(run_path)) == 5
    assert cli("prune", run_path, *rule.split(), "--yes", "--json").json == foretold
    assert numbers(run_path) == kept
    assert [c["number"] for c in foretold] == sorted({0, 1, 2, 3, 4} - set(kept))


@pytest.mark.parametrize(
    "rule",
    [
        "",
        "--keep-last 0",
        "--keep-best los",
        "--keep-best loss:0",
        "--keep-within 3",
        "--keep-within 0",
    ],
)
def test_prune_with_a_bad_rule_removes_nothing(cli, run_path, rule):
    assert cli("prune", run_path, *rule.split(), "--yes").is_error(2)
    assert len(numbers(run_path)) == 5


def test_prune_verify_keeps_an_intact_one_behind_a_damaged_newest(cli, run_path):
    flip_bit(run_path / "checkpoint.4" / "model.00000.safetensors")
    cli("prune", run_path, "--keep-last", 1, "--verify", answer="y\n")
    assert numbers(run_path) == [3, 4]


@pytest.mark.parametrize("command", ["prune --keep-last 4", "rm 0", "gc --older-than 0"])
def test_removals_ask_first(cli, run_path, command):
    (run_path / "checkpoint.2.tmp").mkdir()
    (run_path / "checkpoint.2.tmp" / "claim.json").write_text("{}")
    name, *rest = command.split()
    before = sorted(run_path.rglob("*"))
    refused = cli(name, run_path, *rest)
    assert refused.status == 2 and "no terminal" in refused.err and "--yes" in refused.err
    for answer in ("n\n", "\n", ""):
        assert cli(name, run_path, *rest, answer=answer).status == 1
    assert "Would remove 1" in cli(name, run_path, *rest, "--dry-run", "--yes").out
    assert sorted(run_path.rglob("*")) == before
    done = cli(name, run_path, *rest, "--json", answer="Y\n")
    assert (done.status, len(done.json)) == (0, 1) and "[y/N]" in done.err
    assert not (run_path / ("checkpoint.2.tmp" if name == "gc" else "checkpoint.0")).exists()


def test_prune_removes_only_what_it_showed(cli, run_path):
    def answer():
        with CheckpointManager(run_path) as manager:
            manager.save({"x": 1})
            manager.pin(0)
        return "y\n"

    cli("prune", run_path, "--keep-last", 2, answer=answer)
    assert numbers(run_path) == [0, 3, 4, 5]


def test_rm_checks_every_number_before_it_removes_any(cli, run_path):
    assert cli("pin", run_path, 1, 2).status == 0
    assert cli("rm", run_path, 0, 1, "-y").is_error(1, "pinned")
    assert cli("rm", run_path, 0, 9, "-y").is_error(1, "checkpoint.9")
    assert cli("unpin", run_path, 2, 9).is_error(1, "checkpoint.9")
    assert [c.pinned for c in CheckpointManager(run_path).list()] == [0, 1, 1, 0, 0]
    assert cli("unpin", run_path, 1).status == 0
    flip_bit(run_path / "checkpoint.3" / "manifest.json", 20)
    assert cli("rm", run_path, 1, 3, 4, 4, "-y").out.endswith("Removed 3 checkpoints\n")
    assert sorted(path.name for path in run_path.glob("*[0-9]")) == ["checkpoint.0", "checkpoint.2"]


def test_gc_spares_a_save_that_may_be_alive(cli, run_path):
    for number in (5, 6):
        (run_path / f"checkpoint.{number}.tmp").mkdir()
        (run_path / f"checkpoint.{number}.tmp" / "claim.json").write_text("{}")
    os.utime(run_path / "checkpoint.5.tmp" / "claim.json", (0, 0))
    assert cli("gc", run_path, "-y", "--json").json == [f"{run_path}/checkpoint.5.tmp"]
    assert (run_path / "checkpoint.6.tmp" / "claim.json").exists()
    assert cli("gc", run_path).out == "Nothing to remove\n"
