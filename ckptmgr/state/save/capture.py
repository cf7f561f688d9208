"""The caller's objects to typed trees and a list of tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ckptmgr.format import tree
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Captured
from ckptmgr.state.save.encode import Encoder
from ckptmgr.state.tensors import no_collection


def capture(
    objs: Any, *, allow_pickle: bool, rank: int, scratch: Callable[[], Path], world_size: int = 1
) -> Captured:
    """Take this rank's state. `scratch` gives a fresh local folder for each `serialize`.

    Raises `UnsupportedTypeError` with the key path of a value that cannot be saved.
    """
    objects = Objects(objs)
    encoder = Encoder(objects, allow_pickle, rank, world_size, scratch)
    with torch.no_grad(), no_collection():
        for name, value in objects.values.items():
            encoder.owner = tree.object_key(name)
            encoder.result.shared[encoder.owner] = encoder.node(value, tree.escape(name))
    return encoder.finish()
