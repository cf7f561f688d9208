#!/usr/bin/env bash
# Installs the wheel, the sdist and the git HEAD, each into a clean environment with no extras, and
# runs the main job and the command from outside the checkout.
set -euo pipefail

root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"

"$root/.venv/bin/python" -m build --outdir dist "$root" >build.log
cp "$root"/examples/{demo,tiny_transformer}.py .
cat >job.py <<'JOB'
import sys
from importlib.resources import files
from importlib.util import find_spec

import torch

import ckptmgr

assert ckptmgr.__file__.startswith(sys.prefix)
assert all(files(package).joinpath("py.typed").is_file() for package in ("ckptmgr", "ckptmgr_aio"))
assert not any(map(find_spec, ("s3fs", "gcsfs", "adlfs")))
with ckptmgr.CheckpointManager("run", config={"writer": {"decoupled": True}}) as manager:
    manager.save_async({"model": torch.nn.Linear(2, 2)}, step=1)
try:
    ckptmgr.CheckpointManager("s3://bucket/run")
except ckptmgr.ConfigError as error:
    assert "[s3]" in str(error)
else:
    sys.exit("A missing driver was not noticed")
JOB

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
    echo "== $source"
    rm -rf env run model.safetensors
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$source"
    env/bin/python demo.py | grep identical
    env/bin/python job.py
    env/bin/ckptmgr ls run
    env/bin/ckptmgr verify run
    env/bin/ckptmgr export run model.safetensors
done
