"""The manager on a local disk: arguments, the layout, and what it says when something is wrong."""

import errno
import json
import logging
import pickle
import shutil
import time

import numpy
import pytest
import torch
from safetensors import safe_open

import ckptmgr
from ckptmgr import (
    CheckpointManager,
    ConfigError,
    CorruptCheckpointError,
    PerRank,
    RNGState,
    StateMismatchError,
    StorageError,
    UnsupportedFormatError,
    UnsupportedTypeError,
)
from ckptmgr.pipeline.load.read_plan import ReadPlan
from ckptmgr.pipeline.save.source import ShardSource
from ckptmgr.state.tensors import DTYPE_NAMES
from tests.support.threads import run_threads
from tests.support.training import assert_same, flip_bit, make_objs, run_script, state_of, train


def test_a_checkpoint_has_the_documented_files(tmp_path):
    saved = CheckpointManager(tmp_path, prefix="run").save(train(make_objs()) | {"rng": RNGState()})
    files = {path.name: path.stat().st_size for path in (tmp_path / "run.0").iterdir()}
    assert [path.name for path in tmp_path.iterdir()] == ["run.0"]
    assert {"index.json", "model.00000.safetensors", "optimizer.00000.safetensors"} < files.keys()
    assert saved.nbytes == sum(files.values()) - files["manifest.json"] == saved.stats.bytes_written
    assert saved.path == str(tmp_path / "run.0")
    assert {"capture", "plan", "write", "commit"} < saved.stats.seconds.keys()


def test_safetensors_opens_every_shard_of_every_dtype(tmp_path):
    raw = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    values = {name: raw.clone().view(dtype) for dtype, name in DTYPE_NAMES.items()}
    objs = {"all": values, "cut": torch.randn(5, 300_000), "a/b c": {"__metadata__": raw}}
    manager = CheckpointManager(tmp_path, config={"shard_size": 1 << 20})
    manager.save(objs)
    found = {}
    for path in tmp_path.glob("*/*.safetensors"):
        with safe_open(path, "pt") as shard:
            found |= {key: shard.get_tensor(key) for key in shard.keys()}  # noqa: SIM118
    assert torch.equal(found["cut[0:1,0:262144]"], objs["cut"][:1, :262144])
    assert found["bfloat16"].dtype == torch.bfloat16
    for name, loaded in manager.load()["all"].items():
        assert found[name].view(torch.uint8).flatten().tolist() == raw.flatten().tolist()
        assert loaded.dtype == values[name].dtype and torch.equal(loaded.view(torch.uint8), raw)


def test_names_that_differ_only_in_case_or_signs_get_different_files(tmp_path):
    objs = {
        name: torch.full((2,), float(i)) for i, name in enumerate(["a", "A", "a b", "a?b", "é"])
    }
    manager = CheckpointManager(tmp_path)
    manager.save(objs)
    assert len({path.name.lower() for path in tmp_path.glob("*/*.safetensors")}) == len(objs)
    assert_same(manager.load(), objs)


def test_a_folder_copied_by_any_tool_loads_under_any_name(tmp_path):
    objs = train(make_objs())
    shutil.copytree(CheckpointManager(tmp_path / "run").save(objs).path, tmp_path / "best model")
    shutil.rmtree(tmp_path / "run")
    assert_same(ckptmgr.load(tmp_path / "best model"), state_of(objs))
    with pytest.raises(TypeError, match="keep"):
        ckptmgr.load(tmp_path / "best model", keep=1)


def test_latest_is_the_last_save_even_after_a_rollback(tmp_path):
    manager = CheckpointManager(tmp_path)
    for step in (700, 100):
        manager.save([step], step=numpy.int64(step))
    objs = [0]
    assert manager.resume(objs).step == 100 == objs[0]


def test_a_resume_of_one_object_reads_only_its_bytes(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save({"small": torch.ones(10), "large": torch.ones(1 << 20)})
    assert manager.resume({"small": torch.empty(10)}).stats.bytes_read < 4096


@pytest.mark.parametrize(
    ("labels", "error", "named"),
    [
        ({"step": 1.5}, ConfigError, "step"),
        ({"step": True}, ConfigError, "step"),
        ({"metrics": {"loss": "0.5"}}, ConfigError, "loss"),
        ({"metrics": {"loss": torch.ones(2)}}, ConfigError, "loss"),
        ({"metrics": [0.5]}, ConfigError, "metrics"),
        ({"metadata": {"a": [object()]}}, UnsupportedTypeError, r"metadata\['a'\]\[0\]"),
        ({"metadata": {"a": float("nan")}}, UnsupportedTypeError, "finite"),
        ({"metadata": {1: 2}}, ConfigError, "strings"),
        ({"metadata": {"a": "x" * (5 << 20)}}, ConfigError, "limit"),
    ],
)
def test_bad_labels_are_refused_before_anything_is_written(tmp_path, labels, error, named):
    with pytest.raises(error, match=named):
        CheckpointManager(tmp_path).save({"x": 1}, **labels)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"allow_pickle": "false"},
        {"progress": "no"},
        {"keep": "3"},
        {"prefix": "a/b"},
        {"backend": "tape"},
        {"mirrors": "s3://bucket"},
        {"config": {"writer": {"typ": "fast"}}},
    ],
)
def test_bad_arguments_are_refused_when_the_manager_opens(tmp_path, options):
    with pytest.raises(ConfigError):
        CheckpointManager(tmp_path, **options)


