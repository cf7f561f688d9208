"""The user's code runs with the caller's grad mode, inference mode and garbage collection."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import PerRank, register_type
from tests.state.handlers.test_state_dicts import Files, Holder
from tests.state.memory import Memory


def modes(*_):
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), gc.isenabled()


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_every_kind_of_callback_sees_the_callers_modes(manager, mode):
    seen = []

    def note(result=None):
        seen.append(modes())
        return result

    class Own(Holder):
        def state_dict(self):
            return note({"w": torch.ones(1)})

        def load_state_dict(self, state):
            note()

    class OwnFiles(Files):
        def serialize(self, folder):
            note()

        def deserialize(self, folder):
            note()

    class Custom:
        pass

    register_type(Custom, encode=lambda _: note(1), decode=lambda _: note(Custom()))

    def objs():
        return {"a": Own(), "b": OwnFiles(), "c": Custom(), "d": PerRank(0, lambda _: note(1))}

    saved = Memory(objs(), objs())
    seen.clear()
    with mode():
        wanted = modes()
        manager.save(objs())
        saved.resume(objs())
    assert len(seen) == 9
    assert set(seen) == {wanted}


def test_the_hooks_of_a_module_see_the_callers_modes(manager):
    seen, model = [], nn.Linear(1, 1)
    model.register_state_dict_pre_hook(lambda *_: seen.append(modes()))
    model.register_load_state_dict_post_hook(lambda *_: seen.append(modes()))
    manager.save({"m": model})
    manager.resume({"m": model})
    assert seen == [(True, False, True)] * 3


class Modes:
    __getitem__ = modes

    def __len__(self):
        return 3


def test_a_loaders_workers_start_in_the_callers_modes():
    first, second = (StatefulDataLoader(Modes(), None, num_workers=1) for _ in range(2))
    next(iter(first))
    Memory({"loader": first}).resume({"loader": second})
    assert [tuple(item) for item in second] == [(True, False, True)] * 2


def test_a_load_that_writes_to_a_parameter_needs_no_no_grad_of_its_own():
    class Direct:
        def __init__(self, value):
            self.weight = nn.Parameter(torch.tensor([value]))

        def state_dict(self):
            return {"inner": {"w": self.weight.detach().clone()}}

        def load_state_dict(self, state):
            self.weight.copy_(state["inner"].pop("w"))

    assert Memory({"x": Direct(1.0)}).resume({"x": Direct(0.0)})["x"].weight.item() == 1
