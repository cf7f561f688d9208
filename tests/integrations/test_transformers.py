import shutil
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

import transformers

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    StateMismatchError,
    StorageError,
    keep_best,
    keep_last,
)
from ckptmgr.integrations.transformers import attach
from tests.integrations.launcher import KILLED, notes
from tests.integrations.transformers_job import BEST, AtStep, build, job, score

EVALUATE = {"eval_strategy": "steps", "eval_steps": 2}


def steps(manager):
    return [checkpoint.step for checkpoint in manager.list()]


def train(manager, *callbacks, resume=None, **options):
    trainer = build(manager, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def local(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir())


def crash():
    raise RuntimeError("crash")


@pytest.mark.parametrize(
    ("ranks", "disks", "kill_at"),
    [(1, 1, 8), (2, 2, 8), (2, 1, 6)],
    ids=["one_process", "two_disks", "shared_disk"],
)
def test_a_killed_job_goes_on_from_the_bucket_as_after_the_trainers_own_resume(
    launch, s3_store, tmp_path, ranks, disks, kill_at
):
    run = partial(launch, job)
    own = [tmp_path / "own"] * ranks
    old, new = ([tmp_path / f"{age}{r % disks}" for r in range(ranks)] for age in ("old", "new"))
    assert run(own, store=None, kill_at=kill_at) == [KILLED] * ranks
    assert run(own, store=None) == [0] * ranks
    assert run(old, store=s3_store, kill_at=kill_at) == [KILLED] * ranks
    assert run(new, store=s3_store) == [0] * ranks

    assert notes(new, "losses") == notes(own, "losses")
    assert [len(losses) for losses in notes(new, "losses")] == [12 - kill_at] * ranks
    assert notes(new, "best") == notes(own, "best")
    with CheckpointManager(s3_store.url, **s3_store.kwargs) as manager:
        assert [(c.step, c.world_size) for c in manager.list()] == [(4, ranks), (10, ranks)]
    # The newest, and one download of the best for the ranks of each disk.
    assert [len(local(disk / "out")) for disk in new] == [2] * ranks


def test_ranks_step_back_together_and_another_number_of_them_can_go_on(
    launch, disk_store, manager, tmp_path
):
    old, new = [tmp_path / "old"] * 2, [tmp_path / "new"] * 2
    assert launch(job, old, store=disk_store, kill_at=8) == [KILLED] * 2
    Path(manager.latest().path, "files/model/model.safetensors").unlink()
    assert launch(job, new, store=disk_store) == [0] * 2
    assert [len(losses) for losses in notes(new, "losses")] == [6, 6]
    assert list(train(manager, max_steps=12).losses) == [11, 12]


def test_a_failed_last_upload_fails_every_rank(launch, s3_store, tmp_path):
    with s3_store.behind_proxy() as (store, proxy):
        proxy.inject("403", times=None, method="PUT", match=r"checkpoint\.4/files")
        assert launch(job, [tmp_path / "0", tmp_path / "1"], store=store) == [1, 1]
        assert proxy.requests("PUT", r"checkpoint\.4/files")


def test_a_checkpoint_has_the_metrics_of_its_own_step_only(manager):
    trainer = train(manager, eval_strategy="steps", eval_steps=4)
    assert [(c.step, c.metrics.get("eval_score")) for c in manager.list()] == [
        (2, None),
        (4, score(4)),
        (6, None),
        (8, score(8)),
    ]
    assert [c.metrics["loss"] for c in manager.list()] == list(trainer.losses.values())[1::2]


@pytest.mark.parametrize(
    ("save_strategy", "expected"),
    [("steps", {2: None, 4: 0, 6: 2}), ("epoch", {4: 0, 6: 2}), ("best", {4: 0})],
)
def test_an_evaluation_at_the_epochs_end_reaches_that_steps_checkpoint(
    manager, save_strategy, expected
):
    options = BEST | {"load_best_model_at_end": False, "eval_strategy": "epoch"}
    train(manager, save_strategy=save_strategy, max_steps=6, **options)
    assert [(c.step, c.metrics.get("eval_score")) for c in manager.list()] == [*expected.items()]


def test_the_store_holds_no_pickle_and_a_model_that_from_pretrained_reads(manager):
    trainer = train(manager, max_steps=2)
    folder = Path(manager.latest().path)
    assert zipfile.is_zipfile("out/checkpoint-2/optimizer.pt")
    assert {file.suffix for file in folder.rglob("*.*")} == {".json", ".safetensors"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "files/model")
    torch.testing.assert_close(model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_files_that_callbacks_add_are_stored(manager):
    class Adds(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "mine.txt").write_text("mine")

    train(manager, Adds(), max_steps=2)
    assert manager.load(keys=["model"])["model"]["mine.txt"] == b"mine"


def test_local_folders_do_not_pile_up_and_those_of_others_stay(manager):
    Path("out/checkpoint-1").mkdir(parents=True)
    train(manager, max_steps=4)
    train(manager)
    assert local() == ["checkpoint-1", "checkpoint-8"]
    assert steps(manager) == [2, 4, 6, 8]


def test_save_total_limit_is_warned_about_and_removes_nothing_of_the_manager(caplog):
    with CheckpointManager("out/checkpoint-0") as manager:
        trainer = train(manager, save_total_limit=1)
        assert steps(manager) == [2, 4, 6, 8]
    assert "save_total_limit is ignored" in caplog.text
    assert trainer.args.save_total_limit == 1


def test_a_finished_job_that_is_run_again_trains_and_stores_nothing(manager):
    first = train(manager, max_steps=6)
    again = train(manager, max_steps=6)
    assert not again.losses
    assert steps(manager) == [2, 4, 6]
    assert local() == ["checkpoint-6"]
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_a_damaged_newest_checkpoint_is_passed_over(manager):
    first = train(manager)
    weights = Path(manager.latest().path, "files/model/model.safetensors")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert train(manager).losses == {step: first.losses[step] for step in (7, 8)}


def test_an_outage_raises_and_never_starts_afresh(flaky):
    manager, proxy = flaky
    proxy.inject("403", times=None)
    trainer = build(manager)
    with pytest.raises(StorageError):
        trainer.train()
    assert not trainer.losses
    assert local() == []


@pytest.mark.parametrize("max_steps", [2, 8], ids=["last_save", "earlier_save"])
def test_a_failed_upload_is_raised_by_train(flaky, max_steps):
    manager, proxy = flaky
    proxy.inject("403", method="PUT", match="model.safetensors")
    with pytest.raises(StorageError):
        train(manager, max_steps=max_steps)
    assert steps(manager) == ([4] if max_steps == 8 else [])  # The next save is still made.


def test_an_upload_outlasts_its_local_folder_and_an_error_in_training(flaky):
    manager, proxy = flaky
    stored = []

    def delete_and_crash():
        shutil.rmtree("out")
        stored.extend(proxy.requests("PUT", "safetensors"))
        proxy.latency = 0
        crash()

    slow = AtStep(2, lambda: setattr(proxy, "latency", 1.5))
    with pytest.raises(RuntimeError, match="crash"):
        train(manager, slow, AtStep(3, delete_and_crash))
    assert not stored
    assert manager.verify().step == 2


def test_resume_from_checkpoint_chooses_where_to_start(manager):
    with pytest.raises(CheckpointNotFoundError):
        train(manager, resume=True)
    train(None, output_dir="own", max_steps=2)
    assert list(train(manager, resume="own/checkpoint-2", max_steps=6).losses) == [3, 4, 5, 6]
    assert list(train(manager, resume=True).losses) == [7, 8]
    assert list(train(manager, resume=0, max_steps=5).losses) == [5]
    assert list(train(manager, resume=False, max_steps=1).losses) == [1]


def test_the_best_model_is_loaded_from_the_local_copy_where_the_rule_removed_it(disk_store, caplog):
    own = train(None, output_dir="own", **BEST, **EVALUATE)
    with CheckpointManager(disk_store.url, keep=1) as manager:
        trainer = train(manager, **BEST, **EVALUATE)
        torch.testing.assert_close(
            trainer.model.state_dict(), own.model.state_dict(), rtol=0, atol=0
        )
        assert caplog.text.count("add keep_best('eval_score', mode='min')") == 1
        assert local() == ["checkpoint-4", "checkpoint-8"]
        with pytest.raises(CheckpointNotFoundError, match="keep_best"):
            train(manager, output_dir="elsewhere", **BEST, **EVALUATE)


def test_the_best_model_of_a_finished_job_is_loaded_on_a_new_machine(disk_store):
    with CheckpointManager(disk_store.url, keep=keep_last(1) | keep_best("eval_score")) as manager:
        first = train(manager, **BEST, **EVALUATE)
        again = train(manager, output_dir="elsewhere", **BEST, **EVALUATE)
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert Path(again.state.best_model_checkpoint, "config.json").exists()


def test_a_retry_with_a_smaller_batch_starts_from_the_resumed_step(manager):
    def run_out_of_memory_once():
        if not failures:
            failures.append(dict(trainer.losses))
            trainer.losses.clear()
            raise RuntimeError("CUDA out of memory.")

    train(manager, max_steps=2)
    failures = []
    trainer = build(manager, AtStep(5, run_out_of_memory_once), auto_find_batch_size=True)
    trainer.train()
    assert min(failures[0]) == min(trainer.losses) == 3


def test_a_save_that_a_signal_asked_for_is_stored(manager):
    def request():
        jit = next(c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        jit.jit_manager.is_checkpoint_requested = True

    trainer = build(manager, AtStep(4, request), enable_jit_checkpoint=True, save_steps=99)
    trainer.train()
    assert steps(manager) == [3]
    assert list(train(manager).losses) == [4, 5, 6, 7, 8]


def test_a_run_of_another_kind_is_not_taken_for_an_empty_one(manager):
    manager.save({"weights": torch.ones(1)})
    with pytest.raises(StateMismatchError):
        train(manager)


def test_setups_that_would_save_wrongly_are_refused(manager):
    with pytest.raises(ConfigError, match="save_only_model"):
        build(manager, save_only_model=True)
    for flag, name in (("is_fsdp_enabled", "FSDP1"), ("is_fsdp_xla_enabled", "XLA")):
        trainer = build(None)
        setattr(trainer, flag, True)
        with pytest.raises(ConfigError, match=name):
            attach(trainer, manager)
    trainer = build(manager)
    with pytest.raises(ConfigError, match="already"):
        attach(trainer, manager)
    with pytest.raises(ConfigError, match="hyperparameter_search"):
        trainer.train(trial={"learning_rate": 1})
