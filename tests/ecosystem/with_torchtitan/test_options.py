"""Each option of torchtitan's checkpoint config, with its trainer on one rank."""

import gc
from dataclasses import dataclass, fields
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torchtitan.components import checkpointer

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    StateMismatchError,
    keep_every,
)
from ckptmgr.integrations import torchtitan
from ckptmgr.pipeline.save.overlap import StepGuard
from tests.support import torchtitan_cpu as titan

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(scope="module", autouse=True)
def _group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    gc.enable()


@pytest.fixture
def build(assets, tmp_path):
    return partial(titan.build, assets, tmp_path)


@pytest.fixture
def run(tmp_path):
    return CheckpointManager(tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def unbroken(assets, tmp_path_factory):
    """A run with the steps 2, 4 and 6, and its losses."""
    trainer = titan.build(assets, tmp_path_factory.mktemp("unbroken"))
    return trainer.checkpointer.manager, titan.train(trainer)


def steps(manager):
    return [each.step for each in manager.list()]


def files(folder):
    return {path: path.read_bytes() for path in folder.glob("step-*/*")}


def test_every_option_of_this_version_is_known():
    theirs = {each.name for each in fields(checkpointer.CheckpointManager.Config)}
    assert theirs == torchtitan._HONOURED | {"async_mode"}


def test_an_option_of_a_later_version_is_refused_by_name(monkeypatch):
    @dataclass(kw_only=True, slots=True)
    class Later(torchtitan.Checkpointer.Config):
        shred: bool = False

    monkeypatch.setattr(checkpointer.BaseCheckpointManager, "Config", Later)
    monkeypatch.setattr(Later, "__post_init__", lambda self: None)
    with pytest.raises(ConfigError, match=r"checkpoint\.shred"):
        torchtitan._check(Later(shred=True, initial_load_model_only=False), None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"flags": ["--checkpoint.interval=4"]}, [4, 6]),
        ({"enable_first_step_checkpoint": True, "keep_latest_k": 0}, [1, 2, 4, 6]),
        ({"interval": 1, "keep_latest_k": 2, "async_mode": "async"}, [5, 6]),
        (
            {"interval": 1, "keep_latest_k": 2, "manager_options": {"keep": keep_every(3)}},
            [3, 5, 6],
        ),
        ({"load_only": True}, []),
        ({"enable": False}, []),
    ],
)
def test_the_steps_that_are_saved_and_kept(build, run, options, expected):
    titan.train(build(**options))
    assert steps(run) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude_from_loading": ["optimiser"]}, "exclude_from_loading names 'optimiser'"),
        ({"manager_options": {"allow_pickle": True}}, r"Set checkpoint\.allow_pickle"),
        ({"manager_options": {"keep": 3}, "keep_latest_k": 0}, "keep_latest_k is 0"),
    ],
)
def test_a_bad_option_is_refused_before_training(build, options, message):
    with pytest.raises(ConfigError, match=message):
        build(**options)


def test_the_logged_config_has_no_credentials():
    config = torchtitan.Checkpointer.Config(manager_options={"storage_options": {"secret": "x9"}})
    assert config.to_dict()["manager_options"] == ["storage_options"]
    assert config.to_dict()["interval"] == config.interval


def test_an_overlapped_save_defers_parameters_and_optimizer_state(build, monkeypatch):
    deferred, start = set(), StepGuard.__init__

    def record(self, optimizers, tensors):
        start(self, optimizers, tensors)
        deferred.update(tensors[at].name for at in self.deferred)

    monkeypatch.setattr(StepGuard, "__init__", record)
    titan.train(build(async_mode="async_with_pinned_mem"))
    assert {"model/norm.weight", "optimizer/state.norm.weight.exp_avg"} <= deferred


def test_load_step_goes_back_and_a_restart_follows_the_new_branch(build, run, unbroken):
    titan.train(build())
    with pytest.raises(CheckpointNotFoundError):
        titan.train(build(load_step=3))
    trainer = build(load_step=2)
    trainer.should_continue_training = lambda: trainer.step < 4
    assert titan.train(trainer) == {step: unbroken[1][step] for step in (3, 4)}
    assert titan.train(build()) == {step: unbroken[1][step] for step in (5, 6)}
    with pytest.raises(CheckpointNotFoundError, match="load_step"):
        titan.train(build(load_step=2, folder="empty"))


def test_the_generators_resume_unless_they_are_excluded(build):
    trainer = build()
    titan.train(trainer)
    expected = torch.rand(4)
    for excluded in ([], ["rng"]):
        trainer = build(exclude_from_loading=excluded)
        torch.manual_seed(1)
        titan.train(trainer)
        assert torch.equal(torch.rand(4), expected) == (not excluded)


