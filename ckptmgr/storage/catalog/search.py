"""Finds a checkpoint by its step or by a metric, and says what there is instead if none fits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import index
from typing import Any

from ckptmgr.errors import CheckpointError, CheckpointNotFoundError, ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.retention import Mode, best_of, check_ranking
from ckptmgr.storage.catalog.catalog import Catalog
from ckptmgr.storage.catalog.fan_out import FanOut
from ckptmgr.storage.catalog.ranking import mark_losing

_MOST_NAMED = 10
_IS_STEP = "is a step, not a number"


@dataclass(frozen=True)
class Search:
    """Either a step, or a metric with its mode. Making one checks the caller's arguments."""

    step: int | None = None
    best: str | None = None
    mode: Mode = "min"

    def __post_init__(self) -> None:
        if (self.step is None) == (self.best is None):
            raise ConfigError("Pass exactly one of step and best, as in find(best='loss')")
        check_ranking("" if self.best is None else self.best, self.mode)
        if self.step is not None:
            object.__setattr__(self, "step", _as_step(self.step))

    def match(self, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
        """`checkpoints` are oldest first. Of two at one step, the later is meant."""
        if self.best is not None:
            return best_of(checkpoints, self.best, self.mode)
        return next((c for c in reversed(checkpoints) if c.step == self.step), None)

    def require(self, checkpoints: Sequence[Checkpoint], url: str) -> Checkpoint:
        if (found := self.match(checkpoints)) is None:
            raise CheckpointNotFoundError(self.why_none(checkpoints, url))
        return found

    def why_none(self, checkpoints: Sequence[Checkpoint], url: str) -> str:
        if not checkpoints:
            return f"There is no intact checkpoint in {url}. Check the path and the prefix"
        if self.step is not None:
            nearest = _nearest_steps(checkpoints, self.step)
            return f"No checkpoint of {url} was saved at step {self.step}. {nearest}"
        names = list(dict.fromkeys(name for c in reversed(checkpoints) for name in c.metrics))
        if self.best in names:
            return f"The metric {self.best!r} is NaN in every checkpoint of {url} that has it"
        return f"No checkpoint of {url} has the metric {self.best!r}. {_offer(names, self.best)}"


def step_hint(fan_out: FanOut, number: int) -> str:
    """A sentence if `number` names no checkpoint but is the step of one, and else ""."""
    with suppress(CheckpointError):
        answers = fan_out.ask(Catalog.survey, bool)
        marked = mark_losing(answers.values, fan_out.losing.copy())
        entries = [entry for entries in marked.values() for entry in entries if entry.exists]
        saved = [e.checkpoint for e in entries if e.checkpoint and not e.losing]
        at_step = [checkpoint.number for checkpoint in saved if checkpoint.step == number]
        if at_step and all(entry.number != number for entry in entries):
            return (
                f"{number} {_IS_STEP}: checkpoint {max(at_step)} was saved at it. "
                f"Pass {max(at_step)}, or choose it with find(step=...)"
            )
    return ""


@contextmanager
def explaining_steps(fan_out: FanOut, asked: object) -> Iterator[None]:
    """If the block does not find the number `asked`, and that is a step, its error says so."""
    try:
        yield
    except CheckpointNotFoundError as error:
        if isinstance(asked, Checkpoint) or _IS_STEP in str(error):
            raise
        if not (hint := step_hint(fan_out, _as_step(asked))):
            raise
        problem = str(error).removesuffix(". List the run to see what it holds")
        raise CheckpointNotFoundError(f"{problem}. {hint}") from None


def _as_step(value: Any) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool):
            return index(value)
    raise ConfigError(f"step must be a whole number, not {value!r}")


def _nearest_steps(checkpoints: Sequence[Checkpoint], step: int) -> str:
    steps = sorted({c.step for c in checkpoints if c.step is not None})
    nearest = [s for s in steps if s < step][-2:] + [s for s in steps if s > step][:2]
    if not nearest:
        return "None was saved with a step"
    return f"The nearest steps: {', '.join(map(str, nearest))}"


def _offer(names: list[str], wanted: str | None) -> str:
    """A run may log hundreds of metrics, so those that look like the one asked for come first."""
    from difflib import get_close_matches

    if not names:
        return "None has any metric"
    ordered = list(dict.fromkeys([*get_close_matches(wanted or "", names), *names]))
    more = f" and {len(ordered) - _MOST_NAMED} more" if len(ordered) > _MOST_NAMED else ""
    return f"They have: {', '.join(f'{name!r:.80}' for name in ordered[:_MOST_NAMED])}{more}"
