"""Keys that differ between ranks: their union is saved, and each goes to the ranks that hold it."""

import json

import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, Sharded, StateMismatchError
from tests.state.compare import assert_same
from tests.state.handlers.test_state_dicts import Holder
from tests.support.threads import run_threads
from tests.support.wrappers import CachingWrapper, StrictWrapper, Wrapper, layers


def save(run, *ranks):
    return run_threads(len(ranks), lambda at: CheckpointManager(run).save(ranks[at]))


def resume(run, *ranks, **options):
    return run_threads(len(ranks), lambda at: CheckpointManager(run).resume(ranks[at], **options))


def requires(run):
    return json.loads((run / "checkpoint.0/manifest.json").read_bytes()).get("requires")


@pytest.mark.parametrize("wrap", [StrictWrapper, CachingWrapper, nn.Module.state_dict])
@pytest.mark.parametrize(
    ("saved", "resumed"),
    [(["ab", "cd"], ["d", "a", "cb"]), (["abcd"], ["ab", "cd"]), (["a", "bcd"], ["abcd"])],
)
def test_stages_get_their_own_keys_on_any_layout_and_read_no_others(tmp_path, wrap, saved, resumed):
    save(tmp_path, *({"model": wrap(layers(names, width=256))} for names in saved))
    fresh = [layers(names, seed=1, width=256) for names in resumed]
    records = resume(tmp_path, *({"model": wrap(model)} for model in fresh))
    for names, model, record in zip(resumed, fresh, records, strict=True):
        assert_same(model.state_dict(), layers(names, width=256).state_dict())
        assert record.stats.bytes_read < (len(names) + 0.7) / 4 * record.nbytes
    assert_same(dict(ckptmgr.load(tmp_path)["model"]), dict(layers("abcd", 0, 256).state_dict()))


def test_only_a_union_needs_format_2(tmp_path):
    save(tmp_path / "same", {"x": Holder(a=1)}, {"x": Holder(a=1)})
    save(tmp_path / "union", {"x": Holder(a=1)}, {"x": Holder(b=1)})
    assert (requires(tmp_path / "same"), requires(tmp_path / "union")) == (None, ["key_unions"])


def test_a_key_that_no_rank_holds_reaches_all_and_so_does_a_replicated_one(tmp_path):
    save(
        tmp_path,
        *({"x": Holder(all=1, own={at: at, "lazy": 5}, **{f"r{at}": at})} for at in (0, 1)),
    )
    fresh = [Holder(all=0, own={1: None}, r0=None), Holder(own={})]
    resume(tmp_path, *({"x": holder} for holder in fresh))
    assert fresh[0].state == {"all": 1, "own": {0: 0, 1: 1, "lazy": 5}, "r0": 0, "r1": 1}
    assert fresh[1].state == {"all": 1, "own": {0: 0, "lazy": 5}, "r1": 1}


def test_a_key_that_was_saved_sharded_goes_only_to_its_holders(tmp_path):
    def half(at):
        return Holder(n=1, w={"value": Sharded(torch.full((1,), at + 1.0), shape=[2], offset=[at])})

    save(tmp_path, {"x": half(0)}, {"x": half(1)})
    fresh = [Holder(), Holder(w={"value": torch.zeros(2)})]
    resume(tmp_path, *({"x": holder} for holder in fresh))
    assert fresh[0].state == {"n": 1}
    assert fresh[1].state["w"]["value"].tolist() == [1, 2]


def test_stages_that_were_saved_as_modules_resume_into_wrappers_and_back(tmp_path):
    for run, before, after in [("a", None, StrictWrapper), ("b", Wrapper, None)]:
        stages, fresh = [layers("a"), layers("b")], [layers("b", 1), layers("a", 1)]
        save(tmp_path / run, *({"m": before(model) if before else model} for model in stages))
        resume(tmp_path / run, *({"m": after(model) if after else model} for model in fresh))
        assert_same(fresh[0].state_dict(), stages[1].state_dict())


def test_a_stage_with_a_new_layer_raises_on_all_ranks_before_any_change(tmp_path):
    save(tmp_path, {"m": Wrapper(layers("a"))}, {"m": Wrapper(layers("b"))})
    fresh = [layers("a", 1), layers("bc", 1)]

    def resumes(rank):
        with pytest.raises(StateMismatchError, match=r"'c.weight'.*Nothing was changed"):
            CheckpointManager(tmp_path).resume({"m": Wrapper(fresh[rank])})

    run_threads(2, resumes)
    assert_same(fresh[0].state_dict(), layers("a", 1).state_dict())


