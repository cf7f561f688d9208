"""Damaged and odd checkpoints, through the public verbs."""

import argparse
import base64
import collections
import contextlib
import datetime
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckptmgr
from ckptmgr import (
    CheckpointError,
    CheckpointManager,
    CorruptCheckpointError,
    PerRank,
    Sharded,
    UnsupportedFormatError,
)
from ckptmgr.format.index import MAX_DEPTH
from tests.support.damage import dumps, mutate_json, mutated_bytes, quickly, sealed, with_index
from tests.support.transfers import flipped

NAMES = [
    "manifest.json",
    "index.json",
    "model.00000.safetensors",
    "optimizer.00000.safetensors",
    "own.00000.safetensors",
    "files/notes/sub/note.txt",
]


class Notes:
    def __init__(self, text):
        self.text = text

    def serialize(self, folder):
        (Path(folder) / "sub").mkdir()
        (Path(folder) / "sub/note.txt").write_text(self.text)

    def deserialize(self, folder):
        self.text = "".join(path.read_text("latin-1") for path in Path(folder).rglob("*.txt"))


def objects(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    values = {
        "array": np.arange(4.0).reshape(2, 2) + seed,
        "args": argparse.Namespace(path=Path("x"), day=datetime.date(2026, 1, 2), big=1 << 70),
        "queue": collections.deque([(1, b"x"), {2}], maxlen=3),
        "sparse": torch.eye(2).to_sparse(),
    }
    return {
        "model": model,
        "optimizer": optimizer,
        "values": values,
        "own": PerRank({"position": torch.tensor([seed])}),
        "sharded": Sharded(torch.rand(2, 2), shape=(2, 2), offset=(0, 0)),
        "notes": Notes(f"note {seed}"),
    }


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    run = tmp_path_factory.mktemp("pristine")
    with CheckpointManager(run, config={"incremental": False}) as manager:
        for step in (0, 1):
            manager.save(objects(step), step=step, metrics={"loss": 0.5}, metadata={"a": [1]})
    return run


@pytest.fixture
def newest(pristine, tmp_path):
    """The folder of checkpoint 1, in a run of two that is this test's own."""
    return shutil.copytree(pristine, tmp_path / "run") / "checkpoint.1"


def original(pristine, name):
    return (pristine / "checkpoint.1" / name).read_bytes()


def put_index(pristine, folder, data):
    (folder / "index.json").write_bytes(data)
    (folder / "manifest.json").write_bytes(with_index(original(pristine, "manifest.json"), data))


def uses_of(folder):
    manager = CheckpointManager(folder.parent)
    return [
        lambda: manager.load(1),
        lambda: manager.resume(objects(9), 1),
        lambda: manager.verify(1),
    ]


def assert_stepped_past(folder, message):
    for use in uses_of(folder)[:2]:
        with pytest.raises(CorruptCheckpointError, match=message):
            use()
    fresh = objects(9)
    assert CheckpointManager(folder.parent).resume(fresh).number == 0
    assert torch.equal(fresh["model"].weight, objects(0)["model"].weight)
    assert fresh["notes"].text == "note 0"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: flipped(data, 0),
        lambda data: flipped(data, len(data) - 1, 7),
        lambda data: data[:-1],
        lambda data: b"",
        None,
    ],
    ids=["first bit", "last bit", "cut", "emptied", "missing"],
)
def test_damage_to_any_file_is_named_and_stepped_past(newest, name, spoil):
    path = newest / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    assert_stepped_past(newest, name.removesuffix(".json"))
    with pytest.raises(CorruptCheckpointError):
        CheckpointManager(newest.parent).verify(1)


def test_a_newer_format_raises_and_is_not_stepped_past(newest):
    fields = json.loads((newest / "manifest.json").read_bytes())
    (newest / "manifest.json").write_bytes(sealed({**fields, "format": 3}))
    for use in [*uses_of(newest), lambda: CheckpointManager(newest.parent).resume(objects(9))]:
        with pytest.raises(UnsupportedFormatError, match="Upgrade"):
            use()


@pytest.mark.parametrize("name", ["../../escaped", "files/notes/../../../../escaped", "{}/escaped"])
def test_a_name_that_leads_outside_is_neither_read_nor_written(pristine, newest, tmp_path, name):
    outside = tmp_path / "escaped"
    outside.write_text("note 1")
    before = outside.stat().st_mtime_ns
    index = original(pristine, "index.json")
    put_index(pristine, newest, index.replace(NAMES[-1].encode(), name.format(tmp_path).encode()))
    assert_stepped_past(newest, "leads outside")
    assert outside.stat().st_mtime_ns == before


