"""Checked trees to new values. Nothing of the caller's is changed here.

A plan is made before any byte is read. So a tensor is at first only memory that will be filled,
and a value that needs its bytes in order to exist is a `Deferred`.
"""

import pickle
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

import numpy as np
import torch

from ckptmgr.errors import CheckpointError, StateMismatchError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handlers import arrays, generators, sparse
from ckptmgr.state.handlers.containers import as_mapping, as_sequence, build_mapping, build_sequence
from ckptmgr.state.handlers.optimizers import positional_node
from ckptmgr.state.handlers.scalars import FROM_TEXT
from ckptmgr.state.handlers.user_files import read_folder
from ckptmgr.state.load.deferred import Deferred, combine, now
from ckptmgr.state.load.targets import Targets
from ckptmgr.state.records import Saved, WantedFolder
from ckptmgr.state.registry import BY_NAME
from ckptmgr.state.tensors import role_of, with_role


def needs_bytes(node: Node) -> bool:
    """Whether any part of a tree's value lies in files."""
    return any(each[0] in ("tensor", "files", "per_rank") for each in tree.nodes(node))


class Decoder:
    """Gives what `load` gives: for a stateful object, its state."""

    def __init__(self, saved: Saved, *, allow_pickle: bool) -> None:
        self.saved = saved
        self.tensors = Targets(saved)
        self.folders: list[WantedFolder] = []
        self.local_folders: dict[WantedFolder, Path] = {}
        #: Whether a type that is not registered is an error, or gives its encoded form.
        self.needs_types = False
        self._allow_pickle = allow_pickle
        self._aliases: dict[tuple[int, str | None], tuple[torch.Tensor, torch.Tensor]] = {}

    def as_load(self) -> "Decoder":
        """A decoder that gives what `load` gives, and whose bytes are read along with these."""
        other = Decoder(self.saved, allow_pickle=self._allow_pickle)
        other.tensors, other.folders = self.tensors, self.folders
        other.local_folders, other.needs_types = self.local_folders, self.needs_types
        return other

    def where(self, path: str) -> str:
        """A key path and its checkpoint, for a message."""
        return f"{path[:300]!r} in {self.saved.path}"

    def checked(self, node: Node, path: str) -> Node:
        """A tree from the index, once it has proved to follow the grammar."""
        tree.check(node, self.where(path))
        return node

    @contextmanager
    def parsing(self, path: str) -> Iterator[None]:
        """Around code that fails only if the tree is wrong, in whatever way its library likes."""
        try:
            yield
        except (CheckpointError, MemoryError):
            raise
        except ZoneInfoNotFoundError as error:
            raise UnsupportedTypeError(f"{self.where(path)}: {error}. Install tzdata.") from None
        except Exception as error:
            raise tree.malformed(self.where(path), f"{type(error).__name__}: {error}") from None

    @contextmanager
    def scope(self, rank: int) -> Iterator[None]:
        """Look up tensors and files in a rank's own section."""
        self.tensors.rank = rank
        try:
            yield
        finally:
            self.tensors.rank = None

    def value(self, node: Node, path: str, live: Any = None) -> Any:
        """The value of a node, or a `Deferred`. A subclass reuses the live value in its place."""
        if type(node) is not list:
            return node
        tag = node[0]
        if tag == "tensor":
            return self.tensor(node, path)
        if tag in tree.MAPPINGS:
            return self.mapping(node, path, live, self.value)
        if tag in tree.SEQUENCES:
            return self.sequence(node, path, live, self.value)
        if tag in tree.TEXTS:
            with self.parsing(path):
                return FROM_TEXT[tag](tree.text_of(node[1]))
        return getattr(self, f"_{tag}")(node, path, live)

    def tensor(self, node: Node, path: str, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """A new tensor, or `tensor`, as what the node says it was to autograd."""
        tensor = self.tensors.new(node[1]) if tensor is None else tensor
        role = node[2] if len(node) > 2 else None
        if role == role_of(tensor):
            return tensor
        key = id(tensor), role
        if key not in self._aliases:
            with self.parsing(path):
                self._aliases[key] = tensor, with_role(tensor, role)
        return self._aliases[key][1]

    def key(self, node: Node, path: str) -> Any:
        """A key, or a member of a set."""
        if type(node) is not list:
            return node
        if needs_bytes(node):
            raise tree.malformed(self.where(path), "a key does not stand whole in the tree")
        key = self.value(node, path)
        try:
            hash(key)
        except TypeError:
            if names := [each[1] for each in tree.nodes(node) if each[0] == "custom"]:
                raise self.unregistered(names[0], path) from None
            raise tree.malformed(self.where(path), "a key is not hashable") from None
        return key

    def mapping(self, node: Node, path: str, live: Any, child: Callable[..., Any]) -> Any:
        """`child` decodes each value, and is told what `live` has under its key."""
        tag, entries, old = node[0], node[1], as_mapping(live)
        if type(entries) is dict:
            keys = list(entries)
            values = [
                child(item, f"{path}/{key}", old.get(key)) if old or type(item) is list else item
                for key, item in entries.items()
            ]
        else:
            keys = [self.key(key, path) for key in entries[::2]]
            values = [
                child(item, f"{path}/{tree.label(key_node)}", old.get(key))
                for key, (key_node, item) in zip(keys, tree.pairs(entries), strict=True)
            ]
        if tag == "dict":
            return combine(values, lambda values: dict(zip(keys, values, strict=True)))
        values.append(self.value(node[2], f"{path}/_metadata") if len(node) > 2 else None)

        def build(values: list[Any]) -> Any:
            with self.parsing(path):
                return build_mapping(tag, dict(zip(keys, values, strict=False)), values[-1])

        return combine(values, build)

    def sequence(self, node: Node, path: str, live: Any, child: Callable[..., Any]) -> Any:
        """`child` decodes each item, and is told what `live` has in its place."""
        tag, old = node[0], as_sequence(live)
        if tag in ("set", "frozenset"):
            items = [self.key(item, path) for item in node[1]]
        else:
            items = [
                child(item, f"{path}/{at}", old[at] if at < len(old) else None)
                if at < len(old) or type(item) is list
                else item
                for at, item in enumerate(node[1])
            ]

        def build(items: list[Any]) -> Any:
            with self.parsing(path):
                value = build_sequence(tag, items, node[2] if len(node) > 2 else None)
                if type(value) is ChainMap and not all(isinstance(m, Mapping) for m in items):
                    raise ValueError("a chain_map holds more than mappings")
                return value

        return combine(items, build)

    def _data(self, node: Node, path: str) -> arrays.Array:
        """The bytes of a value, writable. Those of a tensor are not there yet."""
        if type(node) is str:
            return np.frombuffer(bytearray(tree.inline_bytes(node, self.where(path))), np.uint8)
        return arrays.bytes_of(self.tensors.private(node[1]))

    def _once_read(self, node: Node, build: Callable[[], Any]) -> Any:
        """Built at once where it can be, so that a failure comes before anything changes."""
        return Deferred(build) if needs_bytes(node) else build()

    def _str(self, node: Node, path: str, live: Any) -> str:
        return tree.text_of(node)

    def _bytes(self, node: Node, path: str, live: Any) -> Any:
        return self._once_read(node, self._data(node[1], path).tobytes)

    def _bytearray(self, node: Node, path: str, live: Any) -> Any:
        data = self._data(node[1], path)
        return self._once_read(node, lambda: bytearray(data.data))

    def _ndarray(self, node: Node, path: str, live: Any) -> Any:
        data = self._data(node[3], path)
        with self.parsing(path):
            return arrays.view_array(data, node[1], node[2])

    def _numpy_scalar(self, node: Node, path: str, live: Any) -> Any:
        array = self._ndarray(["ndarray", node[1], [], node[2]], path, None)

        def build() -> Any:
            with self.parsing(path):
                return array[()]

        return self._once_read(node, build)

    def _sparse(self, node: Node, path: str, live: Any) -> Any:
        parts = self.value(["dict", node[3]], path)

        def build() -> torch.Tensor:
            with self.parsing(path):
                return sparse.put_together(node[1], node[2], now(parts))

        return Deferred(build)

    def _custom(self, node: Node, path: str, live: Any) -> Any:
        codec = BY_NAME.get(node[1])
        if codec is None and self.needs_types:
            raise self.unregistered(node[1], path)
        if codec is None:
            return self.value(node[2], path)
        present = None
        if type(live) is codec.cls:
            with suppress(Exception):  # a fresh one may have nothing to encode yet
                present = codec.encode(live)
        encoded = self.value(node[2], path, present)

        def build() -> Any:
            plain = now(encoded)
            try:
                return codec.decode(plain)
            except Exception as error:
                raise StateMismatchError(
                    f"{self.where(path)} does not fit the type {codec.name}: {error!r}. "
                    "Register a decode function that takes the saved form."
                ) from error

        return Deferred(build) if type(encoded) is Deferred else self._once_read(node, build)

    def unregistered(self, name: str, path: str) -> UnsupportedTypeError:
        """The error for a type that this process has not been taught."""
        return UnsupportedTypeError(
            f"{self.where(path)} is a {name[:200]!r}, a type that is not registered here. "
            "Call ckptmgr.register_type on it first."
        )

    def _pickle(self, node: Node, path: str, live: Any) -> Any:
        if not self._allow_pickle:
            raise UnsupportedTypeError(
                f"{self.where(path)} is a pickled {node[1][:200]!r}, and unpickling can run any "
                "code. Pass allow_pickle=True if you trust this checkpoint."
            )
        data = self._data(node[2], path)

        def build() -> Any:
            try:
                return pickle.loads(data.data)
            except Exception as error:
                raise UnsupportedTypeError(
                    f"{self.where(path)} cannot be unpickled: {error!r}. "
                    "Make its class importable under the name that it had."
                ) from error

        return self._once_read(node, build)

    def _state(self, node: Node, path: str, live: Any) -> Any:
        return self.value(node[1], path, live)

    _loader = _state

    def _optimizer(self, node: Node, path: str, live: Any) -> Any:
        return self.value(positional_node(node, self.where(path)), path, live)

    def _generator(self, node: Node, path: str, live: Any) -> Any:
        return self.generator_state(node, path)

    def generator_state(self, node: Node, path: str) -> Any:
        """The state in a generator node, as its library takes it."""
        packed = self.inline(node[2], path)
        with self.parsing(path):
            return generators.unpack(node[1], packed)

    def _rng(self, node: Node, path: str, live: Any) -> Any:
        packed = self.inline(["dict", node[1]], path)
        with self.parsing(path):
            return generators.unpack_globals(packed)

    def inline(self, node: Node, path: str) -> Any:
        """A value that stands whole in the tree."""
        if needs_bytes(node):
            raise tree.malformed(self.where(path), "a generator's state is not in the tree")
        return self.value(node, path)

    def folder(self, node: Node) -> Deferred:
        """The local folder with the verified files of a files node."""
        wanted = WantedFolder(node[1], self.tensors.rank)
        if wanted not in self.folders:
            self.folders.append(wanted)
        return Deferred(lambda: self.local_folders[wanted])

    def _files(self, node: Node, path: str, live: Any) -> Deferred:
        folder = self.folder(node)
        return Deferred(lambda: read_folder(folder.get()))

    def own_tree(self, node: Node, path: str, rank: int) -> list[Node]:
        """The tree that a per-rank marker stands for on one rank, if that rank saved one."""
        if self.tensors.rank is not None:
            raise tree.malformed(self.where(path), "a rank's own tree refers to another")
        trees = self.saved.objects(rank)
        return [self.checked(trees[node[1]], path)] if node[1] in trees else []

    def _per_rank(self, node: Node, path: str, live: Any) -> Any:
        states = []
        for rank in range(self.saved.world_size):
            found = self.own_tree(node, path, rank)
            with self.scope(rank):
                states.append(self.value(found[0], path) if found else None)
        return combine(states, list)
