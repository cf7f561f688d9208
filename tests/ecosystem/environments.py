"""The environments of `make test-ecosystem`. A library that needs its own gets an entry here.

A test file of this folder that no entry names runs in the project's `.venv`.
"""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Environment:
    """`conda` comes from conda-forge, and then `pip` from PyPI. `tests` are pytest's arguments.

    Without `conda` it is a layer over the project's own environment, whose torch it uses. Then
    `pip` lists all that the layer adds: what those packages require is not installed.
    """

    conda: tuple[str, ...] = ()
    pip: tuple[str, ...]
    tests: tuple[str, ...]


def declared(name):
    """A list of requirements in pyproject.toml: `dependencies`, or an extra."""
    # Python 3.10 has no tomllib, and a TOML array of strings is also a Python list.
    text = (ROOT / "pyproject.toml").read_text()
    return tuple(ast.literal_eval(re.search(rf'(?ms)^{name} = (\[.*?[",]\s*\])$', text)[1]))


def lowest(requirements):
    return tuple(requirement.replace(">=", "==") for requirement in requirements)


REQUIREMENTS = declared("dependencies") + declared("all") + declared("zstd")
# torch comes from conda-forge, whose CPU build is a tenth the size of the CUDA build on PyPI.
(TORCH,) = (requirement for requirement in REQUIREMENTS if re.match(r"torch\b", requirement))
OTHERS = tuple(requirement for requirement in REQUIREMENTS if requirement != TORCH)
#: What tests/conftest.py and the core tests import.
TOOLS = ("hypothesis", "psutil", "pytest", "pytest-timeout", "safetensors", "torchdata")

#: The tests that depend most on the versions of Python and of the libraries.
CORE = (
    "tests/ecosystem/test_smoke.py",
    "tests/aio/test_interrupts.py",
    "tests/cli/test_app.py",
    "tests/compat",
    "tests/distributed/test_lifetimes.py",
    "tests/format",
    "tests/pipeline/save/test_async.py",
    "tests/pipeline/test_codec.py",
    "tests/samples",
    "tests/state",
    "tests/storage/backends/test_conformance.py",
    "tests/test_config.py",
    "tests/test_conformance.py",
    "tests/test_manager.py",
    "-k",
    "not sftp",
)

ENVIRONMENTS = {
    "deepspeed": Environment(
        pip=(
            "deepspeed==0.20.3",
            "einops==0.8.2",
            "hjson==3.1.0",
            "msgpack==1.2.4",
            "ninja==1.13.2",
            "py-cpuinfo==9.0.0",
        ),
        tests=("tests/ecosystem/with_deepspeed", "tests/compat/test_deepspeed.py"),
    ),
    "lowest": Environment(
        conda=("python=3.10", f"pytorch={TORCH.partition('>=')[2]}=cpu_generic*"),
        pip=(*lowest(OTHERS), *TOOLS),
        tests=CORE,
    ),
    "newest": Environment(
        conda=("python=3.14", "pytorch=*=cpu_generic*"),
        pip=(*OTHERS, *TOOLS),
        tests=("tests/gpu", *CORE),
    ),
    "torchtitan": Environment(
        pip=(
            "datasets==4.7.0",
            "dill==0.4.0",
            "docstring_parser==0.18.0",
            "multiprocess==0.70.18",
            "pandas==3.1.2",
            "spmd_types==0.2.3",
            "tensorboard==2.22.0",
            "absl-py==2.5.1",
            "torchtitan==0.3.0",
            "triton==3.9.0",
            "typeguard==4.7.0",
            "tyro==1.0.17",
        ),
        tests=("tests/ecosystem/with_torchtitan",),
    ),
}
