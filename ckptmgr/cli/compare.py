"""What differs between two checkpoints, whatever ranks and shards their tensors were cut into."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from ckptmgr.convert.slabs import SlabReader, batches, buffer_size
from ckptmgr.format import tree
from ckptmgr.format.boxes import whole
from ckptmgr.format.dtypes import is_number
from ckptmgr.format.files import DIGEST_SIZE, FileRecord
from ckptmgr.pipeline.load.contents import SavedLeaf, SavedTensor
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.pipeline.memory import INTEGERS
from ckptmgr.state.tensors import TORCH_DTYPES
from ckptmgr.storage.io.progress import Progress

# What the arithmetic on one element takes in temporary tensors, at most.
_WORK_BYTES = 128
# Few enough elements to stay in the CPU's cache, and for torch to start no threads.
_CHUNK = 1 << 15
_ARRAYS = {"<f2": "float16", "<f4": "float32", "<f8": "float64", "<i4": "int32", "<i8": "int64"}


@dataclass
class Numbers:
    """Pairs are for A and B. Differences cover the elements that are finite in both."""

    count: int = 0
    changed: int = 0
    max_abs: float = 0.0
    norm_of_change: float = 0.0
    norm_of_a: float = 0.0
    nan: list[int] = field(default_factory=lambda: [0, 0])
    inf: list[int] = field(default_factory=lambda: [0, 0])
    #: The flat position of the first NaN or inf in B that A does not have there.
    first_new: int | None = None


@dataclass
class Pair:
    """Two tensors of one shape. With no `a`, only `b` is scanned."""

    a: SavedTensor | None
    b: SavedTensor
    #: What the elements of an array are, which is stored as bytes.
    array_dtype: str | None
    differs: bool = False
    numbers: Numbers | None = None


@dataclass
class Change:
    """One leaf that differs."""

    kind: Literal["changed", "added", "removed"]
    a: SavedLeaf | None
    b: SavedLeaf | None
    pair: Pair | None = None

    @property
    def item(self) -> SavedLeaf:
        return next(item for item in (self.b, self.a) if item)


class Comparison:
    """With `measure`, it reads each changed tensor to its end, and fills in the numbers."""

    def __init__(
        self, a: SavedCheckpoint, b: SavedCheckpoint, budget: int, measure: bool, progress: Progress
    ) -> None:
        self._saved = a, b
        self._budget = budget
        self._measure = measure
        self._progress = progress
        self._pairs: dict[tuple[SavedTensor | None, SavedTensor], Pair] = {}

    def changes(self, old: Sequence[SavedLeaf], new: Sequence[SavedLeaf]) -> list[Change]:
        """In the order of B, and then what only A has. Values count as equal bit by bit."""
        left = {item.path: item for item in old}
        found = [self._suspect(left.pop(item.path, None), item) for item in new]
        self._read(list(self._pairs.values()))
        changes = [c for c in found if c and (c.pair is None or c.pair.differs)]
        return changes + [Change("removed", item, None) for item in left.values()]

    def _suspect(self, a: SavedLeaf | None, b: SavedLeaf) -> Change | None:
        """None if the indexes show that nothing changed. A pair still needs its bytes compared."""
        if a is not None and a.kind == b.kind and tree.same(a.value, b.value):
            if a.tensor and b.tensor and a.tensor.shape == b.tensor.shape:
                if a.tensor.dtype != b.tensor.dtype:
                    return Change("changed", a, b, self._for_numbers(a.tensor, b))
                if self._layout(0, a.tensor) == self._layout(1, b.tensor):
                    return None
                return Change("changed", a, b, self._pair(a.tensor, b.tensor, b, False))
            if not (a.tensor or b.tensor) and self._same_file(a.file, b.file):
                return None
        return Change("changed" if a else "added", a, b, self._for_numbers(None, b))

    def _for_numbers(self, a: SavedTensor | None, b: SavedLeaf) -> Pair | None:
        return self._pair(a, b.tensor, b, True) if self._measure and b.tensor else None

    def _pair(self, a: SavedTensor | None, b: SavedTensor, item: SavedLeaf, differs: bool) -> Pair:
        array_dtype = _ARRAYS.get(item.value[0]) if item.kind == "ndarray" else None
        if array_dtype and b.nbytes % TORCH_DTYPES[array_dtype].itemsize:
            array_dtype = None
        pair = Pair(a, b, array_dtype, differs)
        has_values = item.kind in tree.TENSORS and all(is_number(t.dtype) for t in (a, b) if t)
        if self._measure and (array_dtype or has_values):
            pair.numbers = Numbers()
        return self._pairs.setdefault((a, b), pair)

    def _layout(self, side: int, tensor: SavedTensor) -> list[Any]:
        """Equal for tensors whose pieces have the same layout and the same block checksums."""
        if not tensor.count:
            return []
        saved, layout = self._saved[side], []
        entry = saved.tensor(tensor.name, tensor.rank)
        for stored, piece, _ in saved.locate(tensor.name, tensor.rank, entry, whole(tensor.shape)):
            record = stored.plain
            first, within = divmod(piece.start, record.block)
            stop = -(-(piece.start + math.prod(piece.shape) * tensor.itemsize) // record.block)
            sums = record.sums[first * DIGEST_SIZE : stop * DIGEST_SIZE]
            layout.append((piece.offset, piece.shape, within, record.block, sums))
        return sorted(layout)

    def _same_file(self, a: FileRecord | None, b: FileRecord | None) -> bool:
        if a is None or b is None:
            return a is b
        if a.size != b.size or a.block == b.block:
            return (a.size, a.sums) == (b.size, b.sums)
        step = max(a.block, b.block)
        for start in range(0, a.size, step):
            views = [memoryview(bytearray(min(step, a.size - start))) for _ in range(2)]
            for saved, record, view in zip(self._saved, (a, b), views, strict=True):
                saved.reader.source(record).fill(view, start)
            if views[0] != views[1]:
                return False
        return True

    def _read(self, pairs: list[Pair]) -> None:
        sizes = [(p.b.count, max(p.b.itemsize, (p.a or p.b).itemsize)) for p in pairs]
        total = sum(count * itemsize for count, itemsize in sizes)
        limit = buffer_size(min(self._budget // 8, total + 4096))
        old, new = (SlabReader(saved, limit) for saved in self._saved)
        with self._progress.bar("Comparing", total):
            for batch in batches(sizes, limit):
                slabs = [(pairs[at], start, stop) for at, start, stop in batch]
                # Once a difference is seen, the rest of the tensor matters only to the numbers.
                slabs = [slab for slab in slabs if slab[0].numbers or not slab[0].differs]
                flats = iter(old.read([(p.a, start, stop) for p, start, stop in slabs if p.a]))
                others = new.read([(p.b, start, stop) for p, start, stop in slabs])
                for (pair, _, _), b in zip(slabs, others, strict=True):
                    self._take(pair, next(flats) if pair.a else None, b)
                self._progress.advance(
                    sum((stop - start) * sizes[at][1] for at, start, stop in batch)
                )

    def _take(self, pair: Pair, a: torch.Tensor | None, b: torch.Tensor) -> None:
        if a is not None and not pair.differs:
            pair.differs = not torch.equal(_bits(a), _bits(b))
        if pair.numbers is None:
            return
        step = max(min(self._budget // 4 // _WORK_BYTES, _CHUNK), 16) // 16 * 16
        for at in range(0, len(b), step):
            x, y = None if a is None else a[at : at + step], b[at : at + step]
            if pair.array_dtype:
                # A copy, because bytes may lie anywhere, and wider elements must be aligned.
                dtype = TORCH_DTYPES[pair.array_dtype]
                x, y = None if x is None else x.clone().view(dtype), y.clone().view(dtype)
            _add(pair.numbers, x, y)


def _bits(flat: torch.Tensor) -> torch.Tensor:
    """A row of integers for each element, under which NaN equals itself."""
    return flat.view(INTEGERS[min(flat.itemsize, 8)]).view(len(flat), -1)


def _add(numbers: Numbers, a: torch.Tensor | None, b: torch.Tensor) -> None:
    wide = (
        torch.complex128 if any(t.is_complex() for t in (a, b) if t is not None) else torch.double
    )
    y = b.to(wide)
    x = torch.zeros_like(y) if a is None else a.to(wide)
    # A sum is finite only if all its terms are, and is far cheaper than a look at each.
    is_clean = bool((x.sum() + y.sum()).isfinite())
    if not is_clean:
        _count_odd(numbers, x, y)
    numbers.count += len(y)
    if a is None:
        return
    if a.dtype == b.dtype:
        numbers.changed += _count_unequal(a, b)
    else:
        numbers.changed += int(((x != y) & ~(x.isnan() & y.isnan())).sum())
    if not is_clean:
        finite = x.isfinite() & y.isfinite()
        x, y = x.where(finite, 0), y.where(finite, 0)
    change = (y - x).abs()
    if a.dtype == b.dtype == torch.int64:
        # Past 2**53 a double would round a small change away, and an integer holds no large one.
        change = torch.where(change < 2.0**53, (b - a).abs().double(), change)
    numbers.max_abs = max(numbers.max_abs, float(change.max()))
    numbers.norm_of_change = math.hypot(numbers.norm_of_change, float(change.norm()))
    numbers.norm_of_a = math.hypot(numbers.norm_of_a, float(x.norm()))


def _count_unequal(a: torch.Tensor, b: torch.Tensor) -> int:
    unequal = _bits(a) != _bits(b)
    return int((unequal.any(1) if unequal.shape[1] > 1 else unequal).count_nonzero())


def _count_odd(numbers: Numbers, x: torch.Tensor, y: torch.Tensor) -> None:
    for side, values in enumerate((x, y)):
        numbers.nan[side] += int(values.isnan().sum())
        numbers.inf[side] += int(values.isinf().sum())
    new = (y.isnan() & ~x.isnan()) | (y.isinf() & ~x.isinf())
    if numbers.first_new is None and new.any():
        numbers.first_new = numbers.count + int(new.byte().argmax())
