"""A live engine, with each of its partitions as a `Sharded` part of a whole parameter."""

from typing import Any

import torch

from ckptmgr._compat import deepspeed
from ckptmgr._compat.deepspeed import Master, Piece
from ckptmgr.errors import UnsupportedTypeError, listed
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.tensors import local_part
from ckptmgr.state.wrappers import Sharded

_USE_ITS_OWN = "Use engine.save_checkpoint and engine.load_checkpoint."


class EngineView:
    """What one save or resume sees of an engine, on the caller's thread. It runs no collective.

    All its tensors are views of the engine's memory. Making one changes nothing, and raises
    `UnsupportedTypeError`, with `failure` at the start, if the engine would not resume exactly.
    """

    def __init__(self, engine: Any, failure: str, per_rank: bool) -> None:
        self.engine, self._failure = engine, failure
        self.module = ModuleView(engine.module)
        try:
            self._check_use()
            self.optimizer = deepspeed.inner_optimizer(engine)
            self.masters = deepspeed.masters(engine)
            self.loss_scale = deepspeed.dynamic_loss_scale(engine)
            partitions = self._partitions()
        except (AttributeError, ValueError) as error:
            raise self.refusal(
                f"this DeepSpeed does not keep its state where ckptmgr expects it ({error}). "
                + _USE_ITS_OWN
            ) from error
        self.is_partitioned = bool(partitions)
        if per_rank and (partitions or any(master.is_flat for master in self.masters)):
            raise self.refusal(
                "it is in PerRank. Pass the engine as it is: each rank saves its own partitions."
            )
        self.module.use_partitions(partitions)
        #: By a parameter's id, its keys in the module's state dict. A tied one has several.
        self.keys: dict[int, list[str]] = {}
        for key, parameter in self.module.parameters.items():
            if key in self.module.state:
                self.keys.setdefault(id(parameter), []).append(key)
        if any(id(p.parameter) not in self.keys for m in self.masters for p in m.pieces):
            raise self.refusal(
                "its optimizer trains a parameter that is not in the state dict of engine.module. "
                "Make it a parameter of that module, and leave it in the state dict."
            )

    def refusal(self, why: str) -> UnsupportedTypeError:
        return UnsupportedTypeError(f"{self._failure}: {why}")

    def _check_use(self) -> None:
        if features := deepspeed.unsupported_features(self.engine):
            raise self.refusal(
                f"ckptmgr does not support a DeepSpeed engine with {listed(features)}. "
                + _USE_ITS_OWN
            )
        if deepspeed.is_accumulating(self.engine):
            raise self.refusal(
                "the DeepSpeed engine is in the middle of a gradient accumulation, and a "
                "checkpoint holds no gradients. Wait for the engine.step() that ends it."
            )

    def _partitions(self) -> dict[str, Sharded]:
        """The parameters of ZeRO-3. Tied ones are one object, and so are saved once."""
        found: dict[int, Sharded] = {}
        parameters = self.module.parameters
        for parameter in filter(deepspeed.has_partition, parameters.values()):
            local, start = deepspeed.partition(parameter)
            shape = deepspeed.full_shape(parameter)
            found[id(parameter)] = Sharded.flat(local, shape=shape, start=start)
        return {key: found[id(each)] for key, each in parameters.items() if id(each) in found}

    def copies(self) -> dict[str, Any]:
        """The optimizer's copies of the weights, by key, where they have memory of their own."""
        copies: dict[str, Any] = {}
        for master in self.masters:
            # At ZeRO-3 in float32 the optimizer steps the module's own partitions.
            weight = local_part(self.module.state[self.keys[id(master.pieces[0].parameter)][0]])
            if weight.untyped_storage().data_ptr() == master.tensor.untyped_storage().data_ptr():
                continue
            for piece in master.pieces:
                copy = cut(master, piece, master.tensor)
                copies |= dict.fromkeys(self.keys[id(piece.parameter)], copy)
        return copies


def cut(master: Master, piece: Piece, tensor: torch.Tensor) -> Any:
    """One parameter's share of a tensor that is laid out like its master."""
    if not master.is_flat:
        return tensor.detach()
    shape = deepspeed.full_shape(piece.parameter)
    return Sharded.flat(tensor.detach()[piece.within], shape=shape, start=piece.start)
