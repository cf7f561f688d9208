"""The walk that matches saved trees with live objects, and plans the changes."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handler import BY_TAG, GIVEN, handler_for, handler_of
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.load.deferred import Deferred, now
from ckptmgr.state.load.gaps import Gap
from ckptmgr.state.load.renaming import Renaming
from ckptmgr.state.load.strict import Keys, Report, new_report
from ckptmgr.state.load.unloaded import Unloaded
from ckptmgr.state.objects import Objects, live_objects
from ckptmgr.state.records import Saved
from ckptmgr.state.tensors import PLAIN, same_bits

logger = logging.getLogger(__name__)

Action = Callable[[], Any]


class RestorePlan(Decoder):
    """The walk of one resume over trees and live objects together, on the caller's thread.

    The walk changes nothing. It collects the tensors to fill, a `report` for `strict`, and the
    actions that hand objects their state. Those run only after every rank's checks have passed.
    """

    def __init__(
        self, saved: Saved, objects: Objects, rank: int, world_size: int, allow_pickle: bool
    ) -> None:
        super().__init__(saved, allow_pickle=allow_pickle)
        self.needs_types = True
        self.objects = objects
        self.rank = rank
        self.world_size = world_size
        self.owner = ""
        self.report: Report = new_report()
        self.renaming: Renaming | None = None
        self.unloaded = Unloaded(saved.path)
        #: By the id of a keyed node, the `repr` of the key of each rank's `PerRank`.
        self.live_keys: dict[int, set[str]] = {}
        #: The objects that have a per-rank tree with tensors on some ranks only.
        self.uneven: set[str] = set()
        #: By the id of a mapping node, its keys that this rank gets and only other ranks hold.
        self.held_elsewhere: dict[int, set[str]] = {}
        #: The ids of the DeepSpeed engines that get their state.
        self.engines: set[int] = set()
        self.actions: list[Action] = []
        #: These make a loader within another object start, and so draw, before generators are set.
        self.wake_ups: list[Action] = []
        #: These set the generators, from which the other actions may draw.
        self.last_actions: list[Action] = []
        #: By the id of each container that will be refilled, the node that it gets.
        self.refilled: dict[int, Node] = {}
        self._has_unshared = False

    def take_actions(self) -> list[Action]:
        """Remove and return all actions, in order. They refer to the plan, and so form a cycle."""
        wake_ups = self.wake_ups if self.last_actions else []
        actions = [*self.tensors.finishers, *self.actions, *wake_ups, *self.last_actions]
        self.tensors.finishers, self.actions, self.wake_ups, self.last_actions = [], [], [], []
        return actions

    def mismatch(self, path: str, problem: str) -> StateMismatchError:
        """The error for an object that cannot take what was saved, whatever `strict` is."""
        return StateMismatchError(
            f"{self.where(path)} {problem}. Pass the object that was saved, or take it from load()."
        )

    def problem(self, text: str) -> None:
        """Report a mismatch that raises or warns, depending on `strict`."""
        self.report["problems"].append([self.owner, text])

    def matched(
        self, path: str, noun: str, count: int, missing: Iterable[Any], extra: Iterable[Any]
    ) -> None:
        """Report how keys matched. Those of a per-rank object are judged for each rank alone."""
        missing, extra = [[tree.sendable(str(key)) for key in keys] for keys in (missing, extra)]
        place = path = tree.sendable(path)
        if self.tensors.rank is not None:
            if not (missing or extra):
                return
            place = f"{path}%rank {self.rank}"
        while place in self.report["keys"]:
            place += "%"
        self.report["keys"][place] = Keys(
            owner=self.owner, path=path, noun=noun, matched=count > 0, missing=missing, extra=extra
        )

    def after(self, value: Any, use: Callable[[Any], Any]) -> None:
        """Plan to hand `use` a value, once the bytes are in."""
        self.actions.append(lambda: use(now(value)))

    def warn(self, message: str) -> None:
        """Plan to log a warning, which a resume that fails its checks never shows."""
        self.actions.append(partial(logger.warning, "%s", message))

    def absent(self, path: str) -> None:
        """Report an object that the checkpoint lacks."""
        if not self.is_left_alone(path):
            self.report["missing"].append(path)
            self.problem(f"the checkpoint has no object {path!r}")

    def gap(self, node: Node, path: str, holder: Any, state: Any) -> Gap:
        """How the live `state` of `holder`, or of no object, differs from what was saved."""
        gap = Gap(self.owner, path, holder, held_elsewhere=self.held_elsewhere)
        gap.is_left_alone = self.is_left_alone
        gap.compare(node, state, "", lambda key: self.key(key, path))
        return gap

    def is_left_alone(self, path: str) -> bool:
        """Whether `rename` says that a live value for which nothing was saved is not missing."""
        return self.leaves_alone is not None and self.leaves_alone(path)

    def owned(self, node: Node, path: str, live: Any = None, is_top: bool = False) -> Any:
        """Plan to restore a value of the caller's. Returns `live`, or what replaces it.

        With `is_top`, `live` is an item of `objs` or the value of a `PerRank`. There the caller
        may never see a replacement, as in `resume({"weight": weight})`.
        """
        tag = node[0] if type(node) is list else None
        if tag == "tensor" and type(live) in PLAIN:
            is_loose = not is_top and type(live) is torch.Tensor
            if self.tensors.fill(node[1], live, path, must=True, if_free=is_loose):
                return live
            return self._unshare(node, path, live)
        handler = handler_of(live)
        if handler.family == "plain" or tag == "per_rank":
            return handler_for(node).update(self, node, path, live, is_top)
        if tag == GIVEN:
            handler.assign(self, node[1], path, live)
            return live
        if handler.family == "tensor" and tag in tree.TENSORS:
            return BY_TAG[node[0]].fill(self, node, path, live, True)
        if handler.family == "tensor" and is_top and tag != "pickle":
            raise self.mismatch(path, "is not a tensor, but the target is one")
        if handler.family == "tensor" and tag != "pickle":
            self.unloaded.add_replaced(self.owner, path, live)
        return self.value(node, path, live)

    def value(self, node: Node, path: str, live: Any = None) -> Any:
        """Plan a value within a state dict: no container is refilled, and no tensor has to fit."""
        tag = node[0] if type(node) is list else None
        if live is not None and tag != "per_rank":
            handler = handler_of(live)
            if handler.family == "object":
                handler.restore(self, node, path, live)
                return live
            if handler.family == "tensor" and tag in tree.TENSORS:
                value = BY_TAG[node[0]].fill(self, node, path, live, False)
                if value is not live:
                    self.unloaded.unfilled.add(id(live))
                return value
        return node if tag is None else BY_TAG[tag].decode(self, node, path, live)

    def replacement(self, node: Node, path: str, live: Any) -> Any:
        """A new value for the place of `live`, unless that would drop a stateful object."""
        if found := next(live_objects(live, path), None):
            raise self.mismatch(path, f"is not a container, but the target holds {found[0]!r}")
        if tree.tag_of(node) != "pickle":
            self.unloaded.add_replaced(self.owner, path, live)
        return self.value(node, path, live)

    def _unshare(self, node: Node, path: str, live: torch.Tensor) -> Deferred:
        """For an item that aliases another target, as after `best = model.state_dict()`."""
        saved = self.tensors.private(node[1])

        def choose() -> torch.Tensor:
            own = saved.to(live.device, live.dtype)
            if same_bits(live, own):
                return live
            if not self._has_unshared:
                self._has_unshared = True
                logger.warning(
                    "%s differs from the tensor with which its target shares memory. It is "
                    "replaced in its container and not filled, as is any other like it.",
                    self.where(path),
                )
            return own.requires_grad_(live.requires_grad)

        return Deferred(choose)
