"""Checks and copies the step, metrics and metadata of a save."""

import math
import operator
import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy
import torch

from ckptmgr.errors import ConfigError, UnsupportedTypeError
from ckptmgr.state.handlers.configs import is_config
from ckptmgr.state.registry import kind_of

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
        _plain(_mapping("metadata", _converted(metadata, "metadata")), "metadata", 0),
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


def _converted(value: Any, path: str) -> Any:
    """A config or one of its usual values as what JSON has for it. Anything else as it is."""
    if isinstance(value, str | int | float | list | tuple) or type(value) is dict:
        return value
    if is_config(value):
        return _with_text_keys(_resolved(value, path), 0)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, PurePath | torch.dtype | torch.device):
        return str(value)
    if isinstance(value, Namespace | SimpleNamespace):
        return _with_text_keys(vars(value), 0)
    if isinstance(value, Mapping):
        return value
    if kind_of(type(value)) == "pydantic":
        return _with_text_keys(dict(value), 0)
    if is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in fields(value) if hasattr(value, field.name)]
        return _with_text_keys({name: getattr(value, name) for name in names}, 0)
    return value


def _resolved(config: Any, path: str) -> Any:
    try:
        return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=True)
    except Exception as error:
        raise ConfigError(
            f"{path} is a config that cannot be resolved: {error}\nGive that key a value, or pass "
            "OmegaConf.to_container(config), which leaves interpolations as text."
        ) from error


def _with_text_keys(value: Any, depth: int) -> Any:
    """Within a config, integer keys become text, as in `json.dumps`, and sets sorted lists."""
    if depth > _MAX_DEPTH:
        return value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if type(value) in (list, tuple):
        return [_with_text_keys(item, depth + 1) for item in value]
    if type(value) is not dict:
        return value
    return {
        str(key) if type(key) is int and str(key) not in value else key: _with_text_keys(
            item, depth + 1
        )
        for key, item in value.items()
    }


def _plain(value: Any, path: str, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ConfigError(f"{path} is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, numpy.generic):
        value = value.item()
    value = _converted(value, path)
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
        "booleans, None, lists and dicts, or configs, namespaces, dataclasses and paths. "
        "Convert it, or put it in objs, where types survive."
    )
