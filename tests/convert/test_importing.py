import json
import os
import warnings

import pytest
import torch
from safetensors.torch import save_file, save_model

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    UnsupportedTypeError,
    load,
    restore,
)
from ckptmgr.convert import export_checkpoint, import_checkpoint
from tests.support.processes import run_ranks
from tests.support.training import assert_same


def fresh(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.LayerNorm(5), torch.nn.Linear(5, 2))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1 + seed)}


def step(objs):
    objs["optimizer"].zero_grad()
    objs["model"](torch.arange(12.0).view(2, 6)).square().mean().backward()
    objs["optimizer"].step()
    return objs


def states(objs):
    return {name: value.state_dict() for name, value in objs.items()}


def assert_trains_on_alike(path, objs):
    resumed = fresh(1)
    restore(path, resumed)
    assert_same(states(step(resumed)), states(step(objs)))


def tied(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    return model


def save_dcp(state, path):
    from torch.distributed import checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path)


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_torch_file_resumes_into_a_module_and_an_optimizer(tmp_path, as_zip):
    objs = step(fresh(0))
    torch.save(states(objs) | {"step": 9}, tmp_path / "a.pt", _use_new_zipfile_serialization=as_zip)
    imported = import_checkpoint(tmp_path / "a.pt", tmp_path / "run")
    assert (imported.step, imported.metadata) == (9, {"imported_from": str(tmp_path / "a.pt")})
    assert_trains_on_alike(tmp_path / "run", objs)


def test_objects_are_named_by_what_the_file_holds(tmp_path):
    model, optimizer = states(fresh(0)).values()
    cases = [(model, None, ["model"]), (model, "net", ["net"]), (optimizer, None, ["optimizer"])]
    cases += [({"a": model, "b": 1}, None, ["a", "b"]), ({"a": model}, "all", ["all"])]
    for at, (value, name, names) in enumerate([*cases, (torch.ones(1), None, ["model"])]):
        torch.save(value, tmp_path / "a.pt")
        assert import_checkpoint(tmp_path / "a.pt", tmp_path / "run", name=name).number == at
        assert list(load(tmp_path / "run")) == names


def test_a_wrappers_prefix_comes_off_on_request(tmp_path, caplog):
    objs = step(fresh(0))
    wrapped = states(objs | {"model": torch.nn.ModuleDict({"module": objs["model"]})})
    torch.save(wrapped, source := tmp_path / "a.pt")
    import_checkpoint(source, tmp_path / "run")
    assert "strip_prefix='module.'" in caplog.text
    with pytest.raises(ConfigError, match="no state dict"):
        import_checkpoint(source, tmp_path / "run", strip_prefix="net.")
    import_checkpoint(source, tmp_path / "run", strip_prefix="module.")
    assert_trains_on_alike(tmp_path / "run", objs)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_runs_only_if_allowed(tmp_path):
    sprung = tmp_path / "sprung"
    torch.save({"x": Trap(str(sprung)), "cls": torch.nn.ReLU}, tmp_path / "a.pt")
    with pytest.raises(UnsupportedTypeError, match="allow_pickle=True"):
        import_checkpoint(tmp_path / "a.pt", tmp_path / "run")
    with pytest.raises(ConfigError):
        import_checkpoint(tmp_path / "a.pt", tmp_path / "run", allow_pickle="false")
    assert os.listdir(tmp_path) == ["a.pt"]
    import_checkpoint(tmp_path / "a.pt", tmp_path / "run", allow_pickle=True)
    assert sprung.exists() and load(tmp_path / "run", allow_pickle=True)["cls"] is torch.nn.ReLU


def test_ties_that_a_file_notes_are_restored(tmp_path):
    save_model(tied(0), tmp_path / "a.safetensors")
    import_checkpoint(tmp_path / "a.safetensors", tmp_path / "run")
    restore(tmp_path / "run", {"model": (model := tied(1))})
    assert torch.equal(model[1].weight, tied(0)[0].weight)
    export_checkpoint(tmp_path / "run", tmp_path / "out", max_shard_size=1)
    state = load(import_checkpoint(tmp_path / "out", tmp_path / "run").path)["model"]
    assert state["0.weight"] is state["1.weight"]


