import errno
import json
import os
import random
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from ckptmgr import (
    CheckpointManager,
    ConfigError,
    CorruptCheckpointError,
    PerRank,
    StateMismatchError,
    StorageError,
    UnsupportedTypeError,
    load,
)
from ckptmgr.convert import export_checkpoint, import_checkpoint
from ckptmgr.convert.slabs import SlabReader, batches
from ckptmgr_aio import FastFileWriter
from tests.support.processes import run_ranks
from tests.support.training import assert_same, flip_bit, make_objs, train

INDEX = "model.safetensors.index.json"
FORMS = ["out.safetensors", "out.pt", "out"]


def save(path, objs, **options):
    with CheckpointManager(path, **options) as manager:
        return manager.save(objs)


def read(path):
    """With the readers of the formats' own libraries."""
    if path.is_file():
        return torch.load(path) if path.suffix == ".pt" else load_file(path)
    homes = json.loads((path / INDEX).read_text())["weight_map"]
    assert {file.name for file in path.glob("*.safetensors")} == set(homes.values())
    return {key: load_file(path / home)[key] for key, home in homes.items()}


def same(found, expected):
    def form(tensor):
        return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()

    return {k: form(t) for k, t in found.items()} == {k: form(t) for k, t in expected.items()}


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{at}": torch.randn(50, 100, generator=generator) for at in range(3)}


@pytest.fixture
def run(tmp_path):
    save(tmp_path / "run", {"model": weights(), "epoch": 1})
    return tmp_path / "run"


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("config", [None, {"memory_budget": 20_000, "writer": {"type": "python"}}])
def test_every_dtype_and_shape_comes_out_exactly(tmp_path, name, config):
    dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float64, torch.float8_e5m2, torch.int32]
    state = {str(dtype): torch.arange(7).to(dtype) for dtype in [*dtypes, torch.complex64]}
    state |= {
        "large": torch.randn(3, 70, 101),
        "scalar": torch.tensor(1.5),
        "none": torch.ones(0, 2),
    }
    state["tied"] = state["large"]
    saved = save(tmp_path / "run", {"model": state}, config={"shard_size": 30_000})
    assert export_checkpoint(saved.path, tmp_path / name, key="model", config=config) == saved
    assert same(read(tmp_path / name), state)
    assert sorted(os.listdir(tmp_path)) == [name, "run"]


def test_batches_cover_each_element_once_within_the_limit():
    chance = random.Random(0)
    for _ in range(200):
        sizes = [(chance.choice([0, 1, 17, 5000]), 1 << chance.randrange(5)) for _ in range(8)]
        limit, reached = chance.randrange(4096, 9000), [0] * 8
        for batch in batches(sizes, limit):
            assert 0 < sum((stop - start) * sizes[at][1] + 16 for at, start, stop in batch) <= limit
            for at, start, stop in batch:
                assert start == reached[at]
                reached[at] = stop
        assert reached == [count for count, _ in sizes]


def test_a_tensor_larger_than_the_budget_goes_in_slabs(tmp_path, monkeypatch):
    state = {"w": torch.randn(1000, 1000)}
    save(tmp_path / "run", {"model": state})
    sizes, write = [], FastFileWriter.write
    monkeypatch.setattr(FastFileWriter, "write", lambda w, d: sizes.append(len(d)) or write(w, d))
    export_checkpoint(tmp_path / "run", tmp_path / "a.safetensors", config={"memory_budget": 1e6})
    assert max(sizes) <= 250_000 and sum(sizes) == (tmp_path / "a.safetensors").stat().st_size
    assert torch.equal(read(tmp_path / "a.safetensors")["w"], state["w"])


def fsdp_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(40, 50), torch.nn.Linear(50, 2))


