"""Moving a job from the Trainer's own checkpoints to a manager, and its model out again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers import TrainerCallback as Callback

import ckptmgr
from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    export_checkpoint,
    import_checkpoint,
)
from ckptmgr.integrations.transformers import Pretrained, attach
from tests.integrations import transformers_sharded_job as causal
from tests.integrations.test_transformers import EVALUATE, steps, train
from tests.integrations.transformers_job import BEST, Subclass, build


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """An unbroken training of 8 steps with the Trainer's own checkpoints."""
    return train(None, output_dir=str(tmp_path_factory.mktemp("own")))


def after(trainer, step):
    return {at: loss for at, loss in trainer.losses.items() if at > step}


def copy_of(own, *at):
    for step in at:
        shutil.copytree(f"{own.args.output_dir}/checkpoint-{step}", f"out/checkpoint-{step}")


def test_a_bare_train_warns_and_leaves_the_trainers_folders_as_they_are(own, manager, caplog):
    class Adds(Callback):
        def on_save(self, args, state, control, **kwargs):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "mine.txt").write_text("mine")

    copy_of(own, 2, 4)
    before = contents("out")
    trainer = train(manager, Adds(), learning_rate=0.1, **BEST, **EVALUATE)
    assert contents("out/checkpoint-2") | contents("out/checkpoint-4") == before
    assert "starts afresh" in caplog.text
    assert "init_from='out/checkpoint-4'" in caplog.text
    assert (steps(manager), trainer.args.output_dir) == ([2, 4, 6, 8], "out")
    with manager.open(manager.best("eval_score")) as best:
        assert best["model/mine.txt"] == b"mine"
        same(best["model/classifier.weight"], trainer.model.classifier.weight.data)


def test_a_users_copy_of_a_local_folder_stays(manager):
    train(manager, max_steps=2)
    shutil.copytree("out/checkpoint-2", "out/good")
    train(manager, max_steps=4)
    assert sorted(path.name for path in Path("out").iterdir()) == ["checkpoint-4", "good"]


def test_true_goes_on_from_the_trainers_newest_whole_folder_while_the_run_is_empty(own, manager):
    copy_of(own, 2, 4, 6)
    Path("out/checkpoint-6/trainer_state.json").unlink()
    before = contents("out")
    assert train(manager, resume=True).losses == after(own, 4)
    assert before.items() <= contents("out").items()
    assert not train(manager, resume=True).losses


def test_init_from_takes_the_trainers_folders_at_a_url_until_the_run_has_its_own(own, s3_store):
    import fsspec

    copy_of(own, 2, 4)
    url = s3_store.url.rstrip("/")
    fs, path = fsspec.url_to_fs(f"{url}/theirs", **s3_store.kwargs["storage_options"])
    for file, data in contents("out").items():
        fs.pipe(f"{path}/{file.relative_to('out')}", data)
    with CheckpointManager(f"{url}/run", **s3_store.kwargs) as manager:
        assert train(manager, init_from=f"{url}/theirs", output_dir="a").losses == after(own, 4)
        assert not train(manager, init_from=f"{url}/nowhere", output_dir="b").losses
        assert train(manager, resume=manager.list()[0].path).losses == after(own, 6)


def test_init_from_takes_another_run_or_one_of_its_checkpoints(own, manager):
    train(manager)
    second = manager.list()[1]
    for at, (origin, step) in enumerate(
        [(second, 4), (second.path, 4), (Path(second.path).parent, 8)]
    ):
        with CheckpointManager(f"new{at}") as new:
            assert train(new, init_from=origin).losses == after(own, step)
    assert steps(manager) == [2, 4, 6, 8]


def test_init_from_a_loop_of_ones_own_takes_the_weights(own, manager):
    with CheckpointManager("loop") as loop:
        loop.save({"model": own.model, "anything": 1}, step=70)
    trainer = train(manager, init_from="loop", learning_rate=0.0, max_steps=1)
    assert list(trainer.losses) == [1]
    same(trainer.model.state_dict(), own.model.state_dict())


