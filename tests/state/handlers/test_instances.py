"""Ordinary values that were never registered."""

import dataclasses
import enum
import io
from collections import OrderedDict, namedtuple

import pytest
import torch

from ckptmgr import StateMismatchError, UnsupportedTypeError, register_type
from tests.state.compare import assert_same
from tests.state.memory import Memory

Phase = enum.Enum("Phase", "WARM MAIN")
Best = namedtuple("Best", "step loss")


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARM
    best: Best | None = None
    weights: torch.Tensor = dataclasses.field(default_factory=lambda: torch.zeros(2))


def test_the_live_value_gives_its_class_and_those_of_its_fields_and_is_updated_in_place():
    saved, live = Progress(Phase.MAIN, Best(3, 0.5), torch.ones(2)), Progress()
    objs = Memory({"progress": saved}).resume({"progress": live})
    assert objs["progress"] is live
    assert_same(live, saved)


def test_a_class_may_come_from_elsewhere_in_the_objects():
    saved = {"seen": {Phase.MAIN: [Best(1, 2), Best(3, 4)]}, "phase": Phase.MAIN}
    fresh = {"seen": {}, "phase": Phase.WARM, "x": Best(0, 0)}
    assert_same(Memory(saved | {"x": Best(0, 0)}).resume(fresh), saved | {"x": Best(0, 0)})


def test_a_state_dict_gives_its_classes():
    class Tracker:
        step = loss = 0

        def state_dict(self):
            return {"best": Best(self.step, self.loss)}

        def load_state_dict(self, state):
            self.step = state["best"].step

    saved, fresh = Tracker(), Tracker()
    saved.step = 7
    assert Memory({"t": saved}).resume({"t": fresh})["t"].step == 7


def test_without_its_class_it_loads_in_its_encoded_form_and_resumes_once_registered():
    saved = Memory({"history": [Best(1, Phase.MAIN)]})
    assert saved.load() == {"history": [{"step": 1, "loss": "MAIN"}]}
    with pytest.raises(UnsupportedTypeError, match=r"Best.*register_type"):
        saved.resume({"history": [Phase.WARM]})
    register_type(Best, name="another name")
    assert_same(saved.resume({"history": [Phase.WARM]}), {"history": [Best(1, Phase.MAIN)]})


def test_a_module_within_a_dataclass_is_filled_and_never_dropped():
    Parts = dataclasses.make_dataclass("Parts", ["model"])
    saved, model = Parts(torch.nn.Linear(1, 1)), torch.nn.Linear(1, 1)
    assert Memory({"x": saved}).resume({"x": Parts(model)})["x"].model is model
    assert model.weight == saved.model.weight
    with pytest.raises(StateMismatchError, match="x/model"):
        Memory({"x": Best(1, 2)}).resume({"x": Parts(model)})


def test_a_dataclass_that_is_also_a_dict_is_refused():
    with pytest.raises(UnsupportedTypeError, match="Output"):
        Memory({"x": dataclasses.make_dataclass("Output", ["a"], bases=(OrderedDict,))(1)})


def test_a_pydantic_model_keeps_all_it_holds_and_is_not_validated_again():
    pydantic = pytest.importorskip("pydantic")

    class Run(pydantic.BaseModel, extra="allow"):
        lr: float = pydantic.Field(1.0, alias="rate")
        phase: Phase = Phase.WARM
        _seen: int = 0

        @pydantic.field_validator("lr")
        @classmethod
        def halve(cls, value):
            return value / 2

    saved, live = Run(rate=4, note="x"), Run()
    saved._seen = 5
    Memory({"run": saved}).resume({"run": live})
    assert live == saved
    assert (live.lr, live.note, live._seen, live.model_fields_set) == (2, "x", 5, {"lr", "note"})


@pytest.mark.parametrize("size", [3, 20000])
def test_a_stream_keeps_its_position_and_a_version_its_order(size):
    stream, live = io.BytesIO(b"a" * size), io.BytesIO(b"b" * 30000)
    stream.seek(2)
    saved = Memory({"stream": stream, "torch": torch.__version__})
    for objs in (saved.load(), saved.resume({"stream": live, "torch": ""})):
        assert (objs["stream"].getvalue(), objs["stream"].tell()) == (b"a" * size, 2)
        assert_same(objs["torch"], torch.__version__)
    assert live.getvalue() == b"a" * size


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_allow_pickle_pickles_what_loads_again_and_fails_the_save_for_the_rest():
    saved = Memory({"best": Best(1, 2)}, allow_pickle=True)
    assert_same(saved.load(allow_pickle=True)["best"], Best(1, 2))
    with pytest.raises(UnsupportedTypeError, match=r"'x/0'.*does not load again"):
        Memory({"x": [Unloadable()]}, allow_pickle=True)
    local = dataclasses.make_dataclass("Local", ["a"])  # pickle cannot find it
    assert Memory({"x": local(1)}, allow_pickle=True).resume({"x": local(0)})["x"].a == 1
