"""Finds the live tensors of a wrapper or a plain state dict that the checkpoint lacks.

A module's parameter among them is a mismatch, and any other tensor gets a warning. If saved keys
are left over, the object's `load_state_dict` may map them to the missing ones, so it is watched.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptmgr._compat import torch as compat
from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import MAX_DEPTH, Node
from ckptmgr.state.handler import handler_of, is_tensor
from ckptmgr.state.load.strict import NONE_MATCH, Report, listed
from ckptmgr.state.objects import Objects, as_mapping, as_sequence, live_objects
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
from ckptmgr.state.tensors import PLAIN, is_on_meta, same_bits

logger = logging.getLogger(__name__)

_SAMPLES = 4096


@dataclass
class _Entry:
    """A tensor of a live state dict. `weight` is the module's own, which it shows or copies."""

    path: str
    key: Any
    tensor: Any
    weight: Weight | None = None
    is_near: bool = False
    is_required: bool = False

    def current(self) -> Any:
        if self.weight is None:
            return self.tensor
        own = compat.parameters if self.weight.is_parameter else compat.buffers
        return own(self.weight.module).get(self.weight.name)


@dataclass
class Gap:
    """How one live state differs from the saved one. `holder` is the object that gave it."""

    owner: str
    path: str
    holder: Any
    missing: list[_Entry] = field(default_factory=list)
    matched: list[_Entry] = field(default_factory=list)
    has_matches: bool = False
    has_leftovers: bool = False
    #: The key paths of the saved tensors that are left over beside tensors that match.
    unexpected: list[str] = field(default_factory=list)
    #: By the id of a mapping node, the keys that are not left over, since other ranks hold them.
    held_elsewhere: Mapping[int, set[str]] = field(default_factory=dict)
    #: Whether the live value at a key path is meant to stay as it is.
    is_left_alone: Callable[[str], bool] = lambda path: False

    def compare(self, node: Node, live: Any, path: str, key_of: Callable[[Node], Any]) -> None:
        """Walk a saved node and a live value together. `path` leads there from the object."""
        while tree.tag_of(node) in ("state", "trainable"):
            node = node[1]
        items: Mapping[Any, Any]
        if tree.tag_of(node) in tree.MAPPINGS:
            saved = {key_of(key): item for key, item in tree.pairs(node[1])}
            items = as_mapping(live)
        elif tree.tag_of(node) in ("list", "tuple") and _may_hold_tensors(live):
            saved, items = dict(enumerate(node[1])), dict(enumerate(live))
        else:
            return
        elsewhere = self.held_elsewhere.get(id(node), ())
        left = [key for key in saved if key not in items and key not in elsewhere]
        self.has_leftovers |= bool(left)
        if left and any(map(is_tensor, items.values())):
            tensors = (key for key in left if tree.tag_of(saved[key]) in tree.TENSORS)
            self.unexpected += [f"{self.path}/{path}{key}" for key in tensors]
        for key, item in items.items():
            if key not in saved:
                if self.is_left_alone(f"{self.path}/{path}{key}"):
                    continue
                self.missing += _tensors(item, f"{path}{key}", key)
                for at, found in live_objects(item, f"{path}{key}"):
                    weights = found.named_parameters() if isinstance(found, nn.Module) else ()
                    self.missing += _tensors(dict(weights), at, key)
            elif type(item) in tree.SCALARS or handler_of(item).family == "object":
                continue  # an object's own handler checks it
            elif is_tensor(item):
                self.matched.append(_Entry(path, key, item))
                self.has_matches = True
            else:
                self.compare(saved[key], item, f"{path}{key}/", key_of)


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

    def add(self, gap: Gap) -> None:
        """Keep a gap, if anything is missing in it."""
        self.unexpected += gap.unexpected
        if gap.missing:
            self._gaps.append(gap)

    def add_dropped(self, owner: str, path: str, items: Mapping[Any, Any], of: int) -> None:
        """Note the entries that the checkpoint lacks of a plain dict, which has `of` in all."""
        missing = [entry for key, item in items.items() for entry in _tensors(item, str(key), key)]
        self.add(Gap(owner, path, None, missing, has_matches=len(items) < of))

    def settle(self, report: Report, targets: list[Target], objects: Objects) -> list[str]:
        """Add to `report` what is already a mismatch. Returns the warnings."""
        if not self._gaps:
            return []
        loaded = {address_of(block) for t in targets if t.is_live for _, block in t.blocks}
        loaded.update(address_of(w.tensor) for w in weights_of(m for _, m in objects.modules))
        warnings = []
        for gap in self._gaps:
            self._identify(gap, loaded)
            if gap.has_leftovers and gap.holder is not None:
                self._watched.add(id(gap))
            else:
                warnings += self._judge(gap, gap.missing, report["problems"])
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
            if not (required := [entry.path for entry in gap.missing if entry.is_required]):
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
        by_key = {clean_key(weight.key): weight for weight in near}

        def find(entry: _Entry) -> Weight | None:
            if (address := address_of(entry.tensor)) and address in by_address:
                return by_address[address]
            weight = by_key.get(clean_key(entry.key)) if type(entry.key) is str else None
            if weight is None or nn.parameter.is_lazy(weight.tensor):
                return weight
            return weight if weight.tensor.shape == entry.tensor.shape else None

        found = ((find(entry) or entry).tensor for entry in gap.matched)
        loaded = (loaded | set(map(address_of, found))) - {0}
        for entry in gap.missing:
            entry.weight = find(entry)
            entry.is_near = entry.weight is not None
            if not entry.is_near and (address := address_of(entry.tensor)):
                entry.weight = self._everywhere.get(address)
            is_parameter = isinstance(entry.tensor, nn.Parameter) or bool(
                entry.weight and entry.weight.is_parameter
            )
            entry.is_required = is_parameter and address_of(entry.current()) not in loaded

    def _judge(self, gap: Gap, entries: list[_Entry], problems: list[list[str]]) -> list[str]:
        path = tree.label(tree.text_node(gap.path))
        self.missing += [f"{gap.path}/{entry.path}" for entry in entries]
        if required := [entry.path for entry in entries if entry.is_required]:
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


def _snapshot(tensor: Any) -> tuple[int, torch.Tensor | None]:
    """A tensor's address and a sample of its values."""
    address = 0 if tensor is None else address_of(tensor)
    if not address or type(local := dense_part(tensor)) not in PLAIN or local.is_quantized:
        return address, None
    return address, local.detach().reshape(-1)[:: local.numel() // _SAMPLES | 1].clone()


def _is_same(a: tuple[int, torch.Tensor | None], b: tuple[int, torch.Tensor | None]) -> bool:
    return a[0] == b[0] and (a[1] is None or b[1] is None or same_bits(a[1], b[1]))


def _may_hold_tensors(live: Any) -> bool:
    return isinstance(live, list | tuple) and not tree.SCALARS.issuperset(map(type, live))


def _tensors(value: Any, path: str, key: Any, depth: int = 0) -> Iterator[_Entry]:
    if is_tensor(value):
        # An empty shard has nothing to load, and the ranks that hold the rest will judge.
        if nn.parameter.is_lazy(value) or is_on_meta(value) or dense_part(value).numel():
            yield _Entry(path, key, value)
    elif depth < MAX_DEPTH:
        for inner, item in as_mapping(value).items() or enumerate(as_sequence(value)):
            if type(item) not in tree.SCALARS:
                yield from _tensors(item, f"{path}/{inner}", inner, depth + 1)
