"""The runs in frameworks/, which the adapters stored. They may never change.

Each is one checkpoint within an epoch, and `<name>.json` has each rank's later losses in that very
run; `engine.json` has what DeepSpeed's own accessors gave. tests/ecosystem resumes them.
`python -m tests.samples.frameworks NAME...` wrote them.
"""

import importlib
import json
import shutil
import sys
import tempfile
from ast import literal_eval
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckptmgr import CheckpointManager
from tests.ecosystem.with_deepspeed import engines
from tests.integrations import launcher
from tests.support.deepspeed_cpu import import_deepspeed
from tests.support.processes import run_ranks

FOLDER = Path(__file__).with_suffix("")
STEP = 6
ENGINE = engines.Setup(3, "fp16")
_LIGHTNING = "tests.integrations.lightning_sharded_job"
_TRAINER = "tests.integrations.transformers_sharded_job"
_TWO_MORE = {"max_steps": STEP + 2, "load_best_model_at_end": False}
#: By name: the module of the job, its ranks and its settings.
JOBS = {
    "fabric": ("tests.samples.fabric_job", 2, {}),
    "lightning": (_LIGHTNING, 1, {"strategy": "plain", "devices": 1}),
    "lightning_fsdp2": (_LIGHTNING, 2, {"strategy": "fsdp2"}),
    "lightning_zero2": (_LIGHTNING, 2, {"strategy": "zero2"}),
    "trainer_fsdp2": (_TRAINER, 2, {"strategy": "fsdp2", **_TWO_MORE}),
    "trainer_zero2": (_TRAINER, 2, {"strategy": 2, **_TWO_MORE}),
}


def train(launch, name, folder):
    """Each rank's losses by step, of the job on the run in `folder`."""
    module, ranks, settings = JOBS[name]
    disks, store = [folder / "disk"] * ranks, SimpleNamespace(url=str(folder / "run"), kwargs={})
    job = importlib.import_module(module).job
    assert launch(job, disks, store=store, **settings) == [0] * ranks
    return [dict(map(literal_eval, lines)) for lines in launcher.notes(disks, "losses")]


def assert_goes_on(launch, name, folder):
    """The sample resumes with the losses that its run had, as far as two CPUs agree."""
    shutil.copytree(FOLDER / name, folder / "run")
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    for found, wanted in zip(train(launch, name, folder), expected, strict=True):
        assert min(found) == STEP + 1 and list(found.values()) == pytest.approx(wanted, rel=1e-4)


def write(name, folder):
    def launch(job, disks, **settings):
        return launcher.launch(job, disks, settings)

    losses = train(launch, name, folder)
    saved = Path(CheckpointManager(folder / "run").find(step=STEP).path)
    shutil.copytree(saved, FOLDER / name / saved.name)
    later = [[loss for step, loss in each.items() if step > STEP] for each in losses]
    (FOLDER / f"{name}.json").write_text(json.dumps(later) + "\n")


def values_of(engine):
    tensors = {key: tensor.tolist() for key, tensor in engines.whole_state(engine).items()}
    return {"tensors": tensors, "progress": list(engines.progress_of(engine))}


def write_engine(rank):
    engines.train(engine := engines.make_engine(ENGINE, seed=0), STEP)
    CheckpointManager(FOLDER / "engine").save({"model": engine})
    return values_of(engine)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if (FOLDER / name).exists():
            raise SystemExit(f"The sample {name} is frozen.")
        if name == "engine":
            (FOLDER / "engine.json").write_text(json.dumps(run_ranks(2, write_engine)[0]) + "\n")
            continue
        if "zero" in name:
            import_deepspeed()
        with tempfile.TemporaryDirectory() as folder:
            write(name, Path(folder))
