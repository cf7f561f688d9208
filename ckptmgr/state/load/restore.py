"""A checkpoint into the caller's objects: every check first, and the changes afterwards."""

import logging
from collections.abc import Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckptmgr.errors import ConfigError, StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handlers import generators, loaders, optimizers, user_files, zero
from ckptmgr.state.handlers.containers import as_mapping, as_sequence, can_refill, refill
from ckptmgr.state.kinds import Kind, kind_of, type_name
from ckptmgr.state.load import resize
from ckptmgr.state.load.decode import needs_bytes
from ckptmgr.state.load.deferred import Deferred, combine, now
from ckptmgr.state.load.plan import RestorePlan
from ckptmgr.state.load.restore_module import plan_module
from ckptmgr.state.load.restore_optimizer import OptimizerPlan
from ckptmgr.state.load.strict import Strict, judge, listed, strict_names
from ckptmgr.state.objects import Objects, live_objects
from ckptmgr.state.records import Saved, WantedFolder
from ckptmgr.state.tensors import PLAIN, no_collection, ordinary_mode, same_bits
from ckptmgr.state.wrappers import PerRank, RNGState

__all__ = ["Restore", "judge", "plan_restore"]

logger = logging.getLogger(__name__)

_OBJECT_TAGS = ("module", "optimizer", "state", "loader", "files", "generator", "rng")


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
    """Check `objs` against a checkpoint, and change nothing. `judge` rules on the report."""
    strict_names(strict)
    plan = _Resume(saved, Objects(objs), rank, world_size, allow_pickle)
    with ordinary_mode(), no_collection():
        plan.add_all(objs)
    return Restore(plan)


