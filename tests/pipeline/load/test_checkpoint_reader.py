import io
import os
import threading
from collections.abc import Mapping

import numpy as np
import pytest
import torch

from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    CheckpointReader,
    ConfigError,
    CorruptCheckpointError,
    PerRank,
    UnsupportedTypeError,
    open_checkpoint,
)
from ckptmgr.storage.io.reader import Reader
from tests.support.training import assert_same, flip_bit

GRID = torch.arange(60 * 50 * 4.0).view(60, 50, 4)


class Notes:
    def serialize(self, folder):
        (folder / "a.txt").write_text("first")
        (folder / "b.txt").write_text("")

    def deserialize(self, folder):
        pass


@pytest.fixture
def manager(tmp_path):
    with CheckpointManager(tmp_path, config={"shard_size": 20_000}) as manager:
        yield manager


@pytest.fixture
def bytes_read(monkeypatch):
    """The sizes of the verified blocks that are read from here on."""
    sizes, read = [], Reader.read

    def counting(self, wanted, sink):
        read(self, wanted, lambda *args: (sizes.append(len(args[2])), sink(*args)))

    monkeypatch.setattr(Reader, "read", counting)
    return sizes


def read_ahead_threads():
    return [thread for thread in threading.enumerate() if thread.name == "ckptmgr-read-ahead"]


def test_it_maps_key_paths_to_the_values_that_were_saved(manager):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    optimizer.state[model[0].weight]["momentum_buffer"] = torch.ones(2, 3)
    values = {"array": np.arange(5000.0), "inf": float("inf"), "empty": [], "bytes": b"ab"}
    others = {"x": values | {"pair": (1, None)}, "own": PerRank(GRID), "notes": Notes()}
    saved = manager.save({"model": model, "opt": optimizer, "epoch": 3} | others)
    expected = {
        "model/0.weight": model[0].weight.detach(),
        "opt/state/model/0.weight/momentum_buffer": torch.ones(2, 3),
        "opt/param_groups/0/lr": 0.5,
        "epoch": 3,
        **{f"x/{key}": value for key, value in values.items()},
        "x/pair/0": 1,
        "x/pair/1": None,
        "own/rank 0": GRID,
        "notes/a.txt": b"first",
        "notes/b.txt": b"",
    }
    with manager.open() as reader:
        assert isinstance(reader, Mapping) and isinstance(reader, CheckpointReader)
        assert reader.checkpoint == saved
        assert [key for key in reader if key in expected] == list(expected)
        streamed = dict(reader.items())
        assert list(streamed) == list(reader) and len(list(reader.values())) == len(reader)
        for found in (reader, streamed):
            assert np.array_equal(found["x/array"], values["array"])
            plain = {key: value for key, value in expected.items() if key != "x/array"}
            assert_same({key: found[key] for key in plain}, plain)
        assert "model" not in reader and 0 not in reader and reader.get("model/none") is None
        with pytest.raises(KeyError, match="load"):
            reader["model"]
        with pytest.raises(TypeError):
            reader["epoch"] = 4
    with pytest.raises(ConfigError, match="closed"):
        reader["epoch"]


def test_keys_that_are_spelled_alike_stay_apart(manager):
    manager.save({"a": {0: "int", "0": "str", "b/c": 1, "b": {"c": 2}}, "a/b": {"c": 3}})
    with manager.open() as reader:
        expected = {"a/0": "int", "a/0'": "str", "a/b/c": 1, "a/b/c'": 2, "a/b/c''": 3}
        assert dict(reader.items()) == {key: reader[key] for key in reader} == expected


def test_a_tensor_in_parts_is_one_value_and_info_reads_nothing(manager, bytes_read):
    sparse = torch.eye(3).double().to_sparse()
    manager.save({"w": GRID.bfloat16(), "sparse": sparse, "array": np.ones((2, 3), "i2"), "n": 1})
    with manager.open() as reader:
        assert {key: (reader.info(key).dtype, reader.info(key).shape) for key in reader} == {
            "w": (torch.bfloat16, (60, 50, 4)),
            "sparse": (torch.float64, (3, 3)),
            "array": (np.int16, (2, 3)),
            "n": (None, None),
        }
        assert reader.info("w").nbytes == 24_000 and bytes_read == []
        assert torch.equal(reader["sparse"].to_dense(), sparse.to_dense())
        for key in ("sparse", "array", "n"):
            with pytest.raises(UnsupportedTypeError, match="dense"):
                reader.slice(key)


