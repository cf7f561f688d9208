"""The state of an engine's inner optimizer, saved by parameter as that of any other optimizer.

A flat master has one state for all its parameters. What has a value for each element is cut into
their shares, and a scalar, such as the count of steps, is saved with each of them.
"""

from functools import partial
from typing import Any

import torch

from ckptmgr._compat import deepspeed
from ckptmgr._compat.deepspeed import Master, Piece
from ckptmgr.format import tree
from ckptmgr.format.engines import WEIGHTS
from ckptmgr.state.handlers.base import Encoder, Node, RestorePlan
from ckptmgr.state.handlers.deepspeed.engine import EngineView, cut
from ckptmgr.state.handlers.optimizers.restore import group_options
from ckptmgr.state.load.deferred import now
from ckptmgr.state.tensors import DTYPE_NAMES, PLAIN

_MEMBERS = ("params", "param_names")
# torch's optimizers keep these as scalars, which a parameter's shape may be too.
_SCALARS = ("step", "mu_product", "eta", "mu")


def optimizer_node(encoder: Encoder, view: EngineView, engine_path: str) -> Node:
    path, groups = f"{engine_path}/optimizer", view.optimizer.param_groups
    records: list[dict[str, Node]] = [{} for _ in groups]
    state = {}
    for master in view.masters:
        held = view.optimizer.state.get(master.tensor, {})
        split = {key for key, value in held.items() if _is_split(view, master, key, value)}
        for piece in master.pieces:
            name = f"{engine_path}/{WEIGHTS}/{view.keys[id(piece.parameter)][0]}"
            shape = [*deepspeed.full_shape(piece.parameter)]
            records[master.group][name] = [DTYPE_NAMES[master.tensor.dtype], shape, None]
            own = {k: cut(master, piece, v) if k in split else v for k, v in held.items()}
            if own:
                state[name] = encoder.node(own, f"{path}/state/{name}")
    options = [
        encoder.entries(
            {key: value for key, value in group.items() if key not in _MEMBERS},
            f"{path}/param_groups/{index}",
        )
        for index, group in enumerate(groups)
    ]
    return ["optimizer", [list(pair) for pair in zip(records, options, strict=True)], state, {}]


def _is_split(view: EngineView, master: Master, key: Any, value: Any) -> bool:
    if not master.is_flat or type(value) in tree.SCALARS:
        return False
    if type(value) not in PLAIN or value.shape not in ((), master.tensor.shape):
        raise view.refusal(
            f"its {type(view.optimizer).__name__} keeps {key!r}, which is neither a scalar nor a "
            "value for each element, and so cannot be divided by parameter. Use "
            "engine.save_checkpoint and engine.load_checkpoint."
        )
    return bool(value.dim())


