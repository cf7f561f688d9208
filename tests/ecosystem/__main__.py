"""Builds the environments of environments.py, and runs the tests of each."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from tests.ecosystem.environments import ENVIRONMENTS, ROOT

#: The name of the project's own environment, in which this runs.
PINNED = "pinned"


def build(folder, environment, rebuild):
    """The environment's python. It is built unless it is there with these very packages."""
    python, stamp = folder / "bin/python", folder / "built-from.txt"
    recipe = "\n".join([*environment.conda, "", *environment.pip, ""])
    if not rebuild and stamp.exists() and stamp.read_text() == recipe:
        return python
    (build_with_conda if environment.conda else build_layer)(folder, python, environment)
    stamp.write_text(recipe)
    return python


def build_layer(folder, python, environment):
    """A virtual environment that finds whatever it lacks in this one."""
    venv.create(folder, clear=(folder / "pyvenv.cfg").exists(), symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    below = Path(importlib.util.find_spec("torch").origin).parents[1]
    (packages / "project.pth").write_text(f"{ROOT}\n{below}\n")
    # With no build isolation, a package that needs torch to build does not download another.
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-build-isolation"]
    subprocess.run([*install, "--no-deps", *environment.pip], check=True)


def build_with_conda(folder, python, environment):
    if shutil.which("micromamba") is None:
        sys.exit("The environments need micromamba: https://mamba.readthedocs.io")
    if (folder / "conda-meta").exists():
        shutil.rmtree(folder)
    create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", folder]
    channel = ["--override-channels", "--channel", "conda-forge"]
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*create, *channel, "pip", *environment.conda], check=True)
    subprocess.run([*install, "--upgrade", *environment.pip], check=True)
    subprocess.run([*install, "--no-deps", "--editable", ROOT], check=True)


def unclaimed():
    """The test files of this folder that no environment names."""
    named = {test.partition("::")[0] for each in ENVIRONMENTS.values() for test in each.tests}
    files = (path.relative_to(ROOT) for path in ROOT.glob("tests/ecosystem/**/test_*.py"))
    return sorted(str(path) for path in files if not named & {*map(str, [path, *path.parents])})


def passes(name, folder, rebuild, tests):
    if name == PINNED:
        python, tests = Path(sys.executable), tests or unclaimed()
    else:
        try:
            python = build(folder / name, ENVIRONMENTS[name], rebuild)
        except subprocess.CalledProcessError as error:
            print(f"Could not build {name}: {error}", flush=True)
            return False
        tests = tests or ENVIRONMENTS[name].tests
    if not tests:
        print("It has no tests.", flush=True)
        return True
    # The environment may have been built from another checkout. This one is to be tested.
    variables = {"PYTHONPATH": str(ROOT), "PATH": f"{python.parent}:{os.environ['PATH']}"}
    command = [python, "-m", "pytest", *tests]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode == 0


def main(arguments):
    known = [PINNED, *ENVIRONMENTS]
    parser = argparse.ArgumentParser(
        prog="python -m tests.ecosystem",
        description=__doc__,
        epilog="Arguments after -- go to pytest, in place of each environment's own.",
    )
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(known)}; by default all")
    parser.add_argument("--rebuild", action="store_true", help="also if nothing has changed")
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options, tests = parser.parse_args(arguments[:cut]), arguments[cut + 1 :]
    if unknown := set(options.names).difference(known):
        parser.error(f"there is no environment {min(unknown)!r}, only {', '.join(known)}")
    folder = Path(os.environ.get("CKPTMGR_ECOSYSTEM_DIR") or ROOT / ".ecosystem").resolve()
    failed = []
    for name in options.names or known:
        print(f"== {name}", flush=True)
        if not passes(name, folder, options.rebuild, tests):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
