"""Reads a checkpoint for Lightning, and lets Lightning's own calls take a checkpoint's path."""

import io
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import Trainer

from ckptmgr._compat import lightning as compat
from ckptmgr.convert.arguments import split
from ckptmgr.convert.lightning_state import HPARAMS, RNG, Layout
from ckptmgr.errors import CheckpointNotFoundError, StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.integrations._common import Origin
from ckptmgr.integrations._lightning_strategies import replaced, state_of
from ckptmgr.manager import CheckpointManager
from ckptmgr.pipeline.load.checkpoint_reader import contents_of
from ckptmgr.pipeline.load.contents import Contents
from ckptmgr.pipeline.load.resume import ObjectsByLayout
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.wrappers import PerRank
from ckptmgr.storage.backends.paths import Location, normalize_url
from ckptmgr.storage.catalog.names import number_in_name

#: The managers that callbacks were given. A bare path gets its credentials from them.
MANAGERS: WeakSet[CheckpointManager] = WeakSet()
# By one of these Lightning knows a folder of DCP's, and one of DeepSpeed's.
_SHARDED = {"meta.pt", "checkpoint"}


class Resume(ObjectsByLayout):
    """One collective resume of a trainer. Pass it as `objs` with `strict`, and then `hand_over`."""

    def __init__(self, trainer: Trainer, allow_pickle: bool, with_rng: bool = False) -> None:
        self._trainer, self._state = trainer, state_of(trainer)
        self._allow_pickle, self._with_rng = allow_pickle, with_rng
        self._objs: dict[str, Any] = {}
        #: The names are known only with each checkpoint, which is before they are checked.
        self._strict_names: list[str] = []
        self.strict = trainer.lightning_module.strict_loading or self._strict_names

    def for_checkpoint(self, saved: SavedCheckpoint) -> dict[str, Any]:
        contents = Contents(saved)
        self._layout = layout = _layout_of(contents.objects, saved.path)
        objs = self._state.targets(layout, contents) | dict.fromkeys(layout.rest)
        # An import may hold these with any class. The live module has its own.
        unread = ("instance",) if self._allow_pickle else ("instance", "pickle")
        for name in {*HPARAMS, *HPARAMS.values()}.intersection(layout.rest):
            tree.check(contents.objects[name], saved.path)
            if any(node[0] in unread for node in tree.nodes(contents.objects[name])):
                del objs[name]
        if self._with_rng and RNG in contents.objects and not layout.is_imported:
            objs[RNG] = PerRank(None, on_resize="keep")
        self._objs, self._strict_names[:] = objs, [name for name in objs if name != layout.weights]
        return objs

    @property
    def rng(self) -> Any:
        """What this rank saved with `save_rng`, or None."""
        return self._objs[RNG].value if type(self._objs.get(RNG)) is PerRank else None

    def hand_over(self, path: str) -> dict[str, Any]:
        """Let Lightning go on as if it had read that path. Gives the dictionary that it holds."""
        trainer = self._trainer
        owners = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
        live = [getattr(owner, "hparams", {}) for owner in owners]
        checkpoint = self._layout.checkpoint(self._objs, live, warn=False)
        for key, own in zip(HPARAMS, live, strict=True):
            if key in self._layout.rest:
                checkpoint.setdefault(key, own)
        self._state.finish(checkpoint)
        with replaced(trainer.strategy, load_checkpoint=lambda *args, **kwargs: checkpoint):
            start_as_lightning_does(trainer, path)
        return compat.loaded_checkpoint(trainer)


def read(
    source: CheckpointManager | Origin,
    number: int | Checkpoint | None = None,
    given: Mapping[str, Any] | None = None,
    *,
    weights_only: bool = False,
) -> dict[str, Any]:
    """A checkpoint as Lightning's dictionary. `given` are hyperparameters that the caller has."""
    chosen: dict[str, Any] = {} if number is None else {"number": number}
    if weights_only:
        with source.open(**chosen) as reader:
            trees = contents_of(reader).objects
        layout = _layout_of(trees, reader.checkpoint.path)
        objs = source.load(keys=layout.keys(trees, weights_only=True), **chosen)
    else:
        objs = source.load(**chosen)
        layout = _layout_of(objs, f"That checkpoint of {getattr(source, 'url', source)}")
    return layout.checkpoint(objs, (given or {}, {}))


