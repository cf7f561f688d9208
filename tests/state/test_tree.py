"""The grammar: a wrong tree is damage, and a right one can be walked without torch."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from ckptmgr import (
    CheckpointError,
    CorruptCheckpointError,
    PerRank,
    RNGState,
    UnsupportedFormatError,
)
from ckptmgr.format import tree
from ckptmgr.state.handler import BY_TAG, GIVEN
from ckptmgr.state.handlers.containers import MAPPING_TAGS, SEQUENCE_TAGS
from ckptmgr.state.handlers.scalars import TO_TEXT
from tests.state.handlers.test_optimizers import setup
from tests.state.handlers.test_state_dicts import Files, Holder
from tests.state.handlers.test_values import VALUES
from tests.state.memory import Memory, through_json


def deep(levels):
    node = 0
    for _ in range(levels):
        node = ["list", [node]]
    return node


@pytest.mark.parametrize(
    "node",
    [
        *([], {}, [1], [[]], ["list"], ["list", {}], ["dict", [1]], deep(101)),
        *(["dict", [["list", []], 1]], ["set", [["tensor", "t/"]]], ["tensor", "absent"]),
        *(["tensor", "t/", "parameter"], ["tensor", "t/", []], ["int", "x"], ["bytes", "!"]),
        ["default_dict", {}, "eval"],
        *(["numpy_dtype", "[__import__('os')]"], ["ndarray", "|O", [1], "AAAAAAAAAAA="]),
        *(["ndarray", "[('a', '|O')]", [1], "AAAAAAAAAAA="], ["ndarray", "<f8", [9], ""]),
        *(["files", "files/../../", []], ["files", "files/a/", ["../b"]], ["files", "", []]),
        *(["generator", "os", 1], ["rng", {}], ["optimizer", [], {"a": 1}, {}], ["slice", []]),
        ["timezone", "@../../etc/passwd"],
        ["chain_map", [1]],
        ["sparse", "coo", [1], {"indices": ["tensor", "t/"], "values": ["tensor", "v/"],
                                "coalesced": False, "parameter": False, "requires_grad": False}],
    ],
    ids=lambda node: str(node)[:40],
)  # fmt: skip
def test_a_malformed_tree_is_damage(node):
    saved = Memory({"t": torch.full((1, 1), 7), "v": torch.ones(1)})
    saved.trees[None] = {"x": node}
    with pytest.raises(CorruptCheckpointError):
        saved.load()


@pytest.mark.parametrize("node", [["load", "1"], ["torch_dtype", "load"], ["numpy_type", "load"]])
def test_an_unknown_tag_or_dtype_is_no_damage(node):
    saved = Memory({})
    saved.trees[None] = {"x": ["list", [node]]}
    with pytest.raises(UnsupportedFormatError, match=r"(tag|dtype) 'load'.*Upgrade"):
        saved.load()


def everything():
    small = [value for value in VALUES if sys.getsizeof(value) < 1000]
    return setup(steps=1) | {
        "values": small,
        "norm": nn.BatchNorm1d(1),
        "holder": Holder(a=torch.ones(1), b=torch.eye(2).to_sparse()),
        "generator": np.random.default_rng(0),
        "files": Files({}),
        "own": PerRank([1]),
    }


def places(node):
    for key in range(len(node)) if type(node) is list else node if type(node) is dict else ():
        yield node, key
        yield from places(node[key])


def test_a_tree_changed_anywhere_gives_values_or_one_of_our_errors():
    objs, rng, raised = everything(), random.Random(0), 0
    saved = Memory(objs)
    original = saved.trees[None]
    junk = [None, -1, 2**63, 1.5, "", "x", [], {}, ["list", []], ["dict", {}], *tree.TAGS]
    for _ in range(1500):
        name = rng.choice(list(objs))
        saved.trees[None] = changed = through_json({name: original[name]})
        spots = list(places(changed))
        (holder, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
        holder[key] = through_json(rng.choice([rng.choice(junk), other[other_key]]))
        for attempt in (saved.load, lambda n=name: saved.plan({n: objs[n]})):
            try:
                attempt()
            except CheckpointError:
                raised += 1
        try:
            list(tree.walk(changed[name]))
        except (CorruptCheckpointError, UnsupportedFormatError):
            raised += 1
    assert raised > 1500


def test_the_walk_gives_each_leaf_with_its_path():
    state = {"lr": np.float64(0.5), 1: [None, Path("a"), {}], "big": bytes(9000), "rng": RNGState()}
    trees = Memory(setup("a", steps=1) | {"state": Holder(x=state)}).trees[None]
    assert list(tree.walk(trees["state"])) == [
        (("x", "lr"), "numpy_scalar", "0.5"),
        (("x", "1", "0"), "none", None),
        (("x", "1", "1"), "path", "a"),
        (("x", "1", "2"), "dict", "empty"),
        (("x", "big"), "tensor", "state/x/big"),
        (("x", "rng"), "per_rank", "state/x/rng"),
    ]
    assert next(tree.walk(trees["model"])) == (("a.weight",), "tensor", "model/a.weight")
    assert (("param_groups", "0", "lr"), "float", 0.001) in tree.walk(trees["optimizer"])


def test_the_walk_tells_small_arrays_apart():
    trees = Memory({"a": np.zeros(2), "b": np.ones(2)}).trees[None]
    assert list(tree.walk(trees["a"])) != list(tree.walk(trees["b"]))


def test_the_grammar_the_codecs_and_the_docs_know_the_same_tags():
    assert BY_TAG.keys() - {GIVEN} == tree.TAGS
    assert set(TO_TEXT) == tree.TEXTS
    assert {*MAPPING_TAGS.values(), "module"} == tree.MAPPINGS
    assert {*SEQUENCE_TAGS.values(), "object_array"} == tree.SEQUENCES
    page = (Path(__file__).parents[2] / "docs" / "format-tree.md").read_text()
    assert [tag for tag in tree.TAGS if f"`{tag}`" not in page and f'"{tag}"' not in page] == []


def test_the_grammar_needs_no_torch_and_a_save_no_slow_part_of_it():
    code = (
        "import sys, ckptmgr.format.tree; assert not {'torch', 'numpy'} & set(sys.modules);"
        "import torch; from tests.state.memory import Memory; m = {'m': torch.nn.Linear(1, 1)};"
        "Memory(m).resume(m);"
        "assert not {'torch._dynamo', 'torch.distributed.tensor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
