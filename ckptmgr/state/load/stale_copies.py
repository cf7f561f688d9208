"""Notices a resume that changed a DeepSpeed engine's weights, but not its optimizer's copies.

The next step would put the old weights back. Handlers refuse that beforehand where they can see
it. This is for the rest: plain state dicts, wrappers that give copies, and `deserialize`.
"""

import gc
from collections.abc import Collection, Iterator
from typing import Any

import torch

from ckptmgr._compat import deepspeed
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.state.objects import Objects
from ckptmgr.state.reachable import reachable
from ckptmgr.state.tensors import same_bits

_SAMPLES = 64


class CopyWatch:
    """Make it before anything changes. `resumed` has the ids of the engines that are resumed."""

    def __init__(self, objects: Objects, resumed: Collection[int]) -> None:
        engines = {id(each): each for each in _engines(objects) if id(each) not in resumed}
        self._before = [(engine, _samples(engine)) for engine in engines.values()]

    def check(self) -> None:
        """Raise if weights have changed, and now differ from their copies."""
        for engine, before in self._before:
            for (old, _), (weight, copy) in zip(before, _samples(engine), strict=False):
                if not same_bits(old, weight) and not same_bits(weight, copy):
                    raise UnsupportedTypeError(
                        "The resume has changed the weights of a DeepSpeed engine, but not its "
                        "optimizer's copies, from which the next step would overwrite them. Put "
                        "the engine itself in objs, or resume before deepspeed.initialize."
                    )


def _engines(objects: Objects) -> Iterator[Any]:
    if deepspeed.is_imported():
        # Nothing leads from a state dict to its engine, and the collector hides frozen objects.
        near = [each for root in reachable(objects.values)[0] for each in root.modules()]
        yield from deepspeed.engines_among([*near, *gc.get_objects()])


def _samples(engine: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Some elements of each trained weight, and the same of its copy, in the weight's dtype."""
    samples = []
    try:
        for weight, copy in deepspeed.weights_and_copies(engine):
            step = len(weight) // _SAMPLES | 1
            samples.append((weight[::step].clone(), copy[::step].to(weight.dtype, copy=True)))
    except (AttributeError, KeyError, RuntimeError, ValueError):  # a layout that is not known
        return []
    return samples
