"""The undocumented names of typer that ckptmgr uses."""

import json
import subprocess
import sys
from types import SimpleNamespace

from ckptmgr._compat.typer import skip_validation


def test_ls_parses_its_options_without_pydantic(tmp_path):
    script = (
        "import sys; from ckptmgr.cli.app import run;"
        "sys.exit(run(['ls', '.', '--json']) or 'pydantic' in sys.modules and 'pydantic')"
    )
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, f"get_runtime_param().coerce has moved: {result.stderr}"
    assert json.loads(result.stdout) == []


def test_a_parameter_without_get_runtime_param_is_left_alone():
    assert skip_validation([SimpleNamespace()]) == [SimpleNamespace()]
