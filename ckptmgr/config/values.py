"""The kinds of value that a setting can have, and how each is read."""

import difflib
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from numbers import Real
from typing import Any

# Returns the value in its normalized form, or raises ValueError with the rest of a sentence that
# begins "<key> is <value>, but".
Parser = Callable[[Any], Any]

# Locks and sockets refuse a timeout that is much longer.
_LONGEST = 10**9


def nearest(word: object, choices: Iterable[str], *, cutoff: float = 0.0) -> str | None:
    """The choice most like `word`, if it is at least `cutoff` alike, from 0 to 1."""
    matches = difflib.get_close_matches(str(word).strip().lower(), list(choices), 1, cutoff)
    return matches[0] if matches else None


def choice(*choices: str) -> Parser:
    """One of `choices`, in any letter case."""

    def parse(value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        guess = nearest(value, choices)
        raise ValueError(f"must be one of {', '.join(choices)}; did you mean {guess!r}?")

    return parse


def flag(value: Any) -> bool:
    """True or false, also as a string, or as 1 or 0."""
    if isinstance(value, Real) and value in (0, 1):
        return bool(value)
    return bool(choice("true", "false")(str(value)) == "true")


def flag_or_auto(value: Any) -> bool | str:
    """A `flag`, or "auto"."""
    word = str(flag(value)) if isinstance(value, Real) and value in (0, 1) else str(value)
    word = choice("auto", "true", "false")(word)
    return "auto" if word == "auto" else bool(word == "true")


def _number(value: Any) -> float | None:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                return number
    return None


def count(value: Any, least: int = 1) -> int:
    """A whole number from `least` up."""
    number = _number(value)
    if number is None or number < least or not number.is_integer():
        raise ValueError(f"must be a whole number, {least} or more")
    return int(number)


def count_from_zero(value: Any) -> int:
    return count(value, 0)


def seconds(*, zero_ok: bool = False) -> Parser:
    """A number of seconds, or a timedelta."""

    def parse(value: Any) -> float:
        number = value.total_seconds() if isinstance(value, timedelta) else _number(value)
        if number is None or number < 0 or not (number or zero_ok):
            raise ValueError(
                f"must be a number of seconds, {'0 or more' if zero_ok else 'above 0'}"
            )
        if number > _LONGEST:
            raise ValueError(f"must be at most {_LONGEST} seconds, which is over 30 years")
        return number

    return parse


def size(minimum: int, *, unit: int = 1) -> Parser:
    """At least `minimum` bytes, and a multiple of `unit`: a number, or a string like "64MiB"."""

    def parse(value: Any) -> int:
        nbytes = _bytes(value)
        if nbytes is None:
            raise ValueError('must be a whole number of bytes, or a size such as "64MiB"')
        if nbytes < minimum:
            raise ValueError(f'must be at least {minimum}; it counts bytes, or write "64MiB"')
        if nbytes % unit:
            closest = round(nbytes / unit) * unit
            raise ValueError(f"must be a multiple of {unit}; did you mean {closest}?")
        return nbytes

    return parse


def _bytes(value: Any) -> int | None:
    if isinstance(value, str):
        # Not at the top: listing a run needs the defaults only, and should start at once.
        from ckptmgr_aio.sizes import parse_size

        with suppress(ValueError):
            return parse_size(value)
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else None
