"""What the adapters share: background saves whose outcome is never lost."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any

import torch

from ckptmgr.distributed.world import find_world
from ckptmgr.errors import CheckpointError, ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.manager import CheckpointManager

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


def best_is_gone(manager: CheckpointManager, step: int, metric: str, mode: str) -> str:
    """What to tell a user whose retention rule does not keep the framework's best model."""
    return (
        f"The best checkpoint, of step {step}, is no longer in {manager!r}. The manager owns "
        f"retention: add keep_best({metric!r}, mode={mode!r}) to its keep."
    )
