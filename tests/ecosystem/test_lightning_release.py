"""The first release's adapter and today's resume each other's runs."""

from pathlib import Path

import pytest
from torch import nn

from ckptmgr import CheckpointManager
from ckptmgr.integrations.lightning import ManagedCheckpoint, load_module
from tests.integrations.lightning_job import Net, fit

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

SCRIPT = """
    import sys
    sys.path.append(sys.argv[1])
    from ckptmgr import CheckpointManager
    from ckptmgr.integrations.lightning import ManagedCheckpoint
    from tests.integrations.lightning_job import fit
    fit(ManagedCheckpoint(CheckpointManager(sys.argv[2])), max_steps=4)
    print(fit(ManagedCheckpoint(CheckpointManager(sys.argv[3]))).lightning_module.losses)
"""


def test_each_resumes_what_the_other_stored(tmp_path, monkeypatch, on_release):
    monkeypatch.chdir(tmp_path)
    old, new = tmp_path / "old", tmp_path / "new"
    with CheckpointManager(new) as manager:
        fit(ManagedCheckpoint(manager, save_rng=True), max_steps=4)
    theirs = on_release(SCRIPT, Path(__file__).parents[2], old, new).strip()
    with CheckpointManager(old) as manager:
        assert load_module(Net, manager).hparams.activation is nn.ReLU
        ours = fit(ManagedCheckpoint(manager)).lightning_module.losses
    assert (list(ours), repr(ours)) == ([5, 6, 7, 8], theirs)
