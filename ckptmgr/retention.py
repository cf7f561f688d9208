"""Rules that say which checkpoints to keep. They join with `|`, which keeps the union."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from operator import index
from typing import Any, Literal

from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint

__all__ = [
    "Rule",
    "keep_best",
    "keep_every",
    "keep_last",
    "keep_numbers",
    "keep_unscored",
    "keep_within",
]

logger = logging.getLogger(__name__)

Mode = Literal["min", "max"]


class Rule(ABC):
    """Chooses the checkpoints to keep. The newest and the pinned ones stay whatever it says."""

    @abstractmethod
    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        """The numbers to keep among `checkpoints`, which come oldest first."""

    def __or__(self, other: "Rule | int") -> "Rule":
        return _Union((*_parts(self), *_parts(other)))

    def __ror__(self, other: int) -> "Rule":
        return _Union((*_parts(other), *_parts(self)))


def keep_last(n: int) -> Rule:
    """Keep the `n` checkpoints with the highest numbers."""
    return _Last(_whole(n, "The n of keep_last", 1))


def keep_best(metric: str, n: int = 1, mode: Mode = "min") -> Rule:
    """Keep the `n` best by `metric`. NaN or absent ranks last, and the newer wins a tie."""
    check_ranking(metric, mode)
    return _Best(metric, _whole(n, "The n of keep_best", 1), mode)


def keep_unscored(metric: str, n: int | None = None) -> Rule:
    """Keep the checkpoints that lack `metric`, or the newest `n` of them, for an evaluator."""
    check_ranking(metric, "min")
    return _Unscored(metric, None if n is None else _whole(n, "The n of keep_unscored", 1))


def keep_every(steps: int | None = None, *, interval: timedelta | None = None) -> Rule:
    """Keep one checkpoint for each multiple of `steps`, or one for each `interval` of time.

    Where no save was made at a multiple, the first one after it is kept.
    """
    if (steps is None) == (interval is None):
        raise ConfigError("keep_every takes exactly one of steps=1000 and interval=timedelta(...)")
    if steps is not None:
        return _EverySteps(_whole(steps, "The steps of keep_every", 1))
    return _EveryInterval(as_span(interval, "The interval of keep_every"))


def keep_within(age: timedelta) -> Rule:
    """Keep the checkpoints that were made no longer than `age` ago."""
    return _Within(as_span(age, "The age of keep_within"))


def keep_numbers(*numbers: int | Checkpoint | Iterable[int | Checkpoint]) -> Rule:
    """Keep the checkpoints with these numbers."""
    groups = (
        item if isinstance(item, Iterable) and not isinstance(item, str | bytes) else [item]
        for item in numbers
    )
    return _Numbers(frozenset(as_number(number) for group in groups for number in group))


def as_rule(keep: Rule | int | None) -> Rule | None:
    """None keeps all, and an int is `keep_last`."""
    if keep is None or isinstance(keep, Rule):
        return keep
    if isinstance(keep, bool) or not hasattr(keep, "__index__"):
        raise ConfigError(f"keep must be None, an int or a rule such as keep_last(3), not {keep!r}")
    return _Last(_whole(keep, "keep (None keeps all)", 1))


def kept_by(rule: Rule, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
    """What `rule` selects. A user's rule that returns something else must not empty the run."""
    chosen: object = rule.select(list(checkpoints), now)
    what = f"{type(rule).__name__}.select must return the numbers to keep"
    if not isinstance(chosen, Iterable):
        raise ConfigError(f"{what}, not {chosen!r}")
    return {
        item.number if isinstance(item, Checkpoint) else _whole(item, f"{what}, and each", 0)
        for item in chosen
    }


def kept_by_number(rule: Rule, numbers: Sequence[int]) -> set[int] | None:
    """`kept_by` from the numbers alone, which saves reading manifests. None if it needs more."""
    kept: set[int] = set()
    for part in _parts(rule):
        if not isinstance(part, _ByNumber):
            return None
        kept |= part._among(numbers)
    return kept


def reads_metrics(rule: Rule | None) -> bool:
    """Whether a late metric may change what `rule` keeps, as with any rule of the user's."""
    parts = () if rule is None else _parts(rule)
    return waits_for_metrics(rule) or any(isinstance(part, _Best) for part in parts)


def waits_for_metrics(rule: Rule | None) -> bool:
    """Whether `rule` may hold any number of checkpoints until they get a late metric."""
    others = (_ByNumber, _Best, _EverySteps, _EveryInterval, _Within)
    return rule is not None and not all(isinstance(part, others) for part in _parts(rule))


def ranked_best(rule: Rule, checkpoints: Sequence[Checkpoint], most: int) -> set[int]:
    """The numbers in the first `most` places of each `keep_best` in `rule`."""
    parts = [part for part in _parts(rule) if isinstance(part, _Best)]
    return {c.number for part in parts for c in part.ranked(checkpoints)[: min(part.n, most)]}


def awaits_score(rule: Rule | None, checkpoint: Checkpoint) -> bool:
    """Whether it lacks the metric of a `keep_unscored` in `rule`."""
    parts = () if rule is None else _parts(rule)
    return any(isinstance(p, _Unscored) and p.metric not in checkpoint.metrics for p in parts)


def as_number(number: object) -> int:
    """The number that a caller means, by an int or by a Checkpoint."""
    if isinstance(number, Checkpoint):
        return number.number
    return _whole(number, "A checkpoint's number", 0)


