"""A foreign checkpoint, saved as the next checkpoint of a run."""

import logging
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ckptmgr._compat import torch as compat
from ckptmgr.config import read_config
from ckptmgr.convert.arguments import check_flags, has_file, split
from ckptmgr.convert.foreign import read_file, read_folder
from ckptmgr.convert.inputs import Inputs
from ckptmgr.convert.ordering import order_by_step
from ckptmgr.convert.trainer_folder import is_trainer_folder, read_trainer_folder
from ckptmgr.errors import ConfigError, CorruptCheckpointError
from ckptmgr.format import tree
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.manager import CheckpointManager
from ckptmgr.pipeline.save.labels import read_labels, step_or_none
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.backends.paths import Location, Options
from ckptmgr.storage.io.progress import Progress

logger = logging.getLogger(__name__)

_WRAPPER_PREFIXES = ("module.", f"{compat.COMPILED_ATTRIBUTE}.")
_STEP_KEYS = ("step", "global_step")
_L = TypeVar("_L", bound=Location)


class _Source(NamedTuple):
    """What one source holds. Its tensors are valid while its files are open."""

    url: str
    objs: dict[str, Any]
    step: int | None
    metrics: dict[str, float] | None


@overload
def import_checkpoint(
    source: Location,
    target: Location,
    *,
    name: str | None = ...,
    step: int | None = ...,
    strip_prefix: str | None = ...,
    allow_pickle: bool = ...,
    prefix: str = ...,
    source_options: Options | None = ...,
    target_options: Options | None = ...,
    target_backend: str | None = ...,
    config: Any = ...,
    progress: bool = ...,
) -> Checkpoint: ...
@overload
def import_checkpoint(
    source: list[_L] | tuple[_L, ...],
    target: Location,
    *,
    name: str | None = ...,
    step: int | None = ...,
    strip_prefix: str | None = ...,
    allow_pickle: bool = ...,
    prefix: str = ...,
    source_options: Options | None = ...,
    target_options: Options | None = ...,
    target_backend: str | None = ...,
    config: Any = ...,
    progress: bool = ...,
) -> list[Checkpoint]: ...
def import_checkpoint(
    source: Location | Sequence[Location],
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
) -> Checkpoint | list[Checkpoint]:
    """Save a `torch.save` file, safetensors or a DCP folder as the next checkpoint of `target`.

    A bare state dict becomes the object "model", and each entry of another dict an object of its
    own. With `name`, all of it becomes one object. `strip_prefix` is taken off the keys of state
    dicts. `allow_pickle` lets the source run code, and DCP needs it. Returns the new checkpoint.

    Of a folder of Transformers' `Trainer` it keeps everything, so that the adapter resumes it.

    A list of sources is checked as a whole, and then saved in the order of their steps. It returns
    the list of the new checkpoints.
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

    def read(path: Location, stack: ExitStack) -> _Source:
        def inputs_at(folder: Location) -> Inputs:
            backend = open_backend(folder, storage_options=source_options, config=settings)
            stack.enter_context(closing(backend))
            return Inputs(backend, settings, Progress(progress), stack)

        return _read(path, inputs_at, name, strip_prefix, allow_pickle)

    def save(path: Location, label: int | None) -> Checkpoint:
        with ExitStack() as stack:
            found = read(path, stack)
            return manager.save(
                found.objs,
                step=found.step if label is None else label,
                metrics=found.metrics,
                metadata={
                    "imported_from": found.url if tree.is_text(found.url) else ascii(found.url)
                },
            )

    def look(path: Location) -> tuple[str, int | None]:
        with ExitStack() as stack:
            found = read(path, stack)
            return found.url, found.step

    with manager:
        if isinstance(source, str | bytes) or not isinstance(source, Sequence):
            return save(source, step)
        if not source:
            raise ConfigError("There is no source to import. Check the path or the pattern")
        if len(source) == 1:
            return [save(source[0], step)]
        if step is not None:
            raise ConfigError("step labels one source. Leave it out, or import them one by one")
        # Each is read twice, so that one at a time takes memory and room in the temporary folder.
        urls, steps = zip(*map(look, source), strict=True)
        return [save(source[at], label) for at, label in order_by_step(urls, steps)]


def _read(
    source: Location,
    inputs_at: Callable[[Location], Inputs],
    name: str | None,
    strip_prefix: str | None,
    allow_pickle: bool,
) -> _Source:
    folder, file = split(source)
    inputs = inputs_at(folder)
    url, trainer = inputs.backend.url_of(file), None
    if file and has_file(inputs.backend, file):
        value = read_file(inputs, file, allow_pickle)
    else:
        inputs = inputs_at(source)
        if is_trainer_folder(inputs):
            trainer = read_trainer_folder(inputs, allow_pickle)
        value = trainer.weights if trainer else read_folder(inputs, allow_pickle)
    if isinstance(value, Mapping) and not value:
        raise CorruptCheckpointError(f"{url} holds nothing to import. Check the path")
    _strip(value, strip_prefix, url)
    if trainer is None:
        return _Source(url, _objects(value, name), _step_in(value), None)
    objs = {} if value is None else _objects(value, name)
    objs |= {key: each for key, each in trainer.others.items() if key not in objs}
    return _Source(url, objs, trainer.step, trainer.metrics)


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
