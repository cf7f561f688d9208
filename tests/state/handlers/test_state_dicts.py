"""Objects with a state dict, objects that write files, and random generators."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch

from ckptmgr import PerRank, RNGState, StateMismatchError, UnsupportedTypeError
from tests.state.compare import assert_same
from tests.state.handlers.test_optimizers import setup
from tests.state.memory import Memory


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_live_tensors_of_a_state_dict_are_filled_where_they_fit():
    saved = {
        "fits": torch.ones(2),
        "grown": torch.ones(5),
        "cast": torch.ones(1),
        "new": [torch.ones(1)],
    }
    fits = torch.zeros(2)
    fresh = Holder(fits=fits, grown=torch.empty(0), cast=torch.zeros(1).double(), stale=1)
    Memory({"x": Holder(**saved)}).resume({"x": fresh})
    assert_same(fresh.state, saved)
    assert fresh.state["fits"] is fits


def test_a_fresh_object_may_alias_its_own_tensors_or_the_models():
    model, fresh_model, zeros = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.zeros(2)
    saved = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "average": torch.ones(2, 2)}
    fresh = Holder(a=zeros, b=zeros, average=fresh_model.weight.detach())
    Memory({"x": Holder(**saved), "m": model}).resume({"x": fresh, "m": fresh_model})
    assert_same(fresh.state, saved)
    assert torch.equal(fresh_model.weight, model.weight)


def test_a_fresh_object_need_not_have_a_state_yet():
    fresh = Holder()
    del fresh.state
    Memory({"x": Holder(a=torch.ones(1))}).resume({"x": fresh})
    assert fresh.state == {"a": 1}


def test_a_generator_within_a_state_dict_is_a_generator_again():
    generator, fresh = np.random.default_rng(), Holder()
    Memory({"x": Holder(rng=generator)}).resume({"x": fresh})
    assert fresh.state["rng"].random() == generator.random()


class Files:
    def __init__(self, files=None):
        self.files = files

    def serialize(self, folder):
        (folder / "empty").mkdir()
        for name, data in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    def deserialize(self, folder):
        self.has_empty_folder = (folder / "empty").is_dir()
        found = [path for path in folder.rglob("*") if path.is_file()]
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_objects_that_write_files_get_their_own_back(manager):
    names = ["a", "A", "a/b", "..", "", "a.00000"]
    objs = {name: Files({"x/y.bin": name.encode(), "z": b""}) for name in names}
    manager.save(objs | {"none": {"at": Files({})}, "own": PerRank(Files({"r": b"0"}))})
    fresh = {name: Files() for name in names} | {"none": {"at": Files()}, "own": PerRank(Files())}
    manager.resume(fresh)
    assert fresh["none"]["at"].has_empty_folder
    assert all(fresh[name].files == objs[name].files for name in names)
    assert (fresh["none"]["at"].files, fresh["own"].value.files) == ({}, {"r": b"0"})
    assert manager.load(keys=["a", "own"]) == {"a": objs["a"].files, "own": [{"r": b"0"}]}


def test_a_link_is_saved_as_what_it_led_to_at_the_call(manager, tmp_path):
    class Linker(Files):
        def serialize(self, folder):
            (folder / "link").symlink_to(tmp_path / "vocabulary")

    (tmp_path / "vocabulary").write_bytes(b"old")
    future = manager.save_async({"x": Linker()})
    (tmp_path / "vocabulary").write_bytes(b"new")
    future.result()
    assert manager.load() == {"x": {"link": b"old"}}


def test_a_file_name_that_no_store_can_hold_is_refused():
    with pytest.raises(UnsupportedTypeError, match="serialize of 'x'"):
        Memory({"x": Files({"a\nb": b""})})


def test_nothing_is_serialized_if_a_later_value_is_refused():
    with pytest.raises(UnsupportedTypeError, match="'bad'"):
        Memory({"x": Files(None), "bad": object()})


KINDS = [lambda: Files({}), Holder, RNGState, random.Random, lambda: torch.nn.Linear(1, 1)]


@pytest.mark.parametrize(
    ("saved", "live"),
    [(a, b) for a in [*KINDS, int] for b in KINDS if a is not b and (a, b) != (KINDS[4], Holder)],
)
def test_an_object_of_another_kind_raises_before_anything_changes(saved, live):
    with pytest.raises(StateMismatchError, match="'x'"):
        Memory({"x": saved()}).resume({"x": live()}, strict=False)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.randn(1, generator=g)),
        (np.random.default_rng, lambda g: g.normal()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
        (np.random.RandomState, lambda g: g.normal()),
        (np.random.SFC64, lambda g: g.random_raw()),
        (random.Random, lambda g: g.gauss(0, 1)),
    ],
)
def test_generators_are_set_in_place(make, draw):
    generator, fresh = make(1), make(2)
    draw(generator)
    Memory({"g": generator}).resume({"g": fresh})
    assert [draw(fresh) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_a_generator_of_another_algorithm_raises():
    with pytest.raises(StateMismatchError, match="'g'"):
        Memory({"g": np.random.default_rng()}).resume({"g": np.random.Generator(np.random.SFC64())})


def draw_globals():
    on_gpu = torch.rand(1, device="cuda").item() if torch.cuda.is_available() else None
    return random.gauss(0, 1), np.random.normal(), torch.rand(1).item(), on_gpu


class Drawing(Holder):
    def state_dict(self):
        return {"drawn": draw_globals()}

    def load_state_dict(self, state):
        draw_globals()


def test_the_global_generators_are_read_last_and_set_last(manager):
    objs = {"rng": RNGState(), "x": Drawing()}
    manager.save(objs)
    wanted = draw_globals()
    manager.resume(objs)
    assert draw_globals() == wanted


def test_the_global_generators_need_no_tensor():
    assert Memory({"rng": RNGState()}).captured.tensors == []


def test_neither_a_save_nor_a_resume_leaves_a_cycle_that_holds_memory():
    objs = setup(steps=1) | {"files": Files({}), "holder": Holder(a=torch.ones(1)), "n": PerRank(1)}
    saved, watched = Memory(objs), weakref.ref(objs["holder"])
    gc.disable()
    try:
        Memory(objs)
        saved.resume(objs)
        del objs
        assert watched() is None
    finally:
        gc.enable()
