"""`Trainable` stores what trains, and never resumes onto another base in silence."""

import pytest
import torch
from torch import nn

from ckptmgr import ConfigError, StateMismatchError, Trainable, export_checkpoint, restore
from tests.state.compare import assert_same


def adapted(seed=0):
    """The base follows from the seed, and the rest is new each time."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        base = [nn.Linear(4, 4).requires_grad_(False) for _ in range(2)]
    return nn.Sequential(*base, nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2))


def step(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    model(torch.randn(3, 4)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("wrap", [Trainable, lambda module: module])
def test_it_stores_buffers_and_trainable_parameters_and_resumes_them(manager, wrap):
    old, new = adapted(), adapted()
    step(old)
    manager.save({"model": Trainable(old)})
    assert {key[0] for key in manager.load()["model"]} == {"2", "3"}
    manager.resume({"model": wrap(new)})
    assert_same(new.state_dict(), old.state_dict())


def flipped():
    model = adapted()
    model[1].weight.view(torch.int32)[3, 1] ^= 1
    return model


def swapped():
    model = adapted()
    model[1].weight.copy_(model[1].weight.T.clone())
    return model


@pytest.mark.parametrize(
    "other", [lambda: adapted(1), flipped, swapped, lambda: adapted().double()]
)
def test_another_base_is_refused_and_nothing_changes(manager, other, caplog):
    old, new = adapted(), other()
    manager.save({"model": Trainable(old)})
    before = new[3].weight.clone()
    with pytest.raises(StateMismatchError, match="not the base that it was trained on"):
        manager.resume({"model": Trainable(new)})
    assert new[3].weight.equal(before)
    report = manager.resume({"model": Trainable(new)}, strict=False).report
    assert "model/1.weight" in report.missing
    assert new[3].weight.float().equal(old[3].weight) and "not the base" in caplog.text


@pytest.mark.parametrize("saves", [0, 1])
def test_a_save_raises_if_the_base_has_changed(manager, saves):
    model = adapted()
    objs = {"model": Trainable(model)}
    for _ in range(saves):
        manager.save(objs)
    model[0].weight.data[0, 0] += 1
    for save in manager.save, manager.save_async, manager.save:
        with pytest.raises(StateMismatchError, match=r"base of 'model' has changed at '0\.weight'"):
            save(objs)
    assert len(manager.list()) == saves


def test_a_layer_that_has_trained_is_stored_for_good_also_after_a_restart(manager):
    old, new, third = adapted(), adapted(), adapted()
    manager.save({"model": Trainable(old)})
    old[1].requires_grad_(True)
    step(old)
    old[1].requires_grad_(False)
    manager.save({"model": Trainable(old)})
    manager.resume({"model": Trainable(new)})
    manager.save({"model": Trainable(new)})
    manager.resume({"model": Trainable(third)})
    assert_same(third.state_dict(), old.state_dict())


def test_a_resume_of_an_older_checkpoint_notices_a_layer_that_has_trained_since(manager):
    model = adapted()
    objs = {"model": Trainable(model)}
    first = manager.save(objs)
    step(model.requires_grad_(True))
    with pytest.raises(StateMismatchError, match="not the base"):
        manager.resume(objs, first)


def test_a_whole_checkpoint_resumes_into_it_with_a_warning_of_the_new_base(manager, caplog):
    old, new = adapted(), adapted(1)
    manager.save({"model": old})
    objs = {"model": Trainable(new)}
    manager.resume(objs)
    assert "has replaced the base" in caplog.text
    manager.save(objs)
    manager.resume({"model": Trainable(adapted())})


def test_a_renamed_base_is_checked_under_its_new_name(manager):
    old = adapted()
    path, rename = manager.save({"model": Trainable(old)}).path, {"model": "model/0"}
    restore(path, {"model": Trainable(new := nn.Sequential(adapted()))}, rename=rename)
    assert new[0][3].weight.equal(old[3].weight)
    with pytest.raises(StateMismatchError, match=r"other values at '0\.1\.weight'"):
        restore(path, {"model": Trainable(nn.Sequential(flipped()))}, rename=rename)


def test_an_export_says_that_it_lacks_the_base(manager, tmp_path, caplog):
    export_checkpoint(manager.save({"model": Trainable(adapted())}).path, tmp_path / "a.pt")
    assert "lacks the 4 tensors of its base" in caplog.text


def test_it_takes_only_a_module():
    with pytest.raises(ConfigError, match="takes a module"):
        Trainable(adapted().state_dict())
