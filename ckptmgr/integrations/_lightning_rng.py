"""`save_rng`: each rank's generators, and its place in the epoch, for an exact resume.

Lightning opens the loaders of a resumed fit before it restarts the epoch, and begins a loader
without a state at its first batch. So this notes the generators at the moments when an epoch
opens its loaders, and a resume goes through those moments again.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from ckptmgr._compat import lightning as compat
from ckptmgr.errors import ConfigError, StateMismatchError
from ckptmgr.state.handler import has_methods
from ckptmgr.state.handlers import generators

_LOADERS = "combined_loader"


class Generators:
    """Follows one fit of one rank, on the training's thread, from its making until `detach`."""

    def __init__(self, trainer: Trainer) -> None:
        step = inspect.signature(trainer.lightning_module.training_step)
        if "dataloader_iter" in step.parameters:
            raise ConfigError(
                "save_rng cannot follow a training_step that takes dataloader_iter. Take a batch."
            )
        self._trainer = trainer
        #: The generators before this epoch's loaders were "opened", and before its "first" batch.
        self._epoch: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        self._resumed: dict[str, Any] | None = None
        self._is_first_epoch, self._is_next_epoch = True, False
        fit_loop = trainer.fit_loop
        self._hooks: list[tuple[Any, str, Callable[..., None]]] = [
            (fit_loop, compat.NEW_LOADERS, self._new_loaders),
            (fit_loop, compat.EPOCH_START, self._epoch_start),
            (fit_loop.epoch_loop, compat.OPEN_LOADERS, self._open_loaders),
            (compat.val_loop(trainer), compat.SKIP_VALIDATION, self._without_drawing),
        ]
        for loop, name, hook in self._hooks:
            vars(loop)[name] = partial(hook, partial(getattr(type(loop), name), loop))

    def detach(self) -> None:
        for loop, name, _ in self._hooks:
            vars(loop).pop(name, None)

    def state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What this rank saves. Of the loaders' states, Lightning would keep rank 0's alone."""
        loaders = compat.loader_states(checkpoint).get(_LOADERS)
        return {"now": self._take(), "epoch": dict(self._epoch), "loaders": loaders}

    def resume(self, state: dict[str, Any], checkpoint: dict[str, Any]) -> None:
        """Take a saved `state`. It is applied at the first epoch after `start`."""
        self._saved = state
        if state["loaders"] is not None:
            compat.loader_states(checkpoint)[_LOADERS] = state["loaders"]

    def start(self) -> None:
        """The training starts. A learning rate finder may have run the loops before."""
        self._resumed, self._saved, self._is_first_epoch = self._saved, None, True

    def _new_loaders(self, original: Callable[[], None]) -> None:
        original()
        if self._saved is not None and not self._trainer.fit_loop.restarting:
            # At an epoch's end Lightning drops their states, and with them their own generators.
            stateful = filter(_is_stateful, self._loaders())
            for loader, state in zip(stateful, self._saved["loaders"] or (), strict=False):
                loader.load_state_dict(state)
        self._epoch = {"opened": self._take(), "is_new": True}

    def _without_drawing(self, original: Callable[[], None]) -> None:
        before = self._take()
        original()
        self._put(before)

    def _epoch_start(self, original: Callable[[], None]) -> None:
        if self._resumed is not None:
            self._put(self._resumed["now"])  # The hooks at an epoch's start may draw.
            self._is_next_epoch = compat.starts_next_epoch(self._trainer)
            if self._is_next_epoch:
                self._trainer.fit_loop.reset_restart_stage()
        original()

    def _open_loaders(self, original: Callable[[Any], None], fetcher: Any) -> None:
        resumed, self._resumed = self._resumed, None
        is_first, self._is_first_epoch = self._is_first_epoch, False
        if resumed is not None and self._is_next_epoch:
            # Lightning does this only for loaders that have a length.
            self._trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
        if resumed is not None and (taken := compat.batches_taken(self._trainer)):
            self._go_on(resumed, fetcher, taken)
            original(fetcher)
            return
        if resumed is not None or not is_first:
            self._epoch = {"opened": self._take(), "is_new": False}
        if resumed is not None:
            iter(fetcher)
        original(fetcher)
        self._epoch["first"] = self._take()

    def _go_on(self, resumed: dict[str, Any], fetcher: Any, taken: int) -> None:
        """Within an epoch: read the batches again that were trained on, and drop them."""
        self._epoch = epoch = resumed["epoch"]
        is_stateful = any(map(_is_stateful, self._loaders()))
        if not is_stateful and "first" in epoch and taken < self._trainer.num_training_batches:
            if epoch["is_new"]:
                fetcher.teardown()  # Persistent workers draw their seed only when they start.
            self._put(epoch["opened"])
            iter(fetcher)
            self._put(epoch["first"])
            for _ in range(taken):
                next(fetcher, None)
            fetcher.fetched -= taken  # Lightning adds them itself.
        self._put(resumed["now"])

    def _loaders(self) -> list[Any]:
        return compat.train_loaders(self._trainer)

    def _sources(self) -> tuple[list[torch.Generator], list[DistributedSampler[Any]]]:
        """The generators of the loaders and their samplers, and the samplers that have a seed."""
        found: list[Any] = []
        samplers: list[Any] = []
        for loader in self._loaders():
            holders = [loader, getattr(loader, "batch_sampler", None)]
            holders += [getattr(each, "sampler", None) for each in holders]
            # Lightning gives these the seed of `seed_everything`, which a restart may have changed.
            samplers += [each for each in holders if isinstance(each, DistributedSampler)]
            if not _is_stateful(loader):
                found += [getattr(each, "generator", None) for each in holders]
        return [each for each in found if isinstance(each, torch.Generator)], samplers

    def _take(self) -> dict[str, Any]:
        own, samplers = self._sources()
        return {
            "global": generators.global_states(),
            "own": [generators.pack("torch:", each.get_state()) for each in own],
            "seeds": [sampler.seed for sampler in samplers],
        }

    def _put(self, states: dict[str, Any]) -> None:
        own, samplers = self._sources()
        if len(own) != len(states["own"]):
            raise StateMismatchError(
                "The training loaders have other generators than at the save. Build them as they "
                "were, or resume with save_rng=False."
            )
        for generator, state in zip(own, states["own"], strict=True):
            generator.set_state(generators.unpack("torch:", state))
        for sampler, seed in zip(samplers, states["seeds"], strict=False):
            sampler.seed = seed
        generators.set_global_states(generators.unpack_globals(states["global"]))


def _is_stateful(loader: Any) -> bool:
    return has_methods(loader, "state_dict", "load_state_dict")
