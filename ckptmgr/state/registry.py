"""`register_type`, the types registered with it, and the encoded forms that need no functions."""

import dataclasses
import enum
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ckptmgr._compat import pydantic
from ckptmgr.errors import ConfigError
from ckptmgr.state.handler import BY_TYPE, type_name

T = TypeVar("T")


class Codec(NamedTuple):
    """How to turn instances of one class into plain values, and back."""

    cls: type
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


REGISTERED: dict[type, Codec] = {}
BY_NAME: dict[str, Codec] = {}


def register_type(
    cls: type[T],
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Let instances of exactly `cls` be saved and loaded without pickle. Returns `cls`.

    `encode` turns one into plain values and tensors, and `decode` turns those back. A dataclass,
    an enum, a named tuple or a pydantic model needs neither. Checkpoints know the type by `name`,
    which is by default its module and qualified name.
    """
    if not isinstance(cls, type):
        raise ConfigError(f"register_type takes a class, not {cls!r}.")
    if cls in BY_TYPE:
        raise ConfigError(f"{type_name(cls)} is saved as it is, and cannot be registered.")
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise ConfigError(f"The name of a registered type must be printable text, not {name!r}.")
    if encode is None and decode is None:
        encode, decode = _default_functions(cls)
    if not callable(encode) or not callable(decode):
        raise ConfigError(f"register_type({cls.__name__}) needs both functions, encode and decode.")
    codec = Codec(cls, name or type_name(cls), encode, decode)
    REGISTERED[cls] = BY_NAME[codec.name] = codec
    return cls


def kind_of(cls: type) -> str | None:
    """The kind of a class that needs no functions. None for any other."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if dataclasses.is_dataclass(cls):
        return "dataclass"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "named_tuple"
    return "pydantic" if pydantic.is_model(cls) else None


def default_codec(cls: type) -> Codec:
    """The codec of a class that has a kind."""
    return Codec(cls, type_name(cls), *_default_functions(cls))


def _default_functions(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    match kind_of(cls):
        case "enum":
            return _encode_enum, lambda saved: cls[saved] if isinstance(saved, str) else cls(saved)
        case "dataclass":
            return _encode_dataclass, partial(_decode_dataclass, cls)
        case "named_tuple":
            return lambda value: value._asdict(), lambda saved: _decode_named_tuple(cls, saved)
        case "pydantic":
            return _encode_model, partial(_decode_model, cls)
    raise ConfigError(
        f"{type_name(cls)} is not a dataclass, an enum, a named tuple or a pydantic model. "
        "Pass encode and decode functions."
    )


def _decode_named_tuple(cls: Any, saved: dict[str, Any]) -> Any:
    # Not through __new__ if it can be helped: a subclass may convert its arguments there.
    is_whole = saved.keys() == set(cls._fields)
    return cls._make(saved[name] for name in cls._fields) if is_whole else cls(**saved)


def _encode_model(model: Any) -> dict[str, Any]:
    fields = {name: item for name, item in vars(model).items() if name in type(model).model_fields}
    fields |= model.model_extra or {}
    if model.model_fields_set != fields.keys():
        fields["model_fields_set"] = sorted(model.model_fields_set)
    return fields | (pydantic.private_attributes(model) or {})


def _decode_model(cls: Any, saved: dict[str, Any]) -> Any:
    # With no validation: the saved values have been through the validators already.
    for name, field in cls.model_fields.items():
        if name not in saved and field.is_required():
            raise ValueError(f"the field {name!r} was not saved, and has no default")
    hidden = {name: item for name, item in saved.items() if name in cls.__private_attributes__}
    fields = {k: v for k, v in saved.items() if k not in hidden and k != "model_fields_set"}
    model = cls.model_construct(_fields_set=set(saved.get("model_fields_set", fields)), **fields)
    vars(model).update({name: item for name, item in fields.items() if name in cls.model_fields})
    (pydantic.private_attributes(model) or {}).update(hidden)
    return model


def _encode_enum(member: enum.Enum) -> Any:
    # A combination of flags has no name of its own.
    return member.name if member.name in type(member).__members__ else member.value


def _encode_dataclass(value: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


def _decode_dataclass(cls: Any, saved: dict[str, Any]) -> Any:
    # Not through __init__: the saved attributes have been through __post_init__ already.
    value = cls.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in saved:
            continue
        if field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.init:
            raise ValueError(f"the field {field.name!r} was not saved, and has no default")
    for name, item in saved.items():
        if name.startswith("__") and name.endswith("__"):
            raise ValueError(f"{name!r} is not a field")
        object.__setattr__(value, name, item)
    return value
