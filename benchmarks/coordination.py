"""What a large job asks of its TCPStore, counted in requests on the wire.

The ranks are threads, each with its own connections. Each runs the real `save` of a tiny state, or
the real `SaveSchedule`. To make them wait, one rank is held up.
"""

import os
import resource
import sys
import time
from unittest import mock

import torch

from ckptmgr import CheckpointManager, SaveSchedule
from ckptmgr.pipeline.save.commit import Committer
from tests.support.crowd import Crowd, exchanges

# The first seconds of a hold let the other ranks come to their wait.
SETTLE, COUNTED = 10, 10


def rate(crowd, function):
    """Requests a second of all ranks, while one rank's `function(rank, hold)` is in `hold()`."""
    ends = []

    def hold():
        if not ends:
            time.sleep(SETTLE + COUNTED)
            ends.append(time.monotonic())

    requests = crowd.run(lambda rank: function(rank, hold))
    return sum(0 <= ends[0] - r.time < COUNTED for own in requests for r in own) / COUNTED


def coordination(bench):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # torch asks the DNS for the name of each connection's address, only to log it, and each query
    # that is dropped costs 5 s. With this, glibc sends none.
    os.environ["RES_OPTIONS"] = "attempts:0"
    # Each thread that wants the GIL wakes this often, and there are thousands.
    sys.setswitchinterval(5)
    size = max(int(1024 * bench.scale), 4)
    crowd, state, write = Crowd(size), {"weight": torch.ones(4)}, Committer.write
    managers = [CheckpointManager(bench.folder / "run", progress=False) for _ in range(size)]

    def save(rank):
        managers[rank].save(state)

    def late(culprit):
        return rate(crowd, lambda rank, hold: (rank == culprit and hold(), save(rank)))

    def slow_write():
        holds = {}

        def held(committer, commit, *args, **options):
            if commit.collective.rank == 1:
                holds[1]()
            write(committer, commit, *args, **options)

        with mock.patch.object(Committer, "write", held):
            return rate(crowd, lambda rank, hold: (holds.setdefault(rank, hold), save(rank)))

    def train(rank, hold):
        with SaveSchedule(every_steps=100, signals=()) as schedule:
            schedule.due(1)
            if rank == 0:
                hold()
            save(rank)

    counts = {}
    for what in ("first save", "repeated save"):
        requests = crowd.run(save)
        own = [exchanges(each) for each in requests]
        counts[what] = [max(own[1:]), sum(own) / size, sum(map(len, requests)) / size]
    head = ["most of another rank", "for each rank, with rank 0's", "with heartbeats and looks"]
    bench.grid(f"Requests of {size:,} ranks", head, counts)
    for what, (most, mean, _) in counts.items():
        bench.figure(f"Requests for each rank, {what}", max(most, mean), at_most=20)
    for what, measure in {
        "for a rank that is late": lambda: late(1),
        "for a rank that writes": slow_write,
        "for rank 0, with a SaveSchedule": lambda: rate(crowd, train),
    }.items():
        bench.figure(f"Requests a second while {size:,} ranks wait {what}", measure(), at_most=2000)
