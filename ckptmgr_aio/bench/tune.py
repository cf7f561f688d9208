"""Sweeps the handle's knobs in two rounds: the full grid would take hours."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ckptmgr_aio.bench.measure import Plan, Result, Settings, measure
from ckptmgr_aio.buffers import KIB, MIB
from ckptmgr_aio.handle import AioHandle

Choices = Mapping[str, Sequence[Any]]

_FIRST: Choices = {
    "block_size": [256 * KIB, MIB, 4 * MIB, 8 * MIB, 16 * MIB],
    "queue_depth": [4, 8, 32],
}
_SECOND: Choices = {"intra_op_parallelism": [1, 2, 4]}
_NATIVE_ONLY: Choices = {"single_submit": [False, True], "overlap_events": [True, False]}


def grid(choices: Choices) -> list[Settings]:
    """Every combination of `choices`, with the handle's defaults for the other knobs."""
    defaults = {**vars(AioHandle().knobs), "engine": "auto"}
    return [
        {**defaults, **dict(zip(choices, values, strict=True))}
        for values in itertools.product(*choices.values())
    ]


def tune(plan: Plan, given: Choices) -> tuple[list[Result], Settings]:
    """The results of both rounds, and the best settings. A `given` knob takes only its values."""
    engines = sorted({"threads", AioHandle(block_size=4 * KIB).engine})
    first = measure(plan, grid({**_FIRST, "engine": engines, **given}))
    leader = best(first)
    open_knobs = {**_SECOND, **(_NATIVE_ONLY if leader["engine"] == "native" else {})}
    choices = {knob: [value] for knob, value in leader.items()}
    choices.update({knob: list(v) for knob, v in open_knobs.items() if knob not in given})
    # The best so far runs again, since only timings from one round are comparable.
    second = measure(plan, grid(choices))
    return first + second, best(second)


def best(results: Sequence[Result]) -> Settings:
    """The settings that take the least time over all operations and sizes."""
    seconds: defaultdict[tuple[Any, ...], list[float]] = defaultdict(list)
    for result in results:
        seconds[tuple(result.aio.items())].append(result.size / result.gb_per_s)
    return dict(min(seconds, key=lambda key: sum(seconds[key]) / len(seconds[key])))
