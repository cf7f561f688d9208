"""What each of Lightning's sharded strategies must show, on 2 processes against MinIO."""

from ast import literal_eval
from functools import partial

import torch

from ckptmgr import CheckpointManager, export_checkpoint
from ckptmgr.integrations.lightning import load_module
from tests.integrations.launcher import KILLED, notes
from tests.integrations.lightning_sharded_job import ROWS, Net, job


def disks(folder, name, count=2):
    return [folder / f"{name}{rank}" for rank in range(count)]


def assert_logits(model, trained_on):
    expected = torch.tensor(literal_eval(notes(trained_on, "logits")[0][0]))
    torch.testing.assert_close(model.eval()(ROWS).flatten(), expected)


def assert_exact_restart(launch, store, folder, cls=Net, kill_at=8, first=7, **settings):
    run = partial(launch, job, cls=cls, **settings)
    unbroken, new = [folder / "unbroken"] * 2, disks(folder, "new")
    assert run(unbroken, store=None) == [0, 0]
    assert run(disks(folder, "old"), store=store, kill_at=kill_at) == [KILLED] * 2
    assert run(new, store=store, seed=1) == [0, 0]
    expected = [each[first - 1 :] for each in notes(unbroken, "losses")]
    assert notes(new, "losses") == expected and len(expected[0]) == 11 - first
    with CheckpointManager(store.url, **store.kwargs) as manager:
        assert_logits(load_module(cls, manager), unbroken)
    options = store.kwargs["storage_options"]
    export_checkpoint(store.url, folder / "net.ckpt", source_options=options)
    assert_logits(cls.load_from_checkpoint(folder / "net.ckpt"), unbroken)
    assert len(torch.load(folder / "net.ckpt")["optimizer_states"][0]["state"]) == 4
