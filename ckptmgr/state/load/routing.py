"""Decides which saved keys go to this rank, and cuts the others out of its trees.

A key is *placed* if some ranks lacked it at the save, if it was saved sharded, or if it is a
module's weight. Each rank claims the placed keys that its objects hold. A rank does not get a key
that it lacks and another rank claims. Every other key goes to all ranks, as lazy state must.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
from torch import nn

from ckptmgr._compat import torch as compat
from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.index import Node, TensorEntry
from ckptmgr.state.handler import handler_of
from ckptmgr.state.load.decode import Decoder, needs_bytes
from ckptmgr.state.objects import Objects, as_mapping, as_sequence
from ckptmgr.state.reachable import address_of, reachable, weights_of
from ckptmgr.state.records import Saved, Target
from ckptmgr.state.wrappers import PerRank

KeyPath = tuple[str, ...]
IsWeight = Callable[[Any], bool]
# Starts a claim that is about a rank's own tree. No object has this key.
_HAS_TENSORS = "\0%"
# Starts a claim to a key that is not placed. It still goes to all ranks, but is not left over.
_HOLDS = "\0%%"
# A larger mapping is data, and not the keys of a model.
_MAX_HOLDS = 50_000


def contested(claims: Sequence[Sequence[KeyPath]]) -> list[KeyPath]:
    """Of each rank's claims, those that not all ranks make. On most layouts there are none."""
    sets = [set(map(tuple, each)) for each in claims]
    return list(set.union(*sets) - set.intersection(*sets))


class RankView:
    """A checkpoint as one rank sees it: its copies of unsynced tensors pass for shared ones."""

    def __init__(self, saved: Saved, rank: int) -> None:
        self._saved, self._rank = saved, rank
        self.path, self.world_size, self.is_list = saved.path, saved.world_size, saved.is_list
        self.objects = saved.objects
        self.unsynced: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._saved, name)

    def tensor(self, name: str, rank: int | None) -> TensorEntry:
        return self._saved.tensor(name, self._rank if name in self.unsynced else rank)

    def redirect(self, targets: Sequence[Target]) -> None:
        """Point the targets of unsynced tensors at this rank's section."""
        for target in targets if self.unsynced else ():
            if target.name in self.unsynced:
                target.rank = self._rank


