"""A foreign checkpoint, saved as the next checkpoint of a run."""

import logging
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ckptmgr._compat import torch as compat
from ckptmgr.config import read_config
from ckptmgr.convert.arguments import check_flags, has_file, split
from ckptmgr.convert.foreign import read_file, read_folder
from ckptmgr.convert.inputs import Inputs
from ckptmgr.convert.trainer_folder import is_trainer_folder, read_trainer_folder
from ckptmgr.errors import ConfigError, CorruptCheckpointError
from ckptmgr.format import tree
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.manager import CheckpointManager
from ckptmgr.pipeline.save.labels import read_labels, step_or_none
from ckptmgr.storage.backends import Backend, open_backend
from ckptmgr.storage.backends.paths import Location, Options
from ckptmgr.storage.io.progress import Progress

logger = logging.getLogger(__name__)

_WRAPPER_PREFIXES = ("module.", f"{compat.COMPILED_ATTRIBUTE}.")
_STEP_KEYS = ("step", "global_step")


def import_checkpoint(
    source: Location,
    target: Location,
    *,
    name: str | None = None,
    step: int | None = None,
    strip_prefix: str | None = None,
    allow_pickle: bool = False,
    prefix: str = "checkpoint",
    source_options: Options | None = None,
    target_options: Options | None = None,
    target_backend: str | None = None,
    config: Any = None,
    progress: bool = False,
) -> Checkpoint:
    """Save a `torch.save` file, safetensors or a DCP folder as the next checkpoint of `target`.

    A bare state dict becomes the object "model", and each entry of another dict an object of its
    own. With `name`, all of it becomes one object. `strip_prefix` is taken off the keys of state
    dicts. `allow_pickle` lets the source run code, and DCP needs it. Returns the new checkpoint.

    Of a folder of Transformers' `Trainer` it keeps everything, so that the adapter resumes it.
    """
    check_flags(allow_pickle=allow_pickle, progress=progress)
    for option, text in (("name", name), ("strip_prefix", strip_prefix)):
        if text is not None and not (isinstance(text, str) and text):
            raise ConfigError(f"{option} must be a string that is not empty, not {text!r}")
    read_labels(step, None, None)
    settings = read_config(config)
    manager = CheckpointManager(
        target,
        prefix=prefix,
        storage_options=target_options,
        backend=target_backend,
        cache_dir=False,
        process_group=False,
        config=settings,
        allow_pickle=allow_pickle,
        progress=progress,
    )
    with ExitStack() as stack, manager:

        def opened(path: Location) -> Backend:
            backend = open_backend(path, storage_options=source_options, config=settings)
            return stack.enter_context(closing(backend))

        folder, file = split(source)
        backend = opened(folder)
        url = backend.url_of(file)
        trainer = None
        if file and has_file(backend, file):
            value = read_file(
                Inputs(backend, settings, Progress(progress), stack), file, allow_pickle
            )
        else:
            inputs = Inputs(opened(source), settings, Progress(progress), stack)
            if is_trainer_folder(inputs):
                trainer = read_trainer_folder(inputs, allow_pickle)
            value = trainer.weights if trainer else read_folder(inputs, allow_pickle)
        if isinstance(value, Mapping) and not value:
            raise CorruptCheckpointError(f"{url} holds nothing to import. Check the path")
        _strip(value, strip_prefix, url)
        objs, found_step = _objects(value, name), _step_in(value)
        if trainer:
            objs = {} if value is None else objs
            objs |= {key: each for key, each in trainer.others.items() if key not in objs}
            found_step = trainer.step
        return manager.save(
            objs,
            step=found_step if step is None else step,
            metrics=trainer.metrics if trainer else None,
            metadata={"imported_from": url if tree.is_text(url) else ascii(url)},
        )


def _objects(value: Any, name: str | None) -> dict[str, Any]:
    if name is None and isinstance(value, Mapping) and not _is_state_dict(value):
        if value.keys() == {"state", "param_groups"}:
            return {"optimizer": value}
        if all(type(key) is str for key in value):
            return dict(value)
    return {name or "model": value}


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value or not all(type(key) is str for key in value):
        return False
    return hasattr(value, compat.METADATA) or all(
        isinstance(item, torch.Tensor) or key.endswith(compat.EXTRA_STATE)
        for key, item in value.items()
    )


def _state_dicts(value: Any, depth: int = 3) -> list[Any]:
    if _is_state_dict(value):
        return [value]
    if not depth or not isinstance(value, Mapping):
        return []
    return [found for item in value.values() for found in _state_dicts(item, depth - 1)]


def _strip(value: Any, prefix: str | None, url: str) -> None:
    """Only the caller knows whether "module." is a wrapper's, or the name of a sub-module."""

    def having(start: str) -> list[Any]:
        found = [state for state in _state_dicts(value) if isinstance(state, MutableMapping)]
        return [state for state in found if all(key.startswith(start) for key in state)]

    if prefix is None:
        for start in filter(having, _WRAPPER_PREFIXES):
            logger.warning(
                "The keys in %s start with %r, as a wrapper leaves them. To resume into the bare "
                "module, import it with strip_prefix=%r",
                *(url, start, start),
            )
        return
    states = {id(state): state for state in having(prefix)}
    if not states:
        raise ConfigError(f"{url} has no state dict whose keys all start with {prefix!r}")
    for state in states.values():
        consume_prefix_in_state_dict_if_present(state, prefix)


def _step_in(value: Any) -> int | None:
    found = [value.get(key) for key in _STEP_KEYS] if isinstance(value, Mapping) else []
    return next((step_or_none(step) for step in found if type(step) is int), None)
