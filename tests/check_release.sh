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
cp -r "$root/tests/samples/format2/compressed" .
cat >job.py <<'JOB'
import sys
from importlib.metadata import version
from importlib.resources import files
from importlib.util import find_spec

import torch

import ckptmgr

assert ckptmgr.__file__.startswith(sys.prefix)
assert ckptmgr.__version__ == version("ckptmgr")
assert all(files(package).joinpath("py.typed").is_file() for package in ("ckptmgr", "ckptmgr_aio"))
assert not any(map(find_spec, ("s3fs", "gcsfs", "adlfs", "zstandard")))
with ckptmgr.CheckpointManager("run", config={"writer": {"decoupled": True}}) as manager:
    manager.save_async({"model": torch.nn.Linear(2, 2)}, step=1)


def needs(extra, call):
    try:
        call()
    except ckptmgr.ConfigError as error:
        assert f"[{extra}]" in str(error), error
    else:
        sys.exit(f"The missing extra {extra} was not noticed")


needs("s3", lambda: ckptmgr.CheckpointManager("s3://bucket/run"))
needs("zstd", lambda: ckptmgr.CheckpointManager("new", config={"compression": "zstd"}).save({"a": 1}))
needs("zstd", lambda: ckptmgr.load("compressed"))
JOB

for source in dist/*.whl dist/*.tar.gz "git+file://$root"; do
    echo "== $source"
    rm -rf env run new model.safetensors
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$source"
    env/bin/python demo.py | grep identical
    env/bin/python job.py
    env/bin/ckptmgr ls run
    env/bin/ckptmgr verify run
    env/bin/ckptmgr verify compressed
    env/bin/ckptmgr score run --step 1 loss=0.5
    env/bin/ckptmgr rollback run --best loss
    env/bin/ckptmgr check run
    env/bin/ckptmgr export run model.safetensors
done

echo "== the extra zstd"
wheels=(dist/*.whl)
env/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "${wheels[0]}[zstd]"
env/bin/ckptmgr export compressed compressed.pt
