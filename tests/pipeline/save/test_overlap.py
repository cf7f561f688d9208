import threading

import pytest
import torch

from ckptmgr import CheckpointManager, StateMismatchError, StorageError
from ckptmgr.pipeline.save.snapshot import Snapshot
from tests.support.training import assert_same, backward, make_objs, state_of, train


@pytest.fixture
def copy(gate_at):
    """A gate before the background copy."""
    return gate_at(Snapshot, "copy_rest")


def test_step_waits_for_the_copy_and_all_else_is_copied_at_once(tmp_path, copy):
    objs = train(make_objs()) | {"ema": {"w": torch.ones(3)}}
    expected = state_of(objs)
    with CheckpointManager(tmp_path) as manager:
        manager.save_async(objs, overlap=True)
        backward(objs)  # It moves BatchNorm's buffers.
        objs["ema"]["w"].zero_()
        step = threading.Thread(target=objs["optimizer"].step)
        step.start()
        step.join(0.2)
        assert step.is_alive()
        copy.open()
        step.join()
        train(objs, 2)
        assert_same(manager.load(), expected)
    assert not objs["optimizer"]._optimizer_step_pre_hooks


@pytest.mark.parametrize("victim", ["0.weight", "exp_avg"])
def test_an_early_change_fails_the_save_and_commits_nothing(tmp_path, copy, victim):
    objs = train(make_objs())
    weight = objs["model"][0].weight
    manager = CheckpointManager(tmp_path)
    future = manager.save_async(objs, overlap=True)
    with torch.no_grad():
        objs["optimizer"].state[weight].get(victim, weight).mul_(2)
    copy.open()
    with pytest.raises(StateMismatchError, match=victim):
        future.result()
    assert manager.list() == [] and not list(tmp_path.rglob("*.safetensors"))
    assert manager.save_async(train(objs), overlap=True).result() == manager.latest()


def test_the_optimizers_in_a_container_are_guarded_too(tmp_path, copy):
    inner = train(make_objs())["optimizer"]

    class Container:
        def __init__(self):
            self.optimizers, self.param_groups = [inner], []

        def state_dict(self):
            return inner.state_dict()["state"]

        def load_state_dict(self, state):
            raise AssertionError("nothing is loaded")

    future = CheckpointManager(tmp_path).save_async({"optimizer": Container()}, overlap=True)
    next(iter(inner.state.values()))["exp_avg"].mul_(2)
    copy.open()
    with pytest.raises(StateMismatchError, match="exp_avg"):
        future.result()


def test_a_parameter_that_gets_other_data_is_saved_as_it_was(tmp_path, copy):
    objs = train(make_objs())
    expected = state_of(objs)
    with CheckpointManager(tmp_path) as manager:
        manager.save_async(objs, overlap=True)
        objs["model"][0].weight.data = torch.zeros(16, 8)
        copy.open()
        assert_same(manager.load(), expected)


def test_a_change_after_the_step_is_no_early_change(tmp_path, writes):
    objs = train(make_objs())
    with CheckpointManager(tmp_path) as manager:
        future = manager.save_async(objs, overlap=True)
        train(objs)
        with torch.no_grad():
            objs["model"][0].weight.clamp_(-0.1, 0.1)
        writes.open()
        assert future.result().number == 0


def test_training_with_an_overlapped_save_at_every_step_saves_every_step_exactly(tmp_path):
    objs, expected = make_objs(width=4096), []
    with CheckpointManager(tmp_path) as manager:
        for _ in range(5):
            expected.append(state_of(train(objs)))
            manager.save_async(objs, overlap=True)
        train(objs)
        assert_same([manager.load(number) for number in range(5)], expected)


def test_a_copy_that_fails_does_not_hold_step_forever(tmp_path, monkeypatch):
    def broken(self):
        raise StorageError("no memory")

    monkeypatch.setattr(Snapshot, "copy_rest", broken)
    objs, manager = train(make_objs()), CheckpointManager(tmp_path)
    manager.save_async(objs, overlap=True)
    train(objs)
    with pytest.raises(StorageError, match="no memory"):
        manager.wait()