def is_ours(origin: Origin) -> bool:
    """Whether it is a run or one of its checkpoints, and not Lightning's own file or folder."""
    names = origin.names()
    return MANIFEST in names or any(number_in_name(name) is not None for name in names)


def require_lightnings_own(origin: Origin) -> None:
    """Raise unless an `init_from` is a file, or the folder that a sharded strategy writes."""
    names = origin.names()
    if not (names or origin.is_file()):
        raise CheckpointNotFoundError(f"init_from is {origin.url}, where nothing is.")
    if names and not _SHARDED.intersection(names):
        raise CheckpointNotFoundError(
            f"init_from is {origin.url}, which is neither a run nor one checkpoint: it holds "
            f"{listed(sorted(names))}. Name the checkpoint to start from."
        )


def may_be_ours(path: Any) -> bool:
    """Asks no store, so that Lightning's own files are read as they are without ckptmgr."""
    if not isinstance(path, str | os.PathLike):
        return False
    text = os.fspath(path).rstrip("/")
    if "://" not in text:
        return os.path.isdir(text)
    return number_in_name(text) is not None and not text.startswith(("http://", "https://"))


@contextmanager
def origin_of(where: Location | Checkpoint) -> Iterator[Origin]:
    """A path for which no manager was named, with the settings of the run that holds it."""
    url = normalize_url(where.path if isinstance(where, Checkpoint) else where).rstrip("/")
    for manager in list(MANAGERS):
        if manager._context.run_url.rstrip("/") in (url, split(url)[0]):
            yield Origin(manager, where)
            return
    with CheckpointManager(split(url)[0], cache_dir=False) as manager:
        yield Origin(manager, where)


class Read(dict[str, Any]):
    """A checkpoint that was read already, which `load_from_checkpoint` takes for a path."""


def start_as_lightning_does(trainer: Trainer, path: Any, weights_only: Any = None) -> None:
    """Lightning's own `resume_start`."""
    connector = compat.connector(trainer)
    type(connector).resume_start.__wrapped__(connector, path, weights_only)


def _load(original: Callable[..., Any], path: Any, map_location: Any = None, **options: Any) -> Any:
    checkpoint = dict(path) if type(path) is Read else None
    if may_be_ours(path):
        with origin_of(path) as origin:
            checkpoint = read(origin) if is_ours(origin) else None
    if checkpoint is None:
        return original(path, map_location=map_location, **options)
    if compat.keeps_devices(map_location):
        return checkpoint
    # Only torch knows all forms of `map_location`. This pickle is made here, of checked values.
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return original(file, map_location=map_location, weights_only=False)


def _resume_start(
    original: Callable[..., None],
    connector: Any,
    checkpoint_path: Any = None,
    *args: Any,
    **kw: Any,
) -> None:
    if may_be_ours(checkpoint_path):
        with origin_of(checkpoint_path) as origin:
            if is_ours(origin):
                resume = Resume(connector.trainer, origin.allow_pickle)
                resumed = origin.resume(resume, resume.strict)
                resume.hand_over(resumed.path if resumed else origin.url)
                return
    original(connector, checkpoint_path, *args, **kw)


def _layout_of(names: Collection[str], where: str) -> Layout:
    if (layout := Layout.of(names)) is None:
        raise StateMismatchError(
            f"{where} holds {listed(sorted(names))}, so it is neither "
            "ManagedCheckpoint's nor an imported .ckpt. Read it with ckptmgr.load or restore."
        )
    return layout


compat.wrap_readers(_load, _resume_start)
