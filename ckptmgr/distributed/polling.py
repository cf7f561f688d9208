"""How often ranks ask the store. The pauses grow with the job, so that its load there does not."""

import time
from collections.abc import Callable, Iterator

# What all ranks together may ask each second, for each thing that they all look out for.
_REQUESTS_PER_SECOND = 600
_LONGEST_PAUSE = 0.05
# A pause that takes this much longer than it should was a stop of the whole process.
_LATE_SECONDS = 0.25


def watch_seconds(size: int) -> float:
    """The pause between two looks for what seldom comes, such as a failure, among `size` ranks."""
    return max(0.1, size / _REQUESTS_PER_SECOND)


def counted(elapsed: float, pause: float) -> float:
    """How much of the time that a pause took counts against another rank.

    Time in which this process did not run hardly counts. What stopped it, such as a suspended job
    or an overloaded machine, has probably stopped the ranks that it waits for too.
    """
    return min(elapsed, pause + _LATE_SECONDS)


def polling(size: int = 1, sleep: Callable[[float], None] | None = None) -> Iterator[float]:
    """Yield the seconds waited so far, forever, where `size` ranks may do the same.

    Pauses grow, so that short waits stay short.
    """
    fair = size / _REQUESTS_PER_SECOND
    waited, pause, now = 0.0, 0.0, time.monotonic()
    while True:
        before, now = now, time.monotonic()
        waited += counted(now - before, pause)
        yield waited
        pause = fair if fair > _LONGEST_PAUSE else min(max(waited / 10, 1e-4), _LONGEST_PAUSE)
        (sleep or time.sleep)(pause)
