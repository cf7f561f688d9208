"""Restores a checkpoint into the caller's objects. All checks come before any change."""

from collections.abc import Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

from ckptmgr.errors import ConfigError
from ckptmgr.format import tree
from ckptmgr.state.handler import type_name
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.load.strict import Strict, judge, strict_names
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Saved, WantedFolder
from ckptmgr.state.tensors import no_collection, ordinary_mode

__all__ = ["Restore", "judge", "plan_restore"]


class Restore:
    """Judge the ranks' `report`, fill `targets`, fetch `folders`, and then call `apply`."""

    def __init__(self, plan: RestorePlan) -> None:
        self.targets = plan.tensors.all
        self.folders = plan.folders
        self.report = plan.report
        self._plan = plan
        self._actions = plan.take_actions()

    def apply(self, folders: Mapping[WantedFolder, Path]) -> None:
        """Hand the objects their state, the random generators last."""
        self._plan.local_folders.update(folders)
        self._plan.tensors.log_casts()
        with ordinary_mode():
            for action in self._actions:
                action()
            for action in self._plan.take_actions():  # what an on_resize has added
                action()


def plan_restore(
    objs: Any, saved: Saved, *, rank: int, world_size: int, strict: Strict, allow_pickle: bool
) -> Restore:
    """Check `objs` against a checkpoint, and change nothing. Pass its report to `judge`."""
    strict_names(strict)
    plan = RestorePlan(saved, Objects(objs), rank, world_size, allow_pickle)
    with ordinary_mode(), no_collection():
        _plan_objects(plan, objs)
    return Restore(plan)


def _plan_objects(plan: RestorePlan, objs: Any) -> None:
    trees, values = plan.saved.objects(None), plan.objects.values
    # Modules first: another object, such as a fresh moving average, may alias their tensors.
    first = {path.partition("/")[0] for path, _ in plan.objects.modules}
    for name in sorted(values, key=lambda name: tree.escape(name) not in first):
        plan.owner, live = tree.object_key(name), values[name]
        plan.report["owners"].append(plan.owner)
        if plan.owner not in trees:
            plan.absent(name)
            continue
        value = plan.owned(plan.checked(trees[plan.owner], name), name, live, is_top=True)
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
