"""Judges the live tensors of a wrapper or a plain state dict that the checkpoint lacks.

A module's parameter among them is a mismatch, and any other tensor gets a warning. If saved keys
are left over, the object's `load_state_dict` may map them to the missing ones, so it is watched.
It is also watched if it alone can load a parameter, which has another shape or dtype.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptmgr.errors import StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.state.handler import is_tensor
from ckptmgr.state.load.gaps import Entry, Gap, replaced, tensors_in
from ckptmgr.state.load.strict import NONE_MATCH, Report
from ckptmgr.state.objects import Objects
from ckptmgr.state.reachable import (
    Weight,
    address_of,
    all_weights,
    clean_key,
    dense_part,
    reachable,
    weights_of,
)
from ckptmgr.state.records import Target
from ckptmgr.state.tensors import PLAIN, same_bits

logger = logging.getLogger(__name__)

_SAMPLES = 4096


class Unloaded:
    """The gaps of one resume. `settle` judges them once all targets are known."""

    def __init__(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint
        self._gaps: list[Gap] = []
        self._watched: set[int] = set()
        #: As a report's `problems`: the parameters that a watched object did not load.
        self.problems: list[list[str]] = []
        #: The key paths of the tensors that were not loaded, and of those that were left over.
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        #: The ids of the tensors in state dicts that could not take what was saved in place.
        self.unfilled: set[int] = set()

    def add(self, gap: Gap) -> None:
        """Keep a gap, if anything is missing in it. Its state must be planned already."""
        if unfilled := [entry for entry in gap.matched if id(entry.tensor) in self.unfilled]:
            gap.matched = [entry for entry in gap.matched if id(entry.tensor) not in self.unfilled]
            gap.missing += [replace(entry, is_replaced=True) for entry in unfilled]
        self.unexpected += gap.unexpected
        if gap.missing:
            self._gaps.append(gap)

    def add_dropped(self, owner: str, path: str, items: Mapping[Any, Any], of: int) -> None:
        """Note the entries that the checkpoint lacks of a plain dict, which has `of` in all."""
        missing = [each for key, item in items.items() for each in tensors_in(item, str(key), key)]
        self.add(Gap(owner, path, None, missing, has_matches=len(items) < of))

    def add_replaced(self, owner: str, path: str, live: Any) -> None:
        """Note a plain value that a resume drops or replaces, and so does not fill."""
        parent, _, key = path.rpartition("/")
        if type(live) not in tree.SCALARS and (lost := replaced(live, key if parent else "")):
            self.add(Gap(owner, parent or key, None, lost))

    def settle(self, report: Report, targets: list[Target], objects: Objects) -> list[str]:
        """Add to `report` what is already a mismatch. Returns the warnings."""
        if not self._gaps:
            return []
        loaded = {address_of(block) for t in targets if t.is_live for _, block in t.blocks}
        loaded.update(address_of(w.tensor) for w in weights_of(m for _, m in objects.modules))
        warnings = []
        for gap in self._gaps:
            self._identify(gap, loaded)
            if gap.holder is None:
                warnings += self._judge(gap, gap.missing, report["problems"])
                continue
            if not gap.has_leftovers:
                lost = [entry for entry in gap.missing if not entry.is_replaced]
                warnings += self._judge(gap, lost, report["problems"])
                gap.missing = [entry for entry in gap.missing if entry.is_replaced]
            if gap.missing:
                self._watched.add(id(gap))
        vars(self).pop("_everywhere", None)
        return warnings

    def load(self, gap: Gap, load_state_dict: Callable[[Any], Any], state: Any) -> None:
        """Call an object's `load_state_dict`, and see what it makes of the missing tensors."""
        if id(gap) not in self._watched:
            load_state_dict(state)
            return
        before = [_snapshot(entry.current()) for entry in gap.missing]
        copies = _Copies()
        try:
            with copies if any(entry.weight for entry in gap.missing) else nullcontext():
                load_state_dict(state)
        except Exception as error:
            required = [e.path for e in gap.missing if e.is_required and not e.is_replaced]
            if not required:
                raise
            raise StateMismatchError(
                f"{gap.path!r} has parameters that are missing in {self._checkpoint}: "
                f"{listed(required)}. Its load_state_dict raised {error!r}."
            ) from error
        near = {id(weight.module) for weight in weights_of(reachable(gap.holder)[0])}
        untouched = [
            entry
            for entry, old in zip(gap.missing, before, strict=True)
            if old[0] not in copies.written
            and _is_same(old, _snapshot(entry.current()))
            and not (entry.weight and entry.is_near and id(entry.weight.module) not in near)
        ]
        for warning in self._judge(gap, untouched, self.problems):
            logger.warning("%s", warning)

    @cached_property
    def _everywhere(self) -> dict[int, Weight]:
        return {address_of(weight.tensor): weight for weight in all_weights()}

    def _identify(self, gap: Gap, loaded: set[int]) -> None:
        """Find each tensor's weight: by its address, or by its key if the object gives copies."""
        near = list(weights_of(reachable(gap.holder)[0]))
        by_address = {address_of(weight.tensor): weight for weight in near}
        by_key: dict[str, list[Weight]] = {}
        for weight in near:
            by_key.setdefault(clean_key(weight.key), []).append(weight)

        def find(entry: Entry) -> Weight | None:
            if (address := address_of(entry.tensor)) and address in by_address:
                return by_address[address]
            return None if entry.is_replaced else _original(entry, by_key)

        found = ((find(entry) or entry).tensor for entry in gap.matched)
        loaded = (loaded | set(map(address_of, found))) - {0}
        for entry in gap.missing:
            entry.weight = find(entry)
            entry.is_near = entry.weight is not None
            if entry.is_replaced and gap.holder is not None and not entry.is_near:
                continue  # an object may replace a tensor of its own, such as a replay buffer
            if not entry.is_near and (address := address_of(entry.tensor)):
                entry.weight = self._everywhere.get(address)
            is_parameter = isinstance(entry.tensor, nn.Parameter) or bool(
                entry.weight and entry.weight.is_parameter
            )
            entry.is_required = is_parameter and address_of(entry.current()) not in loaded
        gap.missing = [
            entry
            for entry in gap.missing
            if not entry.is_replaced or (entry.is_required and address_of(entry.tensor))
        ]

    def _judge(self, gap: Gap, entries: list[Entry], problems: list[list[str]]) -> list[str]:
        path = tree.sendable(gap.path)
        self.missing += [f"{gap.path}/{entry.path}" for entry in entries]
        if unfit := [entry.path for entry in entries if entry.is_replaced]:
            text = f"{path!r} has parameters that are not loaded: {listed(unfit)}"
            problems.append([gap.owner, f"{text}, whose shape or dtype was not saved"])
        if required := [e.path for e in entries if e.is_required and not e.is_replaced]:
            text = f"{path!r} has parameters that are missing in the checkpoint: {listed(required)}"
            if not gap.has_matches and len(entries) == len(gap.missing):
                text += NONE_MATCH
            problems.append([gap.owner, text])
        others = [entry.path for entry in entries if not entry.is_required]
        where = f"{path!r} in {self._checkpoint}"
        return [f"{where} lacks the keys {listed(others)}, which are not filled"] if others else []


