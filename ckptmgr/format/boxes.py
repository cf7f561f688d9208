"""Boxes: an offset and a shape within a whole tensor."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]


def whole(shape: Shape) -> Box:
    """The box that is all of a tensor."""
    return (0,) * len(shape), shape


def intersect(a: Box, b: Box) -> Box | None:
    """What two boxes share, or None if that is no element."""
    offset = tuple(map(max, a[0], b[0]))
    shape = tuple(
        min(a_at + a_size, b_at + b_size) - at
        for at, a_at, a_size, b_at, b_size in zip(offset, *a, *b, strict=True)
    )
    return (offset, shape) if all(size > 0 for size in shape) else None


def inside(box: Box, shape: Shape) -> bool:
    """Whether `box` lies within a tensor of that shape."""
    return len(box[0]) == len(box[1]) == len(shape) and all(
        at >= 0 and size >= 0 and at + size <= limit
        for at, size, limit in zip(*box, shape, strict=True)
    )


def shifted(offset: Shape, by: Shape) -> Shape:
    """An offset within a box that starts at `by`, as an offset within the whole."""
    return tuple(a + b for a, b in zip(offset, by, strict=True))


def slices(box: Box, origin: Shape) -> tuple[slice, ...]:
    """The index that picks `box` out of an array which starts at `origin` within the whole."""
    return tuple(
        slice(at - base, at - base + size) for at, size, base in zip(*box, origin, strict=True)
    )


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes, in order, that make up the elements `start:stop` of a flattened tensor.

    Each is contiguous in row-major order, and there are fewer than two for each dimension.
    """
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield (index,) + (0,) * (len(shape) - 1), (rows, *shape[1:])
            start += rows * row
            continue
        count = min(row - within, stop - start)
        for offset, size in flat_boxes(shape[1:], within, within + count):
            yield (index, *offset), (1, *size)
        start += count


def cut_box(box: Box, start: int, stop: int) -> list[Box]:
    """The boxes, within the whole, that make up the elements `start:stop` of `box`."""
    if stop - start == prod(box[1]):
        return [box]
    return [(shifted(at, box[0]), shape) for at, shape in flat_boxes(box[1], start, stop)]


def byte_ranges(shape: Shape, box: Box, itemsize: int, gap: int) -> Iterator[tuple[int, int]]:
    """Ranges of a row-major array's bytes that hold `box`. They skip only gaps of over `gap`."""
    strides = [prod(shape[dim + 1 :]) * itemsize for dim in range(len(shape))]
    first = sum(at * stride for at, stride in zip(box[0], strides, strict=True))
    # From the last dimension outwards, rows join into one range while the gaps stay small.
    length, dims = itemsize, len(shape)
    while dims and (box[1][dims - 1] == 1 or strides[dims - 1] - length <= gap):
        dims -= 1
        length += (box[1][dims] - 1) * strides[dims]
    for index in product(*map(range, box[1][:dims])):
        start = first + sum(i * stride for i, stride in zip(index, strides, strict=False))
        yield start, start + length


def tiling_problem(target: Box, boxes: Sequence[Box]) -> str | None:
    """Says "a hole" or "an overlap" unless `boxes`, all within `target`, cover it exactly once."""
    boxes = [box for box in boxes if all(box[1])]
    if _overlap(boxes, 0):
        return "an overlap"
    return "a hole" if sum(prod(box[1]) for box in boxes) != prod(target[1]) else None


def _overlap(boxes: Sequence[Box], dim: int) -> bool:
    """Sweep along `dim`: only boxes that are open at the same place can share an element."""
    if len(boxes) < 2:
        return False
    if dim == len(boxes[0][0]):
        return True
    starts: dict[int, list[Box]] = {}
    for box in boxes:
        starts.setdefault(box[0][dim], []).append(box)
    open_boxes: list[Box] = []
    for at in sorted(starts):
        open_boxes = [box for box in open_boxes if box[0][dim] + box[1][dim] > at] + starts[at]
        if _overlap(open_boxes, dim + 1):
            return True
    return False
