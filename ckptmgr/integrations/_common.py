"""What the adapters share: background saves whose outcome is never lost, and `init_from`."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from ckptmgr.convert.arguments import has_file, split
from ckptmgr.convert.inputs import Inputs
from ckptmgr.distributed.world import find_world
from ckptmgr.errors import CheckpointError, ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.manager import CheckpointManager, load, open_checkpoint, restore
from ckptmgr.pipeline.load.checkpoint_reader import CheckpointReader
from ckptmgr.storage.backends import Backend, open_backend
from ckptmgr.storage.backends.paths import Location, normalize_url, scheme_of
from ckptmgr.storage.catalog.names import number_in_name
from ckptmgr.storage.io.progress import Progress

logger = logging.getLogger(__name__)


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of a framework, and says what to install if they fail."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"ckptmgr.integrations.{extra} needs the extra {extra!r}: {error}. "
            f'Run pip install ".[{extra}]" in ckptmgr\'s source folder.',
            name=error.name,
        ) from error


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    """The logged values that are numbers, as a checkpoint's metrics."""
    plain = {
        name: value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
        for name, value in values.items()
    }
    return {str(name): float(value) for name, value in plain.items() if isinstance(value, Real)}


class Saves:
    """A manager's saves during one framework's training. Every rank makes the same calls."""

    def __init__(self, manager: CheckpointManager) -> None:
        if not isinstance(manager, CheckpointManager):
            raise ConfigError(
                f"Expected a CheckpointManager, not {manager!r}. Pass CheckpointManager(path)."
            )
        self.manager = manager
        self._pending: Future[Checkpoint] | None = None
        self._missed_step: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Lightning's ddp_spawn pickles its callbacks for each fit or test.
        return vars(self) | {"_pending": None}

    def check_ranks(self, world_size: int) -> None:
        """Ranks that saved separately would store partial checkpoints, and prune good ones."""
        size = find_world(self.manager._context.process_group).size
        if size != world_size:
            raise ConfigError(
                f"The trainer has {world_size} ranks, but {self.manager!r} would save with {size}. "
                "Give the manager the trainer's process_group, which is the default."
            )

    def start(
        self,
        objs: Mapping[str, Any],
        *,
        step: int,
        metrics: Mapping[str, float],
        metadata: Mapping[str, Any],
    ) -> None:
        """Save in the background. If the last save failed, this one is made before that raises."""
        self._pending = None  # Its failure is left untaken, for the manager to raise.
        self._pending = self.manager.save_async(objs, step=step, metrics=metrics, metadata=metadata)

    def watch_best(self, step: int, metric: str, mode: str) -> None:
        """Warn if the manager's rule has removed that step once the pending save is stored."""

        def look(_: object) -> None:
            # This is only advice. If the store is failing, the save itself says so.
            with suppress(CheckpointError):
                held = [checkpoint.step or 0 for checkpoint in self.manager.list()]
                if step < max(held, default=0) and step not in held:
                    self._missed_step = step
                    logger.warning("%s", best_is_gone(self.manager, step, metric, mode))

        if self._pending is not None and step != self._missed_step:
            self._pending.add_done_callback(look)

    def join(self) -> None:
        """Wait for the pending save, and raise its failure."""
        if self._pending is None:
            return
        # It stays pending if this wait is interrupted.
        self._pending.exception()
        pending, self._pending = self._pending, None
        pending.result()

    def finish(self) -> None:
        """Wait for the pending save and the mirrors, and raise if either failed."""
        self.join()
        self.manager.wait()

    def finish_after_error(self, save: Callable[[], None] | None = None) -> None:
        """`finish`, and one last `save`. The error that ended training stays the one raised."""
        for action in (self.finish, save, self.finish) if save else (self.finish,):
            try:
                action()
            except Exception as failure:
                logger.error("Training failed, and so did a save: %s", failure)


