"""`make test-gpu`: the tests of the GPU path and the stall benchmark, on this machine's GPUs."""

import os
import subprocess
import sys

import torch

# Beside tests/gpu: the tests that the simulator cannot run, since they need a backward pass, a
# generator or kernels of CUDA's own.
FILES = [
    "tests/aio/test_device.py",
    "tests/pipeline/save/test_async.py",
    "tests/state/handlers/test_state_dicts.py",
    "tests/state/handlers/test_tensors.py",
]


def main():
    if not torch.cuda.is_available():
        why = "finds none" if torch.backends.cuda.is_built() else "was built without CUDA"
        sys.exit(
            f"make test-gpu needs a CUDA GPU, and torch {torch.__version__} {why}. "
            "Nothing was run. `make test` runs these tests on simulated devices."
        )
    count = torch.cuda.device_count()
    ranks = "use NCCL" if count > 1 else "share it over gloo, so NCCL is NOT tested"
    print(f"{count} x {torch.cuda.get_device_name()}. Two ranks {ranks}.", flush=True)
    tests = ["pytest", "tests/gpu", *FILES, *sys.argv[1:]]
    environment = os.environ | {"CKPTMGR_TEST_GPU": "1"}
    for command in (tests, ["benchmarks", "stall_on_gpu"]):
        if status := subprocess.call([sys.executable, "-m", *command], env=environment):
            sys.exit(status)


if __name__ == "__main__":
    main()
