"""Today's code against the first release's, which runs once for all these tests."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

import ckptmgr
from tests.samples import format1, test_format1
from tests.state.compare import assert_same
from tests.support import release

SAMPLES = Path(__file__).parent
CHECKPOINTS = {
    str(path.parent.relative_to(SAMPLES)): json.loads(path.read_text())["format"]
    for path in sorted(SAMPLES.glob("*/*/*/manifest.json"))
    if "format1" not in path.relative_to(SAMPLES).parts
}
RUNS = ["training", "values", "files", "ranks"]

SCRIPT = """
    import sys, traceback
    from pathlib import Path

    import torch

    work = Path(sys.argv[1])
    sys.path.insert(0, str(work))  # The release's own tests.
    from tests.samples import format1, test_format1 as checks
    assert checks.__file__.startswith(str(work))

    def outcome(function, *args):
        try:
            return function(*args)
        except ckptmgr.CheckpointError as error:
            return type(error).__name__
        except Exception:
            return traceback.format_exc()

    def opened(name):
        run, number = (work / "samples" / name).parent, int(name.rpartition(".")[2])
        manager = ckptmgr.CheckpointManager(run)
        calls = (manager.load, number), (manager.resume, {"x": 0}), (manager.verify, number)
        load, *others = [outcome(*call) for call in calls]
        return [load, *others] if isinstance(load, str) else load

    format1.FOLDER = work / "theirs"
    format1.write()
    checks.FOLDER = work / "ours"
    of_ours = {
        run: outcome(checks.test_it_is_intact_and_has_its_labels, run)
        for run in ("training", "values", "files", "ranks")
    }
    for name in (
        "test_every_type_of_value_loads",
        "test_a_training_resumes",
        "test_user_files_come_back",
        "test_three_ranks_resume_as_they_were_and_merge_into_one",
    ):
        of_ours[name] = outcome(getattr(checks, name))
    part = ckptmgr.CheckpointManager(work / "samples/additions/node0")
    results = {name: opened(name) for name in sys.argv[2:]}
    results |= {"ours": of_ours, "part": outcome(part.resume, {"table": None})}
    torch.save(results, work / "results.pt")
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory, on_release):
    """A folder with the runs `ours` and `theirs`, which each version wrote of the same values."""
    work = tmp_path_factory.mktemp("both")
    release.unpack(work, ["tests", "docs", "README.md", "CONTRIBUTING.md"])
    shutil.copytree(SAMPLES, work / "samples")
    with mock.patch.object(format1, "FOLDER", work / "ours"):
        format1.write()
    on_release(SCRIPT, work, *CHECKPOINTS)
    return work


@pytest.fixture(scope="module")
def results(work):
    return torch.load(work / "results.pt", weights_only=False)


def test_we_load_all_that_the_release_writes(work, monkeypatch):
    monkeypatch.setattr(test_format1, "FOLDER", work / "theirs")
    for run in RUNS:
        test_format1.test_it_is_intact_and_has_its_labels(run)
    test_format1.test_every_type_of_value_loads()
    test_format1.test_a_training_resumes()
    test_format1.test_user_files_come_back()
    test_format1.test_three_ranks_resume_as_they_were_and_merge_into_one()


def test_the_releases_own_tests_pass_on_what_we_write(results):
    assert list(results["ours"].values()) == [None] * 8, results["ours"]


@pytest.mark.parametrize("name", [name for name, format in CHECKPOINTS.items() if format == 1])
def test_the_release_loads_format_1_as_we_do(results, name):
    assert_same(results[name], ckptmgr.load(SAMPLES / name))


@pytest.mark.parametrize("name", [name for name, format in CHECKPOINTS.items() if format == 2])
def test_the_release_refuses_format_2_and_sees_no_damage(results, name):
    assert results[name] == ["UnsupportedFormatError"] * 3


def test_the_release_does_not_take_a_nodes_part_for_an_empty_run(results):
    assert results["part"] == "CorruptCheckpointError"
