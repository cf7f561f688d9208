import logging
import math
import pickle
from argparse import Namespace
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

pytest.importorskip("lightning")

import lightning as L
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.strategies import SingleDeviceStrategy

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    StateMismatchError,
    StorageError,
    UnsupportedTypeError,
    keep_best,
    keep_last,
)
from ckptmgr.integrations.lightning import ManagedCheckpoint, load_checkpoint
from tests.integrations.launcher import KILLED, notes
from tests.integrations.lightning_job import (
    QUIET,
    AtStep,
    Net,
    fit,
    job,
    job_with_lone_managers,
    loader,
    score,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def steps(manager):
    return [checkpoint.step for checkpoint in manager.list()]


def trained(trainer):
    return list(trainer.lightning_module.losses)


def crash():
    raise RuntimeError("crash")


@pytest.mark.parametrize(
    ("devices", "schedule", "kill_at", "first"),
    [(1, {}, 7, 5), (2, {"every_n_train_steps": 2}, 8, 7)],
    ids=["one_process", "two_processes"],
)
def test_a_killed_job_goes_on_from_the_bucket_as_after_lightnings_own_resume(
    launch, s3_store, tmp_path, devices, schedule, kill_at, first
):
    run = partial(launch, job, devices=devices, schedule=schedule)
    own = [tmp_path / "own"] * devices
    old, new = ([tmp_path / f"{age}{rank}" for rank in range(devices)] for age in ("old", "new"))
    assert run(own, store=None, kill_at=kill_at) == [KILLED] * devices
    assert run(own, store=None) == [0] * devices
    assert run(old, store=s3_store, kill_at=kill_at) == [KILLED] * devices
    assert run(new, store=s3_store) == [0] * devices

    assert notes(new, "losses") == notes(own, "losses")
    assert [len(losses) for losses in notes(new, "losses")] == [13 - first] * devices
    with CheckpointManager(s3_store.url, **s3_store.kwargs) as manager:
        assert steps(manager) == [4, 12]
        best = manager.load(manager.best("score"), keys=["state_dict"])["state_dict"]
    assert notes(new, "best") == [[repr(best["net.0.weight"].tolist())]] * devices


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ({"every_n_train_steps": 4}, {}),
        ({"every_n_train_steps": 3}, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
        ({}, {"val_check_interval": 2}),
    ],
    ids=str,
)
def test_a_save_that_waited_for_validation_resumes_like_lightnings_own(manager, schedule, options):
    def resumed(callback, ckpt_path=None):
        stopping = partial(EarlyStopping, "score", patience=2)
        with pytest.raises(RuntimeError, match="crash"):
            fit(callback(), stopping(), AtStep(8, crash), max_steps=99, **options)
        trainer = fit(callback(), stopping(), ckpt_path=ckpt_path, max_steps=99, **options)
        return trainer.lightning_module.losses

    own = resumed(partial(ModelCheckpoint, "own", save_last=True, **schedule), "last")
    assert resumed(partial(ManagedCheckpoint, manager, **schedule)) == own
    assert 4 < min(own) <= max(own) < 99


def test_weights_that_a_module_swaps_in_for_validation_are_not_stored(manager):
    class Swaps(Net):
        def on_validation_start(self):
            self.net[0].weight.data.neg_()

        on_validation_end = on_validation_start

    model = Swaps()
    fit(ManagedCheckpoint(manager, every_n_train_steps=4), model=model, max_steps=4)
    assert "score" in manager.latest().metrics
    assert torch.equal(manager.load()["state_dict"]["net.0.weight"], model.net[0].weight)


def test_the_callback_can_be_pickled_for_ddp_spawn(s3_store):
    with CheckpointManager(s3_store.url, **s3_store.kwargs, keep=1) as manager:
        callback = ManagedCheckpoint(manager)
        fit(pickle.loads(pickle.dumps(callback)))
        assert steps(manager) == [8]
        assert pickle.loads(pickle.dumps(callback)).best_model_path == manager.latest().path


def test_a_manager_that_acts_alone_is_refused_on_two_ranks(launch, disk_store, tmp_path):
    assert launch(job_with_lone_managers, [tmp_path] * 2, url=disk_store.url) == [0, 0]
    assert all("process_group" in errors[0] for errors in notes([tmp_path] * 2, "errors"))


def test_lightning_may_fork_the_ranks_itself(launch, s3_store, tmp_path):
    settings = {"store": s3_store, "devices": 2, "schedule": {}, "strategy": "ddp_fork"}
    assert launch(job, [tmp_path], **settings) == [0]
    with CheckpointManager(s3_store.url, **s3_store.kwargs) as manager:
        assert [(c.step, c.world_size) for c in manager.list()] == [(4, 2), (12, 2)]