class Routing:
    """One rank's routing for one checkpoint: `add` each object, exchange `claims`, then `cut`."""

    def __init__(self, saved: Saved, objects: Objects, rank: int, world_size: int) -> None:
        self.saved = RankView(saved, rank)
        self._objects, self._rank, self._world_size = objects, rank, world_size
        self._decoder = Decoder(self.saved, allow_pickle=False)
        self.claims: list[KeyPath] = []
        #: By the id of a keyed node, the `repr` of the key of each rank's `PerRank`.
        self.live_keys: dict[int, set[str]] = {}
        self._keyed: list[tuple[Node, KeyPath]] = []
        #: By the id of a mapping node, the labels of the keys that some ranks lacked.
        self._partial: dict[int, set[str]] = {}
        #: Mapping nodes, each with the labels of the keys that this rank lacks.
        self._lacking: list[tuple[Node, KeyPath, list[str]]] = []
        self._has_markers = False
        self._lacks_copies = False
        self._holds: list[KeyPath] = []
        #: By the id of a mapping node, the labels of its keys that only other ranks hold.
        self.held_elsewhere: dict[int, set[str]] = {}
        #: The objects that have a per-rank tree with tensors on some ranks only.
        self.uneven: set[str] = set()

    def add(self, root: Node, name: str, live: Any) -> Node:
        """This rank's own copy of an object's checked tree. `cut` changes it in place."""
        text = msgspec.json.encode(root)
        self._has_markers = any(tag in text for tag in (b'["union"', b'["unsynced"', b'["keyed"'))
        if self._has_markers or self._world_size > 1:
            root = msgspec.json.decode(text)
        for node in list(tree.nodes(root))[::-1] if self._has_markers else ():
            if node[0] == "union":
                self._take_union(node, name)
            elif node[0] == "unsynced":
                self._take_unsynced(node, name)
            elif node[0] == "optimizer" and self._lacks_copies:
                node[2] = {key: own for key, own in node[2].items() if not _is_of_others(own)}
        if self._world_size > 1:
            self._survey(root, live, (tree.object_key(name),), False, _is_parameter)
            self.claims += self._holds
            self._holds.clear()
        if self.saved.world_size == self._world_size > 1 and b'["per_rank"' in text:
            self._claim_own_tensors(root, name)
        return root

    def cut(self, claimed: Collection[KeyPath]) -> None:
        """Take out the keys that this rank lacks and others have `claimed`."""
        claimed = set(map(tuple, claimed))
        self.uneven = {each[1] for each in claimed if each[0] == _HAS_TENSORS}
        for node, path, labels in self._lacking if claimed else ():
            self.held_elsewhere[id(node)] = {x for x in labels if (_HOLDS, *path, x) in claimed}
            if gone := {label for label in labels if (*path, label) in claimed}:
                kept = [item for item in tree.pairs(node[1]) if _label(item[0]) not in gone]
                node[1] = tree.entries_of(kept)
        for node, path in self._keyed:
            self.live_keys[id(node)].update(each[-1] for each in claimed if each[:-1] == path)

    def _claim_own_tensors(self, root: Node, name: str) -> None:
        own = self.saved.objects(self._rank)
        for key in (node[1] for node in tree.nodes(root) if node[0] == "per_rank"):
            if key in own and needs_bytes(self._decoder.checked(own[key], name)):
                self.claims.append((_HAS_TENSORS, tree.object_key(name), key))

    def _take_union(self, node: Node, name: str) -> None:
        if tree.tag_of(node[1]) not in tree.MAPPINGS:
            raise tree.malformed(self._decoder.where(name), "a union holds no mapping")
        partial = self._partial[id(node)] = set(map(_label, node[2]))
        node[:] = node[1]
        if self._lacks_copies:
            items = tree.pairs(node[1])
            kept = [(k, v) for k, v in items if not (_label(k) in partial and _is_of_others(v))]
            node[1] = tree.entries_of(kept)

    def _take_unsynced(self, node: Node, name: str) -> None:
        if tree.tag_of(node[1]) != "per_rank":
            raise tree.malformed(self._decoder.where(name), "an unsynced node is not per rank")
        tensor, size = node[1][1], self.saved.world_size
        if size != self._world_size:
            raise StateMismatchError(
                f"{self._decoder.where(tensor)} has a copy for each rank, as DDP was told to "
                f"ignore it. It was saved by {size} ranks, and there are {self._world_size} now. "
                f"Resume on {size} ranks, or take the copies from load()."
            )
        if tensor in self.saved.objects(self._rank):
            self.saved.unsynced.add(tensor)
            node[:] = ["tensor", tensor]
        else:
            self._lacks_copies = True

    def _survey(
        self, node: Node, live: Any, path: KeyPath, is_placed: bool, is_weight: IsWeight
    ) -> bool:
        """Claim what `live` holds of `node`. Returns whether anything in it is placed."""
        if type(node) is not list or node[0] == "per_rank":
            return False
        tag, handler = node[0], handler_of(live)
        if tag in tree.TENSORS:
            return self._is_sharded(node) or (handler.family == "tensor" and is_weight(live))
        if tag == "keyed":
            return self._survey_keyed(node, live, path, is_weight)
        inner = node[1] if tag in ("state", "loader", "trainable") else node
        if handler.family == "object":
            state = handler.held_state(self._objects, node, live, self._is_divided(node))
            if type(live) is PerRank:
                return self._survey(node, state, path, is_placed, is_weight)
            return self._survey(inner, state, path, is_placed, _weight_test(live))
        if inner is not node:
            return self._survey(inner, live, path, is_placed, is_weight)
        if tag in tree.MAPPINGS:
            return self._survey_mapping(node, live, path, is_placed, is_weight)
        items = zip(node[1], as_sequence(live), strict=False) if tag in tree.SEQUENCES else ()
        found = [
            self._survey(item, value, (*path, str(at)), is_placed, is_weight)
            for at, (item, value) in enumerate(items)
            if type(item) is list
        ]
        return any(found)

    def _survey_mapping(
        self, node: Node, live: Any, path: KeyPath, is_placed: bool, is_weight: IsWeight
    ) -> bool:
        held, partial = as_mapping(live), self._partial.get(id(node), ())
        if isinstance(live, Mapping) and compat.metadata(live) is not None:
            is_weight = _always
        lacked, before = [], len(self.claims)
        for key_node, item in tree.pairs(node[1]):
            label = _label(key_node)
            key = key_node if type(key_node) is str else self._key(key_node, held)
            if key not in held:
                lacked.append(label)
                continue
            placed = is_placed or label in partial
            if self._survey(item, held[key], (*path, label), placed, is_weight) or placed:
                self.claims.append((*path, label))
            elif len(held) <= _MAX_HOLDS:
                self._holds.append((_HOLDS, *path, label))
        # An object that was not asked for its state, or that gave none, takes what it is given.
        if lacked and live is not None:
            self._lacking.append((node, path, lacked))
        return len(self.claims) > before

    def _key(self, node: Node, held: Mapping[Any, Any]) -> Any:
        return self._decoder.key(node, "a key") if held else None

    def _survey_keyed(self, node: Node, live: Any, path: KeyPath, is_weight: IsWeight) -> bool:
        if type(live) is not PerRank or live.key is None:
            return False
        own = repr(live.key)
        self.claims.append((*path, own))
        self._keyed.append((node, path))
        self.live_keys[id(node)] = {own}
        for key, item in tree.pairs(node[1]):
            if self._decoder.key(key, "a key") == live.key:
                self._survey(item, live.value, (*path, own), False, is_weight)
        return False

    def _is_sharded(self, node: Node) -> bool:
        names = (each[1] for each in tree.nodes(node) if each[0] == "tensor")
        entries = (self.saved.tensor(name, None) for name in names)
        return any(entry.tiling is not None and not entry.replicated for entry in entries)

    def _is_divided(self, node: Node) -> bool:
        return self._has_markers and any(
            id(each) in self._partial or each[0] == "keyed" for each in tree.nodes(node)
        )


def _label(key: Node) -> str:
    """Unlike `tree.label`, this tells the key 0 from the key "0"."""
    return key if type(key) is str else f"\0{tree.label(key)}"


def _is_of_others(node: Node) -> bool:
    """Whether it has unsynced tensors of which only other ranks saved a copy."""
    return any(each[0] == "unsynced" for each in tree.nodes(node))


def _always(tensor: Any) -> bool:
    return True


def _is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter)


def _weight_test(wrapper: Any) -> IsWeight:
    @cache
    def addresses() -> set[int]:
        return {address_of(weight.tensor) for weight in weights_of(reachable(wrapper)[0])} - {0}

    return lambda tensor: _is_parameter(tensor) or address_of(tensor) in addresses()
