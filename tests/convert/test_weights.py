"""What makes an export ready to use: casts, averages, ties, safe loading, and where it may go."""

import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, load_model

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StateMismatchError,
    UnsupportedTypeError,
    export_checkpoint,
    import_checkpoint,
    load,
)
from ckptmgr.convert.slabs import SlabReader
from tests.support.training import assert_same, flip_bit

FORMS = ["out.safetensors", "out.pt", "out"]


def save_each(path, states, **options):
    with CheckpointManager(path, **options) as manager:
        return [manager.save({"model": state}, step=step) for step, state in enumerate(states)]


def read(path):
    if path.suffix == ".pt":
        return torch.load(path)
    files = [path] if path.is_file() else path.glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def assert_equal(found, expected):
    assert_same(*({key: state[key] for key in sorted(state)} for state in (found, expected)))


def state_at(step):
    generator = torch.Generator().manual_seed(step)
    weight = torch.randn(70, 90, generator=generator)
    return {
        "count": torch.tensor(step),
        "narrow": torch.randn(33, generator=generator).bfloat16(),
        "weight": weight,
        "tied": weight,
        "mask": torch.tensor([torch.finfo(torch.float32).min, -torch.inf]),
        "none": torch.ones(0, 2),
    }


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_the_average_is_rounded_once_and_other_tensors_are_the_last(tmp_path, name, dtype, caplog):
    states = [state_at(step) for step in range(5)]
    save_each(tmp_path / "run", states, config={"shard_size": 10_000})
    options = {"number": 3, "key": "model", "config": {"memory_budget": 50_000}}
    export_checkpoint(tmp_path / "run", tmp_path / name, average=3, dtype=dtype, **options)
    expected = {
        key: (sum(state[key].double() for state in states[1:4]) / 3).to(dtype or last.dtype)
        for key, last in states[3].items()
    }
    assert_equal(read(tmp_path / name), expected | {"count": torch.tensor(3)})
    assert ("largest values of 'model/mask'" in caplog.text) == bool(dtype)


def test_an_average_streams_through_one_buffer(tmp_path, monkeypatch):
    save_each(tmp_path / "run", [{"w": torch.full((500, 1000), float(at))} for at in range(5)])
    held, slabs = {}, SlabReader.read

    def watch(*args):
        flats = slabs(*args)
        held.update({flat.untyped_storage().data_ptr(): flat.untyped_storage() for flat in flats})
        return flats

    monkeypatch.setattr(SlabReader, "read", watch)
    out = tmp_path / "a.safetensors"
    export_checkpoint(tmp_path / "run", out, average=5, config={"memory_budget": "1MiB"})
    assert sum(storage.nbytes() for storage in held.values()) <= 1 << 18
    assert read(out)["w"].unique().tolist() == [2]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, "bf16", "torch.bfloat16"])
def test_dtype_casts_floating_point_tensors_alone(tmp_path, name, dtype):
    state = state_at(1) | {"complex": torch.ones(2, dtype=torch.complex64)}
    save_each(tmp_path / "run", [state])
    export_checkpoint(tmp_path / "run", tmp_path / name, key="model", dtype=dtype)
    expected = {key: t.bfloat16() if t.is_floating_point() else t for key, t in state.items()}
    assert_equal(read(tmp_path / name), expected)


def test_a_cast_pt_file_keeps_ties_sparse_tensors_and_the_count_of_steps(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model.bias] = {"step": torch.tensor(1001.0), "exp_avg": torch.ones(2)}
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save({"x": state_at(0), "opt": optimizer, "sparse": torch.eye(2).to_sparse()})
    export_checkpoint(tmp_path / "run", tmp_path / "a.pt", dtype="bfloat16")
    found = read(tmp_path / "a.pt")
    assert found["x"]["tied"] is found["x"]["weight"] and found["sparse"].dtype == torch.bfloat16
    expected = {"step": torch.tensor(1001.0), "exp_avg": torch.ones(2).bfloat16()}
    assert_same(found["opt"]["state"][1], expected)
    for key in ("opt/state/1", "opt/state/#1"):
        export_checkpoint(
            tmp_path / "run", tmp_path / "b.pt", key=key, dtype="bfloat16", overwrite=True
        )
        assert_same(read(tmp_path / "b.pt"), expected)


