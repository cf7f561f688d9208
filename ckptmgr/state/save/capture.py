"""The caller's objects to typed trees and a list of tensors."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handlers import generators, loaders, optimizers, user_files, zero
from ckptmgr.state.handlers.modules import ModuleView, is_extra_state
from ckptmgr.state.kinds import Kind, kind_of
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Captured
from ckptmgr.state.save.encode import Encoder, is_spelled_plainly
from ckptmgr.state.save.tensor_list import TensorList
from ckptmgr.state.tensors import no_collection


def capture(
    objs: Any, *, allow_pickle: bool, rank: int, scratch: Callable[[], Path], world_size: int = 1
) -> Captured:
    """Take this rank's state. `scratch` gives a fresh local folder for each `serialize`.

    Raises `UnsupportedTypeError` with the key path of a value that cannot be saved.
    """
    walk = _Capture(Objects(objs), allow_pickle, rank, world_size, scratch)
    with torch.no_grad(), no_collection():
        walk.take_trees()
    return walk.finish()


class _Capture(Encoder):
    def __init__(
        self,
        objects: Objects,
        allow_pickle: bool,
        rank: int,
        world_size: int,
        scratch: Callable[[], Path],
    ) -> None:
        self._result = Captured(is_list=objects.is_list)
        names: set[str] = set()
        self._shared = TensorList(self._result.tensors, names, per_rank=False)
        self._own = TensorList(self._result.tensors, names, per_rank=True)
        super().__init__(self._shared, allow_pickle=allow_pickle)
        self._objects = objects
        self._rank = rank
        self._world_size = world_size
        self._scratch = scratch
        self._prefixes: set[str] = set()
        # Files wait until every value has proved fit, and the global generators until all the
        # caller's code has run, because that may draw from them.
        self._writers: list[tuple[Any, Node, str, bool]] = []
        self._rng_nodes: list[Node] = []

    def take_trees(self) -> None:
        for name, value in self._objects.values.items():
            self.owner = tree.object_key(name)
            self._result.shared[self.owner] = self.node(value, tree.escape(name))

    def finish(self) -> Captured:
        for value, node, path, per_rank in self._writers:
            files, node[2] = user_files.serialize(value, self._scratch(), node[1], path, per_rank)
            self._result.files += files
        for node in self._rng_nodes:
            node[1] = self.entries(generators.global_states(), "RNGState")
        return self._result

    def stateful(self, value: Any, kind: Kind, path: str) -> Node:
        if kind in (Kind.PER_RANK, Kind.RNG) and self.tensors is self._shared:
            return self._per_rank(value, path)
        if kind is Kind.FILES:
            return self._files(value, path)
        return self.within(value, path, lambda: self._state(value, kind, path), room=5)

    def _state(self, value: Any, kind: Kind, path: str) -> Node:
        if kind is Kind.PER_RANK:
            return self.node(value.value, path)
        if kind is Kind.RNG:
            self._rng_nodes.append(["rng", {}])
            return self._rng_nodes[-1]
        if kind is Kind.MODULE:
            return self._module(self._objects.view(value), path)
        if kind is Kind.GENERATOR:
            name = generators.generator_kind(value)
            return [
                "generator",
                name,
                self.key(generators.pack(name, generators.get_state(value)), path),
            ]
        if loaders.is_loader(value):
            state, started, own = loaders.read_loader(value)
            return ["loader", self.node(state, path), started, self.entries(own, path)]
        return self._state_dict(value, path)

    def _state_dict(self, value: Any, path: str) -> Node:
        # A rank that saves alone has the others' state only if the caller has gathered it.
        in_parts = zero.is_zero(value) and value.world_size <= self._world_size
        state = zero.own_state_dict(value) if in_parts else value.state_dict()
        if (stepper := optimizers.stepper(value)) and stepper not in self._result.optimizers:
            self._result.optimizers.append(stepper)
        parameters = optimizers.live_groups(value)
        if parameters and self.tensors is self._shared and optimizers.is_flattened(parameters):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: FullyShardedDataParallel (FSDP1) has flattened its "
                "parameters, in a layout that is not supported. Wrap it in PerRank to resume on "
                "the same ranks, or shard the model with fully_shard."
            )
        if parameters is not None and optimizers.is_standard(state, parameters):
            names = self._objects.parameter_names
            return optimizers.optimizer_node(self, state, parameters, names, path)
        return ["state", self.node(state, path)]

    def _per_rank(self, value: Any, path: str) -> Node:
        key = path
        while key in self._result.per_rank:
            key += "%"
        self.tensors = self._own
        self._result.per_rank[key] = self.node(value, path)
        self.tensors = self._shared
        return ["per_rank", key]

    def _module(self, view: ModuleView, path: str) -> Node:
        if not isinstance(view.raw_state, Mapping):
            return ["state", self.node(view.raw_state, path)]
        state, nodes = view.state, []
        is_plain = is_spelled_plainly(state)
        keys = state if is_plain else [self.key(key, path) for key in state]
        for key, value in zip(keys, state.values(), strict=True):
            at = f"{path}/{key if type(key) is str else tree.escape(tree.label(key))}"
            if type(value) is torch.nn.Parameter:
                nodes.append(self.values_of(value, at, False, not value.requires_grad))
            elif kind_of(value) is Kind.TENSOR and type(key) is str and not is_extra_state(key):
                frozen = key in view.parameters and not view.parameters[key].requires_grad
                nodes.append(self.values_of(value, at, key in view.buffer_keys, frozen))
            else:
                nodes.append(self.node(value, at))
        items = zip(keys, nodes, strict=True)
        entries = dict(items) if is_plain else tree.entries_of(list(items))
        return ["module", entries, self._metadata(view.clean_metadata(), path)]

    def _metadata(self, metadata: Any, path: str) -> Node:
        """Nearly always a version for each of many modules, which is worth a short cut."""
        if metadata is None or not is_spelled_plainly(metadata):
            return self.node(metadata, f"{path}/_metadata")
        entries = {
            key: ["dict", {"version": value["version"]}]
            if type(value) is dict and len(value) == 1 and _is_version(value.get("version"))
            else self.node(value, f"{path}/_metadata/{key}")
            for key, value in metadata.items()
        }
        return ["ordered_dict", entries, None]

    def _files(self, value: Any, path: str) -> Node:
        per_rank = self.tensors is self._own
        rank, unique = self._rank if per_rank else None, path
        while (prefix := user_files.folder_prefix(unique, rank)) in self._prefixes:
            unique += "%"
        self._prefixes.add(prefix)
        node: Node = ["files", prefix, []]
        self._writers.append((value, node, path, per_rank))
        return node


def _is_version(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 31
