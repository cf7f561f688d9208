"""What an import checks of its sources, and the keys that DCP turned into text."""

import json

import pytest
import torch
from safetensors.torch import save_file

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    import_checkpoint,
    load,
    restore,
)
from ckptmgr.cli.app import run
from tests.convert.test_importing import fresh, save_dcp, states, step
from tests.support.training import assert_same


def flip_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_torch_file_or_a_dcp_piece_that_fails_its_crc_is_refused(tmp_path):
    torch.save({"w": torch.zeros(9999)}, tmp_path / "a.pt")
    save_dcp({"w": torch.zeros(9999)}, tmp_path / "dcp")
    for source, file in [("a.pt", "a.pt"), ("dcp", "dcp/__0_0.distcp")]:
        flip_middle(tmp_path / file)
        with pytest.raises(CorruptCheckpointError, match=f"{file} is damaged.*CRC"):
            import_checkpoint(tmp_path / source, tmp_path / "run", allow_pickle=True)
    assert not (tmp_path / "run").exists()


def test_a_torch_file_without_crcs_is_imported(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(9)}, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    imported = import_checkpoint(tmp_path / "a.pt", tmp_path / "run")
    assert_same(load(imported.path)["model"]["w"], torch.ones(9))


class Bundle:
    """Keeps an optimizer and a scheduler in its own state dict."""

    def __init__(self, objs):
        self.parts = {"optimizer": objs["optimizer"], "scheduler": objs["scheduler"]}

    def state_dict(self):
        return states(self.parts)

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def scheduled(seed):
    objs = fresh(seed)
    return objs | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(objs["optimizer"], [2, 3])}


def train(objs, steps):
    for _ in range(steps):
        step(objs)["scheduler"].step()
    return objs["model"].state_dict(), objs["scheduler"].get_last_lr()


def as_text(value):
    """As DCP and an import of the first release leave it."""
    if isinstance(value, dict):
        return {str(key): as_text(item) for key, item in value.items()}
    return value


@pytest.mark.parametrize("by_release", [False, True])
def test_integer_keys_of_dcp_resume_as_integers(tmp_path, by_release):
    train(objs := scheduled(0), 1)
    saved = states({"model": objs["model"], "bundle": Bundle(objs)})
    saved |= {"seen": {3: 1, -4: 2, "all": 3}, "names": {"3": 1}, "mixed": {"1": 1, "2": 2}}
    if by_release:
        CheckpointManager(tmp_path / "run").save(as_text(saved), metadata={"imported_from": "dcp"})
    else:
        save_dcp(saved, tmp_path / "dcp")
        import_checkpoint(tmp_path / "dcp", tmp_path / "run", allow_pickle=True)
        assert_same(load(tmp_path / "run")["bundle"]["scheduler"], saved["bundle"]["scheduler"])
    resumed = scheduled(1)
    plain = {"seen": {0: 0}, "names": {"3": 0}, "mixed": {"1": 0, 2: 0}}
    restore(
        tmp_path / "run", live := {"model": resumed["model"], "bundle": Bundle(resumed)} | plain
    )
    assert {name: live[name] for name in plain} == {name: saved[name] for name in plain}
    assert_same(train(resumed, 3), train(objs, 3))


def test_text_keys_that_were_not_imported_stay_text(tmp_path):
    CheckpointManager(tmp_path).save({"seen": {"3": 1}})
    restore(tmp_path, objs := {"seen": {3: 0}})
    assert objs == {"seen": {"3": 1}}


def test_a_set_of_shards_must_be_whole(tmp_path, caplog):
    names = [f"model-0000{at}-of-00003.safetensors" for at in (1, 2, 3)]
    for name in names[::2]:
        save_file({name: torch.ones(1)}, tmp_path / name)
        for source in (tmp_path, tmp_path / name):
            with pytest.raises(CheckpointNotFoundError, match=f"lacks {names[1]}"):
                import_checkpoint(source, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    save_file({"w": torch.ones(1)}, tmp_path / names[1])
    import_checkpoint(tmp_path / names[1], tmp_path / "run")
    assert "one of 3 shards" in caplog.text


def sources(folder, steps):
    """By name, the step that each file holds. Each also holds its name."""
    for name, held in steps.items():
        torch.save({"name": name} | ({} if held is None else {"step": held}), folder / name)
    return [folder / name for name in steps]


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ({"a.pt": 100, "b.pt": 0, "step-1.pt": 20}, {"b.pt": 0, "step-1.pt": 20, "a.pt": 100}),
        ({"epoch=1-step=90.pt": None, "b.pt": 9}, {"b.pt": 9, "epoch=1-step=90.pt": 90}),
        ({"v2_e10.pt": None, "v2_e9.pt": None}, {"v2_e9.pt": None, "v2_e10.pt": None}),
    ],
)
def test_many_sources_are_saved_in_the_order_of_their_steps(tmp_path, held, expected):
    imported = import_checkpoint(sources(tmp_path, held), tmp_path / "run")
    assert [(load(each.path)["name"], each.step) for each in imported] == list(expected.items())
    assert load(tmp_path / "run")["name"] == list(expected)[-1]


def test_nothing_is_imported_of_sources_that_have_no_order_or_are_damaged(tmp_path):
    for held in ({"a.pt": 1, "best.pt": None}, {"loss0.31.pt": None, "loss0.4.pt": None}):
        with pytest.raises(ConfigError, match="Cannot order"):
            import_checkpoint(sources(tmp_path, held), tmp_path / "run")
    paths = sources(tmp_path, {"a.pt": 1, "b.pt": 2})
    with pytest.raises(ConfigError, match="one source"):
        import_checkpoint(paths, tmp_path / "run", step=3)
    with pytest.raises(ConfigError, match="no source"):
        import_checkpoint([], tmp_path / "run")
    paths[1].write_bytes(b"nothing")
    with pytest.raises(CorruptCheckpointError):
        import_checkpoint(paths, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_takes_many_sources(tmp_path, capsys):
    paths = sources(tmp_path, {"step-10.pt": None, "step-9.pt": None})
    assert run(["import", *map(str, paths), str(tmp_path / "run"), "--json"]) == 0
    assert [each["step"] for each in json.loads(capsys.readouterr().out)] == [9, 10]


def test_the_shards_of_one_model_do_not_become_a_checkpoint_each(tmp_path):
    shards = [tmp_path / f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for shard in shards:
        save_file({shard.name: torch.ones(1)}, shard)
    with pytest.raises(ConfigError, match="Name the folder"):
        import_checkpoint(shards, tmp_path / "run")
    assert not (tmp_path / "run").exists()