def test_a_process_group_that_is_none_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="process_group"):
        CheckpointManager(tmp_path, process_group=True).save({"x": 1})


def test_a_manifest_is_strict_json_whatever_the_metrics(tmp_path):
    metrics = {"a": float("nan"), "b": float("-inf"), "c": 1}
    CheckpointManager(tmp_path).save({"x": 1}, metrics=metrics)
    json.loads((tmp_path / "checkpoint.0/manifest.json").read_text(), parse_constant=pytest.fail)
    assert str(CheckpointManager(tmp_path).latest().metrics) == "{'a': nan, 'b': -inf, 'c': 1.0}"


def test_only_damage_makes_resume_step_back(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save({"x": torch.ones(2)})
    manager.save({"x": torch.ones(3)})
    objs = {"x": torch.zeros(2)}
    with pytest.raises(StateMismatchError) as mismatch:
        manager.resume(objs)
    assert "overwritten" not in str(mismatch.value) and not objs["x"].any()
    (tmp_path / "checkpoint.1/manifest.json").write_text('{"format": 3}')
    with pytest.raises(UnsupportedFormatError):
        manager.resume(objs)


def half_readable(manager, folder, **more):
    """Save so that "a" can be read, and "b" cannot."""
    saved = manager.save({"a": torch.ones(4), "b": torch.ones(4), **more})
    flip_bit(folder / f"checkpoint.{saved.number}/b.00000.safetensors")


def test_a_resume_that_fails_halfway_says_so(tmp_path):
    manager = CheckpointManager(tmp_path, config={"aio": {"queue_depth": 1}})
    half_readable(manager, tmp_path)
    with pytest.raises(CorruptCheckpointError, match="partly overwritten"):
        manager.resume({"a": torch.zeros(4), "b": torch.zeros(4)})


def test_an_object_that_refuses_its_state_makes_the_resume_say_so(tmp_path):
    class Stubborn:
        def state_dict(self):
            return {"n": 1}

        def load_state_dict(self, state):
            raise KeyError("no")

    manager = CheckpointManager(tmp_path)
    manager.save({"s": Stubborn()})
    with pytest.raises(StateMismatchError, match="partly overwritten"):
        manager.resume({"s": Stubborn()})


def test_a_step_back_never_leaves_values_of_the_damaged_checkpoint(tmp_path):
    manager = CheckpointManager(tmp_path, config={"aio": {"queue_depth": 1}})
    manager.save({"b": torch.zeros(4)})
    half_readable(manager, tmp_path)
    with pytest.raises(StateMismatchError, match="number=0"):
        manager.resume({"a": torch.zeros(4), "b": torch.zeros(4)}, strict=False)


def test_autograd_notices_that_a_resume_changed_a_tensor(tmp_path):
    manager, weight = CheckpointManager(tmp_path), torch.ones(3, requires_grad=True)
    manager.save({"w": weight})
    loss = (weight * weight).sum()
    manager.resume({"w": weight})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    "config",
    [
        {"writer": {"type": "python"}},
        {"writer": {"io_multiplier": 3, "io_buffer_double": False, "io_buffer_size": "1MiB"}},
        {"aio": {"engine": "threads", "block_size": "256KiB"}},
        {"aio": {"single_submit": True, "overlap_events": False, "intra_op_parallelism": 2}},
    ],
)
def test_every_writer_stores_the_same_shards(tmp_path, config):
    objs = {"x": torch.randn(700_001), "y": torch.randn(300, 500).t()}
    CheckpointManager(tmp_path / "a").save(objs)
    CheckpointManager(tmp_path / "b", config=config).save(objs)
    for name in ("x", "y"):
        a, b = tmp_path.glob(f"*/checkpoint.0/{name}.00000.safetensors")
        assert a.read_bytes() == b.read_bytes()


