"""Where saved tensors go: into the caller's tensors, or into new ones."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ckptmgr.errors import StateMismatchError, UnsupportedTypeError
from ckptmgr.format.boxes import Shape
from ckptmgr.format.dtypes import is_number
from ckptmgr.format.index import TensorEntry
from ckptmgr.state import tensors
from ckptmgr.state.handler import Unsupported, handler_of
from ckptmgr.state.load.resizing import Resizing, overlapping
from ckptmgr.state.records import Saved, Target
from ckptmgr.state.tensors import PLAIN, TORCH_DTYPES, is_ordinary, local_blocks, view_key

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")


class Targets:
    """The tensors to fill. `rank` says whose section the names are looked up in."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self.rank: int | None = None
        self.all: list[Target] = []
        #: What is left to do, or to check, once the bytes are in.
        self.finishers: list[Callable[[], None]] = []
        #: The key paths of tensors that get another dtype than was saved.
        self.casts: list[str] = []
        self.resizing = Resizing()
        self._wholes: dict[tuple[str, int | None], torch.Tensor] = {}
        self._by_address: dict[int, list[Target]] = {}

    def entry(self, name: str) -> TensorEntry:
        """The dtype and shape of a saved tensor."""
        return self.saved.tensor(name, self.rank)

    def dtype(self, name: str, entry: TensorEntry) -> torch.dtype:
        """The saved dtype, if this torch has it."""
        return tensors.torch_dtype(entry.dtype, name, self.saved)

    def new(self, name: str, device: torch.device = _CPU) -> torch.Tensor:
        """A whole tensor that will hold the saved values. Tied names give the same one."""
        tensor = self._wholes.get((name, self.rank))
        if tensor is None or tensor.device != device:
            tensor = self._wholes[name, self.rank] = self.private(name, device)
        return tensor

    def private(self, name: str, device: torch.device = _CPU) -> torch.Tensor:
        """As `new`, but never shared with a tied name."""
        entry = self.saved.tensor(name, self.rank)
        dtype = TORCH_DTYPES.get(entry.dtype) or self.dtype(name, entry)
        tensor = torch.empty(entry.shape, dtype=dtype, device=device)
        if 0 not in entry.shape:
            self.all.append(Target(name, self.rank, [((0,) * len(entry.shape), tensor)], False))
        return tensor

    def adopt(self, name: str, value: Any) -> None:
        """Fill a tensor of the saved shape that was made for this load, and may be sharded."""
        if self.rank is not None:
            self.check_placement(self.entry(name).placement, value, name)
        if type(value) is torch.Tensor and value.numel():
            self.all.append(Target(name, self.rank, [((0,) * value.dim(), value)], False))
        elif blocks := local_blocks(value, per_rank=self.rank is not None).blocks:
            self.all.append(Target(name, self.rank, blocks, False))

    def adopt_overlap(self, name: str, value: Any) -> None:
        """As `adopt`, for the part of `value` that lies within the saved shape."""
        blocks = local_blocks(value, per_rank=self.rank is not None).blocks
        if parts := overlapping(blocks, self.entry(name).shape):
            self.all.append(Target(name, self.rank, parts, False))

    def fill(self, name: str, live: Any, path: str, *, must: bool, if_free: bool = False) -> bool:
        """Plan to fill `live`. Returns False if it is skipped.

        Without `must`, a whole tensor that cannot take exactly the saved values is skipped.
        With `if_free`, so is one whose memory is already the target of other values.
        """
        entry = self.saved.tensor(name, self.rank)
        shape = entry.shape
        if (
            type(live) in PLAIN
            and is_ordinary(live)
            and live.dtype is TORCH_DTYPES.get(entry.dtype)
            and live.shape == shape
            and live.is_contiguous()
            and (address := live.data_ptr())
            and address not in self._by_address
            and 0 not in shape
            and not tensors.is_freed(live)
        ):
            target = Target(name, self.rank, [((0,) * len(shape), live)], True)
            self.all.append(target)
            self._by_address[address] = [target]
            self._wholes[name, self.rank] = live
            return True
        return self._fill_any(name, entry, live, path, must, if_free)

    def check_usable(self, live: Any, path: str) -> None:
        """Raise unless a tensor has memory to fill."""
        if tensors.is_on_meta(live):
            raise StateMismatchError(
                f"{path!r} is on the meta device, where it can hold no values. Materialize it "
                "first, for example with to_empty(), or resume before it is offloaded."
            )
        if tensors.has_lost_values(live):
            raise StateMismatchError(
                f"Cannot resume into {path!r}: its storage has been freed, as FSDP and offloading "
                "do between uses. Resume into the module that owns it."
            )

    def _fill_any(
        self, name: str, entry: TensorEntry, live: Any, path: str, must: bool, if_free: bool
    ) -> bool:
        local = tensors.local_part(live)
        self.check_usable(local, path)
        if not entry.replicated:
            self.check_placement(entry.placement, live, path)
        must = must or local is not live
        try:
            _, shape, blocks = local_blocks(live, per_rank=self.rank is not None)
        except Unsupported as problem:
            if not must:
                return False
            raise UnsupportedTypeError(f"Cannot resume into {path!r}: {problem}.") from None
        dtype = self.dtype(name, entry)
        # An empty tensor in a state dict is a placeholder, which is meant to take the saved shape.
        if shape != entry.shape and self.resizing.on_shape != "raise" and (must or 0 not in shape):
            if self.skips(path, live, entry.shape, shape):
                return True
            if len(shape) == len(entry.shape):
                self.resizing.note(path, live, entry.shape)
                self.check_fit(path, (shape, dtype), (shape, local.dtype))
                parts = overlapping(blocks, entry.shape)
                return all(self._fill_block(name, *part, path, if_free) for part in parts)
            must = True
        if not must and (shape != entry.shape or local.dtype != dtype or _needs_copy(local)):
            return False
        self.check_fit(path, (entry.shape, dtype), (shape, local.dtype))
        for offset, block in blocks:
            if not self._fill_block(name, offset, block, path, if_free or not must):
                return False
        if local is live and local.dtype == dtype:
            self._wholes[name, self.rank] = live
        return True

    def check_placement(self, saved: Any, live: Any, path: str) -> None:
        """Local parts of one shape may be different parts of the whole."""
        placement = saved and handler_of(live).placement(live)
        if placement not in (None, saved):
            raise StateMismatchError(
                f"{path!r} is this rank's part {placement}, but PerRank saved the part "
                f"{str(saved)[:300]} in {self.saved.path}. Resume on the layout that "
                "was saved. To change it later, save the object without PerRank."
            )

    def skips(self, path: str, live: Any, saved: Shape, shape: Shape) -> bool:
        """Whether `on_shape` leaves `live`, which has `shape`, as it is. That is recorded."""
        if saved == shape or self.resizing.on_shape != "skip":
            return False
        self.resizing.note(path, live, saved)
        return True

    def shape_advice(self) -> str:
        """The end of the error for a wrong shape."""
        if self.resizing.on_shape == "overlap":
            return (
                "on_shape='overlap' needs dense tensors with equally many dimensions. Pass "
                "on_shape='skip', or map it to None in rename"
            )
        return "To start a new run from a changed model, use restore with on_shape"

    def check_fit(
        self, path: str, saved: tuple[Shape, torch.dtype], live: tuple[Shape, torch.dtype]
    ) -> None:
        """Raise unless a tensor of that shape and dtype can take the saved one."""
        if saved[0] != live[0]:
            raise StateMismatchError(
                f"{path!r} has the shape {live[0]}, but {saved[0]} in {self.saved.path}. "
                "Build it as it was when saved, or take the values from load(). "
                f"{self.shape_advice()}."
            )
        if saved[1] != live[1]:
            if not _can_cast(saved[1], live[1]):
                raise StateMismatchError(
                    f"{path!r} is {live[1]}, which cannot hold the {saved[1]} in {self.saved.path}."
                    " Build it as it was when saved, or take the values from load()."
                )
            self.casts.append(f"{path!r} ({saved[1]} to {live[1]})")

    def _fill_block(
        self, name: str, offset: Shape, block: torch.Tensor, path: str, if_free: bool
    ) -> bool:
        claims, key = self._by_address.setdefault(block.data_ptr(), []), view_key(block)
        tied = next((claim for claim in claims if view_key(claim.blocks[0][1]) == key), None)
        if tied and (tied.name, tied.rank, tied.blocks[0][0]) == (name, self.rank, offset):
            return True
        if tied and if_free:
            return False
        target = Target(name, self.rank, [(offset, block)], True)
        if not tied:
            claims.append(target)
        if tied or _needs_copy(block):
            spare = torch.empty(block.shape, dtype=block.dtype, device=_CPU)
            target = Target(name, self.rank, [(offset, spare)], False)
            self.finishers.append(partial(self._finish, block, spare, path, tied))
        self.all.append(target)
        return True

    def _finish(
        self, block: torch.Tensor, saved: torch.Tensor, path: str, tied: Target | None
    ) -> None:
        if tied is None:
            once = tuple(slice(None if step else 1) for step in block.stride())
            with torch.inference_mode(block.is_inference()), torch.no_grad():
                block[once].copy_(saved[once])
        if not tensors.same_bits(block, saved):
            other = f"with {tied.name!r}" if tied else "among its own elements"
            raise StateMismatchError(
                f"{path!r} shares its memory {other}, but their values in {self.saved.path} "
                "differ. Give each its own memory, with clone()."
            )

    def log_casts(self) -> None:
        """Warn of casts. `load_state_dict` casts too, but the run will not continue exactly."""
        if self.casts:
            more = f" and {len(self.casts) - 1} more tensors" * (len(self.casts) > 1)
            logger.warning("Casting %s%s from %s", self.casts[0], more, self.saved.path)


def _needs_copy(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg() or tensors.may_overlap_itself(tensor)


def _can_cast(saved: torch.dtype, live: torch.dtype) -> bool:
    if not torch.can_cast(saved, live):
        return False
    if not (is_number(tensors.dtype_name(saved)) and is_number(tensors.dtype_name(live))):
        return False
    if live.is_floating_point or live.is_complex or saved is torch.bool:
        return True
    # An integer that does not fit would wrap around, where a float is only rounded.
    a, b = torch.iinfo(saved), torch.iinfo(live)
    return b.min <= a.min and a.max <= b.max