def check_ranking(metric: object, mode: object) -> None:
    """Raise unless checkpoints can be ranked by `metric` in `mode`."""
    if not isinstance(metric, str):
        raise ConfigError(f"A metric's name must be a string, not {metric!r}")
    if mode not in ("min", "max"):
        raise ConfigError(f"mode must be 'min' or 'max', not {mode!r}")


def best_of(checkpoints: Iterable[Checkpoint], metric: str, mode: Mode) -> Checkpoint | None:
    """The best by `metric`, or None if none has a value for it other than NaN."""
    scored = [c for c in checkpoints if not math.isnan(c.metrics.get(metric, math.nan))]
    return min(scored, key=_ranking(metric, mode), default=None)


def _ranking(metric: str, mode: Mode) -> Callable[[Checkpoint], tuple[bool, float, int]]:
    def key(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        value = checkpoint.metrics.get(metric, math.nan)
        if math.isnan(value):
            return True, 0.0, -checkpoint.number
        return False, value if mode == "min" else -value, -checkpoint.number

    return key


def _whole(value: Any, what: str, least: int) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and index(value) >= least:
            return index(value)
    raise ConfigError(f"{what} must be a whole number, {least} or more, not {value!r}")


def as_span(value: object, what: str) -> timedelta:
    """`value`, if it is a positive time. `what` names it in the error."""
    if not isinstance(value, timedelta) or value <= timedelta(0):
        raise ConfigError(f"{what} must be a positive datetime.timedelta, not {value!r}")
    return value


def _parts(keep: Rule | int) -> tuple[Rule, ...]:
    rule = as_rule(keep)
    if rule is None:
        raise ConfigError(
            "None keeps all, and cannot be combined with a rule. Pass keep=None by itself"
        )
    return rule.rules if isinstance(rule, _Union) else (rule,)


class _ByNumber(Rule):
    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        return self._among([c.number for c in checkpoints])

    @abstractmethod
    def _among(self, numbers: Sequence[int]) -> set[int]: ...


@dataclass(frozen=True, repr=False)
class _Last(_ByNumber):
    n: int

    def _among(self, numbers: Sequence[int]) -> set[int]:
        return set(numbers[-self.n :])

    def __repr__(self) -> str:
        return f"keep_last({self.n})"


@dataclass(frozen=True, repr=False)
class _Numbers(_ByNumber):
    numbers: frozenset[int]

    def _among(self, numbers: Sequence[int]) -> set[int]:
        return set(numbers) & self.numbers

    def __repr__(self) -> str:
        return f"keep_numbers({', '.join(map(str, sorted(self.numbers)))})"


@dataclass(frozen=True, repr=False)
class _Best(Rule):
    metric: str
    n: int
    mode: Mode

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        ranked = self.ranked(checkpoints)
        if len(ranked) > self.n and not any(self.metric in c.metrics for c in ranked):
            logger.warning(
                "%r keeps the newest, since no checkpoint has that metric. Pass it to save, "
                "as in metrics={%r: value}, or to set_metrics",
                self,
                self.metric,
            )
        return {c.number for c in ranked[: self.n]}

    def ranked(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """The best first. A checkpoint and its rollbacks take one place, as the best of them."""
        by_save: dict[str, Checkpoint] = {}
        again = {c.rollback_of for c in checkpoints}
        for c in sorted(checkpoints, key=_ranking(self.metric, self.mode)):
            by_save.setdefault(c.rollback_of or (c.id if c.id in again else str(c.number)), c)
        return list(by_save.values())

    def __repr__(self) -> str:
        return f"keep_best({self.metric!r}, n={self.n}, mode={self.mode!r})"


@dataclass(frozen=True, repr=False)
class _Unscored(Rule):
    metric: str
    n: int | None

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        numbers = [c.number for c in checkpoints if self.metric not in c.metrics]
        return set(numbers if self.n is None else numbers[-self.n :])

    def __repr__(self) -> str:
        return f"keep_unscored({self.metric!r}{'' if self.n is None else f', n={self.n}'})"


@dataclass(frozen=True, repr=False)
class _EverySteps(Rule):
    steps: int

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        # Lowest step first. Where a rolled-back run saved a step again, the later save counts.
        order = sorted((c.step, -c.number) for c in checkpoints if c.step is not None)
        if len(checkpoints) > 1 and not order:
            logger.warning("%r keeps nothing, since no checkpoint has a step. Pass step=", self)
        chosen: dict[int, int] = {}
        for step, negated in order:
            if step == 0 or step >= self.steps:
                chosen.setdefault(step // self.steps, -negated)
        return set(chosen.values())

    def __repr__(self) -> str:
        return f"keep_every(steps={self.steps})"


@dataclass(frozen=True, repr=False)
class _EveryInterval(Rule):
    interval: timedelta

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        kept: list[Checkpoint] = []
        for checkpoint in checkpoints:
            # abs: one save from a clock far ahead must not stop the rule from keeping any more.
            if not kept or abs(checkpoint.created - kept[-1].created) >= self.interval:
                kept.append(checkpoint)
        return {c.number for c in kept}

    def __repr__(self) -> str:
        return f"keep_every(interval={self.interval!r})"


@dataclass(frozen=True, repr=False)
class _Within(Rule):
    age: timedelta

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        return {c.number for c in checkpoints if now - c.created <= self.age}

    def __repr__(self) -> str:
        return f"keep_within({self.age!r})"


@dataclass(frozen=True, repr=False)
class _Union(Rule):
    rules: tuple[Rule, ...]

    def select(self, checkpoints: Sequence[Checkpoint], now: datetime) -> set[int]:
        return {number for rule in self.rules for number in kept_by(rule, checkpoints, now)}

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.rules))
