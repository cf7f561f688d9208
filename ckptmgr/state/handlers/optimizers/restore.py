"""Loads saved state into a live optimizer, parameter by parameter."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ckptmgr._compat import torch as compat
from ckptmgr.errors import listed
from ckptmgr.format import tree
from ckptmgr.format.boxes import Shape
from ckptmgr.format.index import Node
from ckptmgr.state.handlers.optimizers import zero
from ckptmgr.state.handlers.optimizers.matching import match_parameters
from ckptmgr.state.handlers.optimizers.nodes import UNNAMED, is_standard, is_unnamed
from ckptmgr.state.handlers.optimizers.parameter_state import ParameterState
from ckptmgr.state.handlers.optimizers.renamed import renamed
from ckptmgr.state.load.deferred import combine, now
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.modes import as_caller
from ckptmgr.state.wrappers import Sharded

logger = logging.getLogger(__name__)

# torch's own optimizers give these the shape of their parameter.
_LIKE_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum")
_FROM_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


class OptimizerPlan:
    """`old` is the optimizer's present state dict, whose tensors are filled where they fit."""

    def __init__(
        self,
        plan: RestorePlan,
        path: str,
        optimizer: Any,
        groups: list[list[torch.Tensor]],
        old: Any,
    ) -> None:
        self._plan, self._path, self._optimizer, self._groups = plan, path, optimizer, groups
        self._parameters = [parameter for group in groups for parameter in group]
        if not is_standard(old, groups):
            old = {"state": {}, "param_groups": optimizer.param_groups}
        self._old = old
        self._moved = False
        self._kept = zero.own_parameters(optimizer) if zero.is_zero(optimizer) else None

    def add(self, node: Node) -> None:
        """Plan to load an optimizer node."""
        plan, path = self._plan, self._path
        stateless: set[str] = set()
        kept_options: list[set[str]] = [set() for _ in node[1]]
        if plan.renaming is not None:
            node, stateless, kept_options = renamed(node, path, plan.renaming)
        _, saved_groups, saved_state, rest = node
        names = self._match([list(records) for records, _ in saved_groups])
        homes = {name: at for at, (records, _) in enumerate(saved_groups) for name in records}
        options, state, start, kept = [], {}, 0, self._kept
        for index, group in enumerate(self._groups):
            members = range(start, start + len(group))
            start += len(group)
            own = sorted({homes[name] for at in members if (name := names[at]) is not None})
            if not group and len(saved_groups) == len(self._groups):
                own = [index]
            if own not in ([], [index]) and len(saved_groups) == len(self._groups):
                self._moved = True
            left_alone = {key for at in own for key in kept_options[at]}
            options.append(self._options(index, [saved_groups[at][1] for at in own], left_alone))
            for at in members:
                name, shape = names[at], None
                if name is not None and name not in stateless:
                    records, saved_options = saved_groups[homes[name]]
                    shape = self._other_shape(at, name, records[name], saved_state.get(name))
                is_skipped = shape is not None and plan.tensors.resizing.on_shape == "skip"
                if name is None or name in stateless or is_skipped:
                    if at in self._old["state"]:
                        state[at] = self._old["state"][at]
                    continue
                if name in saved_state and (kept is None or id(self._parameters[at]) in kept):
                    own_state = ParameterState(
                        plan, self._parameters[at], records[name][0], saved_options, shape
                    )
                    old = self._old["state"].get(at)
                    with plan.tensors.resizing.suspended():
                        state[at] = own_state.value(saved_state[name], f"{path}/state/{name}", old)
        others = plan.value(["dict", rest], path, {k: v for k, v in self._old.items() if k in rest})
        plan.actions.append(lambda: self._load(state, options, now(others)))

    def _match(self, saved: list[list[str]]) -> list[str | None]:
        plan = self._plan
        known = plan.objects.parameter_names
        live = [[known.get(id(parameter), []) for parameter in group] for group in self._groups]
        names, extra = match_parameters(live, saved, [path for path, _ in plan.objects.modules])
        flat = [each for group in live for each in group]
        alone = self._left_alone(flat, names)
        names = [None if at in alone else name for at, name in enumerate(names)]
        missing = [
            flat[at][0] if flat[at] else f"{UNNAMED}{at}"
            for at, name in enumerate(names)
            if name is None and at not in alone
        ]
        if missing and extra and not any(names) and all(map(is_unnamed, missing)):
            raise plan.mismatch(
                self._path,
                f"has groups of {list(map(len, saved))} parameters, and the optimizer of "
                f"{list(map(len, live))}. To match them by name, put their module in objs too",
            )
        plan.matched(self._path, "parameters", sum(map(bool, names)), missing, extra)
        return names

    def _left_alone(self, live: list[list[str]], saved: list[str | None]) -> set[int]:
        """The positions of the parameters that a `rename` leaves alone."""
        plan = self._plan
        if plan.renaming is None:
            return set()
        loose = [at for at, names in enumerate(live) if names and saved[at] not in names]
        if plan.renaming.has_moved_keys and any(saved[at] for at in loose):
            plan.warn(
                f"{plan.where(self._path)} was saved without its parameters' names, so its state "
                "is matched by position. That is right only if the parameters kept their order"
            )
        return {at for at in loose if all(map(plan.is_left_alone, live[at]))}

    def _options(self, index: int, saved: list[dict[str, Node]], left_alone: set[str]) -> Any:
        path, old = f"{self._path}/param_groups/{index}", self._old["param_groups"]
        saved = [{key: v for key, v in own.items() if key not in left_alone} for own in saved]
        if left_alone and not any(saved):
            return None
        kept = {key: old[index][key] for key in left_alone if key in old[index]}
        loaded = group_options(self._plan, path, self._optimizer, old[index], saved)
        return combine([loaded], lambda values: values[0] and values[0] | kept) if kept else loaded

    def _other_shape(self, at: int, name: str, record: list[Any], state: Node) -> Shape | None:
        """The saved shape of a parameter, if it differs and `on_shape` allows that."""
        parameter, shape = self._parameters[at], record[1]
        if parameter.is_meta:
            raise self._plan.mismatch(
                f"{self._path}/state/{name}", "is for a parameter that is on the meta device"
            )
        if not record[0] and tree.tag_of(state) == "dict" and type(state[1]) is dict:
            nodes = [state[1][key] for key in _LIKE_PARAMETER if key in state[1]]
            names = (node[1] for node in nodes if tree.tag_of(node) == "tensor")
            shape = next((self._plan.tensors.entry(name).shape for name in names), None)
        if shape is None or torch.nn.parameter.is_lazy(parameter):
            return None
        if parameter.shape == (saved := tuple(shape)):
            return None
        tensors, path = self._plan.tensors, f"{self._path}/state/{name}"
        on_shape = tensors.resizing.on_shape
        if on_shape == "raise" or (on_shape == "overlap" and len(saved) != parameter.dim()):
            error = self._plan.mismatch(
                path, f"is for a parameter of shape {saved}, not {tuple(parameter.shape)}"
            )
            raise type(error)(f"{error} {tensors.shape_advice()}.")
        if state is not None:
            tensors.resizing.paths.append(path)
        return saved

    def _load(self, state: dict[int, Any], options: list[Any], rest: dict[str, Any]) -> None:
        optimizer, state = self._optimizer, {at: now(value) for at, value in state.items()}
        if self._moved:
            logger.warning(
                "The parameter groups of %r are not in their saved order. Each has its own options "
                "back, but a scheduler knows them by position.",
                self._path,
            )
        groups, start = [], 0
        for live, saved in zip(optimizer.param_groups, map(now, options), strict=True):
            labels = {key: live[key] for key in ("param_names",) if key in live}
            numbers = list(range(start, start + len(live["params"])))
            groups.append(dict(live if saved is None else saved) | labels | {"params": numbers})
            start += len(numbers)
        others = rest["state"] if isinstance(rest.get("state"), dict) else {}
        if getattr(type(optimizer), "load_state_dict", None) is Optimizer.load_state_dict:
            for holder, key, value in list(_entries(state, lambda v: type(v) is Sharded)):
                state[holder][key] = value.tensor
        if self._kept is not None or _loads_as_torch_does(optimizer):
            self._assign({self._parameters[at]: v for at, v in state.items()} | others, groups)
            return
        exact = list(_entries(state, torch.is_tensor))
        whole = rest | {"state": state | others, "param_groups": groups}
        as_caller(optimizer.load_state_dict, whole, inference=False)
        self._undo_rounding(exact)

    def _assign(self, state: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        """What `load_state_dict` does, without its casts, copies and search for each tensor."""
        optimizer = self._optimizer
        for live, new in zip(optimizer.param_groups, groups, strict=True):
            new["params"] = live["params"]
            live.clear()
            live.update(new)
        if self._kept is not None:
            zero.pass_options_on(optimizer)
            optimizer = optimizer.optim
        # Wrappers hold on to the groups and to this dict.
        held = optimizer.state if isinstance(optimizer.state, dict) else defaultdict(dict)
        held.clear()
        held.update(state)
        optimizer.__setstate__({"state": held, "param_groups": optimizer.param_groups})

    def _undo_rounding(self, exact: list[tuple[int, Any, torch.Tensor]]) -> None:
        """torch casts all state to its parameter's dtype, float32 beside bfloat16 included."""
        state = getattr(self._optimizer, "state", None)
        for at, key, saved in exact if isinstance(state, dict) else ():
            parameter = self._parameters[at]
            own = state.get(parameter) if state else None
            loaded = own.get(key) if isinstance(own, dict) else None
            if (
                isinstance(loaded, torch.Tensor)
                and (loaded.dtype, loaded.shape) == (parameter.dtype, saved.shape)
                and (not saved.is_floating_point() or saved.itemsize > loaded.itemsize)
            ):
                own[key] = saved.to(loaded.device)  # type: ignore[index]


def group_options(
    plan: RestorePlan, path: str, optimizer: Any, old: dict[str, Any], saved: list[dict[str, Node]]
) -> Any:
    """A group's saved options, or None to keep the `old` ones."""
    if not saved:
        return None
    if differing := [
        key
        for other in saved[1:]
        for key in sorted(saved[0].keys() | other.keys())
        if not tree.same(saved[0].get(key), other.get(key))
    ]:
        plan.problem(
            f"{path!r} joins parameters that were saved with different {listed(differing[:1])}"
        )
        return None
    needed = getattr(optimizer, "defaults", {}).keys() - saved[0].keys()
    foreign = saved[0].keys() - old.keys() - _FROM_SCHEDULERS
    # Another torch version may add or lack options. Both at once means another optimizer.
    if needed - {"differentiable"} and foreign:
        raise plan.mismatch(
            path,
            f"is of another kind of optimizer: it has {listed(sorted(foreign))}, and lacks "
            f"{listed(sorted(needed))}",
        )
    return plan.value(["dict", saved[0]], path, old)


def _entries(state: dict[int, Any], test: Callable[[Any], bool]) -> Iterator[tuple[int, Any, Any]]:
    for at, own in state.items():
        if isinstance(own, dict):
            yield from ((at, key, value) for key, value in own.items() if test(value))


def _loads_as_torch_does(optimizer: Any) -> bool:
    method = getattr(optimizer.load_state_dict, "__func__", None)
    return method is Optimizer.load_state_dict and not compat.has_optimizer_load_hooks(optimizer)
