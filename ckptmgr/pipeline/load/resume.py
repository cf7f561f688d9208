"""The two uses of the load path: into live objects on all ranks, and into new ones on one."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.world import World
from ckptmgr.format import tree
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.load.loader import Loader, Recipe
from ckptmgr.pipeline.load.partial import plan_keys
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.handlers.prepared.accelerate import watch_loaders
from ckptmgr.state.load.rename_rules import Rename, RenameRules
from ckptmgr.state.load.resizing import OnShape, checked_on_shape
from ckptmgr.state.load.restore import Restore, judge, plan_restore
from ckptmgr.state.load.strict import strict_names
from ckptmgr.storage.catalog.selection import Selection

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ObjectsByLayout:
    """Stands for `objs` where a run holds checkpoints with different objects, as after an import.

    For each checkpoint that a resume tries, `choose` gets the names of its objects and its
    metadata, and gives the `objs`. It raises on every rank, or on none.
    """

    choose: Callable[[Collection[str], Mapping[str, Any]], Any]

    def for_checkpoint(self, saved: SavedCheckpoint) -> Any:
        names = [tree.object_name(key) for key in saved.objects(None)]
        return self.choose(names, saved.reader.manifest.metadata)


def resume_objects(
    context: Context,
    selection: Selection,
    objs: Any,
    strict: bool | Collection[str],
    rename: Rename | None = None,
    on_shape: OnShape = "raise",
) -> Checkpoint | None:
    """Collective. None only if storage answered and holds no checkpoint."""
    with context.collective("resume") as collective:
        strict_names(strict)  # Now, and not only at the first restart.
        watch_loaders(objs)  # Also in an empty run, whose first save needs the epoch's start.
        checked_on_shape(on_shape)
        rules = None if rename is None else RenameRules(rename)

        def exchange(message: Any, decide: Callable[[list[Any]], Any]) -> Any:
            messages = [each for _, each in collective.gather_distinct(message, Any)]
            return collective.decide(lambda: decide(messages), Any)

        def plan(saved: SavedCheckpoint) -> Restore:
            return plan_restore(
                objs.for_checkpoint(saved) if isinstance(objs, ObjectsByLayout) else objs,
                saved,
                rank=collective.rank,
                world_size=collective.size,
                strict=strict,
                allow_pickle=context.allow_pickle,
                exchange=exchange,
                is_import="imported_from" in saved.reader.manifest.metadata,
                rename=rules,
                on_shape=on_shape,
            )

        def judge_union(restore: Restore, saved: SavedCheckpoint) -> None:
            exchange(restore.report, partial(judge, strict=strict, path=saved.path))

        loaded = Loader(
            context,
            collective,
            selection,
            plan,
            judge_union,
            in_place=True,
            replaces_all=strict is True and rename is None and on_shape == "raise",
        ).run()
    if loaded is not None and context.cache is not None:
        context.cache.settle(loaded[0].id)
    if loaded is not None and loaded[0].saw_nan and collective.rank == 0:
        logger.warning(
            "%s has NaN among its parameters, and the training goes on from them. To go back, "
            "resume with the number of a checkpoint whose saw_nan is false",
            loaded[0].path,
        )
    return loaded and replace(loaded[0], report=loaded[1])


def load_objects(
    context: Context, selection: Selection, keys: Iterable[str] | None
) -> dict[str, Any]:
    """Whole tensors on the CPU, whatever ranks saved them."""
    # A fallback reads the names a second time.
    names = list(keys) if isinstance(keys, Iterator) else keys
    plan = partial(plan_keys, keys=names, allow_pickle=context.allow_pickle)
    return load_alone(context, selection, plan)  # type: ignore[no-any-return]


def load_alone(
    context: Context, selection: Selection, plan: Callable[[SavedCheckpoint], Recipe]
) -> Any:
    """What the recipe of `plan` gives, in this process alone."""
    alone = Collective(World(), "load", context.config.coordination_timeout)
    loaded = Loader(context, alone, selection, plan).run()
    if loaded is None:
        raise selection.empty_error()
    # A look at an older checkpoint must not push the newest out of the cache.
    if selection.falls_back and context.cache is not None:
        context.cache.settle(loaded[0].id)
    return loaded[1]
