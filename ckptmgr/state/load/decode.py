"""Checked trees to new values. Nothing of the caller's is changed here.

A plan is made before any byte is read. So a tensor is at first only memory that will be filled,
and a value that needs its bytes in order to exist is a `Deferred`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

import torch

from ckptmgr.errors import CheckpointError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.handler import BY_TAG
from ckptmgr.state.load.deferred import Deferred
from ckptmgr.state.load.targets import Targets
from ckptmgr.state.records import Saved, WantedFolder


def needs_bytes(node: Node) -> bool:
    """Whether a tree refers to data outside the index."""
    return any(each[0] in ("tensor", "files", "per_rank") for each in tree.nodes(node))


class Decoder:
    """The walk of one `load` over trees, which calls the handler of each tag.

    A stateful object is decoded as its state. The tensors and files to read collect in `tensors`
    and `folders`.
    """

    def __init__(self, saved: Saved, *, allow_pickle: bool) -> None:
        self.saved = saved
        self.tensors = Targets(saved)
        self.folders: list[WantedFolder] = []
        self.local_folders: dict[WantedFolder, Path] = {}
        #: Whether a type that is not registered is an error, or gives its encoded form.
        self.needs_types = False
        #: By name, the classes that the live objects show. None until one is needed.
        self.classes: dict[str, type] | None = None
        self.allow_pickle = allow_pickle
        #: With a `rename`: whether the live value at a key path stays, if nothing is saved there.
        self.leaves_alone: Callable[[str], bool] | None = None
        #: By a new tensor's id and an autograd role: that tensor, and its alias in that role.
        self.aliases: dict[tuple[int, str | None], tuple[torch.Tensor, torch.Tensor]] = {}

    def as_load(self) -> "Decoder":
        """A decoder that builds values as `load` does, and adds its reads to this one's."""
        other = Decoder(self.saved, allow_pickle=self.allow_pickle)
        other.tensors, other.folders = self.tensors, self.folders
        other.local_folders, other.needs_types = self.local_folders, self.needs_types
        return other

    def where(self, path: str) -> str:
        """A key path and its checkpoint, for a message."""
        return f"{path[:300]!r} in {self.saved.path}"

    def checked(self, node: Node, path: str) -> Node:
        """Check that a tree from the index follows the grammar, and return it."""
        tree.check(node, self.where(path))
        return node

    @contextmanager
    def parsing(self, path: str) -> Iterator[None]:
        """Report any exception as damage. For code that can fail only on a malformed tree."""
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
        """The value of a node, or a `Deferred`. Only `RestorePlan` passes `live`."""
        return BY_TAG[node[0]].decode(self, node, path, live) if type(node) is list else node

    def key(self, node: Node, path: str) -> Any:
        """A key, or a member of a set."""
        if type(node) is not list:
            return node
        if needs_bytes(node):
            raise tree.malformed(self.where(path), "a key refers to a tensor or a file")
        key = self.value(node, path)
        try:
            hash(key)
        except TypeError:
            if names := [n[-2] for n in tree.nodes(node) if n[0] in ("custom", "instance")]:
                raise self.unregistered(names[0], path) from None
            raise tree.malformed(self.where(path), "a key is not hashable") from None
        return key

    def once_read(self, node: Node, build: Callable[[], Any]) -> Any:
        """Defer `build` only if it needs bytes, so that most errors come before any change."""
        return Deferred(build) if needs_bytes(node) else build()

    def unregistered(self, name: str, path: str) -> UnsupportedTypeError:
        """The error for a type that is not registered in this process."""
        return UnsupportedTypeError(
            f"{self.where(path)} is a {name[:200]!r}, a type that is not registered here. "
            "Call ckptmgr.register_type on it first."
        )
