"""Lightning's checkpoint dictionary to the manager's objects, and back."""

import inspect
import logging
import sys
from argparse import Namespace
from collections.abc import Mapping, MutableSequence
from pathlib import Path
from typing import Any

import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.objects import live_objects
from ckptmgr.state.save.capture import capture

logger = logging.getLogger(__name__)

# The large entries are objects of their own, so that `load(keys=...)` can read one alone.
_LARGE = ("state_dict", "optimizer_states")
OBJECTS = (*_LARGE, "trainer", "described")
_HPARAMS = ("hyper_parameters", "datamodule_hyper_parameters")
# With OmegaConf these hold the class of the container, whose content is stored as a dict.
_HPARAMS_TYPES = ("hparams_type", "datamodule_hparams_type")
_LONGEST_TEXT = 200
# A resume has no live value to take the class of these from, or would need their library.
_NOT_PLAIN = ("instance", "omegaconf", "subclass", "subclass_shards")


def to_objects(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The objects to save. "described" names the hyperparameters that hold text for a value."""
    rest = {key: value for key, value in checkpoint.items() if key not in _HPARAMS_TYPES}
    described = {}
    for key in _HPARAMS:
        if isinstance(rest.get(key), Mapping):
            hparams = dict(rest[key])
            rest[key] = {name: _plain(value) for name, value in hparams.items()}
            described[key] = [name for name in hparams if rest[key][name] is not hparams[name]]
    large = {key: rest.pop(key, None) for key in _LARGE}
    return large | {"trainer": rest, "described": described}


def to_checkpoint(objs: Mapping[str, Any], owners: tuple[Any, Any] | None) -> dict[str, Any]:
    """Lightning's dictionary. `owners` are the live module and data module, if there are any."""
    checkpoint = objs["trainer"] | {key: objs[key] for key in _LARGE if objs[key] is not None}
    for key, owner in zip(_HPARAMS, owners or (None, None), strict=True):
        live = getattr(owner, "hparams", {})
        for name in objs["described"].get(key, ()):
            text = checkpoint[key][name]
            checkpoint[key][name] = live[name] if name in live else _torch_class(text) or text
            if owners is None and checkpoint[key][name] is text:
                logger.warning(
                    "The hyperparameter %r was stored as plain data, %r. If the module needs the "
                    "original, pass %s=... to load_from_checkpoint.",
                    *(name, text, name),
                )
    return checkpoint  # type: ignore[no-any-return]


def _plain(value: Any) -> Any:
    """`value` itself if it can be saved as it is, else a copy with text for what cannot."""
    if _is_plain(value):
        return value
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, Mapping):
        return {k if _is_plain(k) else _describe(k): _plain(item) for k, item in value.items()}
    if isinstance(value, MutableSequence | tuple):
        return [_plain(item) for item in value]
    return _describe(value)


def _is_plain(value: Any) -> bool:
    if any(live_objects(value, "")):
        return False
    try:
        # Nothing in it writes files, so `scratch` is never called.
        captured = capture([value], allow_pickle=False, rank=0, scratch=Path)
    except UnsupportedTypeError:
        return False
    return not any(node[0] in _NOT_PLAIN for node in tree.nodes(captured.shared["0"]))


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
