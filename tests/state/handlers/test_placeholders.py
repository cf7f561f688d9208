"""What cannot be saved or resumed rightly is refused. DeepSpeed is stood in for by its marks."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ckptmgr import CheckpointError, StateMismatchError, UnsupportedTypeError
from tests.state.memory import Memory


def at_stage_3(gathered=False):
    model = nn.Linear(2, 2)
    for at, parameter in enumerate(model.parameters()):
        parameter.ds_id, parameter.ds_shape = at, parameter.shape
        parameter.data = parameter.data if gathered else torch.empty(0)
    return model


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_partitioned_weights_are_saved_only_while_gathered(form):
    model = at_stage_3()
    with pytest.raises(UnsupportedTypeError, match=r"'model/weight'.*GatheredParameters"):
        Memory({"model": form(model)}, allow_pickle=True)
    assert Memory({"model": form(at_stage_3(True))}).load()["model"]["weight"].shape == (2, 2)
    assert Memory({"weight": torch.empty(0)}).load()["weight"].shape == (0,)


class Engine(nn.Sequential):
    def zero_optimization_stage(self):
        return 2


def with_a_copy():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].weight._hp_mapping = None  # on a rank that has no part of the copy
    return model


@pytest.mark.parametrize(
    "make", [with_a_copy, lambda: Engine(nn.Linear(2, 2)), lambda: nn.Sequential(at_stage_3())]
)
def test_a_resume_that_deepspeed_would_undo_is_refused(make):
    with pytest.raises(UnsupportedTypeError, match=r"before deepspeed\.initialize"):
        Memory({"model": nn.Sequential(nn.Linear(2, 2))}).resume({"model": make()}, strict=False)


@pytest.mark.parametrize("left", [0, 64])
@pytest.mark.parametrize("index", [slice(512, None), slice(1, None, 2)])
def test_a_view_of_freed_storage_is_neither_saved_nor_filled(left, index):
    flat = torch.ones(1024)
    objs = {"w": flat[index]}
    saved = Memory(objs)
    flat.untyped_storage().resize_(left)
    for attempt in (Memory, saved.resume):
        with pytest.raises(CheckpointError, match=r"'w'.*freed"):
            attempt(objs)


def test_a_fake_tensor_is_not_pickled():
    from torch._subclasses import FakeTensorMode

    with pytest.raises(UnsupportedTypeError, match="no values"):
        Memory({"w": FakeTensorMode().from_tensor(torch.ones(2))}, allow_pickle=True)


def test_a_plain_loader_points_to_the_stateful_one():
    from torchdata.stateful_dataloader import StatefulDataLoader

    for loader in (DataLoader(range(4)), iter(DataLoader(range(4)))):
        with pytest.raises(UnsupportedTypeError, match="StatefulDataLoader"):
            Memory({"loader": loader})
    with pytest.raises(StateMismatchError, match="StatefulDataLoader"):
        Memory({"loader": StatefulDataLoader(range(4))}).resume({"loader": DataLoader(range(4))})


def test_a_module_warns_only_of_the_keys_that_it_has_not_taken(caplog):
    class Scaled(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.shared, self.copied = torch.tensor(value), value

        def _save_to_state_dict(self, state, prefix, keep_vars):
            state |= {"shared": self.shared, "copied": torch.tensor(self.copied)}

    assert Memory({"m": Scaled(1)}).resume({"m": Scaled(0)})["m"].shared == 1
    assert "gives the keys 'copied', but" in caplog.text


def test_parameters_that_the_optimizer_lacks_point_to_add_param_group():
    def build(*more):
        model = nn.Linear(1, 1)
        groups = [{"params": [getattr(model, name)]} for name in ("weight", *more)]
        return {"model": model, "optimizer": torch.optim.SGD(groups)}

    with pytest.raises(StateMismatchError, match=r"model/bias.*add_param_group") as raised:
        Memory(build("bias")).resume(build())
    assert "strict=False" not in str(raised.value)
