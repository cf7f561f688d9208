"""`PerRank` with a key, the placements that it records, and what its `on_resize` leaves out."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ckptmgr
from ckptmgr import ConfigError, PerRank, RNGState, Sharded, StateMismatchError
from tests.state.handlers.test_dtensors import as_rank
from tests.state.handlers.test_state_dicts import Files, Holder
from tests.state.memory import Memory
from tests.state.test_routing import requires, resume, save


def keyed(key, at, **options):
    value = {"h": Holder(at=at, seen=torch.full((3,), at)), "f": Files({"f": bytes([at])})}
    return {"x": PerRank(value, key=key, **options)}


@pytest.mark.parametrize("keys", [(0, 1), ("a", "b/c"), ((0, "a"), (0, "b"))])
def test_each_key_has_one_copy_and_finds_it_on_any_ranks(tmp_path, keys):
    save(tmp_path, *(keyed(keys[at], at) for at in (0, 0, 1, 1)))
    fresh = [keyed(keys[at], 9) for at in (1, 0, 1)]
    resume(tmp_path, *fresh)
    for at, objs in zip((1, 0, 1), fresh, strict=True):
        state = objs["x"].value["h"].state
        assert (state["at"], state["seen"].tolist()) == (at, [at] * 3)
        assert objs["x"].value["f"].files == {"f": bytes([at])}
    assert {key: own["h"]["at"] for key, own in ckptmgr.load(tmp_path)["x"].items()} == {
        keys[0]: 0,
        keys[1]: 1,
    }
    assert requires(tmp_path) == ["keyed_values"]


def test_ranks_with_one_key_must_agree(tmp_path):
    with pytest.raises(StateMismatchError, match="'x/0' differs"):
        save(tmp_path, {"x": PerRank(1, key=0)}, {"x": PerRank(2, key=0)})


def test_other_keys_follow_on_resize(tmp_path, caplog):
    save(tmp_path, {"n": PerRank(1, key=0)}, {"n": PerRank(2, key=1)})

    def values(*keys, **options):
        fresh = [{"n": PerRank(0, key=key, **options)} for key in keys]
        resume(tmp_path, *fresh)
        return [objs["n"].value for objs in fresh]

    assert values(1, 0, on_resize=pytest.fail) == [2, 1]
    assert not caplog.text
    with pytest.raises(StateMismatchError, match=r"keys 0, 1, but not for 2.*on_resize"):
        values(2)
    assert values(0, 1, 2, on_resize="keep") == [1, 2, 0]
    assert values(0, 1, 2, on_resize=lambda by_key: sum(by_key.values())) == [3, 3, 3]
    assert values(0, on_resize=lambda by_key: sum(by_key.values())) == [3]
    assert values(1) == [2]
    assert "no rank takes 0" in caplog.text


@pytest.mark.parametrize("live", [0, PerRank(0), Holder()])
def test_a_resume_without_the_key_says_to_pass_it(live):
    with pytest.raises(StateMismatchError, match=r"keys 'a'.*key="):
        Memory({"x": PerRank(Holder(), key="a")}).resume({"x": live})


def test_the_global_generators_may_have_a_key():
    saved = Memory(*[{"rng": PerRank(RNGState(), key=0)}] * 2)
    wanted = torch.rand(1)
    saved.resume({"rng": PerRank(RNGState(), key=0)})
    assert torch.rand(1) == wanted


def test_a_key_that_is_no_name_or_number_is_refused():
    with pytest.raises(ConfigError, match="key"):
        PerRank(1, key=0.5)


def test_another_part_of_the_same_shape_is_refused(manager):
    def part(offset):
        return {"w": PerRank(Holder(w=Sharded(torch.ones(2), shape=[4], offset=[offset])))}

    manager.save(part(0))
    manager.resume(part(0))
    with pytest.raises(StateMismatchError, match=r"at \[2\].*saved the part.*at \[0\]"):
        manager.resume(part(2))


def test_the_release_reads_past_a_placement(tmp_path, on_release):
    save(tmp_path, {"w": PerRank(Sharded(torch.ones(2), shape=[4], offset=[2]))})
    snippet = "import sys; print(ckptmgr.load(sys.argv[1])['w'][0].tolist())"
    assert on_release(snippet, tmp_path).strip() == "[1.0, 1.0]"


def test_optimizer_state_that_does_not_exist_yet_minds_the_placement():
    def make(dim):
        local = DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (2,)), [Shard(dim)])
        parameter = nn.Parameter(local)
        optimizer = torch.optim.SGD([parameter], momentum=0.9)
        return optimizer, parameter

    with as_rank(0, 2):
        optimizer, parameter = make(0)
        optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
        saved = Memory({"o": PerRank(optimizer), "w": PerRank(parameter)})
        saved.resume({"o": PerRank(make(0)[0])})
        with pytest.raises(StateMismatchError, match=r"Shard\(1\).*Shard\(0\)"):
            saved.resume({"w": PerRank(make(1)[1])})
        with pytest.raises(StateMismatchError, match="'o/state"):
            saved.resume({"o": PerRank(make(1)[0])})


def test_an_object_that_on_resize_leaves_out_is_a_mismatch_and_is_never_dropped(caplog):
    def objs(on_resize="raise"):
        return {"x": PerRank({"n": 0, "h": Holder(at=1)}, on_resize)}

    saved = Memory(objs(), objs())
    with pytest.raises(StateMismatchError, match="no state for 'x/h'"):
        saved.resume(objs(lambda states: {"n": 5}))
    value = saved.resume(objs(lambda states: {"n": 5}), strict=False)["x"].value
    assert (value["n"], value["h"].state) == (5, {"at": 1})
    assert "'x/h'" in caplog.text
    with pytest.raises(StateMismatchError, match="holds 'x/h'"):
        saved.resume(objs(lambda states: None), strict=False)
