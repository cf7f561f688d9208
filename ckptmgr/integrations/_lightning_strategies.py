"""How each of Lightning's strategies gives its weights and optimizers, and takes them back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
)

from ckptmgr._compat import deepspeed
from ckptmgr._compat import lightning as compat
from ckptmgr.convert.lightning_state import LARGE, OPTIMIZERS, WEIGHTS, Layout
from ckptmgr.errors import ConfigError, StateMismatchError
from ckptmgr.format.engines import engine_parts
from ckptmgr.pipeline.load.contents import Contents
from ckptmgr.state.handlers.dtensors import is_dtensor
from ckptmgr.state.wrappers import Sharded


class Replicated:
    """One device or DDP: rank 0's state is stored, and Lightning loads it on every rank.

    Also the base of the others. One serves one save or one resume, and all ranks call it alike.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.strategy: Any = trainer.strategy
        self.is_fitting = trainer.state.fn == "fit"

    def can_save(self) -> bool:
        """False while the strategy holds gradients that Lightning does not know of."""
        return True

    def dump(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Lightning's dictionary, and this rank's objects for its large entries."""
        # As in Lightning, every rank builds its checkpoint, which may be collective. The others
        # differ from rank 0's in their metrics, buffers and timers.
        checkpoint = compat.connector(self.trainer).dump_checkpoint(weights_only=False)
        large = {key: checkpoint.get(key) for key in LARGE}
        return checkpoint, large if self.trainer.is_global_zero else {}

    def targets(self, layout: Layout, contents: Contents) -> dict[str, Any]:
        """The objects into which a resume reads the large entries."""
        return dict.fromkeys([layout.weights, *layout.optimizers])

    def finish(self, checkpoint: dict[str, Any]) -> None:
        """Do what the strategy's own `load_checkpoint` does once it has read the large entries."""


class ModelParallel(Replicated):
    """FSDP2 and tensor parallelism: each rank saves and fills its parts of the live objects."""

    def dump(self) -> tuple[dict[str, Any], dict[str, Any]]:
        weights, optimizers = self._states()
        given = _skeleton([weights, optimizers])
        pending = iter(optimizers)
        # The strategy's own methods would copy everything to the CPU, or gather it on rank 0.
        with replaced(
            self.strategy,
            lightning_module_state_dict=lambda: weights,
            optimizer_state=lambda optimizer: next(pending),
        ):
            checkpoint = compat.connector(self.trainer).dump_checkpoint(weights_only=False)
        large = {key: checkpoint.get(key) for key in LARGE}
        is_edited = not _same(given, list(large.values()))  # by an `on_save_checkpoint`
        return checkpoint, self._objects(large, is_edited)

    def targets(self, layout: Layout, contents: Contents) -> dict[str, Any]:
        self._refuse_engine(layout, contents)
        optimizers = layout.optimizer_objects(self.trainer.optimizers) if self.is_fitting else {}
        return {layout.weights: self.strategy.model} | optimizers

    def finish(self, checkpoint: dict[str, Any]) -> None:
        for key in LARGE:
            checkpoint.pop(key, None)

    def _refuse_engine(self, layout: Layout, contents: Contents) -> None:
        if engine_parts(contents.objects[layout.weights]) is not None:
            raise StateMismatchError(
                f"{contents.saved.path} was saved under DeepSpeed. For this strategy, export it "
                "to a .ckpt, and import that into a new run."
            )

    def _states(self) -> tuple[dict[str, Any], list[Any]]:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        # An optimizer's state dict holds its live dicts, which a hook must not change.
        optimizers = [_skeleton(each.state_dict()) for each in self.trainer.optimizers]
        return get_model_state_dict(self.strategy.model), optimizers

    def _objects(self, large: dict[str, Any], is_edited: bool) -> dict[str, Any]:
        if not is_edited:
            return {WEIGHTS: self.strategy.model, OPTIMIZERS: list(self.trainer.optimizers)}
        return self._without_copies(large)

    def _without_copies(self, large: dict[str, Any]) -> dict[str, Any]:
        """Of what every rank holds whole, such as a buffer, rank 0's counts."""
        if self.trainer.is_global_zero or not isinstance(large[WEIGHTS], Mapping):
            return large
        weights = copy(large[WEIGHTS])
        for key, value in large[WEIGHTS].items():
            if not (is_dtensor(value) or type(value) is Sharded):
                del weights[key]
        return large | {WEIGHTS: weights}


class FullySharded(ModelParallel):
    """FSDP1, through its sharded state dicts, in which no parameter is flattened."""

    def targets(self, layout: Layout, contents: Contents) -> dict[str, Any]:
        self._refuse_engine(layout, contents)
        with self._sharded():
            weights = self.strategy.model.state_dict()
        #: By the id of each `Sharded` target, that target and FSDP's tensor behind it.
        self._wrapped: dict[int, tuple[Sharded, Any]] = {}
        objs = {layout.weights: _map(self._wrap, weights)}
        if not self.is_fitting:
            return objs
        states: list[Any] = [{"state": {}} for _ in self.trainer.optimizers]
        objs |= layout.optimizer_objects(states)
        # A fresh optimizer has no state, so each saved tensor is divided like its parameter. One
        # that is saved under a number and not a name is read whole.
        for index, name in enumerate(layout.optimizers):
            for leaf in contents.leaves(name):
                at, *path = leaf.path[1:] if name == OPTIMIZERS else (str(index), *leaf.path[1:])
                like = weights.get(path[1]) if len(path) == 3 and path[0] == "state" else None
                if leaf.tensor is None or like is None or int(at) >= len(states):
                    continue
                if (leaf.tensor.shape, f"torch.{leaf.tensor.dtype}") == (
                    tuple(like.size()),
                    str(like.dtype),
                ):
                    own = states[int(at)]["state"].setdefault(path[1], {})
                    own[path[2]] = self._wrap(like.clone())
        return objs

    def finish(self, checkpoint: dict[str, Any]) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel, OptimStateKeyType

        def unwrap(value: Any) -> Any:
            return self._wrapped.get(id(value), (None, value))[1]

        model, optimizers = self.strategy.model, self.trainer.optimizers
        weights, states = (_map(unwrap, checkpoint.pop(key, [])) for key in LARGE)
        if self.is_fitting and len(states) != len(optimizers):
            raise StateMismatchError(
                f"The checkpoint has {len(states)} optimizers, and the module {len(optimizers)}."
            )
        with self._sharded():
            model.load_state_dict(weights, strict=self.trainer.lightning_module.strict_loading)
            for optimizer, state in zip(optimizers, states, strict=False):
                if any(type(key) is int for key in _parameter_keys(state)):
                    state = FullyShardedDataParallel.rekey_optim_state_dict(
                        _by_position(state), OptimStateKeyType.PARAM_NAME, model, optim=optimizer
                    )
                optimizer.load_state_dict(
                    FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state)
                )

    def _states(self) -> tuple[dict[str, Any], list[Any]]:
        from torch.distributed.fsdp import FullyShardedDataParallel

        model, optimizers = self.strategy.model, self.trainer.optimizers
        with self._sharded():
            weights = model.state_dict()
            states = [FullyShardedDataParallel.optim_state_dict(model, each) for each in optimizers]
        if not self.strategy.kwargs.get("use_orig_params"):
            # Without FSDP, an optimizer goes by position, and has the module's order.
            order = {name: at for at, name in enumerate(weights)}
            for group in (group for state in states for group in state["param_groups"]):
                group["params"] = sorted(group["params"], key=order.__getitem__)
        return weights, states

    def _objects(self, large: dict[str, Any], is_edited: bool) -> dict[str, Any]:
        return self._without_copies(_map(_as_sharded, large))

    def _sharded(self) -> Any:
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        return FullyShardedDataParallel.state_dict_type(
            self.strategy.model, StateDictType.SHARDED_STATE_DICT
        )

    def _wrap(self, value: Any) -> Any:
        if (wrapped := _as_sharded(value)) is not value:
            self._wrapped[id(wrapped)] = wrapped, value
        return wrapped