def test_the_mock_writer_warns_and_neither_commits_nor_prunes(tmp_path, caplog):
    for _ in range(2):
        CheckpointManager(tmp_path).save({"x": 1})
    before = sorted(tmp_path.rglob("*"))
    manager = CheckpointManager(tmp_path, keep=1, config={"writer": {"type": "mock"}})
    timed = manager.save({"x": torch.ones(1000)})
    assert (timed.number, timed.stats.bytes_written) == (-1, 0) and timed.nbytes > 4000
    assert "NO checkpoint" in caplog.text
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("show", [False, True])
def test_statistics_are_logged_on_request(tmp_path, caplog, show):
    with caplog.at_level(logging.INFO):
        CheckpointManager(tmp_path, config={"writer": {"show_statistics": show}}).save({"x": 1})
    assert ("bytes written" in caplog.text) == show


@pytest.mark.parametrize("progress", [None, True])
def test_long_work_shows_a_bar_only_on_request_or_on_a_terminal(
    tmp_path, capsys, monkeypatch, progress
):
    fill = ShardSource.fill
    monkeypatch.setattr(ShardSource, "fill", lambda *args: (time.sleep(0.6), fill(*args)))
    CheckpointManager(tmp_path, progress=progress).save({"x": torch.ones(9)})
    out, err = capsys.readouterr()
    assert out == "" and ("Saving" in err) == bool(progress)


def test_looking_after_a_run_imports_neither_torch_nor_a_driver(tmp_path):
    for _ in range(2):
        CheckpointManager(tmp_path / "run").save({"x": torch.ones(1)})
    source = """
        import sys, ckptmgr
        with ckptmgr.CheckpointManager("run") as manager:
            manager.verify(), manager.prune(1, verify=True), manager.gc(), manager.pin(1)
            print(len(manager.list()), {"torch", "numpy", "s3fs", "fsspec"} & sys.modules.keys())
    """
    assert run_script(tmp_path, source, cwd=tmp_path).stdout == "1 set()\n"


def test_a_resume_that_an_error_of_the_disk_ends_keeps_its_errno(tmp_path, monkeypatch):
    manager, take = CheckpointManager(tmp_path), ReadPlan._take
    manager.save({"a": torch.ones(4)})

    def failing(*args):
        take(*args)
        raise StorageError(errno.EIO, "The disk failed.")

    monkeypatch.setattr(ReadPlan, "_take", failing)
    with pytest.raises(StorageError, match=r"disk failed.*partly overwritten") as raised:
        manager.resume({"a": torch.zeros(4)})
    assert raised.value.errno == errno.EIO


def test_a_step_back_to_another_world_size_keeps_no_values_of_the_damaged_one(tmp_path):
    def objs(value):
        return {"a": PerRank(torch.full((4,), value), on_resize="keep"), "b": torch.ones(4)}

    run_threads(2, lambda rank: CheckpointManager(tmp_path).save(objs(1)))
    # One read at a time, so that "a" is filled before the damage in "b" ends the reads.
    manager = CheckpointManager(tmp_path, config={"aio": {"queue_depth": 1}})
    manager.save(objs(2))
    flip_bit(tmp_path / "checkpoint.1/b.00000.safetensors")
    with pytest.raises(StateMismatchError, match="number=0"):
        manager.resume(objs(0))


def test_a_wrong_strict_is_refused_on_the_first_run_and_wrong_keys_by_name(tmp_path):
    manager = CheckpointManager(tmp_path)
    with pytest.raises(ConfigError, match="strict"):
        manager.resume({"x": 1}, strict=(name for name in ["x"]))
    manager.save({"model": 1, "x": 2})
    assert manager.load(keys="model") == manager.load(keys=iter(["model"])) == {"model": 1}
    with pytest.raises(ConfigError, match="keys"):
        manager.load(keys=5)


def test_a_manager_that_was_used_pickles_with_its_arguments(tmp_path):
    manager = CheckpointManager(tmp_path, prefix="run", keep=1)
    manager.save({"x": torch.ones(1)})
    copy = pickle.loads(pickle.dumps(manager))
    assert [copy.save({"x": 2})] == manager.list()


def test_two_prefixes_in_one_folder_each_keep_their_newest_in_the_cache(memory_store):
    managers = [CheckpointManager(memory_store.url, prefix=name) for name in ("checkpoint", "ema")]
    for manager in managers:
        manager.save({"x": torch.ones(9)})
    assert [m.resume({"x": torch.ones(9)}).stats.bytes_downloaded for m in managers] == [0, 0]


def test_an_export_refuses_the_record_of_another_run(tmp_path):
    ours, theirs = (CheckpointManager(tmp_path / name).save({"x": 1}) for name in "ab")
    for source in (tmp_path / "a", ours.path):
        with pytest.raises(ckptmgr.CheckpointNotFoundError, match="another checkpoint"):
            ckptmgr.export_checkpoint(source, tmp_path / "out.pt", number=theirs)
