"""Plain values come back as they were, with no pickle."""

import dataclasses
import datetime as dt
import enum
import os
import subprocess
import sys
import threading
from argparse import Namespace
from collections import (
    ChainMap,
    Counter,
    OrderedDict,
    UserDict,
    UserList,
    UserString,
    defaultdict,
    deque,
    namedtuple,
)
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from ckptmgr import (
    CheckpointManager,
    ConfigError,
    StateMismatchError,
    UnsupportedTypeError,
    register_type,
)
from ckptmgr.format.index import MAX_DEPTH
from ckptmgr.state import registry
from ckptmgr.state.tensors import DTYPE_NAMES
from tests.state.compare import assert_same
from tests.state.memory import Memory

RECORD = np.dtype([("a", "u1"), ("b", "<f8", (2,))], align=True)
READ_ONLY = np.arange(5000.0)
READ_ONLY.flags.writeable = False
VALUES = [
    *(None, True, 0, -(2**63), 2**63, -(10**5000), 1.0, -0.0, float("inf"), float("nan"), 1e-320),
    *(
        complex(-0.0, float("nan")),
        "",
        "é\0",
        "%ud800\udc80",
        b"\xff",
        bytes(20000),
        bytearray(b"a"),
    ),
    *(bytearray(20000), (), (1, [2]), {1, "a", (2, b"x")}, frozenset({None}), range(1, 9, 2), ...),
    *(slice(None, 2), {1: "a", "1": "b", (1, 2): None, 1.5: 0, bytes(20000): 1, "\ud800": 2}),
    *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), defaultdict(None)),
    *(deque([1], 4), deque(), ChainMap({"a": 1}, {"a": 2}), UserDict(a=1), UserList([1])),
    *(UserString("a"), Decimal("1.10"), Fraction(1, 3), UUID(int=5), Path("a/\udcff")),
    *(PurePosixPath("/a"), PureWindowsPath("C:/a"), dt.date(2020, 2, 29), dt.time(1, 2, fold=1)),
    *(dt.datetime(2020, 1, 1, 0, 0, 0, 5), dt.datetime(2020, 1, 1, tzinfo=dt.timezone.utc)),
    *(dt.timedelta(-1, 2, 3), dt.timezone(dt.timedelta(hours=-3), "a zone")),
    *(np.float64(3e-4), np.float32("nan"), np.bool_(True), np.uint8(3), np.str_("a"), np.str_("")),
    *(
        np.datetime64("2020-01-01"),
        np.dtype(">i2"),
        RECORD,
        np.float32,
        np.zeros((0, 3)),
        np.array(1),
    ),
    *(np.arange(6000).reshape(3, -1).T, np.arange(6000)[::-1], np.arange(6000, dtype=">i4")),
    *(
        READ_ONLY,
        np.broadcast_to(np.arange(3), (4000, 3)),
        np.ones(2, RECORD),
        np.ones(900, RECORD),
    ),
    *(np.array(["a" * 3000, "b"]), np.array([[1, "a"], [None, (2,)]], object)),
    *(np.arange(2000, dtype=np.longlong), np.arange(2000).astype("m8[s]")[::2].repeat(3)),
    *(torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 0]), SimpleNamespace(a=1)),
    Namespace(out=Path("runs"), lr=np.float64(0.1)),
]


@pytest.mark.filterwarnings("error")
def test_every_plain_value_comes_back_with_its_type(manager):
    objs = {str(at): value for at, value in enumerate(VALUES)}
    manager.save(objs)
    fresh = dict.fromkeys(objs)
    manager.resume(fresh)
    assert_same(fresh, objs)
    assert_same(manager.load(), objs)


@pytest.mark.skipif("Europe/Paris" not in available_timezones(), reason="no time zone data")
def test_a_named_time_zone_survives():
    value = dt.datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)
    assert_same(Memory({"a": value}).load()["a"], value)


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(list(DTYPE_NAMES)))
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    steps = [draw(st.integers(0, 5)) for _ in shape]
    noise = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    raw = torch.randint(
        2 if dtype is torch.bool else 256, (1024,), generator=noise, dtype=torch.uint8
    )
    return raw.view(dtype).as_strided(shape, steps, draw(st.integers(0, 3)))