class DeepSpeed(Replicated):
    """The engine is saved as it is, with its optimizer, in the place of the weights."""

    def can_save(self) -> bool:
        return not deepspeed.is_accumulating(self.strategy.model)

    def dump(self) -> tuple[dict[str, Any], dict[str, Any]]:
        # As with the strategy's own save, what a hook does to these two is not stored.
        with replaced(self.strategy, optimizer_state=lambda optimizer: {}):
            checkpoint = compat.connector(self.trainer).dump_checkpoint(weights_only=False)
        return checkpoint, {WEIGHTS: self.strategy.model, OPTIMIZERS: None}

    def targets(self, layout: Layout, contents: Contents) -> dict[str, Any]:
        if self.is_fitting and engine_parts(contents.objects[layout.weights]) is None:
            raise StateMismatchError(
                f"{contents.saved.path} was saved under another strategy, and DeepSpeed cannot "
                "take its optimizer. Resume with that strategy, or start a new run with the "
                "module that load_module gives."
            )
        return {layout.weights: self.strategy.model}

    def finish(self, checkpoint: dict[str, Any]) -> None:
        for key in LARGE:
            checkpoint.pop(key, None)


_SUPPORTED: dict[Any, type[Replicated]] = {
    Strategy: Replicated,
    ModelParallelStrategy: ModelParallel,
    FSDPStrategy: FullySharded,
    DeepSpeedStrategy: DeepSpeed,
}