def test_a_checkpoint_has_the_metrics_of_its_own_step_only(manager):
    trainer = fit(ManagedCheckpoint(manager, every_n_train_steps=2))
    losses = trainer.lightning_module.losses
    assert [(c.step, c.metrics) for c in manager.list()] == [
        (2, {"loss": losses[2]}),
        (4, {"loss": losses[4], "score": score(4)}),
        (6, {"loss": losses[6]}),
        (8, {"loss": losses[8], "score": score(8)}),
    ]
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("schedule", "options", "expected"),
    [
        ({}, {}, [4, 8]),
        ({"save_last": True}, {}, [4, 8]),
        ({"every_n_epochs": 2}, {}, [8]),
        ({"every_n_train_steps": 3}, {}, [3, 6]),
        ({"every_n_train_steps": 3, "save_last": True}, {}, [3, 6, 8]),
        ({"every_n_train_steps": 3, "monitor": "score"}, {}, [3, 4, 6]),
        ({"every_n_train_steps": 3, "monitor": "score", "mode": "max"}, {}, [3, 4, 6, 8]),
        ({"every_n_train_steps": 4}, {"accumulate_grad_batches": 2}, [4, 8]),
        ({"train_time_interval": timedelta(0)}, {"max_steps": 3}, [1, 2, 3]),
        ({"train_time_interval": timedelta(days=1)}, {}, []),
        ({}, {"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"save_on_train_epoch_end": True}, {"val_check_interval": 2}, [4, 8]),
        ({}, {"limit_val_batches": 0}, [4, 8]),
        ({"save_last": True}, {"fast_dev_run": True}, []),
    ],
    ids=str,
)
def test_each_due_step_is_stored_once(manager, schedule, options, expected):
    fit(ManagedCheckpoint(manager, **schedule), **options)
    assert steps(manager) == expected


def test_a_finished_job_that_is_run_again_trains_and_stores_nothing(manager):
    fit(ManagedCheckpoint(manager, save_last=True), max_steps=6)
    assert trained(fit(ManagedCheckpoint(manager, save_last=True), max_steps=6)) == []
    assert steps(manager) == [4, 6]


def test_a_damaged_newest_checkpoint_is_passed_over(manager):
    fit(ManagedCheckpoint(manager))
    shard = next(Path(manager.latest().path).glob("state_dict*.safetensors"))
    shard.write_bytes(bytes(shard.stat().st_size))
    assert trained(fit(ManagedCheckpoint(manager))) == [5, 6, 7, 8]


def test_an_outage_raises_and_never_starts_afresh(flaky):
    manager, proxy = flaky
    proxy.inject("403", times=None)
    model = Net()
    with pytest.raises(StorageError):
        fit(ManagedCheckpoint(manager), model=model)
    assert not model.losses


@pytest.mark.parametrize("max_steps", [4, 8], ids=["last_save", "earlier_save"])
def test_a_failed_upload_is_raised_by_fit(flaky, max_steps):
    manager, proxy = flaky
    proxy.inject("403", method="PUT", match="state_dict")
    with pytest.raises(StorageError):
        fit(ManagedCheckpoint(manager), max_steps=max_steps)
    assert steps(manager) == ([8] if max_steps == 8 else [])  # The next save is still made.


def test_training_goes_on_during_an_upload_and_an_error_does_not_lose_it(flaky):
    manager, proxy = flaky
    stored = []

    def look_and_crash():
        stored.extend(proxy.requests("PUT", "manifest"))
        proxy.latency = 0
        crash()

    slow = AtStep(4, lambda: setattr(proxy, "latency", 1.5))
    with pytest.raises(RuntimeError, match="crash"):
        fit(ManagedCheckpoint(manager), slow, AtStep(5, look_and_crash))
    assert not stored
    assert steps(manager) == [4]


def test_save_on_exception_stores_the_last_finished_step(manager):
    with pytest.raises(RuntimeError, match="crash"):
        fit(ManagedCheckpoint(manager, save_on_exception=True), AtStep(7, crash))
    assert steps(manager) == [4, 6]


def test_ckpt_path_chooses_among_the_managers_checkpoints(manager):
    fit(ManagedCheckpoint(manager))
    for ckpt_path, index in (("best", 0), ("last", 1), (manager.list()[0].path, 0)):
        trainer = L.Trainer(callbacks=[ManagedCheckpoint(manager, monitor="score")], **QUIET)
        model = Net()
        trainer.test(model, loader(1), ckpt_path=ckpt_path, verbose=False)
        assert trainer.ckpt_path == manager.list()[index].path
        saved = manager.load(index, keys=["state_dict"])["state_dict"]
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)


def test_in_an_empty_run_last_starts_a_fit_and_fails_a_test(manager):
    trainer = L.Trainer(callbacks=[ManagedCheckpoint(manager)], **QUIET)
    with pytest.raises(CheckpointNotFoundError):
        trainer.test(Net(), loader(1), ckpt_path="last")
    assert trained(fit(ManagedCheckpoint(manager), ckpt_path="last", max_steps=2)) == [1, 2]


def test_resume_false_starts_afresh(manager):
    fit(ManagedCheckpoint(manager))
    assert trained(fit(ManagedCheckpoint(manager, resume=False), max_steps=2)) == [1, 2]