def test_a_note_ties_no_tensors_that_differ(tmp_path):
    state = {"a": torch.ones(2), "b": torch.zeros(2), "pt": torch.ones(1)}
    save_file(state, tmp_path / "a.safetensors", {"b": "a", "c": "none", "format": "pt"})
    found = load(import_checkpoint(tmp_path / "a.safetensors", tmp_path / "run").path)["model"]
    assert_same(dict(sorted(found.items())), state)


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start=0, stop=4, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_unaligned_tensors_are_read_and_the_file_is_not_copied(tmp_path, monkeypatch):
    values = torch.arange(50_000.0)
    header = json.dumps({"w": entry(0, 200_000, [500, 100])}).encode().ljust(101)
    (source := tmp_path / "weights").write_bytes(raw_file(header, values.numpy().tobytes()))
    seen, save = [], CheckpointManager.save

    def spy(manager, objs, **labels):
        saved = save(manager, objs, **labels)
        with open(source, "r+b") as file:
            file.seek(109)
            file.write(torch.tensor(7.0).numpy().tobytes())
        seen.append(objs["model"]["w"][0, 0].item())
        return saved

    monkeypatch.setattr(CheckpointManager, "save", spy)
    imported = import_checkpoint(source, tmp_path / "run")
    assert torch.equal(load(imported.path)["model"]["w"], values.view(500, 100))
    assert seen == [7.0]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "header is longer"),
        (b"\xff" * 16, "header is longer"),
        (raw_file(b"{nope"), "malformed"),
        (raw_file(b"\xff{}"), "malformed"),
        (raw_file([]), "no JSON object"),
        (raw_file(b"[" * 100_000), "malformed"),
        (raw_file(b'{"a": {}, "a": {}}'), "twice"),
        (raw_file({"__metadata__": {"a": 1}}), "malformed"),
        (raw_file({"a": entry(shape=[-1])}, bytes(4)), "malformed"),
        (raw_file({"a": entry(0, 0, [0, 1 << 40, 1 << 40])}), "impossible shape"),
        (raw_file({"a": entry(shape=[2])}, bytes(4)), "do not fit"),
        (raw_file({"a": entry(), "b": entry()}, bytes(4)), "overlaps"),
        (raw_file({"a": entry(4, 8)}, bytes(8)), "gap"),
        (raw_file({"a": entry()}, bytes(3)), "cut short"),
        (raw_file({"a": entry()}, bytes(5)), "too long"),
        (raw_file({"a": entry(dtype="F3")}, bytes(4)), "dtype 'F3'"),
        (raw_file({}), "nothing to import"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_safetensors_file_is_refused(tmp_path, data, problem):
    (tmp_path / "a.safetensors").write_bytes(data)
    with pytest.raises((CorruptCheckpointError, UnsupportedTypeError), match=problem):
        import_checkpoint(tmp_path / "a.safetensors", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("homes", "problem"),
    [
        ({"a": "../one.safetensors"}, "leads outside"),
        ({"a": "/one.safetensors"}, "leads outside"),
        ({"a": "one.safetensors"}, "disagree about 'b'"),
        (dict.fromkeys("abc", "one.safetensors"), "disagree about 'c'"),
        ({"a": "two.safetensors"}, "no file"),
        ([], "malformed"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_is_refused(tmp_path, homes, problem):
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, tmp_path / "one.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises((CorruptCheckpointError, CheckpointNotFoundError), match=problem):
        import_checkpoint(tmp_path, tmp_path / "run")


def test_what_is_no_checkpoint_gets_a_clear_error(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    torch.save(torch.ones(1000), tmp_path / "cut.pt")
    os.truncate(tmp_path / "cut.pt", 2000)
    own = CheckpointManager(tmp_path / "own").save({"x": 1}).path
    cases = {"none": "nothing to import", "notes.txt": "neither", "cut.pt": "cannot be read"}
    for name, problem in (cases | {"": "Name the file", own: "ckptmgr cp"}).items():
        kinds = CheckpointNotFoundError, CorruptCheckpointError, ConfigError
        with pytest.raises(kinds, match=problem):
            import_checkpoint(tmp_path / name, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("steps", "budget"), [(1, None), (1, 100), (0, None)])
def test_a_dcp_folder_needs_the_flag_and_resumes(tmp_path, steps, budget):
    objs = step(fresh(0)) if steps else fresh(0)
    save_dcp(states(objs) | {"step": 4}, source := tmp_path / "dcp")
    with pytest.raises(UnsupportedTypeError, match="allow_pickle=True"):
        import_checkpoint(source, tmp_path / "run")
    config = {"memory_budget": budget}
    assert import_checkpoint(source, tmp_path / "run", allow_pickle=True, config=config).step == 4
    assert_trains_on_alike(tmp_path / "run", objs)


def save_dcp_sharded(rank, path):
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(fresh(0)["model"], mesh=init_device_mesh("cpu", (2,)))
    objs = step({"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1)})
    save_dcp(dict(zip(objs, get_state_dict(*objs.values()), strict=True)), path)


def test_a_dcp_folder_of_several_ranks_at_a_url_resumes_in_one_process(tmp_path, memory_store):
    run_ranks(2, save_dcp_sharded, tmp_path / "dcp")
    for file in (tmp_path / "dcp").iterdir():
        memory_store.open().write(file.name, file.read_bytes())
    import_checkpoint(memory_store.url, tmp_path / "run", allow_pickle=True)
    restore(tmp_path / "run", resumed := fresh(1))
    found, expected = states(resumed), states(step(fresh(0)))
    torch.testing.assert_close(found["model"], expected["model"])
    torch.testing.assert_close(found["optimizer"]["state"], expected["optimizer"]["state"])


def test_a_damaged_dcp_folder_is_an_error(tmp_path):
    save_dcp(states(fresh(0)), tmp_path / "dcp")
    os.truncate(tmp_path / "dcp" / "__0_0.distcp", 100)
    with pytest.raises(CorruptCheckpointError, match="DCP folder"):
        import_checkpoint(tmp_path / "dcp", tmp_path / "run", allow_pickle=True)
