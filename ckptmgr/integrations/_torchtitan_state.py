"""torchtitan's containers as the objects of a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components.checkpointer import DATALOADER, MODEL, TRAIN_STATE
from torchtitan.components.dataloader import ParallelAwareDataloader

from ckptmgr.errors import ConfigError, StateMismatchError, listed
from ckptmgr.state.wrappers import PerRank, RNGState

RNG = "rng"
_DEGREES = ("pp", "dp_replicate", "dp_shard", "cp", "tp", "ep")


class Model:
    """The stages that this rank holds, under the keys of the whole model.

    Unlike `ModelWrapper` it checks those keys, since a fused parameter appears only as copies under
    other names, and it keeps none of these copies between saves.
    """

    def __init__(self, parts: list[torch.nn.Module]) -> None:
        self._parts = parts
        with torch.no_grad():
            self._keys = list(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        # The parameters themselves, by which an overlapped save knows that they can wait.
        states = (part.state_dict(keep_vars=True) for part in self._parts)
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if missing := [key for key in self._keys if key not in state]:
            raise StateMismatchError(f"The checkpoint lacks the model's keys {listed(missing)}.")
        for part in self._parts:
            part.load_state_dict(state, strict=False)  # the other keys are other stages'

    def cast(self, dtype: torch.dtype) -> dict[str, Any]:
        """The state dict, with its floating-point tensors in `dtype`."""
        state = self.state_dict()
        for key, value in state.items():
            if torch.is_tensor(value) and value.is_floating_point():
                state[key] = value.detach().to(dtype)
        return state


class Position:
    """The state of a `ParallelAwareDataloader` as it is before that class pickles it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def state_dict(self) -> Any:
        return StatefulDataLoader.state_dict(self._loader)

    def load_state_dict(self, state: Any) -> None:
        StatefulDataLoader.load_state_dict(self._loader, state)


class Objects:
    """What a trainer saves and resumes. Making one is collective.

    The loader and the trainer's counters are stored once for each data-parallel rank, by the first
    rank that reads its data. Its peers' copies may differ: each stage seeds its workers otherwise.
    """

    def __init__(self, states: Mapping[str, Any], allow_pickle: bool) -> None:
        self._states = {name: value for name, value in states.items() if value is not None}
        self._by_data: list[str] = []
        self._writes_data = True
        loader, trainer = states.get(DATALOADER), states.get(TRAIN_STATE)
        # Stages have seeds of their own, and other ranks must share one. So the generators go back
        # only on the layout that saved them, which their name tells.
        dims = getattr(trainer, "parallel_dims", None)
        degrees = (f"{name}{n}" for name in _DEGREES if (n := getattr(dims, name, 1)) > 1)
        self._rng = ".".join([RNG, *degrees])
        self._states.setdefault(self._rng, RNGState())
        if isinstance(loader, ParallelAwareDataloader):
            self._by_data_rank(loader, allow_pickle)

    @property
    def names(self) -> list[str]:
        """What `exclude_from_loading` may name."""
        return [RNG if name == self._rng else name for name in self._states if name != MODEL]

    def to_save(self) -> dict[str, Any]:
        left_out = () if self._writes_data else self._by_data
        return {name: value for name, value in self._states.items() if name not in left_out}

    def to_load(self, excluded: Collection[str]) -> dict[str, Any]:
        left_out = {self._rng if name == RNG else name for name in excluded}
        return {name: value for name, value in self._states.items() if name not in left_out}

    def required(self, objs: Mapping[str, Any]) -> list[str]:
        """The names in `objs` that a checkpoint must hold."""
        return [name for name in objs if name != self._rng]

    def _by_data_rank(self, loader: Any, allow_pickle: bool) -> None:
        is_stock = all(
            getattr(type(loader), name) is getattr(ParallelAwareDataloader, name)
            for name in ("state_dict", "load_state_dict")
        )
        if not is_stock and not allow_pickle:
            raise ConfigError(
                f"{type(loader).__name__} overrides the state of ParallelAwareDataloader, which is "
                "a pickle. Keep the state in its dataset, or set checkpoint.allow_pickle if you "
                "trust this run's checkpoints."
            )

        def refuse(saved: Mapping[int, Any]) -> Any:
            raise StateMismatchError(
                f"The loader was saved by {len(saved)} data-parallel ranks, and there are "
                f"{loader.dp_world_size} now. Its position cannot be divided anew. Keep that "
                f"degree, or add {DATALOADER!r} to checkpoint.exclude_from_loading for this one "
                "start, which reads the data from its beginning."
            )

        key = loader.dp_rank
        self._states[DATALOADER] = PerRank(Position(loader) if is_stock else loader, refuse, key)
        self._by_data.append(DATALOADER)
        if TRAIN_STATE in self._states:
            self._states[TRAIN_STATE] = PerRank(
                self._states[TRAIN_STATE], lambda saved: saved.get(key, saved[0]), key
            )
            self._by_data.append(TRAIN_STATE)
        if dist.is_initialized():
            keys = [None] * dist.get_world_size()
            dist.all_gather_object(keys, key)
            self._writes_data = keys.index(key) == dist.get_rank()
