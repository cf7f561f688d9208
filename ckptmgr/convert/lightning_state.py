"""Lightning's checkpoint dictionary to a checkpoint's objects, and back. It needs no Lightning."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from ckptmgr.convert.lightning_hparams import Flattened, plain_nodes, rebuild
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import engines, tree
from ckptmgr.state.handler import is_tensor
from ckptmgr.state.handlers.configs import is_config

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"
# The large entries are objects of their own, so that `load(keys=...)` can read one alone.
LARGE = (WEIGHTS, OPTIMIZERS)
OBJECTS = (*LARGE, "trainer", "described")
#: Beside those, with `save_rng`: each rank's generators.
RNG = "rng"
VERSION = "pytorch-lightning_version"
#: The keys of the module's and the data module's hyperparameters, and of their container's class.
HPARAMS = {
    "hyper_parameters": "hparams_type",
    "datamodule_hyper_parameters": "datamodule_hparams_type",
}
_COPIES, _ENGINE_OPTIMIZER = "fp32", "optimizer"
# As in Lightning's own `save_weights_only`.
_ONLY_FOR_TRAINING = (OPTIMIZERS, "lr_schedulers", "callbacks")


@dataclass(frozen=True)
class Layout:
    """Which objects of a checkpoint hold what. An import has one for each of Lightning's keys."""

    weights: str
    #: `OPTIMIZERS` alone, which is a list; or an object for each optimizer; or none.
    optimizers: tuple[str, ...]
    rest: tuple[str, ...]

    @classmethod
    def of(cls, names: Collection[str]) -> "Layout | None":
        """None if these are not the objects of a Lightning checkpoint."""
        if VERSION not in names:
            is_ours = set(OBJECTS) <= set(names)
            return cls(WEIGHTS, (OPTIMIZERS,), ("trainer", "described")) if is_ours else None
        # A sharded checkpoint of Lightning's numbers its optimizers, and FSDP's has "model".
        weights = WEIGHTS if WEIGHTS in names else "model"
        numbered = tuple(takewhile(names.__contains__, (f"optimizer_{at}" for at in count())))
        optimizers = (OPTIMIZERS,) if OPTIMIZERS in names else numbered
        rest = tuple(name for name in names if name not in (weights, *optimizers))
        return cls(weights, optimizers, rest) if weights in names else None

    @property
    def is_imported(self) -> bool:
        return VERSION in self.rest

    def weights_key(self, trees: Mapping[str, Any]) -> str:
        """The key path of the state dict. DeepSpeed's is within its engine, at best in float32."""
        if (parts := engines.engine_parts(trees[self.weights])) is None:
            return self.weights
        return f"{self.weights}/{_COPIES if _COPIES in parts else engines.WEIGHTS}"

    def keys(self, trees: Mapping[str, Any], *, weights_only: bool) -> list[str]:
        """What `checkpoint` needs of a checkpoint with these trees."""
        keys = [self.weights_key(trees), *self.rest]
        parts = engines.engine_parts(trees[self.weights])
        if parts is not None:
            wanted = (engines.MARK,) if weights_only else (engines.MARK, _ENGINE_OPTIMIZER)
            keys += [f"{self.weights}/{key}" for key in wanted if key in parts]
        return keys if weights_only else [*keys, *self.optimizers]

    def optimizer_objects(self, each: Sequence[Any]) -> dict[str, Any]:
        """A value for each optimizer, under the names that this checkpoint has for them."""
        if self.optimizers in ((), (OPTIMIZERS,)):
            return {OPTIMIZERS: list(each)}
        return {f"optimizer_{at}": value for at, value in enumerate(each)}

    def checkpoint(
        self,
        objs: Mapping[str, Any],
        live: Sequence[Mapping[Any, Any]] = ({}, {}),
        *,
        warn: bool = True,
        weights_only: bool = False,
    ) -> dict[str, Any]:
        """Lightning's dictionary. `live` has the module's and the data module's hyperparameters."""
        if self.is_imported:
            checkpoint = {name: objs[name] for name in self.rest if name in objs}
        else:
            checkpoint = dict(objs["trainer"])
            _rebuild_hparams(checkpoint, objs["described"], live, warn)
        checkpoint[WEIGHTS] = objs[self.weights]
        if states := [objs[name] for name in self.optimizers if objs.get(name) is not None]:
            checkpoint[OPTIMIZERS] = states[0] if OPTIMIZERS in self.optimizers else states
        if isinstance(engine := checkpoint[WEIGHTS], Mapping) and engines.MARK in engine:
            checkpoint[WEIGHTS] = engine[_COPIES if _COPIES in engine else engines.WEIGHTS]
            if _ENGINE_OPTIMIZER in engine:
                checkpoint[OPTIMIZERS] = [engine[_ENGINE_OPTIMIZER]]
        for key in _ONLY_FOR_TRAINING if weights_only else ():
            checkpoint.pop(key, None)
        return checkpoint


def small_objects(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The objects for all but the `LARGE` entries. "described" says how to rebuild them."""
    rest = {k: v for k, v in checkpoint.items() if k not in LARGE and k not in HPARAMS.values()}
    described: dict[str, Any] = {}
    for key in HPARAMS:
        if isinstance(rest.get(key), Mapping):
            flat = Flattened(rest[key])
            rest[key], described[key] = flat.values, flat.described
            if flat.forms:
                described.setdefault("forms", {})[key] = flat.forms
    return {"trainer": rest, "described": described}


def refuse_unregistered(value: Any, path: str = "") -> None:
    """Raise for a class that a resume could not find: Lightning's state has no live value."""
    if type(value) in (dict, OrderedDict, list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            for each in (key, item):
                if type(each) not in tree.SCALARS and not is_tensor(each):
                    refuse_unregistered(each, f"{path}/{key}" if path else str(key))
    # The save itself reports what it cannot store at all.
    elif names := [node[2] for node in plain_nodes(value) or () if node[0] == "instance"]:
        raise UnsupportedTypeError(
            f"Cannot save {path!r}: a resume could not find the class {names[0]}. Call "
            "ckptmgr.register_type on it, or store plain values."
        )


def _rebuild_hparams(
    checkpoint: dict[str, Any],
    described: Mapping[str, Any],
    live: Sequence[Mapping[Any, Any]],
    warn: bool,
) -> None:
    for (key, type_key), own in zip(HPARAMS.items(), live, strict=True):
        if key in described:
            forms = described.get("forms", {}).get(key, [])
            checkpoint[key] = rebuild(checkpoint[key], described[key], forms, own, warn=warn)
            if is_config(checkpoint[key]):
                checkpoint[type_key] = type(checkpoint[key])