def state_of(trainer: Trainer) -> Replicated:
    """The handling of the trainer's strategy. Raises if that is not known."""
    own = type(trainer.strategy)
    if getattr(trainer.strategy, "load_full_weights", False):
        raise ConfigError("load_full_weights is for Lightning's own files. Leave it out.")
    for known, handling in _SUPPORTED.items():
        if own.save_checkpoint is known.save_checkpoint and (
            own.load_checkpoint is known.load_checkpoint
        ):
            return handling(trainer)
    raise ConfigError(
        f"ckptmgr does not support {own.__name__}, which writes checkpoints in its own way. Use "
        "one of the strategies in docs/lightning.md, or Lightning's ModelCheckpoint."
    )


@contextmanager
def replaced(owner: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    """Give one object other methods for a while."""
    before = {name: vars(owner)[name] for name in methods if name in vars(owner)}
    vars(owner).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(owner)[name]
        vars(owner).update(before)


def _as_sharded(value: Any) -> Any:
    """This rank's part of one of FSDP1's `ShardedTensor`s. Any other value stays as it is."""
    if not (isinstance(value, torch.Tensor) and hasattr(type(value), "local_shards")):
        return value
    shape, shards = value.size(), value.local_shards()  # type: ignore[attr-defined]
    if not shards:
        empty = torch.empty([0, *shape[1:]], dtype=value.dtype)
        return Sharded(empty, shape=shape, offset=[0] * len(shape))
    (shard,) = shards
    return Sharded(shard.tensor, shape=shape, offset=shard.metadata.shard_offsets)


def _parameter_keys(state: dict[str, Any]) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def _by_position(state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state dict whose numbers count through its groups. FSDP's need not."""
    numbers = {key: at for at, key in enumerate(_parameter_keys(state))}
    groups = [g | {"params": [numbers[k] for k in g["params"]]} for g in state["param_groups"]]
    return {"state": {numbers[k]: v for k, v in state["state"].items()}, "param_groups": groups}


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested dicts and lists, with `function` of each other value."""
    if isinstance(value, dict):
        mapped = copy(value)  # It keeps a state dict's metadata.
        mapped.update({key: _map(function, item) for key, item in value.items()})
        return mapped
    return [_map(function, item) for item in value] if type(value) is list else function(value)


def _skeleton(value: Any) -> Any:
    return _map(lambda leaf: leaf, value)


def _same(a: Any, b: Any) -> bool:
    """Whether nested dicts and lists lead to the very same values."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    if type(a) is type(b) is list:
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b
