"""The first release's code, taken from git, to check what it makes of today's checkpoints."""

import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

COMMIT = "8675949"
ROOT = Path(__file__).parents[2]


def unpack(folder, paths=("ckptmgr", "ckptmgr_aio")):
    """Put those `paths` of the release into `folder`, or skip the test if git lacks them."""
    archive = folder / "release.zip"
    command = ["git", "archive", f"--output={archive}", COMMIT, *paths]
    try:
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"git does not have the release, commit {COMMIT}: this is no full clone")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)


def run(folder, snippet, *args):
    """What `snippet` prints in a new process whose `ckptmgr` is the release. It must succeed."""
    guard = f"import ckptmgr; assert ckptmgr.__file__.startswith({str(folder)!r})\n"
    result = subprocess.run(
        [sys.executable, "-c", guard + textwrap.dedent(snippet), *map(str, args)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
