"""OmegaConf's configs, as plain containers.

A resolver call, such as `${oc.env:HOME}`, runs code. So a save stores its result, and a load
turns one that it finds into text. Only references to other keys, such as `${lr}`, stay live.
"""

import enum
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import PurePath
from typing import Any

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handler import Unsupported, type_name
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, register
from ckptmgr.state.load.deferred import combine

_VALUES = (type(None), bool, int, float, bytes, PurePath, enum.Enum)
_OPENING = re.compile(r"(\\*)\$\{")
_REFERENCE = re.compile(r"""\$\{[^${}:'"\\]*\}""")


def is_config(value: Any) -> bool:
    """Never imports OmegaConf: if it is not imported, no config exists."""
    api = getattr(sys.modules.get("omegaconf"), "OmegaConf", None)
    return api is not None and bool(api.is_config(value))


@register
class ConfigHandler(Handler):
    tags = ("omegaconf",)
    prefers_pickle = True

    def claims(self, value: Any) -> bool:
        return is_config(value)

    def contents(self, value: Any) -> Any:
        return _api().to_container(value)  # reading its items would call resolvers

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        plain = content_of(value, path)
        inner = encoder.within(value, path, lambda: encoder.node(plain, path))
        return ["omegaconf", inner, *flags_of(value)]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if tree.tag_of(node[1]) not in ("dict", "list"):
            raise tree.malformed(decoder.where(path), "a config is neither a dict nor a list")
        present = self.contents(live) if is_config(live) else None
        plain = decoder.value(node[1], path, present)
        try:
            _api()
        except ImportError:
            if not decoder.needs_types:
                return plain
            raise UnsupportedTypeError(
                f"{decoder.where(path)} is a config of OmegaConf. Install omegaconf."
            ) from None

        def build(values: list[Any]) -> Any:
            with decoder.parsing(path):
                return new_config(values[0], node[2], node[3])

        return combine([plain], build)


def content_of(config: Any, path: str) -> Any:
    """The plain containers that a save stores for a config."""
    plain = _api().to_container(config)
    if not isinstance(plain, dict | list):
        raise Unsupported(f"it is a config that stands for {plain!r}")
    _resolve(config, plain, None, path)
    # A part of a larger config may refer to keys outside itself.
    _resolve(config, plain, _api().create(plain), path)
    return plain


def flags_of(config: Any) -> tuple[bool, bool]:
    """Whether a config refuses new keys, and whether it refuses every change."""
    return bool(_api().is_struct(config)), bool(_api().is_readonly(config))


def new_config(plain: Any, is_struct: bool, is_readonly: bool) -> Any:
    """The inverse of `content_of` and `flags_of`."""
    config = _api().create(_as_text(plain, keep_references=True))
    _api().set_struct(config, is_struct or None)
    _api().set_readonly(config, is_readonly or None)
    return config


def _api() -> Any:
    return import_module("omegaconf").OmegaConf


def _calls_resolver(text: str) -> bool:
    """True unless every interpolation in `text` is surely a reference."""
    text = _OPENING.sub(lambda found: "\\_" if len(found[1]) % 2 else found[0], text)
    count = 1
    while count:
        text, count = _REFERENCE.subn("_", text)
    return "${" in text


def _as_text(value: Any, *, keep_references: bool) -> Any:
    """A copy of a config's content in which interpolations are escaped."""
    if type(value) is dict:
        return {key: _as_text(v, keep_references=keep_references) for key, v in value.items()}
    if type(value) in (list, tuple):
        return [_as_text(item, keep_references=keep_references) for item in value]
    if isinstance(value, _VALUES):
        return value
    if not isinstance(value, str):
        raise Unsupported(f"it is a config that holds a {type_name(type(value))}")
    if keep_references and not _calls_resolver(value):
        return value
    return _OPENING.sub(lambda found: found[1] * 2 + "\\${", value)


def _resolve(config: Any, plain: Any, alone: Any, path: str) -> None:
    """Put results into `plain`, which is the content of `config`.

    They take the place of resolver calls and, given the copy `alone`, of the references that
    mean something else there.
    """
    for key, item in list(plain.items() if type(plain) is dict else enumerate(plain)):
        at = f"{path}/{key}"
        if _api().is_missing(config, key):
            continue
        if not _api().is_interpolation(config, key):
            if type(item) in (dict, list):
                _resolve(config[key], item, None if alone is None else alone[key], at)
            else:
                _as_text(item, keep_references=True)  # refuses what a load could not build
        elif _calls_resolver(item):
            try:
                result = _result(config, key)
            except Exception as error:
                raise UnsupportedTypeError(
                    f"Cannot save {at!r}: a resolver call is stored as its result, and {item!r} "
                    f"fails: {str(error).splitlines()[0]}. Give the key a value."
                ) from error
            plain[key] = _as_text(result, keep_references=False)
        elif alone is not None and (here := _results(config, key)) not in (
            [],
            _results(alone, key),
        ):
            plain[key] = _as_text(here[0], keep_references=False)


def _result(config: Any, key: Any) -> Any:
    value = config[key]
    return _api().to_container(value, resolve=True) if is_config(value) else value


def _results(config: Any, key: Any) -> list[Any]:
    """A list of the one value that a reference leads to. Empty if it leads nowhere."""
    with suppress(import_module("omegaconf.errors").OmegaConfBaseException):
        return [_result(config, key)]
    return []
