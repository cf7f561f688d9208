"""The short version of the model test of `make soak`, and proof that it can fail."""

from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.soak import SoakError
from tests.soak.steps import walk
from tests.support.processes import run_process

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")

WRITER = "ckptmgr.storage.io.writer"
# Each fault: what to replace in ckptmgr, the steps that meet it, and the model's complaint.
FAULTS = {
    "reuse goes by path": (
        {
            "ckptmgr.pipeline.save.commit.Committer._previous": lambda self, *_: self._last,
            f"{WRITER}.FileWriter._stands": lambda *_: True,
            f"{WRITER}.DiskWriter.unchanged": lambda _, previous, copied: set(copied),
        },
        ["save", "recreate_under_the_job", "save"],
        "holds a wrong",
    ),
    "no shard is read back": (
        {f"{WRITER}.DiskWriter.read_back": lambda *_: None},
        ["save", "flip_a_bit", "flip_a_bit"] * 20,
        "due a check",
    ),
    "the older history wins": (
        {"ckptmgr.storage.catalog.ranking._outranks": lambda a, b: a.created < b.created},
        ["save", "save_with_a_full_mirror", "restart_on_another_disk"] * 10,
        "The resume gave step",
    ),
    "a dead writer's files stay": (
        {"ckptmgr.storage.run.space.is_dead": lambda *_: False},
        ["kill_during_a_save", "save_with_room_for_one_more"] * 30,
        "No space left",
    ),
    "NaN is not noticed": (
        {"ckptmgr.storage.run.pruning.Pruning._saw_nan": lambda *_: False},
        ["save", "save_nan", "save_nan"],
        "all newer ones hold NaN",
    ),
}


def _complaint(folder, fault):
    replacements, steps, _ = FAULTS[fault]
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(patch(name, replacement))
        try:
            walk(folder, steps, seed=0)
        except SoakError as error:
            return str(error)
    return "none"


def test_every_promise_holds_in_a_short_walk(tmp_path):
    tally = run_process(walk, tmp_path, 120, 1)
    assert tally["acknowledged saves"] > 60
    assert tally["saves refused by a full disk"] > 0


@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_catches(tmp_path, fault):
    assert FAULTS[fault][2] in run_process(_complaint, tmp_path, fault)
