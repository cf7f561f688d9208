"""The caller's objects to typed trees and a list of tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ckptmgr._compat import deepspeed
from ckptmgr.format import tree
from ckptmgr.state.modes import remember_modes
from ckptmgr.state.objects import Objects
from ckptmgr.state.records import Captured
from ckptmgr.state.save.encode import Encoder
from ckptmgr.state.save.roles import mark_parameters, mark_roles, warn_of_hidden_engines
from ckptmgr.state.tensors import no_collection


def capture(
    objs: Any, *, allow_pickle: bool, rank: int, scratch: Callable[[], Path], world_size: int = 1
) -> Captured:
    """Take this rank's state. `scratch` gives a fresh local folder for each `serialize`.

    Raises `UnsupportedTypeError` with the key path of a value that cannot be saved.
    """
    objects = Objects(objs)
    encoder = Encoder(objects, allow_pickle, rank, world_size, scratch)
    names, values = list(objects.values), list(objects.values.values())
    shared = encoder.result.shared = dict.fromkeys(map(tree.object_key, names))
    owners = list(shared)
    with remember_modes(), torch.no_grad(), no_collection():
        if world_size > 1:
            objects.take_views()
        for at in encoder.order(owners, values):
            encoder.owner = owners[at]
            shared[encoder.owner] = encoder.node(values[at], tree.escape(names[at]))
        if world_size > 1:
            mark_roles(encoder.result, (module for _, module in objects.modules), encoder.wrappers)
        mark_parameters(encoder.result, objects.views, encoder.wrappers)
        if deepspeed.is_imported():
            holders = [*encoder.wrappers, *(module for _, module in objects.modules)]
            warn_of_hidden_engines(encoder.result, holders)
    return encoder.finish()
