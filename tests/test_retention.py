import math
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.retention import (
    as_number,
    as_rule,
    best_of,
    keep_best,
    keep_every,
    keep_last,
    keep_numbers,
    keep_within,
    kept_by_number,
)

NOW = datetime(2030, 1, 1, tzinfo=timezone.utc)
HOUR = timedelta(hours=1)


def made(number, step=None, hours_ago=0, **metrics):
    return Checkpoint(
        number=number,
        id=f"{number:032x}",
        path=f"run/checkpoint.{number}",
        step=step,
        metrics=metrics,
        metadata={},
        created=NOW - hours_ago * HOUR,
        nbytes=1,
        world_size=1,
    )


def kept_steps(rule, steps):
    checkpoints = [made(number, step) for number, step in enumerate(steps)]
    return [steps[number] for number in sorted(rule.select(checkpoints, NOW))]


def test_keep_last_goes_by_number_and_not_by_step():
    assert kept_steps(keep_last(2), [600, 700, 100]) == [700, 100]
    assert kept_steps(keep_last(5), [1, 2]) == [1, 2]


@pytest.mark.parametrize(("mode", "order"), [("min", [4, 2, 0, 3, 1]), ("max", [0, 2, 4, 3, 1])])
def test_keep_best_ranks_nan_and_absent_last_in_both_modes(mode, order):
    run = [
        made(0, loss=math.inf),
        made(1, loss=math.nan),
        made(2, loss=1.0),
        made(3),
        made(4, loss=-math.inf),
    ]
    for n in range(1, 6):
        assert keep_best("loss", n, mode).select(run, NOW) == set(order[:n])
    assert best_of(run, "loss", mode).number == order[0]


def test_the_newer_wins_a_tie():
    assert keep_best("loss").select([made(0, loss=1), made(1, loss=1), made(2, loss=2)], NOW) == {1}


def test_nothing_is_best_without_a_value():
    assert best_of([made(0, loss=math.nan), made(1)], "loss", "min") is None


def test_a_rule_that_can_match_nothing_warns(caplog):
    run = [made(0, loss=1), made(1, loss=2)]
    assert (keep_best("los") | keep_every(steps=10)).select(run, NOW) == {1}
    assert "no checkpoint has that metric" in caplog.text
    assert "no checkpoint has a step" in caplog.text


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([0, 50, 100, 150, 200, 250], [0, 100, 200]),
        ([25, 50, 75, 100, 125], [100]),
        ([49, 99, 149, 199, 249], [149, 249]),
        ([None, 100, None], [100]),
    ],
)
def test_keep_every_keeps_each_multiple_or_the_first_save_past_it(steps, kept):
    assert kept_steps(keep_every(steps=100), steps) == kept


def test_keep_every_prefers_the_later_save_of_a_step():
    run = [made(0, 100), made(1, 150), made(2, 100)]
    assert keep_every(steps=100).select(run, NOW) == {2}


def test_keep_every_interval_keeps_the_first_and_then_one_per_interval():
    run = [made(number, hours_ago=ago) for number, ago in enumerate([10, 9, 8, 7, 3, 2])]
    assert keep_every(interval=2 * HOUR).select(run, NOW) == {0, 2, 4}


def test_keep_within_counts_back_from_now():
    run = [made(number, hours_ago=ago) for number, ago in enumerate([3, 2, 1, -1])]
    assert keep_within(2 * HOUR).select(run, NOW) == {1, 2, 3}


def test_keep_numbers_takes_ints_checkpoints_and_collections():
    run = [made(number) for number in range(6)]
    assert keep_numbers(0, run[2], [4, 9], range(5, 6)).select(run, NOW) == {0, 2, 4, 5}


def test_rules_join_to_their_union_and_read_as_written():
    rule = 1 | keep_best("loss") | keep_numbers(1)
    assert rule.select([made(n, loss=n) for n in range(5)], NOW) == {0, 1, 4}
    assert repr(rule) == "keep_last(1) | keep_best('loss', n=1, mode='min') | keep_numbers(1)"


def test_only_rules_of_numbers_do_without_manifests():
    assert kept_by_number(keep_last(1) | keep_numbers(2), [1, 2, 3, 4]) == {2, 4}
    assert kept_by_number(keep_last(1) | keep_within(HOUR), [1, 2]) is None


def test_an_int_is_keep_last_and_a_checkpoint_is_its_number():
    assert (as_rule(3), as_rule(None), as_number(made(7))) == (keep_last(3), None, 7)


@pytest.mark.parametrize(
    "call",
    [
        *(lambda bad=bad: as_rule(bad) for bad in (0, -1, True, 2.0, "3", [keep_last(1)])),
        *(lambda bad=bad: as_number(bad) for bad in (-1, False, 1.0, "1", None)),
        lambda: keep_last(0),
        lambda: keep_last(1) | None,
        lambda: keep_best("loss", 0),
        lambda: keep_best("loss", mode="lowest"),
        lambda: keep_best(3),
        lambda: keep_every(),
        lambda: keep_every(steps=0),
        lambda: keep_every(steps=1, interval=HOUR),
        lambda: keep_every(interval=60),
        lambda: keep_within(-HOUR),
        lambda: keep_numbers("12"),
    ],
)
def test_a_wrong_argument_is_a_config_error(call):
    with pytest.raises(ConfigError):
        call()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 40), st.floats(width=16)), min_size=1, max_size=20))
def test_pruning_after_each_save_keeps_what_one_prune_at_the_end_would(saves):
    run = [made(n, step, 30 - n, loss=loss) for n, (step, loss) in enumerate(saves)]
    rule = keep_last(2) | keep_best("loss", 2) | keep_every(10) | keep_every(interval=3 * HOUR)
    left = []
    for checkpoint in run:
        kept = rule.select([*left, checkpoint], NOW)
        left = [c for c in (*left, checkpoint) if c.number in kept]
    assert {c.number for c in left} == rule.select(run, NOW)