class Origin:
    """What a user names to start from: a run, one of its checkpoints, or a framework's own files.

    It is only read. A URL of the manager's own scheme gets the manager's `storage_options`.
    Making one checks the argument, and touches no store.
    """

    def __init__(self, manager: CheckpointManager, where: Location | Checkpoint) -> None:
        if not isinstance(where, str | os.PathLike | Checkpoint):
            raise ConfigError(f"Expected a path, a URL or a Checkpoint, not {where!r}.")
        self._manager = manager
        self.url = normalize_url(where.path if isinstance(where, Checkpoint) else where)
        self.url = self.url.rstrip("/") or "/"

    @cached_property
    def own(self) -> Checkpoint | None:
        """The manager's checkpoint at this path, which its cache and its mirrors may serve."""
        return next((each for each in self._manager.list() if each.path == self.url), None)

    def names(self, folder: str = "") -> list[str]:
        """What the folder holds, or one within it. Empty for a file, and where nothing is."""
        if self.is_file():
            return []
        with closing(self._open(self.url)) as backend:
            return [entry.name for entry in backend.list(folder)]

    def is_file(self) -> bool:
        folder, name = split(self.url)
        with closing(self._open(folder)) as backend:
            return bool(name) and has_file(backend, name)

    def resume(self, objs: Any, strict: bool | Collection[str] = True) -> Checkpoint | None:
        """Collective. Load the checkpoint, or the run's newest, into `objs`. Raises if none."""
        if self.own is not None:
            return self._manager.resume(objs, self.own, strict=strict)
        group = self._manager._context.process_group
        return restore(self.url, objs, strict=strict, process_group=group, **self._read_options())

    def load(self, keys: list[str] | None = None) -> dict[str, Any]:
        """The objects of the checkpoint, or of the run's newest, on this rank alone."""
        if self.own is not None:
            return self._manager.load(self.own, keys=keys)
        return load(self.url, keys=keys, **self._read_options())

    def open(self) -> CheckpointReader:
        """A reader of the checkpoint, or of the run's newest. Close it."""
        if self.own is not None:
            return self._manager.open(self.own)
        return open_checkpoint(self.url, **self._read_options())

    @property
    def allow_pickle(self) -> bool:
        return self._manager._context.allow_pickle

    @contextmanager
    def local(self) -> Iterator[Path]:
        """The file or folder on a local disk. A download lasts as long as the block."""
        if scheme_of(self.url) is None:
            yield Path(self.url)
            return
        folder, name = split(self.url) if self.is_file() else (self.url, "")
        context = self._manager._context
        with ExitStack() as stack:
            backend = stack.enter_context(closing(self._open(folder)))
            inputs = Inputs(backend, context.config, Progress(context.shows_bars), stack)
            listed = [] if name else backend.list("", recursive=True)
            for file in [name] if name else [each.name for each in listed if not each.is_folder]:
                inputs.fetch(file)
            yield inputs.folder / name

    def _open(self, url: str) -> Backend:
        config = self._manager._context.config
        return open_backend(url, storage_options=self._storage_options(), config=config)

    def _storage_options(self) -> Any:
        is_alike = scheme_of(self.url) == scheme_of(self._manager._context.run_url)
        return self._manager._reopen.keywords["storage_options"] if is_alike else None

    def _read_options(self) -> dict[str, Any]:
        given = self._manager._reopen.keywords
        options = {name: given[name] for name in ("config", "allow_pickle", "progress")}
        numbered = (name for name in self.names() if number_in_name(name) is not None)
        prefixes = {name.rpartition(".")[0] for name in numbered}
        if given["prefix"] in prefixes or len(prefixes) == 1:
            options["prefix"] = given["prefix"] if given["prefix"] in prefixes else prefixes.pop()
        # It is read once, so a copy in the cache would only take room.
        return options | {"storage_options": self._storage_options(), "cache_dir": False}


def best_is_gone(manager: CheckpointManager, step: int, metric: str, mode: str) -> str:
    """What to tell a user whose retention rule does not keep the framework's best model."""
    return (
        f"The best checkpoint, of step {step}, is no longer in {manager!r}. The manager owns "
        f"retention: add keep_best({metric!r}, mode={mode!r}) to its keep."
    )
