import signal
import threading
import time
import weakref
from functools import partial

import pytest

from ckptmgr_aio import pool as pool_module
from ckptmgr_aio.pool import Pool, run_all, settle
from tests.support.aio import succeeds_in_fork


@pytest.fixture
def pool():
    pool = Pool(8, "test-pool")
    yield pool
    pool.close()


def pool_threads():
    return [thread for thread in threading.enumerate() if thread.name == "test-pool"]


def test_a_future_gets_the_result_or_the_error(pool):
    assert pool.submit(pow, 2, 5).result() == 32
    with pytest.raises(ZeroDivisionError):
        pool.submit(divmod, 1, 0).result()


def test_close_finishes_the_work_and_ends_the_threads(pool):
    futures = [pool.submit(time.sleep, 0.005) for _ in range(20)]
    pool.close()
    assert all(future.done() for future in futures)
    assert not pool_threads()
    assert pool.submit(int, "7").result() == 7


def test_idle_threads_end_by_themselves(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "IDLE_SECONDS", 0.01)
    thread = pool.submit(threading.current_thread).result()
    thread.join(30)
    assert not thread.is_alive()
    assert pool.submit(int).result(30) == 0


def test_an_idle_thread_keeps_no_argument_alive(pool):
    argument, freed = threading.Event(), threading.Event()
    weakref.finalize(argument, freed.set)
    pool.submit(id, argument).result()
    del argument
    assert freed.wait(10)


def test_work_runs_on_the_caller_when_no_thread_can_start(pool, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run_all(pool, [threading.get_ident] * 4, limit=4) == [threading.get_ident()] * 4


def test_a_forked_child_gets_threads_of_its_own(pool):
    pool.submit(int).result()
    assert succeeds_in_fork(lambda: pool.submit(int).result(30))


def test_run_all_keeps_the_order_and_uses_exactly_the_limit(pool):
    together, threads = threading.Barrier(3), set()

    def job(number):
        threads.add(threading.get_ident())
        together.wait(30)
        return number

    assert run_all(pool, [partial(job, n) for n in range(12)], limit=3) == list(range(12))
    assert len(threads) == 3


def test_run_all_nests_on_a_pool_that_is_full():
    pool = Pool(1, "test-pool")
    inner = partial(run_all, pool, [int] * 3, limit=3)
    assert run_all(pool, [inner] * 3, limit=3) == [[0] * 3] * 3
    pool.close()


def test_after_a_failure_running_jobs_finish_and_no_new_one_starts(pool):
    both, events = threading.Barrier(2, timeout=30), []

    def slow():
        both.wait()
        time.sleep(0.2)
        events.append("slow")

    def failing():
        both.wait()
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        run_all(pool, [slow, failing, lambda: events.append("late")], limit=2)
    assert events == ["slow"]


@pytest.mark.parametrize("waiter", ["run_all", "settle"])
def test_ctrl_c_is_raised_only_when_nothing_runs(pool, waiter):
    main, both, finished = threading.get_ident(), threading.Barrier(2), []

    def job():
        both.wait(30)
        if threading.get_ident() != main:
            time.sleep(0.2)
            signal.pthread_kill(main, signal.SIGINT)
            time.sleep(0.1)
            finished.append(True)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            if waiter == "run_all":
                run_all(pool, [job, job], limit=2)
            else:
                future = pool.submit(job)
                job()
                settle([future])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert finished
