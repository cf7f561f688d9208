"""Checks and copies the step, metrics and metadata of a save."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy

from ckptmgr.errors import ConfigError, UnsupportedTypeError

MAX_LABELS = 4 << 20
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Labels:
    """What a listing shows of a checkpoint. It shares nothing with the caller's values."""

    step: int | None
    metrics: dict[str, float]
    metadata: dict[str, Any]


def read_labels(step: Any, metrics: Any, metadata: Any) -> Labels:
    """Raise now for whatever a manifest could not hold."""
    number = step_or_none(step)
    if number is None and step is not None:
        raise ConfigError(f"step must be an integer of at most 63 bits, or None, not {step!r}")
    labels = Labels(
        number,
        {name: _metric(name, value) for name, value in _mapping("metrics", metrics).items()},
        _plain(_mapping("metadata", metadata), "metadata", 0),
    )
    try:
        size = len(msgspec.json.encode(labels))
    except UnicodeEncodeError as error:
        raise ConfigError(f"metrics and metadata must be valid Unicode: {error}") from None
    if size > MAX_LABELS:
        raise ConfigError(
            f"metrics and metadata take {size} bytes, past the limit of {MAX_LABELS}. "
            "Every listing reads them, so put large values in objs."
        )
    return labels


def step_or_none(step: Any) -> int | None:
    """`step` as a plain integer, if it is one that a manifest can hold."""
    try:
        number = operator.index(step)
    except TypeError:
        return None
    return None if isinstance(step, bool) or abs(number) >= 1 << 63 else number


def _mapping(path: str, value: Any) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(type(key) is str for key in value):
        raise ConfigError(f"{path} must be a mapping whose keys are strings, not {value!r:.200}")
    return value


def _metric(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ConfigError(
        f"metrics[{name!r}] must be a number or a one-element tensor, not {value!r:.200}"
    )


def _plain(value: Any, path: str, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ConfigError(f"{path} is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, Mapping):
        items = _mapping(path, value).items()
        return {key: _plain(item, f"{path}[{key!r}]", depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and abs(value) < 1 << 63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise UnsupportedTypeError(
        f"{path} is {value!r:.200}, but metadata takes only JSON: strings, finite numbers, "
        "booleans, None, lists and dicts. Convert it, or put it in objs, where types survive."
    )