def test_a_second_fit_goes_on_from_the_trainers_own_state(manager):
    trainer = fit(ManagedCheckpoint(manager, every_n_train_steps=3), max_steps=4)
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.lightning_module.losses.clear()
    trainer.fit(trainer.lightning_module, loader(4), loader(1))
    assert trained(trainer) == [5, 6]


def test_lightnings_own_files_work_beside_the_manager(manager):
    own = ModelCheckpoint("own", monitor="score", save_last=True)
    fit(ManagedCheckpoint(manager), own).save_checkpoint("export.ckpt")
    assert steps(manager) == [4, 8]
    assert torch.load("export.ckpt", weights_only=False)["global_step"] == 8
    assert trained(fit(ManagedCheckpoint(manager), ckpt_path=own.best_model_path)) == [5, 6, 7, 8]


def test_a_learning_rate_finder_does_not_undo_the_resume(manager):
    fit(ManagedCheckpoint(manager))
    model = Net()
    finder = LearningRateFinder(num_training_steps=2, update_attr=False)
    model.hparams.activation = "a name, so that the finder can read its own file"
    fit(ManagedCheckpoint(manager), finder, model=model, max_steps=12)
    assert steps(manager) == [4, 8, 12]


def test_hyperparameters_of_any_type_are_stored_without_pickle(manager, caplog):
    extra = Namespace(function=math.sqrt, layer=nn.Identity(), size=3)
    fit(ManagedCheckpoint(manager), model=Net(nn.Tanh, extra=extra), max_steps=4)
    model, seen = Net(nn.Tanh, extra=extra), {}
    model.on_load_checkpoint = lambda checkpoint: seen.update(checkpoint["hyper_parameters"])
    fit(ManagedCheckpoint(manager), model=model)
    assert seen == dict(model.hparams)

    checkpoint = load_checkpoint(manager)
    assert checkpoint["hyper_parameters"] == {
        "activation": nn.Tanh,
        "lr": 0.01,
        "extra": {"function": "math.sqrt", "layer": "Identity()", "size": 3},
    }
    assert "pass extra=" in caplog.text
    torch.save(checkpoint, "export.ckpt")
    loaded = Net.load_from_checkpoint("export.ckpt", weights_only=False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_cannot_choose_a_callable_outside_torchs_layers(manager):
    fit(ManagedCheckpoint(manager), max_steps=4)
    objs = manager.load()
    for name in ("math.sqrt", "torch.nn.modules.module.OrderedDict"):
        objs["trainer"]["hyper_parameters"]["activation"] = name
        manager.save(objs)
        assert load_checkpoint(manager)["hyper_parameters"]["activation"] == name


def test_other_state_of_an_unknown_type_needs_allow_pickle(disk_store):
    def run(allow_pickle):
        model = Net()
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(mine=nn.ReLU)
        with CheckpointManager(disk_store.url, allow_pickle=allow_pickle) as manager:
            fit(ManagedCheckpoint(manager), model=model, max_steps=4)
            return load_checkpoint(manager)["mine"]

    with pytest.raises(UnsupportedTypeError, match="trainer/mine"):
        run(False)
    assert run(True) is nn.ReLU


@pytest.mark.parametrize(("keep", "warnings"), [(1, 1), (keep_last(1) | keep_best("score"), 0)])
def test_a_rule_that_removes_the_best_is_warned_about_once(disk_store, caplog, keep, warnings):
    with CheckpointManager(disk_store.url, keep=keep) as manager, caplog.at_level(logging.WARNING):
        fit(ManagedCheckpoint(manager, monitor="score"), max_steps=16)
    assert caplog.text.count("add keep_best('score', mode='min')") == warnings


def test_a_run_of_another_kind_is_not_taken_for_an_empty_one(manager):
    manager.save({"model": nn.Linear(1, 1)})
    with pytest.raises(StateMismatchError):
        fit(ManagedCheckpoint(manager))
    with pytest.raises(StateMismatchError):
        load_checkpoint(manager)


@pytest.mark.parametrize(
    "option",
    [{"save_top_k": 3}, {"dirpath": "x"}, {"save_weights_only": True}, {"save_last": "link"}],
    ids=str,
)
def test_options_that_conflict_are_refused_by_name(manager, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        ManagedCheckpoint(manager, **option)


def test_setups_that_would_save_wrongly_are_refused(manager):
    class Sharding(SingleDeviceStrategy):
        def save_checkpoint(self, *args, **kwargs):
            raise NotImplementedError

    with pytest.raises(ConfigError, match="Sharding"):
        fit(ManagedCheckpoint(manager), strategy=Sharding())
    with pytest.raises(ConfigError, match="one ManagedCheckpoint"):
        fit(ManagedCheckpoint(manager), ManagedCheckpoint(manager, every_n_train_steps=2))
    with pytest.raises(ConfigError, match="CheckpointManager"):
        ManagedCheckpoint("s3://bucket/run")
    with pytest.raises(ConfigError, match="val_loss"):
        fit(ManagedCheckpoint(manager, monitor="val_loss"))