@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": dtype} for dtype in ("int8", torch.complex64, "nn", 3)),
        *({"average": count} for count in (0, True, 1.5)),
        {"tied_once": "no"},
    ],
)
def test_wrong_options_are_refused(tmp_path, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        export_checkpoint(tmp_path, tmp_path / "out", **options)


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("older", "newer", "error"),
    [
        ({"w": torch.ones(3)}, {"w": ONE}, StateMismatchError),
        ({"v": ONE}, {"w": ONE}, StateMismatchError),
        ({"w": ONE.long()}, {"w": ONE}, StateMismatchError),
        ({"a": ONE, "b": ONE + 1}, {"a": ONE, "b": ONE}, StateMismatchError),
        ({"w": ONE.to_sparse()}, {"w": ONE.to_sparse()}, UnsupportedTypeError),
    ],
)
def test_checkpoints_that_do_not_fit_together_are_not_averaged(tmp_path, older, newer, error):
    save_each(tmp_path / "run", [older, newer])
    for name in FORMS:
        with pytest.raises(error, match="Cannot average"):
            export_checkpoint(tmp_path / "run", tmp_path / name, average=2)
    assert os.listdir(tmp_path) == ["run"]


def test_an_average_passes_over_no_checkpoint(tmp_path):
    saved, out = save_each(tmp_path, [{"w": ONE * at} for at in range(3)]), tmp_path / "a.pt"
    with pytest.raises(CheckpointNotFoundError, match="only 3"):
        export_checkpoint(tmp_path, out, average=4)
    with pytest.raises(ConfigError, match="name its run"):
        export_checkpoint(saved[2].path, out, average=2)
    flip_bit(Path(saved[1].path, "manifest.json"))
    with pytest.raises(CorruptCheckpointError):
        export_checkpoint(tmp_path, out, average=2)
    assert not out.exists()


def test_tied_weights_can_be_written_once(tmp_path):
    def tied():
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(3)))
        model[2].weight = model[0].weight
        return model

    model, run = tied(), tmp_path / "run"
    save_each(run, [model])
    export_checkpoint(run, tmp_path / "a.safetensors", tied_once=True)
    export_checkpoint(run, tmp_path / "out", tied_once=True, max_shard_size=1)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 128
    for name in ("a.safetensors", "out"):
        assert sorted(read(tmp_path / name)) == ["0.weight", "1.weight"]
        back = load(import_checkpoint(tmp_path / name, tmp_path / "back").path)["model"]
        assert back["2.weight"] is back["0.weight"]
    load_model(fresh := tied(), tmp_path / "a.safetensors")
    assert torch.equal(fresh[2].weight, model[2].weight)


def test_a_key_with_a_prefix_exports_a_part_under_its_usual_names(tmp_path):
    save_each(tmp_path / "run", [{"h.1.w": ONE, "h.10.w": ONE + 1}])
    for name in FORMS:
        export_checkpoint(tmp_path / "run", tmp_path / name, key="model/h.1")
        assert_equal(read(tmp_path / name), {"h.1.w": ONE})


def test_a_pt_export_names_what_a_safe_load_refuses(tmp_path, caplog):
    safe = {"w": ONE, "set": {1}, "size": ONE.shape, "pair": (1.5, "a"), "dtype": torch.half}
    unsafe = {"array": np.ones(2), "path": [Path("a")], "counts": defaultdict(int)}
    with CheckpointManager(tmp_path / "run") as manager:
        manager.save({"safe": safe, "unsafe": unsafe})
    export_checkpoint(tmp_path / "run", tmp_path / "safe.pt", key="safe")
    assert read(tmp_path / "safe.pt").keys() == safe.keys() and not caplog.text
    export_checkpoint(tmp_path / "run", tmp_path / "all.pt")
    assert "because of 'unsafe/array', 'unsafe/path/0', 'unsafe/counts'. " in caplog.text
    with pytest.raises(Exception, match="weights_only"):
        read(tmp_path / "all.pt")


