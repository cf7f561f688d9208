"""A resume under way: new values that reuse live tensors, and the changes still to come."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handlers import generators, sparse
from ckptmgr.state.handlers.scalars import TORCH_DTYPES
from ckptmgr.state.kinds import Kind, kind_of
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.load.deferred import now
from ckptmgr.state.load.strict import Keys, Report
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Saved
from ckptmgr.state.tensors import PLAIN, local_part

Action = Callable[[], Any]


class RestorePlan(Decoder):
    """Its `value` is for the inside of a state dict, which `load_state_dict` will judge.

    There a live tensor is only an offer of memory, which is taken if it fits.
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
        self.report = Report(owners=[], keys={}, problems=[])
        self.actions: list[Action] = []
        #: These make a loader that is hidden in an object draw now, before generators are set.
        self.wake_ups: list[Action] = []
        #: For generators, from which the other actions may draw.
        self.last_actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        """All actions in order. Kept here, they would hold the plan's memory in a cycle."""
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
        """Note something that `strict` decides about."""
        self.report["problems"].append([self.owner, text])

    def matched(
        self, path: str, noun: str, count: int, missing: Iterable[Any], extra: Iterable[Any]
    ) -> None:
        """Note how keys matched. Those of a rank's own object are judged apart from the others'."""
        lists = [
            [tree.label(tree.text_node(str(key))) for key in keys] for keys in (missing, extra)
        ]
        place = path = tree.label(tree.text_node(path))
        if self.tensors.rank is not None:
            if not any(lists):
                return
            place = f"{path}%rank {self.rank}"
        while place in self.report["keys"]:
            place += "%"
        self.report["keys"][place] = Keys(
            owner=self.owner,
            path=path,
            noun=noun,
            matched=count > 0,
            missing=lists[0],
            extra=lists[1],
        )

    def live_tensor(self, node: Node, path: str, live: Any, *, must: bool) -> Any:
        """`live` if it will be filled, else a new tensor for its place."""
        if node[0] == "sparse":
            return self._live_sparse(node, path, live) if must else self._sparse(node, path, None)
        if torch.nn.parameter.is_lazy(live):
            return self.tensor(node, path)
        if self.tensors.fill(node[1], live, path, must=must):
            return live
        return self.tensor(node, path, self.tensors.private(node[1], local_part(live).device))

    def _live_sparse(self, node: Node, path: str, live: Any) -> Any:
        if type(live) not in PLAIN or sparse.LAYOUT_NAMES.get(live.layout) != node[1]:
            raise self.mismatch(path, f"is a sparse tensor ({node[1][:10]}), unlike the target")
        with self.parsing(path):
            dtype = TORCH_DTYPES[self.tensors.entry(node[3]["values"][1]).dtype]
        self.tensors.check_fit(path, (tuple(node[2]), dtype), (tuple(live.shape), live.dtype))
        saved = self._sparse(node, path, None)
        self.actions.append(lambda: sparse.overwrite(live, saved.get()))
        return live

    def value(self, node: Node, path: str, live: Any = None) -> Any:
        if tree.tag_of(node) in ("tensor", "sparse") and kind_of(live) is Kind.TENSOR:
            return self.live_tensor(node, path, live, must=False)
        return super().value(node, path, live)

    def _generator(self, node: Node, path: str, live: Any) -> Any:
        state = self.generator_state(node, path)
        with self.parsing(path):
            return generators.new_generator(node[1], state)

    def set_generator(self, node: Node, path: str, live: Any) -> None:
        """Plan to set a live generator, after a trial on a spare one."""
        kind = generators.generator_kind(live)
        if tree.tag_of(node) != "generator" or node[1] != kind:
            raise self.mismatch(path, f"is not the state of a generator of the kind {kind!r}")
        state = self.generator_state(node, path)
        try:
            generators.set_state(generators.spare(live), state)
        except Exception as error:
            raise self.mismatch(path, f"does not fit this generator ({error})") from None
        self.last_actions.append(lambda: generators.set_state(live, state))

    def after(self, value: Any, use: Callable[[Any], Any]) -> None:
        """Plan to hand `use` a value, once the bytes are in."""
        self.actions.append(lambda: use(now(value)))
