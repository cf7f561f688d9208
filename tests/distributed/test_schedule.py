import os
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ckptmgr import ConfigError, CoordinationError, SaveSchedule
from ckptmgr.distributed.kv_store import KVStore
from tests.support.processes import Died, run_process, run_ranks
from tests.support.threads import run_threads

HOUR = timedelta(hours=1)


def test_it_is_due_at_multiples_of_the_steps_also_when_steps_are_skipped():
    def due(steps):
        schedule = SaveSchedule(every_steps=4, signals=())
        return [step for step in steps if schedule.due(step)]

    assert due(range(10)) == [4, 8]
    assert due(range(9, 14)) == [12]
    assert due(range(0, 14, 3)) == [6, 9, 12]


def test_it_is_due_when_the_time_since_the_last_save_has_passed(monkeypatch):
    minutes = 0
    monkeypatch.setattr(time, "monotonic", lambda: minutes * 60.0)
    schedule, due = SaveSchedule(every_steps=100, every=HOUR, signals=()), []
    for minutes in range(10, 230, 10):
        if schedule.due(minutes):
            due.append(minutes)
    assert due == [60, 100, 160, 200]


def test_a_signal_makes_one_step_due_and_reaches_the_earlier_handler():
    seen = []
    previous = signal.signal(signal.SIGUSR1, handler := lambda number, frame: seen.append(number))
    with SaveSchedule(signals=[signal.SIGUSR1]) as schedule:
        assert not schedule.due(1)
        signal.raise_signal(signal.SIGUSR1)
        assert seen == [signal.SIGUSR1] and not schedule.preempted
        assert schedule.due(2) and schedule.due(2) and schedule.preempted
        assert not schedule.due(3) and schedule.preempted
    assert signal.signal(signal.SIGUSR1, previous) is handler


def _terminate_child():
    SaveSchedule()
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_can_still_be_terminated():
    assert run_process(_terminate_child) == -signal.SIGTERM


@pytest.mark.parametrize(
    "options",
    [{"every_steps": 0}, {"every": 60}, {"signals": signal.SIGTERM}, {"signals": [signal.SIGKILL]}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ConfigError):
        SaveSchedule(**options)


def test_another_thread_cannot_ask_for_signals():
    with pytest.raises(ConfigError, match="main thread"):
        run_threads(1, lambda rank: SaveSchedule())


def _set_clock(hours):
    """For the rest of this rank's process, schedules tell the time by calling `hours`."""
    clock = SimpleNamespace(monotonic=lambda: hours() * 3600)
    mock.patch("ckptmgr.distributed.schedule.time", clock).start()


def _loop(rank):
    due, hours = [], 0
    _set_clock(lambda: hours)
    with SaveSchedule(every=HOUR) as schedule:
        for step in range(100_000):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.002 * rank)
            hours += rank == 1 and step in (10, 20)
            if schedule.due(step):
                due.append((step, schedule.preempted))
                dist.barrier()
                if schedule.preempted:
                    return due
                if rank == 2 and len(due) == 2:
                    os.kill(os.getpid(), signal.SIGTERM)
    return None


def test_all_ranks_choose_the_same_steps_when_one_has_the_clock_and_another_the_signal():
    first, *others = run_ranks(3, _loop)
    assert others == [first] * 2
    assert [preempted for _, preempted in first] == [False, False, True]


def test_a_step_at_which_nothing_is_due_asks_nobody(monkeypatch):
    askers = set()
    for name in ("has", "put", "add"):
        real = getattr(KVStore, name)
        monkeypatch.setattr(
            KVStore, name, lambda *a, real=real: (askers.add(threading.get_ident()), real(*a))[1]
        )

    def loop(rank):
        with SaveSchedule(every_steps=10, every=HOUR, signals=()) as schedule:
            schedule.due(0)
            askers.discard(threading.get_ident())
            count = sum(schedule.due(step) for step in range(1, 1000))
            return count, threading.get_ident() in askers

    assert run_threads(2, loop) == [(99, False)] * 2


def _outlive(rank, closes):
    _set_clock(lambda: 0)
    dist.barrier()
    schedule = SaveSchedule(every=HOUR, timeout=timedelta(seconds=2))
    schedule.due(0)
    if rank == 1:
        return schedule.close() if closes else os._exit(0)
    with suppress(RuntimeError):
        dist.barrier()  # It fails once the other process has ended.
    _set_clock(lambda: 1)
    try:
        return schedule.due(1)
    except CoordinationError as error:
        return str(error)


def test_a_rank_that_has_finished_or_died_hangs_no_vote():
    assert run_ranks(2, _outlive, True)[0] is False
    assert "rank 1 did not answer" in run_ranks(2, _outlive, False)[0]


def test_a_step_counter_that_is_a_tensor_may_change_in_place():
    schedule, step = SaveSchedule(every_steps=2, signals=()), torch.tensor(0)
    assert [schedule.due(step.add_(1)) for _ in range(4)] == [False, True, False, True]
    with pytest.raises(ConfigError, match="integer"):
        schedule.due(None)


def _close_in_the_order_of_opening(witness):
    first, second = SaveSchedule(), SaveSchedule()
    first.close()
    signal.raise_signal(signal.SIGTERM)
    if second.due(1):
        witness.touch()
    second.close()
    signal.raise_signal(signal.SIGTERM)


def test_two_schedules_closed_in_any_order_leave_the_process_killable(tmp_path):
    result = run_process(_close_in_the_order_of_opening, tmp_path / "due")
    assert result == Died(-signal.SIGTERM) and (tmp_path / "due").exists()
