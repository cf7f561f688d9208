"""Into a run from Lightning's own files and from other runs, and out of it again."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

pytest.importorskip("lightning")

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    export_checkpoint,
    import_checkpoint,
)
from ckptmgr.integrations.lightning import ManagedCheckpoint, load_checkpoint, load_module
from tests.integrations.lightning_job import QUIET, Net, fit, loader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def losses(*callbacks, **options):
    return fit(*callbacks, **options).lightning_module.losses


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def spoil(checkpoint, pattern):
    (file,) = Path(checkpoint.path).glob(pattern)
    file.write_bytes(bytes(file.stat().st_size))


@pytest.fixture
def own():
    """One of Lightning's own files, at step 4, and the losses of its own resume."""
    fit(ModelCheckpoint("own", filename="old"), max_steps=4)
    return "own/old.ckpt", losses(ckpt_path="own/old.ckpt", enable_checkpointing=False)


def test_init_from_starts_an_empty_run_and_is_then_not_read(own, tmp_path):
    with CheckpointManager("other", prefix="net") as other:
        fit(ManagedCheckpoint(other, monitor="score"), max_steps=4)
        renamed = shutil.copytree(other.latest().path, "renamed")
        for at, start in enumerate([own[0], Path("other"), other.latest(), renamed]):
            with CheckpointManager(f"run{at}") as manager:
                callback = ManagedCheckpoint(manager, init_from=start, monitor="score")
                assert losses(callback) == own[1]
                assert callback.best_model_score == 4  # That of step 4 is in the other run.
                again = ManagedCheckpoint(manager, init_from="gone")
                assert list(losses(again, max_steps=9)) == [9]
        assert len(other.list()) == 1


def test_init_from_a_bucket_takes_the_managers_credentials(own, s3_store):
    import fsspec

    fs, root = fsspec.url_to_fs(s3_store.url, **s3_store.kwargs["storage_options"])
    fs.put_file(own[0], f"{root}/old.ckpt")
    with CheckpointManager(f"{s3_store.url}/run", **s3_store.kwargs) as manager:
        callback = ManagedCheckpoint(manager, init_from=f"{s3_store.url}/old.ckpt")
        model = fit(callback).lightning_module
        assert model.losses == own[1]
        assert_same(Net.load_from_checkpoint(callback.best_model_path), model)


def test_an_init_from_that_is_not_there_never_starts_afresh(manager):
    with pytest.raises(CheckpointNotFoundError, match="init_from"):
        fit(ManagedCheckpoint(manager, init_from="typo.ckpt"))
    Path("many").mkdir()
    Path("many/last.ckpt").touch()
    with pytest.raises(CheckpointNotFoundError, match=r"holds 'last\.ckpt'"):
        fit(ManagedCheckpoint(manager, init_from="many"))
    with pytest.raises(ConfigError, match="path"):
        ManagedCheckpoint(manager, init_from=3)


def test_a_checkpoints_path_works_wherever_lightning_takes_one(manager, own):
    model = fit(ManagedCheckpoint(manager), max_steps=4).lightning_module
    path = manager.latest().path
    assert_same(Net.load_from_checkpoint(Path(path)), model)
    L.Trainer(**QUIET).test(tested := Net(), loader(1), ckpt_path=path, verbose=False)
    assert_same(tested, model)
    assert losses(ckpt_path=path, enable_checkpointing=False) == own[1]
    with CheckpointManager("other") as other:
        assert losses(ManagedCheckpoint(other), ckpt_path=path) == own[1]


def test_an_imported_ckpt_keeps_everything_and_resumes(own, manager):
    whole = torch.load(own[0], weights_only=False)
    import_checkpoint(own[0], manager._context.run_url, allow_pickle=True)
    with CheckpointManager(manager._context.run_url, allow_pickle=True) as trusting:
        assert list(trusting.load()) == list(whole)
        assert load_checkpoint(trusting)["hyper_parameters"]["activation"] is nn.ReLU
        assert_same(
            load_module(Net, trusting), Net.load_from_checkpoint(own[0], weights_only=False)
        )
    # The resume needs no pickle, and it falls back to the import from a later checkpoint.
    assert losses(ManagedCheckpoint(manager)) == own[1]
    spoil(manager.latest(), "state_dict*")
    assert losses(ManagedCheckpoint(manager)) == own[1]


def test_an_exported_ckpt_is_lightnings_own_and_reads_an_optimizer_only_to_hold_it(own, manager):
    model = fit(ManagedCheckpoint(manager), max_steps=4).lightning_module
    run = manager._context.run_url
    export_checkpoint(run, "whole.ckpt")
    theirs = torch.load(own[0], weights_only=False)
    assert torch.load("whole.ckpt", weights_only=False).keys() == theirs.keys()
    assert losses(ckpt_path="whole.ckpt", enable_checkpointing=False) == own[1]
    export_checkpoint(run, "objects.pt")
    assert "trainer" in torch.load("objects.pt", weights_only=False)

    spoil(manager.latest(), "optimizer_states*")
    export_checkpoint(run, "light.ckpt", weights_only=True)
    assert_same(Net.load_from_checkpoint("light.ckpt", weights_only=False), model)
    export_checkpoint(run, "net.safetensors")
    torch.testing.assert_close(load_file("net.safetensors"), dict(model.state_dict()))
    with pytest.raises(ConfigError, match="weights_only"):
        export_checkpoint(run, "light.pt", weights_only=True)


def test_last_in_an_empty_run_takes_the_file_of_a_model_checkpoint_beside_it(manager):
    fit(ModelCheckpoint("own", save_last=True), max_steps=4)
    callbacks = ManagedCheckpoint(manager, init_from="gone"), ModelCheckpoint("own", save_last=True)
    assert min(losses(*callbacks, ckpt_path="last")) == 5