class OptimizerPlan:
    """Plans to load an optimizer node into an engine, whatever stage and ranks saved it."""

    def __init__(self, plan: RestorePlan, view: EngineView, path: str) -> None:
        self._plan, self._view, self._path = plan, view, path
        #: By a parameter's id, its saved name.
        self._names: dict[int, str] = {}

    def add(self, node: Node) -> None:
        plan, view = self._plan, self._view
        _, groups, saved, _ = node
        homes = {name: at for at, (records, _) in enumerate(groups) for name in records}
        self._match(list(homes))
        sources: list[set[int]] = [set() for _ in view.optimizer.param_groups]
        states = []
        for master in view.masters:
            names = [(piece, self._names.get(id(piece.parameter))) for piece in master.pieces]
            if found := [(piece, name) for piece, name in names if name is not None]:
                sources[master.group].update(homes[name] for _, name in found)
                states.append((master, self._state(master, found, saved)))
        options = [
            group_options(
                plan,
                f"{self._path}/param_groups/{index}",
                view.optimizer,
                view.optimizer.param_groups[index],
                [groups[at][1] for at in sorted(own)],
            )
            for index, own in enumerate(sources)
        ]
        if any(own - {index} for index, own in enumerate(sources)):
            plan.warn(
                f"The parameter groups of {self._path!r} are not the saved ones. Each has its "
                "parameters' options back, but a scheduler knows them by position."
            )
        plan.actions.append(partial(self._load, states, options))

    def _match(self, saved: list[str]) -> None:
        by_key = {name.rpartition(f"/{WEIGHTS}/")[2]: name for name in saved}
        missing = []
        for master in self._view.masters:
            for piece in master.pieces:
                keys = self._view.keys[id(piece.parameter)]
                if name := next((by_key[key] for key in keys if key in by_key), None):
                    self._names[id(piece.parameter)] = name
                else:
                    missing.append(keys[0])
        used = set(self._names.values())
        extra = [key for key, name in by_key.items() if name not in used]
        self._plan.matched(self._path, "parameters", len(used), missing, extra)

    def _state(
        self, master: Master, found: list[tuple[Piece, str]], saved: dict[str, Node]
    ) -> dict[str, list[Any]]:
        """For each key of a master's state, the values that its parameters have for it."""
        by_key: dict[str, list[tuple[Piece, str, Node]]] = {}
        for piece, name in found:
            node, path = saved.get(name, ["dict", {}]), f"{self._path}/state/{name}"
            if tree.tag_of(node) != "dict" or type(node[1]) is not dict:
                raise self._plan.mismatch(path, "is not a dict of an optimizer's state")
            for key, item in node[1].items():
                by_key.setdefault(key, []).append((piece, f"{path}/{key}", item))
        if uneven := [key for key, items in by_key.items() if len(items) < len(found)]:
            self._plan.problem(
                f"{self._path!r} has {uneven[0]!r} for only some of the parameters that the engine "
                "steps as one, so the others start from zero"
            )
        return {key: self._values(master, key, items) for key, items in by_key.items()}

    def _values(self, master: Master, key: str, items: list[tuple[Piece, str, Node]]) -> list[Any]:
        plan, (_, path, node) = self._plan, items[0]
        entries = [plan.tensors.entry(n[1]) for _, _, n in items if tree.tag_of(n) == "tensor"]
        shapes = [deepspeed.full_shape(piece.parameter) for piece, _, _ in items]
        is_like_parameter = key not in _SCALARS and [entry.shape for entry in entries] == shapes
        if not is_like_parameter and not (master.is_flat and any(e.shape for e in entries)):
            distinct = {tree.label(item): (at, item) for _, at, item in items}
            return [plan.value(item, at) for at, item in distinct.values()]
        if len(entries) < len(items):
            raise plan.mismatch(path, "is a tensor for some parameters, but not for all")
        dtype = plan.tensors.dtype(node[1], entries[0])
        dtype = master.tensor.dtype if dtype.is_floating_point else dtype
        whole = self._view.optimizer.state.get(master.tensor, {}).get(key)
        if type(whole) not in PLAIN or (whole.shape, whole.dtype) != (master.tensor.shape, dtype):
            whole = torch.zeros_like(master.tensor, dtype=dtype)  # the padding is never filled
        for piece, at, item in items:
            plan.tensors.fill(item[1], cut(master, piece, whole), at, must=True)
        return [whole]

    def _load(self, states: list[tuple[Master, dict[str, list[Any]]]], options: list[Any]) -> None:
        optimizer = self._view.optimizer
        # In place: a scheduler and DeepSpeed's wrapper hold these dicts.
        for group, saved in zip(optimizer.param_groups, map(now, options), strict=True):
            group.update(saved or {})
        for master, state in states:
            optimizer.state.pop(master.tensor, None)
            if state:
                own = {key: self._one(master, key, values) for key, values in state.items()}
                optimizer.state[master.tensor] = own
        has_state = all(optimizer.state.get(master.tensor) for master in self._view.masters)
        deepspeed.relink_state(self._view.engine, has_state)

    def _one(self, master: Master, key: str, values: list[Any]) -> Any:
        """The one value that a master has for all its parameters, on the device that needs it."""
        value, *others = map(now, values)
        if any(bool(other != value) for other in others):
            self._plan.problem(
                f"{self._path!r} has different values of {key!r} for parameters that the engine "
                "steps as one, so all get that of the first"
            )
        if not isinstance(value, torch.Tensor):
            return value
        group = self._view.optimizer.param_groups[master.group]
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        # A copy, as masters that were one at the save must each count their own steps.
        return value.to("cpu" if on_host else master.tensor.device, copy=not value.dim())