def test_a_file_and_a_folder_of_one_name_are_damage(pristine, newest):
    index = json.loads(original(pristine, "index.json"))
    index["shared"]["files"].append({"name": f"{NAMES[-1]}/below", "size": 0, "sums": ""})
    put_index(pristine, newest, dumps(index))
    assert_stepped_past(newest, "as a file and as a folder")


@pytest.mark.parametrize("depth", [MAX_DEPTH + 5, 100_000])
def test_a_tree_nested_past_the_limit_is_damage(pristine, newest, depth):
    index = json.loads(original(pristine, "index.json"))
    index["shared"]["objects"]["values"] = ["dict", {"deep": "here"}]
    deep = b'["list",[' * depth + b"]]" * depth
    put_index(pristine, newest, dumps(index).replace(b'"here"', deep))
    assert_stepped_past(newest, "nest|deep")


def _huge(record, size):
    sums = base64.b64encode(bytes(16 * (size >> 23))).decode()
    return {**record, "size": size, "block": 1 << 23, "sums": sums}


def test_an_index_that_claims_a_gigabyte_allocates_none(newest):
    fields = json.loads((newest / "manifest.json").read_bytes())
    fields["index"] = _huge(fields["index"], 1 << 30)
    (newest / "manifest.json").write_bytes(sealed(fields))
    tracemalloc.start()
    try:
        with pytest.raises(CorruptCheckpointError, match="cut short"):
            ckptmgr.load(newest)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_tensor_that_claims_a_terabyte_allocates_none(pristine, newest):
    index, size = json.loads(original(pristine, "index.json")), 1 << 40
    files = index["shared"]["files"]
    files.append(_huge({"name": "huge"}, size))
    (newest / "huge").write_bytes(b"tiny")
    piece = [[0], [size], len(files) - 1, 0]
    index["shared"]["tensors"]["huge"] = ["uint8", [size], [piece], None]
    index["shared"]["objects"]["huge"] = ["tensor", "huge"]
    put_index(pristine, newest, dumps(index))
    fields = json.loads((newest / "manifest.json").read_bytes())
    (newest / "manifest.json").write_bytes(sealed({**fields, "nbytes": 2 * size}))
    with pytest.raises(CorruptCheckpointError, match="huge is cut short"):
        ckptmgr.load(newest)


@quickly(40)
@given(st.sampled_from(NAMES[:2]), st.data())
def test_no_changed_manifest_or_index_loads(pristine, newest, name, data):
    for each in NAMES[:2]:
        (newest / each).write_bytes(original(pristine, each))
    (newest / name).write_bytes(data.draw(mutated_bytes(original(pristine, name))))
    for use in uses_of(newest):
        try:
            use()
        except (CorruptCheckpointError, UnsupportedFormatError):
            continue
        # What was added after an index's last byte is never read, and only `verify` minds it.
        assert name == "index.json"
        assert (newest / name).read_bytes().startswith(original(pristine, name))


def use_and_let_only_our_errors_pass(folder):
    manager = CheckpointManager(folder.parent)
    for use in [*uses_of(folder), manager.list]:
        with contextlib.suppress(CheckpointError):
            use()
    assert manager.load(0, keys=["notes"]) == {"notes": {"sub/note.txt": b"note 0"}}


@quickly(60)
@given(st.randoms(use_true_random=True))
def test_a_resealed_manifest_raises_only_checkpoint_errors(pristine, newest, random):
    fields = json.loads(original(pristine, "manifest.json"))
    (newest / "manifest.json").write_bytes(sealed(mutate_json(fields, random)))
    use_and_let_only_our_errors_pass(newest)


@quickly(300)
@given(st.randoms(use_true_random=True))
def test_a_resealed_index_raises_only_checkpoint_errors(pristine, newest, random):
    index = json.loads(original(pristine, "index.json"))
    put_index(pristine, newest, dumps(mutate_json(index, random)))
    use_and_let_only_our_errors_pass(newest)


def test_two_sections_that_give_one_name_to_different_files_are_damage(pristine, newest):
    index = json.loads(original(pristine, "index.json"))
    index["shared"]["files"][0]["name"] = "own.00000.safetensors"
    put_index(pristine, newest, dumps(index))
    with pytest.raises(CorruptCheckpointError, match="two different files"):
        CheckpointManager(newest.parent).load(1)
