import threading

import pytest

from ckptmgr_aio.cancel import Cancelled, CancelScope, check_cancelled, is_cancelled
from ckptmgr_aio.pool import Pool, run_all


def test_a_scope_holds_for_those_within_it_unless_they_are_shielded():
    def inner(**options):
        return CancelScope(bool, **options).run(is_cancelled)

    cancelled = CancelScope(lambda: True)
    assert cancelled.run(inner)
    assert not cancelled.run(lambda: inner(shield=True))
    with pytest.raises(Cancelled):
        cancelled.run(check_cancelled)
    assert not is_cancelled() and not inner()


def test_the_cause_is_raised_in_place_of_the_failures_that_follow():
    def request():
        assert is_cancelled()
        raise OSError("gave up")

    with pytest.raises(ZeroDivisionError):
        CancelScope(lambda: 1 / 0).run(request)
    with pytest.raises(OSError, match="gave up"):
        CancelScope(lambda: True).run(request)


def test_the_threads_of_run_all_inherit_the_scope_and_do_not_keep_it():
    pool, both = Pool(1, "test"), threading.Barrier(2, timeout=30)

    def job():
        both.wait()
        return is_cancelled()

    assert CancelScope(lambda: True).run(lambda: run_all(pool, [job, job], limit=2)) == [True] * 2
    assert not pool.submit(is_cancelled).result()
    pool.close()