def test_a_replicated_key_that_another_rank_holds_is_not_left_over(tmp_path):
    save(tmp_path, {"x": Holder(step_a=torch.ones(1), step_b=1)})
    fresh = [Holder(step_a=0), Holder(step_b=0, new=nn.Parameter(torch.ones(1)))]
    with pytest.raises(StateMismatchError, match=r"'new'.*Nothing was changed"):
        resume(tmp_path, *({"x": holder} for holder in fresh))
    assert fresh[0].state == {"step_a": 0}


class RankLoader(StatefulDataLoader):
    def __init__(self, rank):
        super().__init__(range(rank * 100, rank * 100 + 9))
        self.key = f"dp_rank_{rank}"

    def state_dict(self):
        return {self.key: super().state_dict(), "world_size": 2}

    def load_state_dict(self, state):
        assert state.keys() == {self.key, "world_size"}
        super().load_state_dict(state[self.key])


def test_a_loader_finds_the_key_of_its_data_rank(tmp_path):
    loaders = [RankLoader(0), RankLoader(0), RankLoader(1)]
    for loader, batches in zip(loaders, (1, 1, 3), strict=True):
        list(zip(range(batches), loader, strict=False))
    save(tmp_path, *({"loader": loader} for loader in loaders))
    fresh = [RankLoader(1), RankLoader(0)]
    resume(tmp_path, *({"loader": loader} for loader in fresh))
    assert [next(iter(loader)).item() for loader in fresh] == [103, 1]


def test_the_buffers_behind_a_wrapper_are_the_lowest_ranks(tmp_path):
    models = [nn.BatchNorm1d(2), nn.BatchNorm1d(2)]
    models[1].running_mean.fill_(1)
    save(tmp_path, *({"m": Wrapper(model)} for model in models))
    assert not ckptmgr.load(tmp_path)["m"]["running_mean"].any()


def test_groups_that_name_their_parameters_join_only_if_their_options_agree(tmp_path):
    def groups(*pairs):
        return {"o": {"param_groups": [{"lr": lr, "params": list(names)} for lr, names in pairs]}}

    save(tmp_path, groups((1, "a"), (2, "b")), groups((1, "c"), (3, "d")))
    assert ckptmgr.load(tmp_path) == groups((1, "ac"), (2, "b"), (3, "d"))
    with pytest.raises(StateMismatchError, match="param_groups/0/lr"):
        save(tmp_path, groups((1, "a")), groups((2, "a")))


@pytest.mark.parametrize(("states", "asks"), [((1, 2), False), ((torch.ones(1), None), True)])
def test_all_ranks_ask_a_per_rank_object_for_its_state_or_none_does(tmp_path, states, asks):
    class Asked(Holder):
        was_asked = False

        def state_dict(self):
            self.was_asked = True
            return self.state

    save(tmp_path, *({"x": PerRank(Holder(at=state))} for state in states))
    fresh = [Asked(), Asked()]
    resume(tmp_path, *({"x": PerRank(each)} for each in fresh))
    assert [each.was_asked for each in fresh] == [asks] * 2


def test_all_ranks_call_their_objects_in_one_order(tmp_path):
    calls = [[], []]

    class Logged(Holder):
        def state_dict(self):
            calls[self.rank].append(("state_dict", self.name))
            return {"w": torch.ones(1)}

        def load_state_dict(self, state):
            calls[self.rank].append(("load_state_dict", self.name))

    def make(rank, name):
        if name == "m":
            value = nn.Linear(1, 1, bias=False)
            nn.init.ones_(value.weight)
            value.register_state_dict_pre_hook(lambda *_: calls[rank].append(("state_dict", name)))
            return value
        value = Logged()
        value.rank, value.name = rank, name
        return value

    def objs(rank):
        order = slice(None, None, -1 if rank else 1)
        nested = {name: make(rank, name) for name in "xym"[order]}
        return {name: nested if name == "n" else make(rank, name) for name in "banm"[order]}

    save(tmp_path, objs(0), objs(1))
    resume(tmp_path, objs(0), objs(1))
    assert calls[0] == calls[1]
    assert [name for call, name in calls[0] if call == "load_state_dict"] == list("xyba")
