"""What a job with many ranks asks of its stores, and what it tells of slow and stuck ranks."""

import socket
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ckptmgr import CheckpointManager, CoordinationError, SaveSchedule, StateMismatchError
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.kv_store import KVStore
from ckptmgr.distributed.world import World
from ckptmgr.pipeline import context
from ckptmgr.pipeline.save.commit import Committer
from tests.support.crowd import Crowd, exchanges
from tests.support.threads import run_threads


class Stage:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_first_save_takes_each_rank_at_most_19_requests_and_a_repeated_one_15(tmp_path):
    crowd, managers = Crowd(3), [CheckpointManager(tmp_path) for _ in range(3)]
    for most in (19, 15):
        requests = crowd.run(lambda rank: managers[rank].save({"w": torch.ones(4)}))
        assert all(0 < exchanges(own) <= most for own in requests[1:])
    assert [checkpoint.number for checkpoint in managers[0].list()] == [0, 1]


def test_ranks_plan_anew_if_only_some_have_the_last_plan_whatever_else_differs(tmp_path):
    managers = [CheckpointManager(tmp_path) for _ in range(3)]

    def save(rank, w):
        # The ranks differ in their trees and in their specs, so rank 0 asks for both in full.
        return managers[rank].save({"x": Stage({"w": w, f"own{rank}": torch.tensor(rank)})})

    for fresh in (None, 2, 0, None):
        if fresh is not None:
            managers[fresh] = CheckpointManager(tmp_path)
        run_threads(3, lambda rank: save(rank, torch.ones(2)))
        found = {key: value.tolist() for key, value in managers[0].load()["x"].items()}
        assert found == {"w": [1, 1], "own0": 0, "own1": 1, "own2": 2}

    def differ(rank, size):
        with pytest.raises(StateMismatchError, match="differs between rank 0 and rank 1"):
            save(rank, torch.full((size,), float(rank)))

    for size in (2, 3):  # Under the last plan, and under a new one.
        run_threads(3, partial(differ, size=size))


def test_a_rank_does_not_join_a_call_that_it_or_another_has_given_up():
    store, entered = dist.HashStore(), []
    worlds = [World(rank, 3, KVStore(store, "")) for rank in range(3)]
    worlds[0].kv_store.put("open", b"first")  # As rank 0 does, which then hangs.
    for world in (worlds[1], worlds[1], worlds[2]):
        collective = Collective(world, "save", 0.05)
        with pytest.raises(CoordinationError, match="rank 0 did not call"), collective:
            pass
        entered.append(collective.id)
    assert entered == ["first", "", ""]


def test_a_rank_waits_for_an_answer_and_for_a_vote_without_polling():
    def on_rank(rank):
        with SaveSchedule(signals=()) as schedule:
            schedule.due(0)
            with Collective(context.find_world(None), "save", 60) as collective:
                collective.decide(lambda: time.sleep(0.5), None)

    requests = Crowd(2).run(on_rank)[1]
    for key, verbs in (("answer/2", ["wait", "compare_set"]), ("called", ["wait"])):
        made = [request.verb for request in requests if key in request.key]
        # A vote's listener looks again only if the other rank has closed first.
        assert made[: len(verbs)] == verbs and len(made) <= 3


def test_messages_of_any_size_reach_the_right_ranks_of_several_keys(monkeypatch):
    for module in ("collective", "rendezvous"):
        monkeypatch.setattr(f"ckptmgr.distributed.{module}.RANKS_PER_KEY", 2)
    size, got = 5, {}

    def message(rank):
        return bytes([rank]) * (9 << 20 if rank in (2, 3) else rank)

    def on_rank(rank):
        with Collective(context.find_world(None), "save", 60) as collective:
            gathered = collective.gather(message(rank), bytes)
            distinct = collective.gather_distinct(rank // 3, int)
            got[rank] = collective.scatter([len(each) for each in gathered], int)
            if rank == 0:
                assert gathered == [message(other) for other in range(size)]
                assert distinct == [([0, 1, 2], 0), ([3, 4], 1)]

    Crowd(size).run(on_rank)
    assert got == {rank: len(message(rank)) for rank in range(size)}


def test_rank_0s_event_names_the_slowest_rank(tmp_path, monkeypatch):
    publish, details, written = Committer.publish, {}, threading.Barrier(3)

    def rank_1_is_last(committer, commit, *args):
        written.wait()
        if commit.collective.rank == 1:
            time.sleep(0.5 + time.monotonic() - start)
        return publish(committer, commit, *args)

    def on_rank(rank):
        def note(event):
            details[rank] = event.detail

        with CheckpointManager(tmp_path, on_event=note) as manager:
            manager.save({"x": 1})

    monkeypatch.setattr(Committer, "publish", rank_1_is_last)
    start = time.monotonic()
    run_threads(3, on_rank)
    assert f"The slowest was rank 1 on {socket.gethostname()}," in details[0]
    assert details[1] == details[2] == f"Saved {tmp_path}/checkpoint.0"
