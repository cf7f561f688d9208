"""The data that the state package and the pipeline exchange."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from ckptmgr.format.boxes import Shape
from ckptmgr.format.index import Node, TensorEntry

Block = tuple[Shape, torch.Tensor]
"""An offset within a whole tensor, and a plain tensor for the box that starts there.

It is a view of live memory, on any device and with any strides, and has at least one element.
"""


@dataclass(slots=True)
class LocalTensor:
    """What this rank holds of one tensor. Tied tensors share one of these."""

    #: "<owner>/<key path>": unique in a save, and the same on every rank and in every save.
    name: str
    owner: str
    dtype: str
    shape: Shape
    blocks: list[Block]
    #: The caller's own tensor. Its version counter shows whether it was changed.
    live: torch.Tensor
    per_rank: bool = False
    #: A module's buffer: if ranks differ, the lowest rank's values are saved.
    is_buffer: bool = False
    #: A parameter that needs no gradient.
    frozen: bool = False
    #: DDP ignores it, or its parameter: if ranks differ, each saves its own.
    may_differ: bool = False
    #: For the optimizer state of such a parameter, that parameter's name. Empty if it has none.
    state_of: str | None = None
    #: For a rank's own part of a distributed tensor, which part it is.
    placement: str | None = None
    #: A module's parameter, although `live` is a detached or an inner tensor of it.
    is_parameter: bool = False


@dataclass(frozen=True)
class LocalFile:
    """A file that an object's `serialize` wrote. `name` is its path in the checkpoint."""

    name: str
    path: Path
    per_rank: bool


@dataclass
class Captured:
    """This rank's state: trees, which are copies, and tensors, which are views of live memory.

    `shared` has a node for every object, in the caller's order. For a per-rank object that node is
    a marker, and its tree is in `per_rank`.
    """

    shared: dict[str, Node] = field(default_factory=dict)
    per_rank: dict[str, Node] = field(default_factory=dict)
    tensors: list[LocalTensor] = field(default_factory=list)
    files: list[LocalFile] = field(default_factory=list)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)
    #: The ids of the DeepSpeed engines that were saved as such.
    engines: set[int] = field(default_factory=set)
    is_list: bool = False


class Saved(Protocol):
    """A checkpoint, as the state package sees it. `rank` is None for what is shared."""

    @property
    def path(self) -> str: ...

    @property
    def world_size(self) -> int: ...

    @property
    def is_list(self) -> bool: ...

    def objects(self, rank: int | None) -> dict[str, Node]: ...

    def tensor(self, name: str, rank: int | None) -> TensorEntry:
        """Raises `CorruptCheckpointError` if there is none of that name."""

    def weights_under(self, prefix: str, rank: int | None) -> dict[str, Node]:
        """By key, the nodes of the tensors in the safetensors files of an object."""


@dataclass(slots=True)
class Target:
    """Where the bytes of one saved tensor go. The blocks' dtype may differ from the saved one."""

    name: str
    rank: int | None
    blocks: list[Block]
    #: True if the blocks are the caller's memory, False if they were allocated for this load.
    is_live: bool


@dataclass(frozen=True)
class WantedFolder:
    """The files whose names start with `prefix`, which ends in "/", as one local folder."""

    prefix: str
    rank: int | None