def test_what_is_excluded_stays_fresh(build, unbroken):
    folder = unbroken[0].latest().path.rpartition("/")[0]
    trainer = build(folder=folder, exclude_from_loading=["optimizer", "lr_scheduler"])
    assert trainer.checkpointer.load()
    assert trainer.step == 6
    assert not trainer.optimizers.optimizers[0].state
    assert trainer.lr_schedulers.state_dict() == {"last_epoch": 0}


def test_a_last_save_of_the_model_alone_never_costs_the_whole_state(build, run, unbroken):
    options = {"last_save_model_only": True, "export_dtype": "bfloat16", "keep_latest_k": 2}
    titan.train(build(**options))
    weights = {key: value.bfloat16() for key, value in unbroken[0].load()["model"].items()}
    assert_same(run.load(), {"model": weights})
    with pytest.raises(StateMismatchError, match="load_step=4"):
        titan.train(build(**options))
    assert titan.train(build(load_step=4, **options))[6] == unbroken[1][6]
    assert steps(run) == [4, 6, 6]


def test_the_last_save_in_hf_leaves_an_existing_folder_alone(build, run, tmp_path):
    folder = tmp_path / "checkpoint"
    (folder / "step-6").mkdir(parents=True)
    (folder / "step-6" / "notes.txt").write_text("mine")
    before = files(folder)
    with pytest.raises(ConfigError, match="ckptmgr export"):
        titan.train(build(last_save_model_only=True, last_save_in_hf=True))
    assert files(folder) == before
    assert "model.norm.weight" in run.load()["model"]


@pytest.mark.parametrize("model_only", [True, False])
def test_a_seed_gives_its_weights_and_nothing_else(build, model_only):
    seed = build(["--debug.seed=7"], create_seed_checkpoint=True, last_save_model_only=model_only)
    assert seed.checkpointer.save(curr_step=0, last_step=True)
    trainer = build()
    assert trainer.checkpointer.load()
    assert_same(titan.weights_of(trainer), titan.weights_of(seed))
    assert not trainer.optimizers.optimizers[0].state


def test_an_initial_checkpoint_counts_only_while_the_run_is_empty(build, unbroken):
    source, losses = unbroken
    path = source.find(step=2).path
    trainer = build(initial_load_path=path)
    assert trainer.checkpointer.load()
    assert_same(titan.weights_of(trainer), source.load(source.find(step=2))["model"])
    assert trainer.step == 0
    options = {"initial_load_path": path, "initial_load_model_only": False}
    assert titan.train(build(**options)) == {step: losses[step] for step in (3, 4, 5, 6)}
    assert titan.train(build(**options)) == {}
    with pytest.raises(CheckpointNotFoundError):
        titan.train(build(folder="other", initial_load_path=f"{path}-gone"))


def test_a_checkpoint_that_lacks_a_fused_weight_is_refused(build, unbroken, tmp_path):
    weights = unbroken[0].load()["model"]
    del weights["layers.1.attention.qkv_linear.wk.weight"]
    path = CheckpointManager(tmp_path / "partial").save({"model": weights}).path
    with pytest.raises(StateMismatchError, match=r"wk\.weight"):
        build(initial_load_path=path).checkpointer.load()


def test_a_job_moves_in_from_torchtitans_own_folders(build, run, unbroken, tmp_path):
    trainer = build(manager=checkpointer.CheckpointManager)
    trainer.should_continue_training = lambda: trainer.step < 4
    titan.train(trainer)
    folder = tmp_path / "checkpoint"
    (folder / "step-5").mkdir()  # a save that was killed
    before = files(folder)
    with pytest.raises(ConfigError, match=r"step-4.*checkpoint\.allow_pickle"):
        titan.train(build())
    expected = {step: unbroken[1][step] for step in (5, 6)}
    assert titan.train(build(allow_pickle=True, interval=1, keep_latest_k=2)) == expected
    assert steps(run) == [5, 6]
    assert files(folder) == before

    options = {"initial_load_path": str(folder / "step-4"), "initial_load_model_only": False}
    with pytest.raises(ConfigError, match="allow_pickle"):
        titan.train(build(folder="other", **options))
    assert titan.train(build(folder="other", allow_pickle=True, **options)) == expected


def test_a_loader_that_keeps_the_pickle_needs_the_flag(build, unbroken, monkeypatch):
    loader = titan.text_datasets.HuggingFaceTextDataLoader
    stock = loader.state_dict
    monkeypatch.setattr(loader, "state_dict", lambda self: stock(self))
    with pytest.raises(ConfigError, match="allow_pickle"):
        build()
    titan.train(build(allow_pickle=True))
    assert titan.train(build(allow_pickle=True, load_step=4))[6] == unbroken[1][6]
