"""The tensors of one save: each gets a name, and tied ones are listed once."""

import gc
from functools import cached_property
from typing import Any

import torch

from ckptmgr._compat import deepspeed
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.state.handler import handler_of
from ckptmgr.state.records import LocalTensor
from ckptmgr.state.tensors import (
    DTYPE_NAMES,
    PLAIN,
    STRIDED,
    has_lost_values,
    is_freed,
    is_on_meta,
    is_ordinary,
    local_blocks,
    view_key,
)
from ckptmgr.state.wrappers import Sharded


class TensorList:
    """Adds to `tensors` those of one scope: the shared ones, or this rank's own."""

    def __init__(self, tensors: list[LocalTensor], names: set[str], *, per_rank: bool) -> None:
        self._tensors = tensors
        self._names = names
        self.per_rank = per_rank
        self._by_address: dict[int, LocalTensor] = {}
        self._other_views: dict[int, list[LocalTensor]] = {}
        self._by_identity: dict[int, tuple[Any, LocalTensor]] = {}

    def add(self, value: Any, owner: str, path: str, is_buffer: bool, frozen: bool) -> str:
        """The name under which `value` is stored. Raises `Unsupported`."""
        if type(value) in PLAIN and is_ordinary(value):
            dtype, address, shape = DTYPE_NAMES.get(value.dtype), value.data_ptr(), (*value.shape,)
            if dtype and address and 0 not in shape and not is_freed(value):
                first = self._by_address.get(address)
                if first is not None and (tied := self._tied(first, value)):
                    return self._again(tied, is_buffer, frozen)
                blocks = [((0,) * len(shape), value)]
                tensor = LocalTensor(
                    path, owner, dtype, shape, blocks, value, self.per_rank, is_buffer, frozen
                )
                if first is None:
                    self._by_address[address] = tensor
                else:
                    self._other_views.setdefault(address, []).append(tensor)
                return self._list(tensor)
        # These are tied by identity: an empty shard has no address, and ranks must agree on ties.
        if id(value) in self._by_identity:
            return self._again(self._by_identity[id(value)][1], is_buffer, frozen)
        tensor = self._describe(value, owner, path)
        tensor.is_buffer, tensor.frozen = is_buffer, frozen
        self._by_identity[id(value)] = value, tensor
        return self._list(tensor)

    def add_data(self, data: torch.Tensor, owner: str, path: str) -> str:
        """As `add`, for the bytes of an array or a pickle, which are never tied."""
        return self._list(self._describe(data, owner, path))

    def _describe(self, value: Any, owner: str, path: str) -> LocalTensor:
        if torch.nn.parameter.is_lazy(value):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: its lazy module has no values yet. Run one forward pass."
            )
        if is_on_meta(value):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it is on the meta device, and has no values. "
                "Materialize it, or leave it out. If it is offloaded, save a state dict that has "
                "the values, as accelerate.utils.modeling.get_state_dict_offloaded_model gives."
            )
        if has_lost_values(value):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: its storage has been freed, as FSDP and offloading do "
                "between uses. Save the state dict of the module that owns it."
            )
        if self._is_partitioned(value, path):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: DeepSpeed's ZeRO-3 has partitioned it, and left an empty "
                "placeholder. Put the engine in objs, or to keep only the weights, save "
                "within deepspeed.zero.GatheredParameters(model.parameters())."
            )
        local, shape, blocks = local_blocks(value, per_rank=self.per_rank)
        blocks = [(offset, block.resolve_conj().resolve_neg()) for offset, block in blocks]
        live = local if type(value) is Sharded else value
        dtype = DTYPE_NAMES[local.dtype]
        placement = handler_of(value).placement(value) if self.per_rank else None
        return LocalTensor(
            path, owner, dtype, shape, blocks, live, self.per_rank, placement=placement
        )

    def _is_partitioned(self, value: Any, path: str) -> bool:
        if deepspeed.is_partitioned(value):
            return True
        # A state dict has a detached tensor, which has nothing of its parameter but the storage.
        if type(value) is not torch.Tensor or value.layout is not STRIDED or value.is_nested:
            return False
        is_suspect = value.shape == (0,) and (deepspeed.is_imported() or path.endswith("weight"))
        return is_suspect and any(value.untyped_storage() is s for s in self._placeholders)

    @cached_property
    def _placeholders(self) -> list[torch.UntypedStorage]:
        found = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter))
        return [each.untyped_storage() for each in found if deepspeed.is_partitioned(each)]

    def _tied(self, first: LocalTensor, value: torch.Tensor) -> LocalTensor | None:
        views = (first, *self._other_views.get(value.data_ptr(), ()))
        return next((each for each in views if view_key(each.live) == view_key(value)), None)

    def _again(self, tensor: LocalTensor, is_buffer: bool, frozen: bool) -> str:
        tensor.is_buffer |= is_buffer and not isinstance(tensor.live, torch.nn.Parameter)
        tensor.frozen |= frozen
        return tensor.name

    def _list(self, tensor: LocalTensor) -> str:
        if "/" not in tensor.name:
            tensor.name += "/"
        while tensor.name in self._names:  # keys such as 0 and "0" spell the same path
            tensor.name += "%"
        self._names.add(tensor.name)
        self._tensors.append(tensor)
        return tensor.name