def test_an_export_never_writes_into_a_checkpoints_folder(tmp_path):
    run = tmp_path / "run"
    save_each(run, [{"w": ONE}] * 3)
    (run / "checkpoint.1").rename(tmp_path / "best")
    (tmp_path / "link").symlink_to(run / "checkpoint.0")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for target in (
        *("run/checkpoint.0/model.00000.safetensors", "run/checkpoint.0", "run/checkpoint.0/a/b"),
        *("best/a.pt", "link/a.pt", "run/checkpoint.9", "run/checkpoint.3.tmp/a.pt"),
    ):
        with pytest.raises(ConfigError, match="checkpoint's folder"):
            export_checkpoint(run, tmp_path / target, overwrite=True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
    for target in ("run/final.safetensors", "exports/checkpoint.2"):
        export_checkpoint(run, tmp_path / target)


def test_nor_into_one_in_a_bucket(tmp_path, s3_store):
    save_each(tmp_path, [{"w": ONE}])
    (there,) = save_each(s3_store.url, [{"w": ONE}], **s3_store.kwargs)
    with pytest.raises(ConfigError, match="checkpoint's folder"):
        export_checkpoint(tmp_path, f"{there.path}/a/b.pt", target_options=s3_store.storage_options)


def test_an_average_leaves_out_a_branch_that_lost(tmp_path):
    def job(folder, mirrors, *values):
        with CheckpointManager(tmp_path / folder, mirrors=mirrors) as manager:
            manager.resume({"w": torch.zeros(1)})
            for value in values:
                manager.save({"w": torch.full((1,), value)})

    job("old", [tmp_path / "mirror"], 1.0)
    job("old", [], 100.0)
    job("new", [tmp_path / "mirror"], 2.0, 2.0)
    job("old", [tmp_path / "mirror"], 3.0)
    assert load(tmp_path / "old/checkpoint.1")["w"] == 100
    export_checkpoint(tmp_path / "old", tmp_path / "a.pt", average=2)
    assert read(tmp_path / "a.pt")["w"] == 2


def play(run, script):
    """A number is a save of that step; "r2" is a rollback to number 2, and "d2" deletes it."""
    with CheckpointManager(run) as manager:
        for at, word in enumerate(script.split()):
            if word[0] == "r":
                manager.resume({"w": torch.zeros(1)}, manager.rollback(int(word[1:])))
            elif word[0] == "d":
                manager.delete(int(word[1:]))
            else:
                step = None if word == "-" else int(word)
                manager.save({"w": torch.full((1,), 2.0**at)}, step=step)


@pytest.mark.parametrize(
    ("script", "averaged"),
    [
        ("1 2 3 4 r1", [0, 1]),
        ("1 2 3 4 r1 9", [0, 1, 5]),
        ("- - - - r1 -", [0, 1, 5]),
        ("- - - r1 - r3 -", [0, 1, 6]),
        ("1 2 3 r0 2 r2 4", [0, 1, 2, 6]),
        ("1 2 3 4 r1 9 d1", [0, 1, 5]),
        ("1 2 3 4 r1 3 d4", [0, 1, 5]),
        ("1 2 3 4 2 3 3", [0, 4, 6]),
    ],
)
def test_an_average_has_only_what_led_to_the_checkpoint_and_each_once(tmp_path, script, averaged):
    play(tmp_path / "run", script)
    export_checkpoint(tmp_path / "run", tmp_path / "a.pt", average=len(averaged))
    assert read(tmp_path / "a.pt")["w"] == sum(2**at for at in averaged) / len(averaged)
    with pytest.raises(CheckpointNotFoundError, match=f"only {len(averaged)} .* went back from"):
        export_checkpoint(tmp_path / "run", tmp_path / "b.pt", average=len(averaged) + 1)


def test_an_average_stops_at_a_rollback_that_it_cannot_place(tmp_path):
    play(tmp_path / "run", "- - - r1 - d1")
    export_checkpoint(tmp_path / "run", tmp_path / "a.pt", average=2)
    with pytest.raises(CheckpointNotFoundError, match="Cannot average past"):
        export_checkpoint(tmp_path / "run", tmp_path / "b.pt", average=3)


def test_an_export_with_nothing_to_average_does_not_pass_for_an_average(tmp_path):
    save_each(tmp_path / "run", [{"w": np.full(2, at, float)} for at in range(2)])
    with pytest.raises(UnsupportedTypeError, match="nothing to average in 'model/w'"):
        export_checkpoint(tmp_path / "run", tmp_path / "a.pt", average=2)
