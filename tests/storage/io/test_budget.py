import itertools
import threading

import pytest

from ckptmgr.config import MIB
from ckptmgr.storage.io.budget import Budget, capacity_for
from ckptmgr_aio.buffers import address_of
from tests.support.aio import is_interrupted


def waits_for(budget, nbytes, **extra):
    """Start a loan on another thread. The event is set once it was made."""
    granted = threading.Event()

    def borrow():
        with budget.take(nbytes, **extra):
            granted.set()

    threading.Thread(target=borrow, daemon=True).start()
    return granted


def test_a_buffer_is_aligned_and_used_again_for_a_similar_size():
    budget = Budget(8 * MIB)
    with budget.take(MIB + 100) as first:
        assert (len(first), address_of(first) % 4096) == (MIB + 100, 0)
    with budget.take(MIB + 5000) as second:
        assert second.obj is first.obj


@pytest.mark.parametrize(("nbytes", "extra"), [(MIB, 0), (0, MIB), (100 * MIB, 0)])
def test_a_loan_waits_until_it_fits_or_is_the_only_one(nbytes, extra):
    budget = Budget(2 * MIB)
    with budget.take(MIB, extra=1):
        granted = waits_for(budget, nbytes, extra=extra)
        assert not granted.wait(0.05)
    assert granted.wait(30)


def test_idle_buffers_make_way_for_a_new_loan():
    budget = Budget(2 * MIB)
    with budget.take(MIB) as first:
        pass
    with budget.take(0, extra=2 * MIB):
        pass
    with budget.take(MIB) as second:
        assert second.obj is not first.obj


def test_a_failure_gives_the_loan_back():
    budget = Budget(MIB)
    with pytest.raises(ZeroDivisionError), budget.take(MIB):
        raise ZeroDivisionError
    assert waits_for(budget, MIB).wait(30)


@pytest.mark.parametrize("nbytes", [MIB, MIB + 1, 32 * MIB + 4096, 300 * MIB - 1])
def test_rounding_wastes_little(nbytes):
    assert nbytes <= capacity_for(nbytes) <= nbytes * 1.07


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_loan_locks_no_other_thread_out():
    def borrow(budget):
        with budget.take(100):
            pass

    for stop in itertools.count():
        if not is_interrupted(stop, borrow, budget := Budget(8 * MIB)):
            break
        assert waits_for(budget, MIB).wait(30)
    assert stop > 10
