import shutil

import pytest
import torch

from ckptmgr import CheckpointManager
from ckptmgr.convert import export_checkpoint, import_checkpoint

transformers = pytest.importorskip("transformers")


def test_distilgpt2_imported_trained_and_exported_gives_the_same_logits(tmp_path):
    from huggingface_hub import snapshot_download

    hub = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
    )
    auto, tokens = transformers.AutoModelForCausalLM, torch.tensor([[464, 3290, 318, 257, 922]])
    model = auto.from_pretrained(hub)
    expected = model(tokens).logits
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)

    import_checkpoint(hub, tmp_path / "run")
    with CheckpointManager(tmp_path / "run", keep=1) as manager:
        # The file lacks the tied head, and has attention masks that the model no longer keeps.
        manager.resume({"model": model}, strict=False)
        torch.testing.assert_close(model(tokens).logits, expected)
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        manager.save({"model": model}, step=1)
    trained = model(tokens).logits
    assert not torch.allclose(trained, expected)

    export_checkpoint(tmp_path / "run", tmp_path / "out", max_shard_size="200MB")
    shutil.copy(f"{hub}/config.json", tmp_path / "out")
    opened, info = auto.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert torch.equal(opened(tokens).logits, trained)
    for name in ("run", "out"):
        shutil.rmtree(tmp_path / name)
