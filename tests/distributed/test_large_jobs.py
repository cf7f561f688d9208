"""What a job with many ranks asks of its stores, and what it tells of slow and stuck ranks."""

import socket
import threading
import time

import torch

from ckptmgr import CheckpointManager, SaveSchedule
from ckptmgr.distributed.collective import Collective
from ckptmgr.pipeline import context
from ckptmgr.pipeline.save.commit import Committer
from tests.support.crowd import Crowd, exchanges
from tests.support.threads import run_threads


def test_a_repeated_save_takes_each_rank_at_most_20_requests(tmp_path):
    crowd, managers = Crowd(3), [CheckpointManager(tmp_path) for _ in range(3)]
    for _ in range(2):
        requests = crowd.run(lambda rank: managers[rank].save({"w": torch.ones(4)}))
    assert [checkpoint.number for checkpoint in managers[0].list()] == [0, 1]
    assert all(0 < exchanges(own) <= 20 for own in requests[1:])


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
