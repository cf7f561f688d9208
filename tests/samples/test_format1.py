"""Checkpoints that format 1 wrote, which every later version must load."""

import random
import re

import numpy
import pytest
import torch

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, Sharded
from ckptmgr.format import tree
from tests.samples import format1 as samples
from tests.samples.format1 import FOLDER
from tests.state.compare import assert_same
from tests.support import training
from tests.support.threads import run_threads
from tests.test_docs import examples_of


@pytest.mark.parametrize("name", ["training", "values", "files", "ranks"])
def test_it_is_intact_and_has_its_labels(name):
    found = CheckpointManager(FOLDER / name).verify()
    assert {label: getattr(found, label) for label in samples.LABELS} == samples.LABELS
    assert (found.pinned, found.world_size) == (name == "training", 3 if name == "ranks" else 1)


def test_every_type_of_value_loads():
    loaded = ckptmgr.load(FOLDER / "values", allow_pickle=True)
    assert loaded.pop("pickled") is torch.nn.ReLU
    assert torch.equal(loaded.pop("sparse").to_dense(), samples.TABLE)
    assert_same(loaded, samples.values())


def test_a_training_resumes():
    def draws(objs):
        own, numpys = objs["generators"]
        found = [torch.rand(1, generator=generator).item() for generator in (None, own)]
        return [*found, random.random(), numpy.random.rand(), numpys.random()]

    objs, more = samples.training(False), samples.randomness(2)
    ckptmgr.restore(FOLDER / "training", objs | more)
    assert draws(more) == draws(samples.randomness(1))
    assert next(iter(more["loader"])).item() == 1
    found, expected = training.state_of(objs), training.state_of(samples.training(True))
    # Other versions of torch give an optimizer other options, and a scheduler other attributes.
    training.assert_same(found["model"], expected["model"])
    training.assert_same(found["optimizer"]["state"], expected["optimizer"]["state"])
    assert (objs["optimizer"].param_groups[0]["lr"], objs["scheduler"].last_epoch) == (0.5, 7)


def test_user_files_come_back():
    objs = [samples.Notes()]
    ckptmgr.restore(FOLDER / "files", objs)
    assert objs[0].text == "hello"


def test_three_ranks_resume_as_they_were_and_merge_into_one():
    def on_rank(rank):
        column = Sharded(torch.empty(7, 1), shape=(7, 5), offset=(0, rank))
        objs = {"table": column, "own": PerRank({}), "notes": PerRank(samples.Notes())}
        ckptmgr.restore(FOLDER / "ranks", objs)
        assert torch.equal(column.tensor[:, 0], samples.TABLE[:, rank])
        return objs["own"].value["tensor"].tolist(), objs["notes"].value.text

    assert run_threads(3, on_rank) == [([rank] * 2, str(rank)) for rank in range(3)]
    merged = ckptmgr.load(FOLDER / "ranks")
    assert_same([merged["table"], merged["long"]], [samples.TABLE, samples.LONG])
    assert [own["rank"] for own in merged["own"]] == [0, 1, 2]


def test_the_reader_of_the_docs_reads_them():
    exec(examples_of(training.ROOT / "docs/format.md")[0], reader := {})
    for name, expected in (("table/", samples.TABLE), ("long/", samples.LONG)):
        found = reader["read_tensor"](FOLDER / "ranks/checkpoint.0", name)
        assert found.tolist() == expected.tolist()


def test_the_samples_have_every_tag_of_the_tree():
    text = "".join(path.read_text() for path in FOLDER.parent.glob("format*/*/*/index*.json"))
    assert tree.TAGS - set(re.findall(r'\["(\w+)",', text)) == set()
