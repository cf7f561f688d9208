"""Moving a job from the Trainer's own checkpoints to a manager, and its model out again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    MixtralConfig,
    MixtralForCausalLM,
    set_seed,
)
from transformers import TrainerCallback as Callback

import ckptmgr
from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StateMismatchError,
    export_checkpoint,
    import_checkpoint,
)
from ckptmgr.integrations.transformers import Pretrained, attach
from tests.convert.test_import_checks import flip_middle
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


def test_an_output_dir_with_a_final_model_goes_on_from_its_checkpoint(own, manager):
    copy_of(own, 6)
    own.save_model("out")
    own.state.save_to_json("out/trainer_state.json")
    assert train(manager, init_from="out", output_dir="new").losses == after(own, 6)
    import_checkpoint("out", "imported")
    assert list(ckptmgr.load("imported")) == ["model"]


@pytest.mark.parametrize("of_deepspeed", [False, True])
def test_a_folder_never_resumes_with_a_fresh_optimizer_in_silence(
    own, manager, caplog, of_deepspeed
):
    copy_of(own, 6)
    Path("out/checkpoint-6/optimizer.pt").unlink()
    if of_deepspeed:
        Path("out/checkpoint-6/global_step6").mkdir()
        Path("out/checkpoint-6/global_step6/shard").touch()
    problem = "another strategy" if of_deepspeed else "lacks the optimizer"
    imported = import_checkpoint("out/checkpoint-6", "imported")
    for options in ({"resume": True}, {"init_from": "out"}, {"init_from": imported}):
        with pytest.raises(StateMismatchError, match=problem):
            train(manager, **options)
    assert list(train(manager, resume="out/checkpoint-6").losses) == [7, 8]
    assert problem in caplog.text


def test_an_import_checks_the_files_that_it_keeps(own):
    copy_of(own, 2, 4)
    torch.save(torch.zeros(9999), file := Path("out/checkpoint-2/optimizer.bin"))
    flip_middle(file)
    with pytest.raises(CorruptCheckpointError, match=r"optimizer\.bin is damaged"):
        import_checkpoint("out/checkpoint-2", "run")
    Path("out/checkpoint-4/model.safetensors").unlink()
    for number in (1, 3):
        Path(f"out/checkpoint-4/model-0000{number}-of-00003.safetensors").touch()
    with pytest.raises(CheckpointNotFoundError, match="lacks model-00002"):
        import_checkpoint("out/checkpoint-4", "run")


def test_what_an_earlier_job_left_in_a_local_copy_is_not_stored(manager):
    with CheckpointManager("earlier") as earlier:
        train(earlier, max_steps=2)
    Path("out/checkpoint-2/adapter_model.safetensors").touch()
    train(manager, max_steps=2)
    assert not list(Path(manager.latest().path).rglob("adapter_model*"))


def test_a_model_that_is_saved_under_other_keys_resumes_whole(manager):
    def run(manager, **options):
        set_seed(0)
        sizes = dict.fromkeys(
            ["num_attention_heads", "num_key_value_heads", "num_local_experts"], 2
        )
        config = MixtralConfig(
            vocab_size=17, hidden_size=8, intermediate_size=8, num_hidden_layers=1, **sizes
        )
        options |= {"lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 1}
        return causal_trainer(manager, MixtralForCausalLM(config), **options)

    whole = run(None, output_dir="whole", max_steps=3)
    assert whole.model.state_dict().keys() - load_file("whole/checkpoint-1/model.safetensors")
    first = run(manager, max_steps=1, load_best_model_at_end=True)
    # The loss falls, so the highest is that of the first step.
    resumed = run(manager, max_steps=3, load_best_model_at_end=True, greater_is_better=True)
    assert resumed.losses == after(whole, 1)
    same(resumed.model.state_dict(), first.model.state_dict())


def causal_run(manager, lora):
    return causal_trainer(manager, causal.model(lora), max_steps=2).model.eval()


def causal_trainer(manager, model, output_dir="out", **options):
    args = causal.arguments(None, save_steps=1, learning_rate=0.1, **options)
    args.output_dir = output_dir
    trainer = Subclass(
        model,
        args,
        train_dataset=causal.rows(4),
        eval_dataset=causal.rows(4),
        processing_class=causal.tokenizer(),
        data_collator=torch.utils.data.default_collate,
    )
    trainer.losses = {}
    if manager is not None:
        attach(trainer, manager)
    trainer.train()
    return trainer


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


def test_an_imported_adapter_with_a_name_of_its_own_exports():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    model = peft.get_peft_model(causal.model(), config, adapter_name="mine")
    causal_trainer(None, model, max_steps=1)
    import_checkpoint("out/checkpoint-1", "run")
    export_checkpoint("run", "export")
    loaded = peft.PeftModel.from_pretrained(causal.model(), "export/mine")
    same(loaded.eval()(causal.PROBE).logits, model.eval()(causal.PROBE).logits)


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
