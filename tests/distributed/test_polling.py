"""The clock by which ranks time each other out."""

from itertools import islice
from types import SimpleNamespace

import pytest

from ckptmgr.distributed import polling


def test_a_pause_of_this_process_does_not_count_against_the_other_ranks(monkeypatch):
    times = iter([0, 0, 0.05, 0.1, 3600.1, 3600.15])
    clock = SimpleNamespace(monotonic=lambda: next(times), sleep=lambda seconds: None)
    monkeypatch.setattr(polling, "time", clock)
    *_, before, after, last = islice(polling.polling(), 5)
    assert (before, last - after) == pytest.approx((0.1, 0.05))
    assert after < 1