def save_sharded(rank, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(fsdp_model(), mesh=init_device_mesh("cpu", (3,)))
    save(path, {"net": model, "seen": PerRank(torch.tensor(rank))})


def test_the_parts_of_several_ranks_come_out_merged(tmp_path):
    run_ranks(3, save_sharded, tmp_path / "run")
    for name in FORMS:
        key = "net" if name == "out.pt" else None
        export_checkpoint(tmp_path / "run", tmp_path / name, key=key, config={"memory_budget": 1})
        assert same(read(tmp_path / name), fsdp_model().state_dict())
    export_checkpoint(tmp_path / "run", tmp_path / "seen.pt", key="seen/rank 2")
    assert read(tmp_path / "seen.pt") == 2


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_pt_file_has_every_object_in_the_configured_form(tmp_path, as_zip):
    objs = make_objs()
    train(objs)
    save(tmp_path / "run", {"model": objs["model"], "optimizer": objs["optimizer"], "epoch": 3})
    config = {"checkpoint_serialization": as_zip}
    export_checkpoint(tmp_path / "run", tmp_path / "all.pt", config=config)
    assert zipfile.is_zipfile(tmp_path / "all.pt") == as_zip
    states = {name: objs[name].state_dict() for name in ("model", "optimizer")}
    assert_same(read(tmp_path / "all.pt"), states | {"epoch": 3})


def test_keys_choose_what_is_exported(tmp_path, caplog):
    objs = {"ema": {"decay": 0.9, "shadow": weights(1)}, "other": weights(2), "epoch": 1}
    run, out = save(tmp_path / "run", objs).path, tmp_path / "a.safetensors"
    with pytest.raises(ConfigError, match="'ema', 'other'"):
        export_checkpoint(run, out)
    for key, kind in [
        ("no", StateMismatchError),
        ("ema/no", StateMismatchError),
        (["a"], ConfigError),
    ]:
        for target in (out, tmp_path / "a.pt"):
            with pytest.raises(kind):
                export_checkpoint(run, target, key=key)
    with pytest.raises(UnsupportedTypeError, match="no tensor"):
        export_checkpoint(run, out, key="epoch")
    for target in (out, tmp_path / "a.pt"):
        export_checkpoint(run, target, key="ema/shadow")
        assert same(read(target), weights(1))
    export_checkpoint(run, out, key="ema", overwrite=True)
    assert "shadow.layer0" in read(out) and "leaves out 'ema/decay'" in caplog.text


@pytest.mark.parametrize(
    "state",
    [
        {"a": torch.ones(1, dtype=torch.complex128)},
        {"a": torch.eye(2).to_sparse()},
        {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}},
        {"__metadata__": torch.ones(1)},
    ],
)
def test_what_safetensors_cannot_hold_is_refused(tmp_path, state):
    save(tmp_path / "run", {"model": state})
    with pytest.raises(UnsupportedTypeError, match=r"\.pt file"):
        export_checkpoint(tmp_path / "run", tmp_path / "out")
    assert os.listdir(tmp_path) == ["run"]


def test_a_saved_pickle_is_exported_only_if_allowed(tmp_path):
    save(tmp_path / "run", {"cls": torch.nn.ReLU}, allow_pickle=True)
    with pytest.raises(UnsupportedTypeError, match="allow_pickle"):
        export_checkpoint(tmp_path / "run", tmp_path / "a.pt")
    export_checkpoint(tmp_path / "run", tmp_path / "a.pt", allow_pickle=True)
    assert torch.load(tmp_path / "a.pt", weights_only=False) == {"cls": torch.nn.ReLU}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.onnx", {}),
        ("a.pt", {"max_shard_size": 5}),
        ("a", {"max_shard_size": "big"}),
        ("a", {"overwrite": "no"}),
        ("a.pt", {"config": {"writer": {"type": "mock"}}}),
    ],
)
def test_wrong_arguments_write_nothing(run, tmp_path, name, options):
    with pytest.raises(ConfigError):
        export_checkpoint(run, tmp_path / name, **options)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("trouble", ["damage", "full disk", "Ctrl-C"])
