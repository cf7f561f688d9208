"""The short, seeded version of the kills of `make soak`."""

import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak import SoakError
from tests.soak.kills import Soak


@pytest.mark.parametrize(("kind", "kills"), [("disk", 20), ("s3", 5)])
def test_no_acknowledged_checkpoint_is_lost_to_sigkill(kind, kills, request):
    request.getfixturevalue(f"{kind}_store")  # Skips where the server is not installed.
    # In a process of its own, since forking one that has run other tests is not safe.
    command = [sys.executable, "-m", "tests.soak", "--kills", str(kills), "--stores", kind]
    ended = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert re.search(rf"{kind}: \d+ acknowledged saves, {kills} kills", ended.stdout)


def test_the_soak_notices_a_lost_checkpoint(disk_store, tmp_path):
    soak = Soak(disk_store, tmp_path, random.Random(0))
    soak.check()
    soak.judge.delete(soak.judge.latest())
    with pytest.raises(SoakError, match="is lost"):
        soak.check()
    soak.close()