TEXT = st.text(st.characters(), max_size=5)
KEYS = st.one_of(TEXT, st.integers(), st.none(), st.booleans(), st.binary(max_size=3))
LEAVES = st.one_of(KEYS, st.floats(), st.complex_numbers(), st.datetimes(), tensors(), tensors())
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.sets(KEYS, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(st.tuples(KEYS), inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


@settings(
    max_examples=120,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(objs=st.dictionaries(TEXT, NESTED, min_size=1, max_size=3))
def test_nested_values_of_any_dtype_shape_and_strides_round_trip(memory_store, objs):
    with CheckpointManager(
        memory_store.url, keep=1, cache_dir=False, process_group=False
    ) as manager:
        manager.save(objs)
        loaded = manager.load()
        assert_same(loaded, objs)
        for fresh in (dict.fromkeys(objs), loaded):
            manager.resume(fresh)
            assert_same(fresh, objs)


def test_any_string_names_an_object(manager):
    names = ["", "a/b", "a", "..", "%2F", "\0", "\ud800", "A" * 500, "__metadata__"]
    objs = {name: {"b": torch.randn(2)} for name in names} | {"a/b": torch.randn(2)}
    manager.save(objs)
    assert_same(manager.load(), objs)
    assert_same(manager.load(keys=["\ud800"]), {"\ud800": objs["\ud800"]})


def test_keys_that_spell_the_same_path_keep_their_own_tensors():
    value = {0: torch.ones(1), "0": torch.zeros(1), "a/b": torch.ones(2), "a": {"b": torch.ones(3)}}
    assert_same(Memory({"x": value}).load()["x"], value)


def test_a_set_has_the_same_tree_under_any_hash_seed():
    code = (
        "from tests.state.memory import Memory;"
        "print(Memory({'a': {*'abcdefgh', frozenset('xyz')}}).trees[None])"
    )
    other = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == str(Memory({"a": {*"abcdefgh", frozenset("xyz")}}).trees[None])


def test_an_async_save_has_the_values_at_the_call(manager):
    state = {"list": [1], "array": np.zeros(5000), "small": np.zeros(2), "bytes": bytearray(20000)}
    future = manager.save_async({"state": state})
    state["list"].append(2)
    state["array"][0] = state["small"][0] = state["bytes"][0] = 1
    future.result()
    saved = manager.load()["state"]
    assert saved["list"] == [1]
    assert (saved["array"][0], saved["small"][0], saved["bytes"][0]) == (0, 0, 0)


def nested(depth, value):
    for _ in range(depth):
        value = {"a": value}
    return value


def test_nesting_works_up_to_its_limit_and_is_refused_beyond():
    objs = {"x": nested(MAX_DEPTH, 1)}
    assert Memory(objs).resume({"x": nested(MAX_DEPTH, 0)}) == objs
    with pytest.raises(UnsupportedTypeError, match="deep"):
        Memory({"x": nested(MAX_DEPTH + 1, 1)})
    with pytest.raises(UnsupportedTypeError, match="deep"):
        Memory({"x": nested(MAX_DEPTH - 1, nn.Linear(1, 1))})


def test_a_cycle_is_refused_with_its_path():
    loop = {"items": []}
    loop["items"].append(loop)
    with pytest.raises(UnsupportedTypeError, match=r"'x/items/0'.*cycle"):
        Memory({"x": loop})


class Subclass(dict):
    pass


@pytest.mark.parametrize(
    "value",
    [object(), nn.ReLU, len, Subclass(), defaultdict(lambda: 0), {torch.ones(1): 1}, np.ma.ones(2)],
)
def test_other_values_are_refused_with_their_path_before_anything_is_written(
    manager, tmp_path, value
):
    with pytest.raises(UnsupportedTypeError, match="'config/items/1'"):
        manager.save({"weight": torch.ones(2), "config": {"items": [0, value]}})
    assert not list(tmp_path.rglob("*.safetensors"))
    assert manager.list() == []


UNPICKLED = []


def note_unpickling():
    UNPICKLED.append(True)


class Tripwire:
    def __reduce__(self):
        return note_unpickling, ()


def test_pickle_needs_consent_on_save_and_on_load():
    objs = {
        "hparams": {"act": nn.ReLU, "big": Subclass(a=bytes(20000)), "wire": Tripwire()},
        "n": 1,
    }
    saved = Memory(objs, allow_pickle=True)
    UNPICKLED.clear()
    for attempt in (saved.load, lambda: saved.resume({"hparams": {}})):
        with pytest.raises(UnsupportedTypeError, match=r"'hparams/act'.*allow_pickle"):
            attempt()
    assert saved.load(keys=["n"]) == {"n": 1}
    assert not UNPICKLED
    assert saved.load(allow_pickle=True)["hparams"] == objs["hparams"] | {"wire": None}
    assert UNPICKLED


def test_what_pickle_cannot_save_is_refused_with_its_path():
    with pytest.raises(UnsupportedTypeError, match="'a/lock'"):
        Memory({"a": {"lock": threading.Lock()}}, allow_pickle=True)


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Config:
    mode: Mode
    point: Point
    scale: int = 1

    def __post_init__(self):
        object.__setattr__(self, "scale", self.scale * 2)
        object.__setattr__(self, "derived", self.scale + 1)


def test_dataclasses_enums_and_named_tuples_register_without_functions():
    value = {Mode.READ: Config(Mode.READ | Mode.WRITE, Point(torch.ones(2), 2))}
    with pytest.raises(UnsupportedTypeError, match=r"Mode.*register_type"):
        Memory({"a": value}).resume({"a": {}})
    for cls in (Mode, Point, Config):
        register_type(cls)
    assert_same(Memory({"a": value}).resume({"a": {}})["a"], value)


def test_decode_sees_the_loaded_tensors():
    class Box:
        def __init__(self, items):
            self.items = items

    register_type(Box, lambda box: torch.tensor(box.items), lambda saved: Box(saved.tolist()))
    assert Memory({"a": [Box([1, 2])]}).load()["a"][0].items == [1, 2]


def test_an_unregistered_type_loads_in_its_encoded_form_and_does_not_resume():
    register_type(Point)
    saved = Memory({"w": torch.ones(1), "p": Point(1, 2)})
    registry.BY_NAME.clear()
    assert saved.load()["p"] == {"x": 1, "y": 2}
    fresh = {"w": torch.zeros(1), "p": None}
    with pytest.raises(UnsupportedTypeError, match=r"'p'.*Point.*register_type"):
        saved.resume(fresh)
    assert fresh["w"] == 0


def test_a_changed_dataclass_takes_defaults_and_raises_without_one():
    register_type(old := dataclasses.make_dataclass("Old", ["a"]), name="settings")
    saved = Memory({"x": old(1)})
    register_type(new := dataclasses.make_dataclass("New", ["a", ("b", int, 2)]), name="settings")
    assert saved.load()["x"] == new(1, 2)
    register_type(dataclasses.make_dataclass("Newer", ["a", "c"]), name="settings")
    with pytest.raises(StateMismatchError, match="'c'"):
        saved.load()


@pytest.mark.parametrize(
    "args", [(dict, dict, dict), (Subclass,), (Subclass, dict), (Point(1, 2),)]
)
def test_a_wrong_registration_is_refused(args):
    with pytest.raises(ConfigError):
        register_type(*args)


@pytest.mark.parametrize("objs", [nn.Linear(1, 1), torch.ones(1), "model", None, {1: 2}])
def test_objs_must_be_a_mapping_by_name_or_a_list(objs):
    with pytest.raises(ConfigError, match="objs"):
        Memory(objs)


def test_a_list_is_named_by_position():
    saved = Memory([torch.ones(1), 5])
    assert saved.resume([torch.zeros(1), 0], strict=[1]) == [1, 5]
    assert saved.load(keys=[1]) == {"1": 5}


def test_immutable_objs_work_until_a_value_would_be_replaced():
    saved, weight = Memory({"0": torch.ones(1), "1": 5}), torch.zeros(1)
    for objs in ((weight, 0), MappingProxyType({"0": weight, "1": 0})):
        with pytest.raises(ConfigError, match="'1' is a plain value"):
            saved.resume(objs)
    assert weight == 0
    saved.resume((weight,))
    assert weight == 1


def test_load_names_the_objects_that_are_there():
    with pytest.raises(StateMismatchError, match=r"'modle'.*'model'"):
        Memory({"model": 1}).load(keys=["modle"])


def test_a_bytearray_may_grow_while_its_save_is_under_way():
    data = bytearray(100_000)
    saved = Memory({"data": data})
    data.extend(b"more")
    assert saved.load()["data"] == bytearray(100_000)