def test_an_init_from_that_cannot_be_used_raises(own, manager):
    own.save_model("model")
    for origin, error in [
        ("nowhere", CheckpointNotFoundError),
        ("model", ConfigError),
        (3, ConfigError),
    ]:
        with pytest.raises(error):
            train(manager, init_from=origin)
    assert not steps(manager)


def test_an_imported_folder_keeps_everything_and_resumes(own, manager, disk_store):
    folder = Path(own.args.output_dir, "checkpoint-6")
    imported = import_checkpoint(folder, disk_store.url)
    assert (imported.step, imported.metrics["loss"]) == (6, own.losses[6])
    objs = manager.load()
    same(objs["model"], load_file(folder / "model.safetensors"))
    kept = {"model.safetensors", *objs["training"], *objs["trainer"]}
    assert kept == {file.name for file in folder.iterdir()}
    assert train(manager).losses == after(own, 6)

    Path(manager.latest().path, "files/model/config.json").unlink()
    assert train(manager).losses == after(own, 6)  # It falls back to the import.
    export_checkpoint(imported.path, "export")
    loaded = AutoModelForSequenceClassification.from_pretrained("export")
    same(loaded.state_dict(), objs["model"])


def causal_run(manager, lora):
    args = causal.arguments(None, max_steps=2, save_steps=1, learning_rate=0.1)
    trainer = Subclass(
        causal.model(lora),
        args,
        train_dataset=causal.rows(4),
        processing_class=causal.tokenizer(),
        data_collator=torch.utils.data.default_collate,
    )
    trainer.losses = {}
    attach(trainer, manager)
    trainer.train()
    return trainer.model.eval()


def load_export(folder, lora):
    assert AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("w3") == 3
    assert not list(Path(folder).glob("trainer_state*"))
    if lora:
        return pytest.importorskip("peft").PeftModel.from_pretrained(causal.model(), folder).eval()
    return AutoModelForCausalLM.from_pretrained(folder).eval()


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_a_trainers_run_exports_and_restores_without_its_optimizer(manager, disk_store, lora):
    if lora:
        pytest.importorskip("peft")
    expected = causal_run(manager, lora)(causal.PROBE).logits
    for shard in Path(manager.latest().path).glob("training*.safetensors"):
        shard.unlink()
    export_checkpoint(disk_store.url, "export")
    same(load_export("export", lora)(causal.PROBE).logits, expected)
    ckptmgr.restore(disk_store.url, {"model": (fresh := causal.model(lora))}, strict=not lora)
    same(fresh.eval()(causal.PROBE).logits, expected)


def test_a_cast_export_loads_in_its_dtype(manager, disk_store):
    causal_run(manager, False)
    export_checkpoint(disk_store.url, "export", dtype="bfloat16", average=2)
    assert json.loads(Path("export/config.json").read_text())["dtype"] == "bfloat16"
    assert load_export("export", False).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["whole", "lora", "prompt", "beside"])
def test_pretrained_stores_what_an_export_needs(manager, disk_store, kind):
    def build_objs():
        model = causal.model(lora=kind == "lora")
        if kind == "prompt":
            config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            model = peft.get_peft_model(model, config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
        return model.eval(), optimizer

    is_peft = kind in ("lora", "prompt")
    peft = pytest.importorskip("peft") if is_peft else None
    model, optimizer = build_objs()
    model(causal.PROBE, labels=causal.PROBE).loss.backward()
    optimizer.step()
    expected = model(causal.PROBE).logits
    pretrained = Pretrained(model, causal.tokenizer())
    objs = {"model": model, "files": pretrained} if kind == "beside" else {"model": pretrained}
    manager.save_async(objs | {"optimizer": optimizer}).result()

    export_checkpoint(disk_store.url, "export")
    same(load_export("export", is_peft)(causal.PROBE).logits, expected)
    for wrap in (Pretrained, lambda model: model):
        fresh, its_optimizer = build_objs()
        manager.resume({"model": wrap(fresh), "optimizer": its_optimizer})
        same(fresh(causal.PROBE).logits, expected)
        same(its_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_pretrained_refuses_other_things():
    with pytest.raises(ConfigError, match="PreTrainedModel"):
        Pretrained(torch.nn.Linear(1, 1))
    with pytest.raises(ConfigError, match="tokenizer"):
        Pretrained(build(None).model, "gpt2")