def test_a_failed_export_leaves_nothing_and_the_old_one_whole(
    run, tmp_path, monkeypatch, name, trouble
):
    options = {"key": "model"} | ({"max_shard_size": 1} if name == "out" else {})
    export_checkpoint(run, tmp_path / "old" / name, **options)
    newer = save(run, {"model": {"first": torch.ones(99_999), **weights(1)}}).path
    before, closes, close = sorted(tmp_path.rglob("*")), [], FastFileWriter._sync

    def fail(writer):
        closes.append(close(writer))
        if name != "out" or len(closes) % 2 == 0:
            raise KeyboardInterrupt if trouble == "Ctrl-C" else OSError(errno.ENOSPC, "full")

    if trouble == "damage":
        flip_bit(run / "checkpoint.1" / "model.00000.safetensors")
    else:
        monkeypatch.setattr(FastFileWriter, "_sync", fail)
    kinds = {"damage": CorruptCheckpointError, "full disk": StorageError}
    for target in (tmp_path / name, tmp_path / "old" / name):
        with pytest.raises(kinds.get(trouble, KeyboardInterrupt)):
            export_checkpoint(newer, target, overwrite=True, **options)
    assert sorted(tmp_path.rglob("*")) == before
    assert same(read(tmp_path / "old" / name), weights())


@pytest.mark.parametrize("name", FORMS)
def test_what_is_there_is_replaced_only_on_request(run, tmp_path, name):
    export_checkpoint(run, tmp_path / name, key="model")
    save(run, {"model": weights(1)})
    with pytest.raises(StorageError, match="overwrite=True"):
        export_checkpoint(run, tmp_path / name, key="model")
    assert same(read(tmp_path / name), weights())
    export_checkpoint(run, tmp_path / name, key="model", overwrite=True)
    assert same(read(tmp_path / name), weights(1))


@pytest.mark.parametrize("name", ["out.safetensors", "out"])
def test_what_appears_meanwhile_is_not_replaced(run, tmp_path, monkeypatch, name):
    theirs, slabs = tmp_path / ("out/theirs" if name == "out" else name), SlabReader.read

    def race(*args):
        theirs.parent.mkdir(exist_ok=True)
        theirs.write_text("theirs")
        return slabs(*args)

    monkeypatch.setattr(SlabReader, "read", race)
    with pytest.raises(StorageError, match="there already"):
        export_checkpoint(run, tmp_path / name)
    assert theirs.read_text() == "theirs" and sorted(os.listdir(tmp_path)) == [name, "run"]


def test_a_folder_keeps_its_other_files_and_none_of_its_old_weights(run, tmp_path):
    out = tmp_path / "out"
    export_checkpoint(run, out, max_shard_size="20kB")
    assert len(list(out.glob("model-0000?-of-00003.safetensors"))) == 3
    for name in ("config.json", "model.safetensors"):
        (out / name).write_text("{}")
    export_checkpoint(run, out, overwrite=True)
    assert sorted(os.listdir(out)) == ["config.json", "model-00001-of-00001.safetensors", INDEX]
    with pytest.raises(StorageError, match="is a file"):
        export_checkpoint(run, f"{out}/config.json/", overwrite=True)
    (tmp_path / "folder.pt").mkdir()
    with pytest.raises(StorageError, match="is a folder"):
        export_checkpoint(run, tmp_path / "folder.pt", overwrite=True)


@pytest.mark.parametrize("kind", ["memory", "s3", "gcs", "azure", "sftp"])
def test_every_form_goes_to_a_url_and_comes_back(request, run, tmp_path, kind):
    store = request.getfixturevalue(f"{kind}_store")
    for name in FORMS:
        url, options = f"{store.url}/{name}", {"target_options": store.storage_options}
        export_checkpoint(run, url, key="model", **options, config={"memory_budget": 100_000})
        with pytest.raises(StorageError, match="overwrite=True"):
            export_checkpoint(run, url, **options)
        export_checkpoint(run, url, key="model", overwrite=True, **options)
        back = import_checkpoint(url, tmp_path / "back", source_options=store.storage_options)
        assert same(load(back.path)["model"], weights())


@pytest.mark.parametrize("name", FORMS)
def test_a_failed_upload_leaves_no_object(tmp_path, s3_store, name):
    save(tmp_path, {"model": {"first": torch.ones(99_999), **weights()}})
    flip_bit(tmp_path / "checkpoint.0" / "model.00000.safetensors")
    options = {"target_options": s3_store.storage_options, "config": {"memory_budget": 400_000}}
    options |= {"max_shard_size": 1} if name == "out" else {}
    with pytest.raises(CorruptCheckpointError):
        export_checkpoint(tmp_path, f"{s3_store.url}/{name}", **options)
    backend = s3_store.open()
    assert backend.list("", recursive=True) == ()
    backend.close()