def test_a_slice_is_that_of_the_whole_tensor(manager):
    manager.save({"w": GRID, "scalar": torch.tensor(2.0)})
    at = np.s_
    with manager.open() as reader:
        part = reader.slice("w")
        for index in (
            *(at[10:45], at[-1], at[:, 7], at[..., 1:3], at[5:99:7, ::2, -2], at[9:3], at[1, 2, 3]),
            *(at[...], at[np.int64(3), ..., 0]),
        ):
            assert torch.equal(part[index], GRID[index]), index
        assert reader.slice("scalar")[...] == 2
        for index, error in [
            *[(index, IndexError) for index in (60, at[0, 0, 0, 0])],
            *[(index, TypeError) for index in (True, None, [1], at[..., ...])],
            (at[::-1], ValueError),
        ]:
            with pytest.raises(error):
                part[index]


def test_it_reads_and_verifies_only_what_is_asked_for(tmp_path, bytes_read):
    large = torch.rand(1000, 1000)
    with CheckpointManager(tmp_path) as manager:
        saved = manager.save({"model": {"a": large, "b": GRID, "c": large + 1}, "other": large + 2})
    flip_bit(tmp_path / "checkpoint.0" / "other.00000.safetensors")
    os.rename(saved.path, tmp_path / "best")
    with open_checkpoint(tmp_path / "best") as reader:
        assert torch.equal(reader["model/b"], GRID)
        assert torch.equal(reader.slice("model/c")[500:510], large[500:510] + 1)
        assert sum(bytes_read) <= 4 * 65536
        for read in (lambda: reader["other"], lambda: list(reader.items())):
            with pytest.raises(CorruptCheckpointError):
                read()
    assert read_ahead_threads() == []


def test_items_reads_ahead_within_the_budget_and_stops_when_closed(tmp_path, bytes_read):
    state = {f"w{at}": torch.full((65536,), float(at)) for at in range(40)}
    with CheckpointManager(tmp_path) as manager:
        manager.save({"model": state})
    with open_checkpoint(tmp_path, config={"memory_budget": "4MiB"}) as reader:
        for at, (key, value) in enumerate(reader.items()):
            assert key == f"model/w{at}" and torch.equal(value, state[f"w{at}"])
            # Each read may round up to blocks at both ends.
            assert sum(bytes_read) <= (at + 4) * (262144 + 2 * 65536)
        items = iter(reader.items())
        next(items)
        assert read_ahead_threads()
    assert read_ahead_threads() == []
    with pytest.raises(ConfigError, match="closed"):
        list(items)


def test_it_opens_the_newest_with_an_intact_index_and_stays_with_it(manager, tmp_path, caplog):
    with pytest.raises(CheckpointNotFoundError):
        manager.open()
    manager.save({"w": GRID})
    manager.save_async({"w": GRID + 1})
    with manager.open() as reader:
        assert reader.checkpoint.number == 1
    flip_bit(tmp_path / "checkpoint.1" / "index.json")
    with pytest.raises(CorruptCheckpointError):
        manager.open(1)
    with manager.open() as reader:
        assert reader.checkpoint.number == 0 and "damaged checkpoint 1" in caplog.text
        manager.delete(0)
        with pytest.raises(CheckpointNotFoundError, match="removed"):
            reader["w"]


def test_a_pickle_needs_permission(tmp_path):
    with CheckpointManager(tmp_path, allow_pickle=True) as manager:
        manager.save({"cls": torch.nn.ReLU})
    with open_checkpoint(tmp_path) as reader, pytest.raises(UnsupportedTypeError):
        reader["cls"]
    with open_checkpoint(tmp_path, allow_pickle=True) as reader:
        assert reader["cls"] is torch.nn.ReLU


def test_it_reads_from_a_bucket(s3_store):
    with CheckpointManager(s3_store.url, **s3_store.kwargs) as manager:
        manager.save({"model": {"a": GRID, "b": GRID + 1}})
    with open_checkpoint(s3_store.url, **s3_store.kwargs, cache_dir=False) as reader:
        assert_same(dict(reader.items()), {"model/a": GRID, "model/b": GRID + 1})


def test_subclasses_quantized_tensors_and_streams_come_whole(manager):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(GRID.half(), GRID.half() + 1)
    quantized = torch.quantize_per_tensor(torch.ones(2, 3), 0.5, 0, torch.qint8)
    manager.save({"x": {"pair": pair, "q": quantized, "io": io.BytesIO(bytes(9000))}})
    with manager.open() as reader:
        assert list(reader) == ["x/pair", "x/q", "x/io"]
        for key, saved in (("x/pair", pair), ("x/q", quantized)):
            assert (reader.info(key).dtype, reader.info(key).shape) == (saved.dtype, saved.shape)
        found = dict(reader.items())
    assert type(found["x/pair"]) is TwoTensor and torch.equal(found["x/pair"].b, pair.b)
    assert torch.equal(found["x/q"], quantized) and found["x/io"].getvalue() == bytes(9000)
