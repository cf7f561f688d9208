from itertools import pairwise
from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr.format.boxes import (
    byte_ranges,
    cut_box,
    flat_boxes,
    inside,
    intersect,
    slices,
    tiling_problem,
    whole,
)
from tests.support.damage import quickly

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def elements(shape, box):
    """The positions of a box's elements in the flattened whole, in the box's own order."""
    numbers = np.arange(prod(shape)).reshape(shape)
    return np.ravel(numbers[slices(box, (0,) * len(shape))]).tolist()


def box_in(data, shape, least=0):
    offset = tuple(data.draw(st.integers(0, size - least)) for size in shape)
    sizes = zip(shape, offset, strict=True)
    return offset, tuple(data.draw(st.integers(least, size - at)) for size, at in sizes)


def range_in(data, count):
    return sorted(data.draw(st.tuples(st.integers(0, count), st.integers(0, count))))


def tiling_of(data, box, depth=3):
    offset, shape = box
    if not shape or not depth or data.draw(st.integers(0, 4)) == 0:
        return [box]
    dim = data.draw(st.integers(0, len(shape) - 1))
    at = data.draw(st.integers(0, shape[dim]))

    def changed(values, value):
        return (*values[:dim], value, *values[dim + 1 :])

    low = offset, changed(shape, at)
    high = changed(offset, offset[dim] + at), changed(shape, shape[dim] - at)
    return tiling_of(data, low, depth - 1) + tiling_of(data, high, depth - 1)


@quickly(100)
@given(shapes, st.data())
def test_an_intersection_has_the_elements_that_both_have(shape, data):
    a, b = box_in(data, shape), box_in(data, shape)
    shared = intersect(a, b)
    expected = sorted(set(elements(shape, a)) & set(elements(shape, b)))
    assert (shared is None) == (not expected)
    assert shared is None or elements(shape, shared) == expected


@quickly(100)
@given(shapes.filter(len), st.data())
def test_a_box_is_inside_until_it_crosses_an_edge(shape, data):
    offset, size = box_in(data, shape)
    assert inside((offset, size), shape)
    assert not inside(((*offset[:-1], -1), size), shape)
    assert not inside((offset, (*size[:-1], -1)), shape)
    assert not inside((offset, (shape[0] - offset[0] + 1, *size[1:])), shape)
    assert not inside((offset[1:], size[1:]), shape)


@quickly(100)
@given(shapes, st.data())
def test_a_flat_range_is_a_few_boxes_in_order(shape, data):
    start, stop = range_in(data, prod(shape))
    boxes = list(flat_boxes(shape, start, stop))
    assert [at for box in boxes for at in elements(shape, box)] == list(range(start, stop))
    assert len(boxes) < max(2 * len(shape), 2)


@quickly(100)
@given(shapes, st.data())
def test_a_cut_of_a_box_has_that_range_of_its_elements(shape, data):
    box = box_in(data, shape, least=1)
    start, stop = range_in(data, prod(box[1]))
    found = [at for part in cut_box(box, start, stop) for at in elements(shape, part)]
    assert found == elements(shape, box)[start:stop]


@quickly(150)
@given(shapes, st.sampled_from([1, 4]), st.sampled_from([0, 3, 20, 1 << 63]), st.data())
def test_byte_ranges_hold_the_box_and_only_small_gaps(shape, itemsize, gap, data):
    box = box_in(data, shape, least=1)
    needed = [at * itemsize + byte for at in elements(shape, box) for byte in range(itemsize)]
    ranges = list(byte_ranges(shape, box, itemsize, gap))
    held = [[at for at in needed if start <= at < stop] for start, stop in ranges]
    assert [at for part in held for at in part] == needed
    for (start, stop), part in zip(ranges, held, strict=True):
        assert (part[0], part[-1] + 1) == (start, stop)
        assert all(b - a - 1 <= gap for a, b in pairwise(part))


@quickly(200)
@given(shapes, st.sampled_from(["whole", "drop", "add", "swap"]), st.data())
def test_a_tiling_is_judged_as_counting_its_elements_would(shape, change, data):
    boxes = data.draw(st.permutations(tiling_of(data, whole(shape))))
    if change in ("drop", "swap"):
        boxes.pop()
    if change in ("add", "swap"):
        boxes.append(box_in(data, shape))
    covered = [at for box in boxes for at in elements(shape, box)]
    expected = "a hole" if len(covered) < prod(shape) else None
    if len(set(covered)) < len(covered):
        expected = "an overlap"
    assert tiling_problem(whole(shape), boxes) == expected