class _Resume(RestorePlan):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._refilled: dict[int, Node] = {}
        self._has_parted = False

    def add_all(self, objs: Any) -> None:
        trees, values = self.saved.objects(None), self.objects.values
        # Modules first: their tensors are surely theirs, while a fresh average may alias them.
        first = {path.partition("/")[0] for path, _ in self.objects.modules}
        for name in sorted(values, key=lambda name: tree.escape(name) not in first):
            self.owner, live = tree.object_key(name), values[name]
            self.report["owners"].append(self.owner)
            if self.owner not in trees:
                self._absent(name)
                continue
            value = self._top(self.checked(trees[self.owner], name), name, live)
            if value is live or (type(live) is tuple and _same_items(value, live)):
                continue
            if not isinstance(objs, list | MutableMapping):
                raise ConfigError(
                    f"{name!r} is a plain value, which a resume replaces in objs, but objs is a "
                    f"{type_name(type(objs))}. Pass a dict or a list."
                )
            self.after(
                value, partial(objs.__setitem__, int(name) if self.objects.is_list else name)
            )

    def _absent(self, path: str) -> None:
        self.problem(f"the checkpoint has no object {path!r}")

    def _top(self, node: Node, path: str, live: Any) -> Any:
        """Here a replacement may go unseen, as in `resume({"weight": weight})`."""
        tag = tree.tag_of(node)
        if kind_of(live) is Kind.TENSOR and tag not in ("tensor", "sparse", "per_rank", "pickle"):
            raise self.mismatch(path, "is no tensor, but the target is one")
        return self.owned(node, path, live, is_top=True)

    def owned(self, node: Node, path: str, live: Any = None, *, is_top: bool = False) -> Any:
        tag = node[0] if type(node) is list else None
        if tag == "tensor" and type(live) in PLAIN:
            is_loose = not is_top and type(live) is torch.Tensor
            if self.tensors.fill(node[1], live, path, must=True, if_free=is_loose):
                return live
            return self._part(node, path, live)
        kind = kind_of(live)
        if tag == "per_rank":
            return self._own(node, path, live, self._top if is_top else self.owned)
        if kind is Kind.TENSOR and tag in ("tensor", "sparse"):
            return self.live_tensor(node, path, live, must=True)
        if kind is Kind.PLAIN and tag == "state":
            return self.owned(node[1], path, live, is_top=is_top)
        if kind is Kind.PLAIN and tag == "optimizer":
            node, tag = optimizers.positional_node(node, self.where(path)), "dict"
        if kind is Kind.PLAIN and (tag in tree.MAPPINGS or tag in tree.SEQUENCES):
            return self._container(node, path, live, is_top)
        if (
            kind is Kind.PLAIN
            and (found := next(live_objects(live, path), None))
            and tag != "custom"
        ):
            raise self.mismatch(path, f"is no container, but the target holds {found[0]!r}")
        return self.value(node, path, live)

    def _part(self, node: Node, path: str, live: torch.Tensor) -> Deferred:
        """An item whose memory another tensor has taken, as after `best = model.state_dict()`."""
        saved = self.tensors.private(node[1])

        def choose() -> torch.Tensor:
            own = saved.to(live.device, live.dtype)
            if same_bits(live, own):
                return live
            if not self._has_parted:
                self._has_parted = True
                logger.warning(
                    "%s differs from the tensor with which its target shares memory. It is "
                    "replaced in its container and not filled, as is any other like it.",
                    self.where(path),
                )
            return own.requires_grad_(live.requires_grad)

        return Deferred(choose)

    def _container(self, node: Node, path: str, live: Any, is_top: bool) -> Any:
        in_place = can_refill(live, node[0], is_top=is_top)
        if in_place and id(live) in self._refilled:
            if tree.same(self._refilled[id(live)], node):
                return live
            in_place = False
        if in_place:
            self._refilled[id(live)] = node
        decode = self.mapping if node[0] in tree.MAPPINGS else self.sequence
        value = decode(node, path, live, self.owned)
        if kept := self._unsaved(node, path, live):
            value = combine([value], lambda values: _keep(values[0], kept))
        if not in_place:
            return value
        if hasattr(live, "_metadata") and type(node[1]) is dict:
            self._warn_of_unfilled([key for key in live if key not in node[1]], path)
        self.after(value, partial(refill, live))
        return live

    def _warn_of_unfilled(self, keys: list[Any], path: str) -> None:
        """A dict takes the saved keys, but the module behind a state dict keeps all of its own."""
        if keys:
            message = f"{self.where(path)} lacks the keys {listed(keys)}, which are not filled"
            self.actions.append(partial(logger.warning, "%s", message))

    def _unsaved(self, node: Node, path: str, live: Any) -> dict[Any, Any]:
        """The stateful objects in `live` that were not saved. They count as absent, and stay."""
        old, is_mapping = as_mapping(live), node[0] in tree.MAPPINGS
        if is_mapping and old:
            keys = node[1] if type(node[1]) is dict else {self.key(k, path) for k in node[1][::2]}
            left = {key: value for key, value in old.items() if key not in keys}
        else:
            items = list(old.items() or enumerate(as_sequence(live)))
            left = dict(items if is_mapping or old else items[len(node[1]) :])
        kept = {k: v for k, v in left.items() if type(v) is PerRank or any(live_objects(v, ""))}
        if kept and (is_mapping != bool(old) or node[0] not in (*tree.MAPPINGS, "list", "tuple")):
            raise self.mismatch(path, f"is a {node[0]}, but the target is a {type(live).__name__}")
        for key in kept:
            self._absent(f"{path}/{key}")
        return kept

    def value(self, node: Node, path: str, live: Any = None) -> Any:
        tag = node[0] if type(node) is list else None
        if tag == "per_rank":
            return self._own(node, path, live, self.value)
        kind = Kind.PLAIN if live is None else kind_of(live)
        if kind is Kind.PER_RANK:
            self.after(self._top(node, path, live.value), partial(setattr, live, "value"))
        elif kind is Kind.PLAIN and tag == "rng":
            return self.value(node, path, RNGState())
        elif kind is Kind.PLAIN or kind is Kind.TENSOR:
            return super().value(node, path, live)
        else:
            self._stateful(node, path, live, kind)
        return live

    def _stateful(self, node: Node, path: str, live: Any, kind: Kind) -> None:
        tag = tree.tag_of(node)
        if kind is Kind.GENERATOR:
            self.set_generator(node, path, live)
        elif kind is Kind.RNG and tag == "rng":
            self.last_actions.append(
                partial(generators.set_global_states, self._rng(node, path, None))
            )
        elif kind is Kind.FILES and tag == "files":
            self.after(
                self.folder(node), lambda folder: user_files.deserialize(live, folder, node[2])
            )
        elif kind in (Kind.RNG, Kind.FILES) or tag in ("rng", "files", "generator"):
            raise self.mismatch(path, f"was not saved from {kind.value}")
        elif kind is Kind.MODULE and isinstance(self.objects.view(live).raw_state, Mapping):
            plan_module(self, node[1] if tag == "state" else node, path, self.objects.view(live))
        elif loaders.is_loader(live) and tag not in ("module", "optimizer"):
            self._live_loader(node, path, live)
        else:
            self._state_dict(node, path, live)

    def _state_dict(self, node: Node, path: str, live: Any) -> None:
        tag, groups = tree.tag_of(node), optimizers.live_groups(live)
        named = node if tag == "optimizer" else optimizers.named_node(node)
        if groups is not None and named is not None:
            OptimizerPlan(self, path, live, groups, _present_state(live)).add(named)
            return
        if isinstance(live, torch.optim.Optimizer) and tag != "state":
            raise self.mismatch(path, "is no optimizer's state")
        if tag == "optimizer" and isinstance(live, torch.optim.lr_scheduler.LRScheduler):
            raise self.mismatch(path, "is an optimizer's state, but the target is a scheduler")
        if tag not in (*_OBJECT_TAGS, *tree.MAPPINGS, "custom", "pickle"):
            raise self.mismatch(path, f"is no state dict, but the target is {Kind.STATEFUL.value}")
        inner = node[1] if tag in ("state", "loader") else node
        has_use = needs_bytes(inner) or any(each[0] in _OBJECT_TAGS for each in tree.nodes(inner))
        self.after(
            self.value(inner, path, _present_state(live) if has_use else None), live.load_state_dict
        )
        if not isinstance(live, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            self.wake_ups.append(live.state_dict)

    def _live_loader(self, node: Node, path: str, live: Any) -> None:
        if tree.tag_of(node) != "loader":
            node = ["loader", node, True, {}]
        _, state, started, own = node
        epochs = {name: epoch for name, epoch in own.items() if type(epoch) is int}
        self.after(self.value(state, path), partial(loaders.write_loader, live, started, epochs))
        for name, generator in loaders.generators_of(live).items():
            if name in own:
                self.set_generator(own[name], f"{path}/{name}", generator)

    def _own(self, node: Node, path: str, live: Any, restore: Any) -> Any:
        """Plan a per-rank object. Only on a resize are other ranks' sections opened."""
        if self.saved.world_size != self.world_size:
            self._resized(node, path, live)
            return live
        found = self.own_tree(node, path, self.rank)
        if not found:
            self.problem(f"the checkpoint has no object {path!r} for rank {self.rank}")
            return live
        with self.scope(self.rank):
            value = restore(found[0], path, live)
        if live is None and tree.tag_of(found[0]) != "rng" and restore != self._top:
            return combine([value], lambda values: PerRank(values[0]))
        return value

    def _resized(self, node: Node, path: str, live: Any) -> None:
        on_resize = live.on_resize if type(live) is PerRank else "raise"
        sizes = f"was saved by {self.saved.world_size} ranks, and there are {self.world_size} now"
        if callable(on_resize):
            states = self.as_load().value(node, path)
            state = Deferred(lambda: on_resize(now(states)))
            if not any(needs_bytes(each) for each in self._all_trees(node, path)):
                state.get()  # it may raise, and now nothing has changed yet
            self.after(state, lambda state: resize.put(self, live, state, path))
        elif on_resize == "keep" or type(getattr(live, "value", live)) is RNGState:
            message = f"{self.where(path)} {sizes}: it stays as it is"
            self.actions.append(partial(logger.warning, "%s", message))
        else:
            raise StateMismatchError(
                f"{self.where(path)} has a copy for each rank. It {sizes}. Leave it out, or pass "
                "PerRank(value, on_resize=...) with 'keep' or a function of all saved states."
            )

    def _all_trees(self, node: Node, path: str) -> list[Node]:
        return [self.saved.objects(rank).get(node[1]) for rank in range(self.saved.world_size)]


def _present_state(live: Any) -> Any:
    """A fresh object's state dict, for the tensors in it. Not every fresh object can give one."""
    before = torch.get_rng_state()
    try:
        return zero.own_state_dict(live) if zero.is_zero(live) else live.state_dict()
    except Exception as error:
        logger.debug("The state_dict of a %s raised %r", type(live).__name__, error)
        return None
    finally:
        torch.set_rng_state(before)


def _same_items(value: Any, live: tuple[Any, ...]) -> bool:
    return type(value) is tuple and list(map(id, value)) == list(map(id, live))


def _keep(value: Any, kept: dict[Any, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([*value, *kept.values()])
    entries: Any = value if isinstance(value, Mapping) else vars(value)
    for key, item in kept.items():
        entries[key] = item
    return value