class _Copies(TorchFunctionMode):
    """Notes where `copy_` writes. Values cannot show a load of the values that were there already,
    and version counters also count a tensor that is copied onto itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self.written: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and is_tensor(args[1]):
            self.written.update({address_of(args[0])} - {address_of(args[1]), 0})
        return func(*args, **(kwargs or {}))


def _original(entry: Entry, by_key: Mapping[str, list[Weight]]) -> Weight | None:
    """The weight that a tensor is a copy of. Values decide between modules, and after a prefix."""
    words = clean_key(entry.key).split(".") if type(entry.key) is str else []
    for start in range(len(words)):
        found = [
            weight
            for weight in by_key.get(".".join(words[start:]), ())
            if nn.parameter.is_lazy(weight.tensor) or weight.tensor.shape == entry.tensor.shape
        ]
        if start or len(found) > 1:
            equal = [weight for weight in found if _is_copy(entry.tensor, weight.tensor)]
            found = equal if start else equal or found
        if found:
            return found[-1]
    return None


def _is_copy(copy: Any, original: Any) -> bool:
    a, b = _snapshot(copy)[1], _snapshot(original)[1]
    return a is not None and b is not None and a.shape == b.shape and same_bits(a, b.to(a.dtype))


def _snapshot(tensor: Any) -> tuple[int, torch.Tensor | None]:
    """A tensor's address and a sample of its values."""
    address = 0 if tensor is None else address_of(tensor)
    if not address or type(local := dense_part(tensor)) not in PLAIN or local.is_quantized:
        return address, None
    return address, local.detach().reshape(-1)[:: local.numel() // _SAMPLES | 1].clone()


def _is_same(a: tuple[int, torch.Tensor | None], b: tuple[int, torch.Tensor | None]) -> bool:
    return a[0] == b[0] and (a[1] is None or b[1] is None or same_bits(a[1], b[1]))
