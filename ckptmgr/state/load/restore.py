"""Restores a checkpoint into the caller's objects. All checks come before any change.

The exceptions are what only the user's code can show: see `Restore.apply`.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ckptmgr.errors import CheckpointNotFoundError, ConfigError, CorruptCheckpointError, listed
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.format.report import ResumeReport
from ckptmgr.state.handler import type_name
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.load.rename_rules import RenameRules
from ckptmgr.state.load.renaming import Renaming
from ckptmgr.state.load.resizing import OnShape
from ckptmgr.state.load.routing import Routing, contested
from ckptmgr.state.load.stale_copies import CopyWatch
from ckptmgr.state.load.strict import Strict, judge, judge_loaded, strict_names
from ckptmgr.state.load.text_keys import with_integer_keys
from ckptmgr.state.modes import remember_modes
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Saved, WantedFolder
from ckptmgr.state.tensors import no_collection, ordinary_mode

__all__ = ["Restore", "judge", "plan_restore"]

Exchange = Callable[[Any, Callable[[list[Any]], Any]], Any]
"""Collective: takes this rank's JSON message and a function of all ranks' distinct messages, in the
order of ranks. Returns its result on every rank."""


def _alone(message: Any, decide: Callable[[list[Any]], Any]) -> Any:
    return decide([message])


class Restore:
    """Judge the ranks' `report`, fill `targets`, fetch `folders`, and then call `apply`."""

    def __init__(self, plan: RestorePlan, strict: Strict, exchange: Exchange) -> None:
        self.targets = plan.tensors.all
        self.folders = plan.folders
        self.report = plan.report
        self._plan, self._strict, self._exchange = plan, strict, exchange
        self._actions = plan.take_actions()

    def apply(self, folders: Mapping[WantedFolder, Path]) -> ResumeReport:
        """Collective. Hand the objects their state, the random generators last.

        Then judge what a `load_state_dict` left unloaded, and what an `on_resize` left out.
        """
        plan, judged = self._plan, len(self.report["problems"])
        plan.local_folders.update(folders)
        plan.tensors.log_casts()
        with remember_modes(), ordinary_mode():
            for action in self._actions:
                action()
            for action in plan.take_actions():  # what an on_resize has added
                action()
        report = self.report.copy()
        report["problems"] = report["problems"][judged:] + plan.unloaded.problems
        report["missing"] = _as_text(report["missing"] + plan.unloaded.missing)
        report["unexpected"] = _as_text(plan.unloaded.unexpected)
        report["resized"] = _as_text(plan.tensors.resizing.paths)
        if self._strict is True:  # they all matched, and need not travel again
            report["bases"] = []
        decide = partial(judge_loaded, strict=self._strict, path=plan.saved.path)
        found = self._exchange(report, decide)
        return ResumeReport(**{name: tuple(paths) for name, paths in found.items()})


def _as_text(paths: list[str]) -> list[str]:
    return list(map(tree.sendable, paths))


def plan_restore(
    objs: Any,
    saved: Saved,
    *,
    rank: int,
    world_size: int,
    strict: Strict,
    allow_pickle: bool,
    exchange: Exchange = _alone,
    is_import: bool = False,
    rename: RenameRules | None = None,
    on_shape: OnShape = "raise",
) -> Restore:
    """Collective. Check `objs` against a checkpoint, and change nothing. `judge` its report."""
    strict_names(strict)
    objects = Objects(objs)
    routing = Routing(saved, objects, rank, world_size)
    plan = RestorePlan(routing.saved, objects, rank, world_size, allow_pickle)
    plan.live_keys = routing.live_keys
    plan.tensors.resizing.on_shape = on_shape
    if rename is not None:
        plan.renaming = Renaming(rename, objects, saved.path)
        plan.leaves_alone = plan.renaming.leaves_alone
    with remember_modes(), ordinary_mode(), no_collection():
        names = _agree_on_order(objects, exchange)
        if world_size > 1:
            objects.take_views()
        _plan_objects(plan, objs, names, _own_trees(plan, routing, names, exchange, is_import))
        for warning in plan.unloaded.settle(plan.report, plan.tensors.all, objects):
            plan.warn(warning)
        plan.actions.append(CopyWatch(objects, plan.engines).check)
    if plan.renaming is not None:
        plan.report["unmatched"] = _as_text(plan.renaming.unmatched())
    plan.report["missing"] = _as_text(plan.report["missing"])
    routing.saved.redirect(plan.tensors.all)
    return Restore(plan, strict, exchange)


def _agree_on_order(objects: Objects, exchange: Exchange) -> list[str]:
    """This rank's names in the lowest rank's order, since the objects may hold collectives."""
    modules = {path.partition("/")[0] for path, _ in objects.modules}
    own = [(tree.object_key(name), tree.escape(name) in modules) for name in objects.values]
    names = map(tree.object_name, exchange(own, _one_order))
    return [name for name in names if name in objects.values]


def _one_order(ranks: Sequence[Sequence[tuple[str, bool]]]) -> list[str]:
    # Modules first: another object, such as a fresh moving average, may alias their tensors.
    first = {key for own in ranks for key, has_module in own if has_module}
    keys = dict.fromkeys(key for own in ranks for key, _ in own)
    return sorted(keys, key=lambda key: key not in first)


def _own_trees(
    plan: RestorePlan, routing: Routing, names: list[str], exchange: Exchange, is_import: bool
) -> dict[str, Node]:
    """The saved trees of these objects, without the keys that go to other ranks."""
    saved, trees = plan.saved.objects(None), {}
    try:
        if plan.renaming is not None:
            saved = _renamed(plan, plan.renaming, saved)
        for name in names:
            if (key := tree.object_key(name)) in saved:
                node = saved[key] if plan.renaming else plan.checked(saved[key], name)
                live = plan.objects.values[name]
                if is_import:
                    node = with_integer_keys(node, live, plan.objects)
                trees[name] = routing.add(node, name, live)
    except (CorruptCheckpointError, CheckpointNotFoundError):
        exchange([], contested)  # the ranks stay in step, and then fall back together
        raise
    routing.cut(exchange(routing.claims, contested))
    plan.uneven, plan.held_elsewhere = routing.uneven, routing.held_elsewhere
    if not trees:
        plan.report["instead"] = listed(list(map(tree.object_name, saved)))
    return trees


def _renamed(plan: RestorePlan, renaming: Renaming, saved: dict[str, Node]) -> dict[str, Node]:
    by_name = {tree.object_name(key): node for key, node in saved.items()}
    trees = renaming.apply({name: plan.checked(node, name) for name, node in by_name.items()})
    return {tree.object_key(name): node for name, node in trees.items()}


def _plan_objects(plan: RestorePlan, objs: Any, names: list[str], trees: dict[str, Node]) -> None:
    for name in names:
        plan.owner, live = tree.object_key(name), plan.objects.values[name]
        plan.report["owners"].append(plan.owner)
        if name not in trees:
            plan.absent(name)
            continue
        value = plan.owned(trees[name], name, live, is_top=True)
        if value is live or (type(live) is tuple and _same_items(value, live)):
            continue
        if not isinstance(objs, list | MutableMapping):
            raise ConfigError(
                f"{name!r} is a plain value, which a resume replaces in objs, but objs is a "
                f"{type_name(type(objs))}. Pass a dict or a list."
            )
        plan.after(value, partial(objs.__setitem__, int(name) if plan.objects.is_list else name))


def _same_items(value: Any, live: tuple[Any, ...]) -> bool:
    return type(value) is tuple and list(map(id, value)) == list(map(id, live))
