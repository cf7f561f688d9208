"""JSON scalars, and the values that a tree holds as a tag and one string."""

import ast
import datetime as dt
import math
import re
import zoneinfo
from collections import UserString
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype

from ckptmgr.errors import UnsupportedFormatError
from ckptmgr.format import tree
from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, register
from ckptmgr.state.tensors import TORCH_DTYPES, dtype_name

NUMPY_TYPES: dict[str, type] = {cls.__name__: cls for cls in np.sctypeDict.values()}
# NumPy 1 and 2 spell this one differently.
NUMPY_TYPES |= {"bool": np.bool_, "bool_": np.bool_}


def _device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        if not re.fullmatch(r"[a-z]\w{0,49}(:\d{1,2})?", text):
            raise
        raise UnsupportedFormatError(
            f"The checkpoint names the device {text!r}, which this torch does not know. "
            "Import the package that adds it to load it."
        ) from None


def _named_dtype(known: dict[str, Any], library: str, name: str) -> Any:
    if name not in known:
        raise UnsupportedFormatError(
            f"The checkpoint names the dtype {name[:50]!r}, which this {library} does not have. "
            f"Upgrade {library} to load it."
        )
    return known[name]


def dtype_text(dtype: "np.dtype[Any]") -> str:
    """A NumPy dtype, spelled as in the header of an .npy file."""
    try:
        text = dtype.str if dtype.names is None else repr(dtype.descr)
        if dtype.metadata is None and parse_dtype(text) == dtype:
            return text
    except (TypeError, ValueError):
        pass
    raise Unsupported(f"the NumPy dtype {dtype} has no portable description")


def parse_dtype(text: str) -> "np.dtype[Any]":
    """The inverse of `dtype_text`."""
    if not text.startswith("["):
        if not re.fullmatch(r"[<>|][biufcmMOSUV]\d*(\[\w+\])?", text):
            raise ValueError("no dtype")
        return np.dtype(text)
    dtype: np.dtype[Any] = descr_to_dtype(ast.literal_eval(text))
    return dtype


def _float_text(value: float) -> str:
    return "-nan" if value != value and math.copysign(1, value) < 0 else repr(value)


def _from_hex(text: str) -> int:
    return int(text, 16)


def _joined(names: str, to_text: Callable[[Any], str] = str) -> Callable[[Any], str]:
    """Writes these attributes of a value, with spaces between."""
    return lambda value: " ".join(to_text(getattr(value, name)) for name in names.split())


def _split(cls: Callable[..., Any], from_text: Callable[[str], Any] = int) -> Callable[[str], Any]:
    """The inverse of `_joined`, for a class that takes those attributes as its arguments."""
    return lambda text: cls(*map(from_text, text.split()))


def _torch_size(text: str) -> torch.Size:
    return torch.Size(map(int, text.split()))


def _zone_text(zone: dt.tzinfo | None) -> str:
    if zone is None:
        return ""
    if type(zone) is zoneinfo.ZoneInfo and zone.key:
        return f"@{zone.key}"
    if type(zone) is not dt.timezone:
        raise Unsupported("its time zone is neither a datetime.timezone nor a named ZoneInfo")
    offset, name = zone.utcoffset(None), zone.tzname(None)
    text = str(offset // dt.timedelta(microseconds=1))
    return text if name == dt.timezone(offset).tzname(None) else f"{text} {name}"


def _zone(text: str) -> dt.tzinfo | None:
    if not text:
        return None
    if text[0] == "@":
        return zoneinfo.ZoneInfo(text[1:])
    offset, *name = text.split(" ", 1)
    return dt.timezone(dt.timedelta(microseconds=int(offset)), *name)


def _clock_text(value: dt.time | dt.datetime) -> str:
    text = value.replace(tzinfo=None).isoformat() + "*" * value.fold
    return text if value.tzinfo is None else f"{text} {_zone_text(value.tzinfo)}"


def _clock(cls: type[dt.time] | type[dt.datetime], text: str) -> dt.time | dt.datetime:
    clock, _, zone = text.partition(" ")
    value = cls.fromisoformat(clock.removesuffix("*"))
    return value.replace(tzinfo=_zone(zone), fold=int(clock.endswith("*")))


# Integers that may be huge are hexadecimal: Python limits the length of decimal ones.
_CODECS: list[tuple[str, tuple[type, ...], Callable[[Any], str], Callable[[str], Any]]] = [
    ("int", (int,), hex, _from_hex),
    ("float", (float,), _float_text, float),
    ("complex", (complex,), _joined("real imag", _float_text), _split(complex, float)),
    ("decimal", (Decimal,), str, Decimal),
    ("fraction", (Fraction,), _joined("numerator denominator", hex), _split(Fraction, _from_hex)),
    ("uuid", (UUID,), str, UUID),
    ("range", (range,), _joined("start stop step"), _split(range)),
    ("ellipsis", (type(...),), lambda _: "", lambda _: ...),
    ("user_string", (UserString,), str, UserString),
    ("date", (dt.date,), dt.date.isoformat, dt.date.fromisoformat),
    ("time", (dt.time,), _clock_text, lambda text: _clock(dt.time, text)),
    ("datetime", (dt.datetime,), _clock_text, lambda text: _clock(dt.datetime, text)),
    ("timedelta", (dt.timedelta,), _joined("days seconds microseconds"), _split(dt.timedelta)),
    ("timezone", (dt.timezone, zoneinfo.ZoneInfo), _zone_text, _zone),
    ("path", (PosixPath, WindowsPath), lambda value: value.as_posix(), Path),
    ("pure_posix_path", (PurePosixPath,), str, PurePosixPath),
    ("pure_windows_path", (PureWindowsPath,), str, PureWindowsPath),
    ("numpy_dtype", (), dtype_text, parse_dtype),
    ("numpy_type", (), lambda cls: cls.__name__, partial(_named_dtype, NUMPY_TYPES, "NumPy")),
    ("torch_dtype", (torch.dtype,), dtype_name, partial(_named_dtype, TORCH_DTYPES, "torch")),
    ("torch_device", (torch.device,), str, _device),
    ("torch_size", (torch.Size,), lambda value: " ".join(map(str, value)), _torch_size),
]
TEXT_TAGS = {cls: tag for tag, classes, _, _ in _CODECS for cls in classes}
TO_TEXT = {tag: to_text for tag, _, to_text, _ in _CODECS}
FROM_TEXT = {tag: from_text for tag, _, _, from_text in _CODECS}


def _text_tag(value: Any) -> str | None:
    """The tag of a value that is held as text."""
    if isinstance(value, np.dtype):
        return "numpy_dtype"
    if isinstance(value, type) and NUMPY_TYPES.get(value.__name__) is value:
        return "numpy_type"
    return TEXT_TAGS.get(type(value))


@register
class ScalarHandler(Handler):
    tags = (*FROM_TEXT, "str")
    types = (*TEXT_TAGS, *tree.SCALARS)

    def claims(self, value: Any) -> bool:
        return _text_tag(value) is not None

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        tag = _text_tag(value)
        return [tag, tree.text_node(TO_TEXT[tag](value))] if tag else tree.text_node(value)

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if node[0] == "str":
            return tree.text_of(node)
        with decoder.parsing(path):
            return FROM_TEXT[node[0]](tree.text_of(node[1]))
