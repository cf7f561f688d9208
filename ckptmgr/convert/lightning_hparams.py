"""Lightning's hyperparameters as plain data, and back. They are never pickled.

A value that cannot be stored is replaced by a text. A config, or a partial of one of torch's
classes, is stored as plain containers, beside a note of where it was.
"""

import inspect
import logging
import sys
from argparse import Namespace
from collections.abc import Collection, Iterable, Mapping, MutableSequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers import configs
from ckptmgr.state.objects import live_objects
from ckptmgr.state.save.capture import capture

logger = logging.getLogger(__name__)

_LONGEST_TEXT = 200
# A resume has no live value to take the class of these from, or would need their library.
_NOT_PLAIN = ("instance", "omegaconf", "subclass", "subclass_shards")

Keys = tuple[Any, ...]


class Flattened:
    """One owner's hyperparameters.

    `values` is what to store, and `described` names those that hold text for a value. Each of
    `forms` has the keys that lead to a value, its kind, and what else `rebuild` needs for it.
    """

    def __init__(self, hparams: Mapping[Any, Any]) -> None:
        self.described: list[Any] = []
        self.forms: list[list[Any]] = []
        self.values = self._config(hparams, ()) if configs.is_config(hparams) else dict(hparams)
        self.values = self._items(self.values, ())

    def _plain(self, value: Any, keys: Keys) -> Any:
        if _is_plain(value):
            return value
        if configs.is_config(value):
            return self._plain(self._config(value, keys), keys)
        if isinstance(value, partial) and _torch_class(name := _describe(value.func)):
            self.forms.append([list(keys), "partial"])
            return self._plain({"func": name, "args": value.args, "keywords": value.keywords}, keys)
        if type(value) not in (dict, list):
            self._note_loss(keys)
        if isinstance(value, Namespace | Mapping):
            return self._items(vars(value) if isinstance(value, Namespace) else value, keys)
        if isinstance(value, MutableSequence | tuple):
            return [self._plain(item, (*keys, at)) for at, item in enumerate(value)]
        return _describe(value)

    def _items(self, mapping: Mapping[Any, Any], keys: Keys) -> dict[Any, Any]:
        items = {}
        for key, item in mapping.items():
            if not _is_plain(key):
                key = _describe(key)
                self._note_loss((*keys, key))
            items[key] = self._plain(item, (*keys, key))
        return items

    def _config(self, config: Any, keys: Keys) -> Any:
        try:
            content = configs.content_of(config, "")
        except (Unsupported, UnsupportedTypeError):
            # It holds an object, or a resolver call that fails, and those become text.
            content = _best_effort(config)
        if isinstance(content, dict | list):
            self.forms.append([list(keys), "config", *configs.flags_of(config)])
        return content

    def _note_loss(self, keys: Keys) -> None:
        if keys[0] not in self.described:
            self.described.append(keys[0])


def rebuild(
    values: dict[Any, Any],
    described: Collection[Any],
    forms: list[list[Any]],
    live: Mapping[Any, Any],
    *,
    warn: bool,
) -> Any:
    """The inverse of `Flattened`, in place. What was described comes from `live`, if it has it."""
    root = [values]
    # The inner ones first. The whole comes last, when it has its final values.
    for keys, kind, *flags in reversed(forms):
        if keys:
            _rebuild_at(root, [0, *keys], kind, flags)
    is_config = bool(forms) and not forms[0][0]
    for name in described:
        text = values[name]
        if not is_config:  # A config takes no objects.
            values[name] = live[name] if name in live else _torch_class(text) or text
        if warn and values[name] is text and name not in live:
            logger.warning(
                "The hyperparameter %r was stored as plain data, %r. If the module needs the "
                "original, pass %s=... to load_from_checkpoint or load_module.",
                *(name, text, name),
            )
    if is_config:
        _rebuild_at(root, [0], "config", forms[0][2:])
    return root[0]


def _rebuild_at(holder: Any, keys: list[Any], kind: str, flags: list[bool]) -> None:
    for key in keys[:-1]:
        holder = holder[key]
    value = holder[keys[-1]]
    if kind == "partial" and (cls := _torch_class(value["func"])):
        holder[keys[-1]] = partial(cls, *value["args"], **value["keywords"])
    elif kind == "config":
        try:
            holder[keys[-1]] = configs.new_config(value, *flags)
        except ImportError:
            logger.warning("A config comes back as plain data, as omegaconf is not installed.")
        except Unsupported as reason:
            logger.warning("A config comes back as plain data, as %s.", reason)


def _best_effort(config: Any) -> Any:
    """A config's content with the result of each interpolation that has one."""
    plain = sys.modules["omegaconf"].OmegaConf.to_container(config)
    if not isinstance(plain, dict | list):
        return plain
    for key in list(plain) if isinstance(plain, dict) else range(len(plain)):
        try:
            item = config[key]
        except Exception as error:  # a resolver may raise anything
            logger.debug("The config's key %r is stored as it is written: %s", key, error)
        else:
            plain[key] = _best_effort(item) if configs.is_config(item) else item
    return plain


def _is_plain(value: Any) -> bool:
    if type(value) in tree.SCALARS:
        return True
    nodes = plain_nodes(value)
    return nodes is not None and not any(node[0] in _NOT_PLAIN for node in nodes)


def plain_nodes(value: Any) -> Iterable[Any] | None:
    """The tagged nodes that a save would make. None if it cannot, or `value` holds an object."""
    if any(live_objects(value, "")):
        return None
    try:
        # Nothing in it writes files, so `scratch` is never called.
        captured = capture([value], allow_pickle=False, rank=0, scratch=Path)
    except UnsupportedTypeError:
        return None
    return tree.nodes(captured.shared["0"])


def _describe(value: Any) -> str:
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return f"{value.__module__}.{value.__qualname__}"
    return repr(value)[:_LONGEST_TEXT]


def _torch_class(text: Any) -> type | None:
    """A layer or an optimizer of torch. A checkpoint must not choose any other callable."""
    if not isinstance(text, str) or not text.startswith(("torch.nn.modules.", "torch.optim.")):
        return None
    module, _, name = text.rpartition(".")
    found = getattr(sys.modules.get(module), name, None)
    bases = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    return found if isinstance(found, type) and issubclass(found, bases) else None
